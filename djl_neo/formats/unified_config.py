"""Schemes as NVIDIA's unified checkpoint states them. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from djl_neo.formats import quant_algo
from djl_neo.formats.scheme import Scheme

QUANT_METHOD = "modelopt"
MAIN_FILE = "hf_quant_config.json"
MIXED_FILE = "quant_cfg.json"  # the only place where TensorRT-LLM looks for mixed precision, until 1.2
MIXED = "MIXED_PRECISION"
BLOCKS = "fp8_pb_wo"  # the one spelling that every loader knows. ModelOpt writes it in capitals
_PRODUCER = {"name": "djl_neo"}


def unified_files(schemes: Mapping[str, Scheme], excluded: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Given each quantized linear's scheme: the contents of files by their name, and `quantization_config`."""
    entries = {name: _entry(scheme) for name, scheme in schemes.items()}
    (first, scheme), *_ = schemes.items()
    cache = {"kv_cache_quant_algo": str(scheme.kv_format) if scheme.kv_format else None}
    files: dict[str, Any] = {}
    stated: dict[str, Any]
    if any(entry != entries[first] for entry in entries.values()):
        inline = stated = {"quant_algo": MIXED, "quantized_layers": entries}
        files[MIXED_FILE] = stated | cache
    else:
        inline = entries[first] | ({"quant_algo": BLOCKS} if scheme.in_blocks else {})
        stated = inline | ({"has_zero_point": False, "pre_quant_scale": True} if scheme.chooses_group_size else {})
    marks = {"producer": _PRODUCER, "quant_method": QUANT_METHOD}
    files[MAIN_FILE] = marks | {"quantization": stated | cache | {"exclude_modules": excluded}}
    if scheme.kv_format:
        inline = inline | {"kv_cache_scheme": {"dynamic": False, "num_bits": scheme.kv_format.bits, "type": "float"}}
    return files, marks | inline | {"ignore": excluded}


def _entry(scheme: Scheme) -> dict[str, Any]:
    entry: dict[str, Any] = {"quant_algo": quant_algo.algorithm_of(scheme)}
    return entry | ({"group_size": scheme.group_size} if scheme.group_size else {})
