"""Sorts the stored tensors that the forward pass does not use into those to copy, to drop, or to refuse."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from djl_neo.errors import InputError
from djl_neo.model.lazy import LazyModel

_PREDICTION_BLOCK = re.compile(r"mtp|nextn")  # for multi-token prediction, which transformers does not run
_COMPUTED = ("inv_freq", "masked_bias", "attn.bias", "attention.bias", "position_ids")  # buffers that were once saved


@dataclass(frozen=True)
class Leftovers:
    carried: list[str]  # copied into the checkpoint, since a runtime may use them
    dropped: list[str]  # left out with a warning, since a runtime's loader would reject them


def unused_tensors(model: LazyModel) -> list[str]:
    origins = [*model.graph.outer_origins.values(), *(o for layer in model.layers for o in layer.origins.values())]
    used = {name for origin in origins for name in origin.sources}
    return sorted(name for name in model.weights if name not in used and not name.endswith(_COMPUTED))


def leftover_tensors(model: LazyModel) -> Leftovers:
    """Sorts the unused tensors. One in a decoder layer is refused, since dropping it would change the model."""
    known = list(model.graph.model._keys_to_ignore_on_load_unexpected or ())
    prefixes = tuple(layer.template.stored_prefix for layer in model.layers)
    numbered = re.compile(re.escape(re.sub(r"\d+\.$", "", prefixes[0])) + r"\d+\.")
    predicts = any(value for key, value in model.config.text.items() if _PREDICTION_BLOCK.search(key))
    leftovers = Leftovers([], [])
    for name in unused_tensors(model):
        further_layer = numbered.match(name) and not name.startswith(prefixes)
        if _PREDICTION_BLOCK.search(name) or any(re.search(p, name) for p in known) or (further_layer and predicts):
            leftovers.carried.append(name)
        elif numbered.match(name):
            raise InputError(
                f"The weights in {model.folder} hold {name}, which config.json has no place for; "
                "use the config.json that belongs to them, and merge any adapter first."
            )
        else:
            leftovers.dropped.append(name)
    return leftovers


def summarized(names: Iterable[str], most: int = 8) -> str:
    """Lists tensor names for a message, with those of one numbered module as `module.*`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(\.\d+)\..*", r"\1", name), []).append(name)
    shown = [members[0] if len(members) == 1 else f"{group}.*" for group, members in groups.items()]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
