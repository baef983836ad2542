"""Schemes as compressed-tensors writes them in config.json, in both directions. Imports no torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FORMATS, FP8, INT4, INT8, Format
from djl_neo.formats.scheme import Granularity, Scheme

QUANT_METHOD = "compressed-tensors"
EVERY_LINEAR = "Linear"  # a target that names their class
# Further targets, by which vLLM finds a table whatever its name there. Llama's embedding has none.
_ANY_TABLE = {"head": "re:.*lm_head$", "embedding": "Embedding"}


class UnsupportedScheme(InputError):
    """A valid quantized checkpoint whose weights we cannot read."""

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"The checkpoint uses {feature}, which djl_neo can hand on but not read; "
            "serve it with option.runtime=vllm, or quantize the original model."
        )


@dataclass(frozen=True)
class StoredSchemes:
    """A checkpoint's schemes by target: a linear's full name, a pattern after `re:`, or their class."""

    by_target: Mapping[str, Scheme]

    @property
    def main(self) -> Scheme:
        return self.by_target.get(EVERY_LINEAR) or next(iter(self.by_target.values()))

    @cached_property
    def mixed(self) -> bool:
        return len(set(self.by_target.values())) > 1

    def of(self, name: str) -> Scheme | None:
        """That of a linear which is not ignored. None if nothing targets it."""
        return self._named(name) or self.by_target.get(EVERY_LINEAR)

    def of_table(self, role: str, *names: str) -> Scheme | None:
        """That of the `head` or the `embedding`, if it is not ignored. In vLLM, `Linear` matches neither."""
        found = next(filter(None, map(self._named, names)), self.by_target.get(_ANY_TABLE[role]))
        return found and replace(found, kv_cache=None)

    def _named(self, name: str) -> Scheme | None:
        matching = (scheme for pattern, scheme in self._patterns if pattern.match(name))
        return self.by_target.get(name) or next(matching, None)

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Scheme]]:
        targets = self.by_target.items()
        return [(compile_target(target), scheme) for target, scheme in targets if target.startswith("re:")]


def alias_of(name: str) -> str:
    """Some releases of vLLM look experts up under these names, whatever they are stored as."""
    aliases = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    return re.sub(r"(?<=\d\.)w[123]$", lambda match: aliases[match[0]], name)


def compile_target(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error as error:
        raise InputError(f"config.json has the malformed pattern {error.pattern!r}; export it again.") from None


def quantization_config(
    scheme: Scheme,
    ignored: list[str],
    others: Mapping[Scheme, Sequence[str]] | None = None,
    tables: Mapping[Any, tuple[Scheme, Sequence[str]]] | None = None,
) -> dict[str, Any]:
    """`scheme` is that of every linear which is neither ignored nor named under one of the `others`.

    `tables` has the scheme and the names of a quantized `head` or `embedding`, which are then not ignored.
    """
    targets = [([EVERY_LINEAR], scheme), *((list(names), other) for other, names in (others or {}).items())]
    groups = {f"group_{number}": {"targets": names} | _group(each) for number, (names, each) in enumerate(targets)}
    for role, (own, names) in (tables or {}).items():
        group = {"targets": [*dict.fromkeys(names), _ANY_TABLE[role]]} | _group(own)
        groups[f"group_{len(groups)}"] = group | ({"format": INT4.storage} if is_packed_table(role, own) else {})
        ignored = [name for name in ignored if name not in names]
    storages = {group["format"] for group in groups.values()}
    return {
        "quant_method": QUANT_METHOD,
        "quantization_status": "compressed",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": _arguments(scheme.kv_format, "tensor") if scheme.kv_format else None,
    }


def is_packed_table(role: str, scheme: Scheme) -> bool:
    """Whether its codes are packed in 32-bit words although they have 8 bits, as vLLM needs an embedding's to be."""
    return role == "embedding" and scheme.weight_format is INT8


def _group(scheme: Scheme) -> dict[str, Any]:
    size, own, inputs = scheme.group_size, scheme.weight_format, None
    shape = {"group_size": None, "block_structure": [size, size]} if scheme.in_blocks else {"group_size": size}
    weights = _arguments(own, scheme.granularity) | shape
    if scheme.zero_point:
        weights |= {"symmetric": False, "zp_dtype": "torch.int8"}
    if scheme.input_format and (size := scheme.input_group_size):
        dynamic = True if scheme.per_token else "local"
        inputs = _arguments(scheme.input_format, "group") | {"group_size": size, "dynamic": dynamic}
    elif scheme.input_format:
        inputs = _arguments(scheme.input_format, "token" if scheme.per_token else "tensor")
        inputs["dynamic"] = scheme.per_token
    return {"format": own.storage, "weights": weights, "input_activations": inputs, "output_activations": None}


def _arguments(own: Format, strategy: str) -> dict[str, Any]:
    kind, strategy = _kind(own), "tensor_group" if own.global_scale else strategy
    arguments = {"type": kind, "num_bits": own.bits, "symmetric": True, "strategy": strategy, "dynamic": False}
    return arguments | ({"scale_dtype": f"torch.{own.scale_dtype}"} if own.scale_dtype else {})


def _kind(own: Format) -> str:
    return "int" if own.is_integer else "float"


