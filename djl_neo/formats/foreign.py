"""What planning needs to know of a checkpoint that we hand on without reading its weights. Imports no torch."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cached_property
from typing import Any

from djl_neo.errors import InputError
from djl_neo.formats import compressed_config, quant_algo, unified_config
from djl_neo.formats import scheme as schemes
from djl_neo.formats.scheme import Scheme

FP8_LAYOUTS = ("fp8", "fbgemm_fp8")  # their weights can be widened, and then taken to 4 bits
_SCALE_BITS = 16


@dataclass(frozen=True)
class Storage:
    """Of one linear. `scheme` is ours for the same arithmetic, if we have one."""

    weights: str  # the format's name
    bits: float  # a weight, with its share of the scales
    group_size: int | None = None
    scheme: Scheme | None = None

    def stored_bits(self, shape: tuple[int, int], plain_bits: int) -> int:
        return round(shape[0] * shape[1] * self.bits)


@dataclass(frozen=True)
class Foreign:
    quant_method: str
    usual: Storage | None
    left_out: tuple[str, ...] = ()  # regular expressions, each matched from the start of a linear's name
    by_name: Mapping[str, Storage] = field(default_factory=dict)
    kv_cache: str | None = None
    needs_vllm: bool = False

    def of(self, name: str) -> Storage | None:
        """None for a linear that is not quantized."""
        return None if self._left_out.match(name) else self.by_name.get(name, self.usual)

    @cached_property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(filter(None, (self.usual, *self.by_name.values()))))

    @property
    def schemes(self) -> list[Scheme]:
        return [storage.scheme for storage in self.storages if storage.scheme]

    @cached_property
    def _left_out(self) -> re.Pattern[str]:
        return compressed_config.compile_target("|".join(f"(?:{pattern})" for pattern in self.left_out) or "(?!)")

    def __str__(self) -> str:
        return (
            f"{' and '.join(each.weights.upper() for each in self.storages)} weights in the layout {self.quant_method}"
        )


def read_foreign(stored: Mapping[str, Any]) -> Foreign:
    """Of a `quantization_config`. One of compressed-tensors comes here only if its scheme is none of ours."""
    method = str(stored.get("quant_method")).lower()
    method = unified_config.QUANT_METHOD if method.startswith(unified_config.QUANT_METHOD) else method
    if method not in _READERS:
        raise InputError(
            f"The model is already quantized, as {stored.get('quant_method')!r}, and only {', '.join(_READERS)} are "
            "handed to a runtime; set option.model_id to the original model, or use LMI's own handler."
        )
    try:
        return _READERS[method](stored)
    except (KeyError, TypeError, AttributeError, ValueError, StopIteration, ZeroDivisionError) as error:
        raise InputError(f"config.json has a malformed quantization_config ({error!r}); export it again.") from error


def _like(scheme: Scheme) -> Storage:
    side = 1024  # any that the groups divide
    return Storage(scheme.weights, scheme.stored_bits((side, side), _SCALE_BITS) / side**2, scheme.group_size, scheme)


def _parts(stored: Mapping[str, Any], *keys: str) -> tuple[str, ...]:
    """These tools leave out a linear whose name holds a listed part, between dots. A part may have wildcards."""
    listed: list[str] = next((stored[key] for key in keys if stored.get(key)), [])
    if isinstance(listed, str):
        raise TypeError(f"{listed!r} is no list")
    return tuple(translate(f"{start}{part}{end}") for part in listed for start in ("", "*.") for end in ("", ".*"))


def _fp8(stored: Mapping[str, Any]) -> Foreign:
    scheme = schemes.FP8_STATIC
    if block := stored.get("weight_block_size"):
        scheme = replace(schemes.FP8_BLOCKS, group_size=int(block[1]))
    left_out = _parts(stored, "ignored_layers", "modules_to_not_convert")
    return Foreign(stored["quant_method"].lower(), _like(scheme), left_out, needs_vllm=scheme != schemes.FP8_BLOCKS)


def _integers(stored: Mapping[str, Any]) -> Foreign:
    """AutoAWQ's and GPTQ's. Both store zero points, even where they are all alike."""
    bits, size = int(stored.get("bits") or stored["w_bit"]), int(stored.get("group_size") or -1)
    grouped = size > 0
    scheme = replace(schemes.INT4_WEIGHTS, group_size=size, zero_point=True) if bits == 4 and grouped else None
    storage = Storage(f"int{bits}", bits + grouped * (_SCALE_BITS + bits) / size, size if grouped else None, scheme)
    skipped = (key.removeprefix("-:") for key in stored.get("dynamic") or () if key.startswith("-:"))
    left_out = (*_parts(stored, "modules_to_not_convert"), *skipped)
    return Foreign(stored["quant_method"].lower(), storage, left_out, needs_vllm=True)


def _mxfp4(stored: Mapping[str, Any]) -> Foreign:
    return Foreign("mxfp4", _like(schemes.MXFP4_WEIGHTS), _parts(stored, "modules_to_not_convert"))


def _modelopt(stored: Mapping[str, Any]) -> Foreign:
    stated = stored.get("quantization") or stored
    mixed = stated["quant_algo"] == unified_config.MIXED
    by_name = {name: _algorithm(entry) for name, entry in stated["quantized_layers"].items()} if mixed else {}
    cache = stated.get("kv_cache_quant_algo") or (stated.get("kv_cache_scheme") and schemes.FP8.name)
    return Foreign(
        unified_config.QUANT_METHOD,
        None if mixed else _algorithm(stated),
        _parts(stated, "exclude_modules", "ignore"),
        by_name,
        cache.lower() if cache else None,
    )


def _algorithm(entry: Mapping[str, Any]) -> Storage:
    name = entry["quant_algo"].upper()
    if scheme := quant_algo.SCHEMES.get(quant_algo.FP8_BLOCKS if name == unified_config.BLOCKS.upper() else name):
        size = entry.get("group_size") if scheme.chooses_group_size else None
        return _like(replace(scheme, group_size=int(size)) if size else scheme)
    return Storage(name.lower(), 4.5 if re.search(r"^W4|FP4", name) else 8)


def _compressed(stored: Mapping[str, Any]) -> Foreign:
    """The first group speaks for all."""
    weights = next(filter(None, (group.get("weights") for group in (stored.get("config_groups") or {}).values())), None)
    storage = None
    if weights:
        bits, size = int(weights.get("num_bits", 8)), weights.get("group_size") or 0
        own = compressed_config.format_of(weights)
        name = own.name if own else f"{weights.get('type', 'int')}{bits}"
        storage = Storage(name, bits + (_SCALE_BITS / size if size > 0 else 0), size if size > 0 else None)
    ignore = stored.get("ignore") or ()
    left_out = tuple(each.removeprefix("re:") if each.startswith("re:") else re.escape(each) + "$" for each in ignore)
    return Foreign(compressed_config.QUANT_METHOD, storage, left_out, needs_vllm=True)


_READERS: dict[str, Callable[[Mapping[str, Any]], Foreign]] = {
    **dict.fromkeys(FP8_LAYOUTS, _fp8),
    "awq": _integers,
    "gptq": _integers,
    "mxfp4": _mxfp4,
    unified_config.QUANT_METHOD: _modelopt,
    compressed_config.QUANT_METHOD: _compressed,
}
LAYOUTS = frozenset(_READERS)
