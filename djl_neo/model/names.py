"""Which stored tensors make up each of a model's parameters. transformers renames, fuses and stacks them on loading."""

import copy
import importlib.util
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from djl_neo.model.weights import Weights

_CONVERTS = importlib.util.find_spec("transformers.core_model_loading") is not None  # from version 5
_OF_ONE_EXPERT = re.compile(r"(.+)\.0\.(\w+)\.weight")


@dataclass
class Conversion:
    """Stored tensors that transformers computes some parameters from."""

    converter: Any
    first_target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # each stored name, and the pattern that matched it

    @property
    def stored(self) -> list[str]:
        return [name for name, _ in self.sources]

    def run(self, model: Any, weights: Weights) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.first_target, name, pattern, weights.read(name))
        converted = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def stacked_linears(self) -> tuple[str, list[str]] | None:
        """If this only stacks experts that are stored apart: their stored path, and the names of the linears."""
        if not {type(step).__name__ for step in self.converter.operations} <= {"MergeModulelist", "Concatenate"}:
            return None
        ordered = sorted(self.sources, key=lambda source: self.converter.source_patterns.index(source[1]))
        matches = [match for name, _ in ordered if (match := _OF_ONE_EXPERT.fullmatch(name))]
        return (matches[0][1], [match[2] for match in matches]) if matches else None


class StoredNames:
    def __init__(self, model: Any, stored: Iterable[str]) -> None:
        self.renamed: dict[str, str] = {}  # by parameter: the one stored tensor that is its value
        self.converted: dict[str, Conversion] = {}  # by parameter
        parameters = model.state_dict()
        self.resolve = resolve = _resolver(model, parameters) if _CONVERTS else _old_resolver(model, parameters)
        for name in sorted(stored, key=_natural_order):
            target, converter, pattern = resolve(name)
            if target not in parameters:
                continue
            if converter is None:
                self.renamed[target] = name
                continue
            if target not in self.converted:
                first, *others = converter.target_patterns
                targets = [target, *(target.replace(first, other) for other in others)]
                self.converted |= dict.fromkeys(targets, Conversion(converter, target))
            self.converted[target].sources.append((name, pattern))

    @property
    def used(self) -> set[str]:
        return {*self.renamed.values(), *(name for each in self.converted.values() for name in each.stored)}

    def sources(self, parameter: str) -> list[str]:
        if parameter in self.renamed:
            return [self.renamed[parameter]]
        return self.converted[parameter].stored if parameter in self.converted else []


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """The model's tensors as `save_pretrained` would name and split them."""
    tensors = model.state_dict()
    if _CONVERTS:
        from transformers.core_model_loading import revert_weight_conversion

        tensors = revert_weight_conversion(model, tensors)
    return tensors


def saved_names(model: Any) -> list[str]:
    return list(saved_tensors(model))


Resolver = Callable[[str], tuple[str, Any, str]]  # a stored name to its parameter, with any converter and its pattern


def _resolver(model: Any, parameters: dict[str, Tensor]) -> Resolver:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def resolve(name: str) -> tuple[str, Any, str]:
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        return (target, by_pattern.get(pattern), pattern) if target in parameters else (name, None, "")

    return resolve


def _old_resolver(model: Any, parameters: dict[str, Tensor]) -> Resolver:
    patterns = getattr(model, "_checkpoint_conversion_mapping", None) or {}

    def resolve(name: str) -> tuple[str, Any, str]:
        renamed = next((re.sub(old, new, name) for old, new in patterns.items() if re.search(old, name)), name)
        candidates = (renamed, f"{model.base_model_prefix}.{renamed}")
        return next((candidate for candidate in candidates if candidate in parameters), name), None, ""

    return resolve


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]
