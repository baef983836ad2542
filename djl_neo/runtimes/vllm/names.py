"""Restates a checkpoint's `targets` and `ignore` under the names by which vLLM finds its modules. Imports no torch."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from djl_neo.formats.compressed_config import alias_of
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import experts

# The modules that vLLM makes of several stored linears, by the first of those.
_FUSED = {
    "q_proj": ("qkv_proj",),
    "gate_proj": ("gate_up_proj",),
    "w1": ("w13", "gate_up_proj"),
    "q_a_proj": ("fused_qkv_a_proj",),
    "in_proj_qkv": ("in_proj_qkvz",),
    "in_proj_b": ("in_proj_ba",),
}
_OF_AN_EXPERT = re.compile(r"(.+\.experts\.)\d+\.\w+")
_STACK = re.compile(r"(.+\.experts\.)(gate_up|gate|up|down)_proj")
# By model type: a pattern for unquantized modules that vLLM moves, so that their stored names no longer match.
_MOVED = {"gemma3n_text": r"re:.*\.self_decoder\.(altup_projections|per_layer_model_projection)"}
_PREDICTS = re.compile("mtp|nextn")


def key_inputs(plan: Plan) -> dict[str, str]:
    """Which of the changes can apply. Each is absent unless it does, since stored keys were made without it."""
    if not plan.scheme:
        return {}
    predicts = any(value for key, value in plan.config.text.items() if _PREDICTS.search(key))
    return (
        ({"ignore": "aliases"} if _aliases(plan) else {})
        | ({"moved": "ignored"} if _moved(plan) else {})
        | ({"targets": "fused"} if plan.overridden else {})
        | ({"prediction_block": "ignored"} if predicts and plan.config.experts else {})
    )


def restate(stored: dict[str, Any], plan: Plan, tensors: Iterable[str] = ()) -> None:
    """Changes a `quantization_config` in place. `tensors` are the names in the weight files."""
    # A stack under its bare name is a prediction block's, copied as it was. vLLM asks about the experts one by one.
    stacks = [_everything_under(match[1]) for name in tensors if (match := _STACK.fullmatch(name))]
    ignored = [*(stored.get("ignore") or ()), *_aliases(plan), *_moved(plan), *stacks]
    stored["ignore"] = _as_patterns(ignored) if experts.are_paired(plan) else list(dict.fromkeys(ignored))
    for group in stored["config_groups"].values() if plan.overridden else ():
        targets = [*group["targets"], *_fused_names(group["targets"])]
        group["targets"] = _as_patterns(targets) if experts.are_paired(plan) else list(dict.fromkeys(targets))


def _aliases(plan: Plan) -> list[str]:
    """A checkpoint of the first release lacks them, and another tool's may."""
    return [alias_of(name) for name in plan.excluded if alias_of(name) != name]


def _moved(plan: Plan) -> list[str]:
    return [pattern for kind, pattern in _MOVED.items() if kind == plan.config.text.get("model_type")]


def _fused_names(targets: Iterable[str]) -> Iterator[str]:
    """Before 0.27, a fused module that is not named itself matches the target `Linear` before its parts are tried."""
    for name in targets:
        parent, _, leaf = name.rpartition(".")
        if not name.startswith("re:") and not _OF_AN_EXPERT.fullmatch(name):
            yield from (f"{parent}.{fused}" for fused in _FUSED.get(leaf, ()))


def _as_patterns(names: Iterable[str]) -> list[str]:
    """gpt-oss's loader would rename an expert's `down_proj` here too, and then miss it. It leaves patterns alone."""
    matches = ((name, None if name.startswith("re:") else _OF_AN_EXPERT.fullmatch(name)) for name in names)
    return list(dict.fromkeys(_everything_under(match[1]) if match else name for name, match in matches))


def _everything_under(prefix: str) -> str:
    return f"re:{re.escape(prefix)}"