def read_schemes(stored: dict[str, Any]) -> StoredSchemes:
    """Of a `quantization_config`, ours or another tool's."""
    try:
        if (stored.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedScheme("sparse storage")
        if stored.get("transform_config"):
            raise UnsupportedScheme("transforms at run time")
        if stored.get("quantization_status", "compressed") not in ("compressed", "frozen"):
            raise UnsupportedScheme(f"the status {stored['quantization_status']!r}")
        by_target: dict[str, Scheme] = {}
        for group in (stored.get("config_groups") or {}).values():
            by_target |= dict.fromkeys(group.get("targets") or [EVERY_LINEAR], _read_group(group, stored))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"config.json has a malformed quantization_config ({error!r}); export it again.") from error
    if not by_target:
        raise UnsupportedScheme("no weight quantization")
    return StoredSchemes(by_target)


def format_of(arguments: dict[str, Any]) -> Format | None:
    """The format that a group's `weights` or `input_activations` name, if we have it."""
    named = arguments.get("type", "int"), arguments.get("num_bits", 8)
    alike = {each.group_size: each for each in FORMATS.values() if (_kind(each), each.bits) == named}
    # A format that fixes its group size is told from a plain one, in groups of that size, by the type of its scales.
    fixed = alike.get(size) if isinstance(size := arguments.get("group_size"), int) else None
    if fixed and (None not in alike or str(arguments.get("scale_dtype")).endswith(str(fixed.scale_dtype))):
        return fixed
    return alike.get(None)


def _read_group(group: dict[str, Any], stored: dict[str, Any]) -> Scheme:
    weights, inputs, cache = group.get("weights"), group.get("input_activations"), stored.get("kv_cache_scheme")
    if not weights or group.get("output_activations"):
        raise UnsupportedScheme("quantized outputs or attention")
    scheme = _read_weights(weights)
    storage = group.get("format") or stored.get("format")
    of_embedding = _ANY_TABLE["embedding"] in (group.get("targets") or ()) and is_packed_table("embedding", scheme)
    if storage not in (scheme.weight_format.storage, "naive-quantized", "mixed-precision") and not of_embedding:
        raise UnsupportedScheme(f"{scheme.weight_format} weights stored as {storage!r}")
    if cache and (cache.get("dynamic") or cache.get("strategy") not in (None, "tensor")):
        raise UnsupportedScheme("a KV cache with more than one scale a layer")
    scheme = replace(scheme, kv_cache=_read_format(cache, "KV cache", FP8, INT8).name if cache else None)
    if not inputs:
        return scheme
    own = scheme.weight_format  # 4-bit inputs under a power of two are rounded differently by each kernel
    allowed = (own,) if own.group_size and (own.global_scale or not own.is_packed) else (FP8, INT8)
    dynamic = inputs.get("dynamic") not in (None, False, "local")
    scheme = replace(scheme, activations=_read_format(inputs, "activations", *allowed).name, per_token=dynamic)
    expected = _group(scheme)["input_activations"]
    same_groups = inputs.get("group_size") == expected.get("group_size") and dynamic == (expected["dynamic"] is True)
    if inputs.get("strategy") not in (None, expected["strategy"]) or not same_groups:
        raise UnsupportedScheme(f"{'dynamic' if dynamic else 'static'} activations scaled by {inputs.get('strategy')}")
    return scheme


def _read_weights(weights: dict[str, Any]) -> Scheme:
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedScheme("reordered groups (actorder)")
    zero_point = not weights.get("symmetric", True) and format_of(weights) is INT4
    own = _read_format(weights | ({"symmetric": True} if zero_point else {}), "weights", *FORMATS.values())
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    strategy = "group" if strategy == "tensor_group" and own.global_scale else strategy
    if strategy not in own.granularities:
        raise UnsupportedScheme(f"{own} weights scaled by {strategy}")
    size = weights["group_size"] if strategy == "group" else None
    if strategy == "block":
        height, size = weights["block_structure"]
        if height != size:
            raise UnsupportedScheme(f"blocks of {height} x {size}")
    if strategy in ("group", "block") and (type(size) is not int or size < 1):
        raise ValueError(f"groups of {size!r}")
    return Scheme(own.name, cast(Granularity, strategy), size, zero_point=zero_point)


def _read_format(arguments: dict[str, Any], role: str, *allowed: Format) -> Format:
    if not arguments.get("symmetric", True):
        raise UnsupportedScheme(f"zero points in its {role}")
    if (found := format_of(arguments)) is None or found not in allowed:
        raise UnsupportedScheme(f"{arguments.get('num_bits', 8)}-bit {arguments.get('type', 'int')} {role}")
    return found


def is_plain_fp8(stored: dict[str, Any]) -> bool:
    """Whether a `quantization_config` has only FP8 weights, with scales in floating point."""
    groups = stored.get("config_groups")
    weights = [isinstance(g, dict) and g.get("weights") for g in groups.values()] if isinstance(groups, dict) else []
    only_fp8 = bool(weights) and all(isinstance(each, dict) and format_of(each) is FP8 for each in weights)
    return only_fp8 and stored.get("format") != "mxfp8-quantized" and not stored.get("transform_config")


def transformers_stacks(scheme: Scheme) -> bool:
    """Whether transformers 5 decodes experts of this scheme rightly as it stacks them. It drops NVFP4's global scales,
    and stops at INT8, at blocks and at zero points."""
    return scheme.weights in ("fp8", "int4", "mxfp4") and not scheme.in_blocks and not scheme.zero_point
