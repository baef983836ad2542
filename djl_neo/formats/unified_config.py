"""Schemes as NVIDIA's unified checkpoint states them, and the linears that it treats apart. Imports no torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from djl_neo.formats import quant_algo
from djl_neo.formats.scheme import Scheme

QUANT_METHOD = "modelopt"
MAIN_FILE = "hf_quant_config.json"
MIXED_FILE = "quant_cfg.json"  # the only place where TensorRT-LLM looks for mixed precision, until 1.2
MIXED = "MIXED_PRECISION"
BLOCKS = "fp8_pb_wo"  # the one spelling that every loader knows. ModelOpt writes it in capitals
_PRODUCER = {"name": "djl_neo"}
_FUSED = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})
LATENT = (".q_a_proj", ".kv_a_proj_with_mqa", ".kv_b_proj", ".indexer.wk")
_BLOCK = 128


def is_fused(group: Iterable[str]) -> bool:
    """Whether TensorRT-LLM joins these linears, which share an input, as it loads them."""
    leaves = {name.rpartition(".")[2] for name in group}
    return any(parts <= leaves for parts in _FUSED)


def is_latent(name: str) -> bool:
    """Whether it is a part of latent attention that the model's own loader cuts or joins.

    That loader knows only DeepSeek's block scales. It would take any other format's codes for the weights.
    """
    return name.endswith(LATENT)


def loads_latent(schemes: Iterable[Scheme | None], settings: Mapping[str, Any]) -> bool:
    """Whether those linears can have these schemes. No block may straddle two heads' keys or values."""
    whole_heads = not any((settings.get(size) or 0) % _BLOCK for size in ("qk_nope_head_dim", "v_head_dim"))
    return whole_heads and all(scheme and scheme.in_blocks for scheme in schemes)


def needs_deepseek_scales(name: str) -> bool:
    """Whether block scales are read only as DeepSeek stores them, in a matrix called `weight_scale_inv`."""
    return ".experts." in name or is_latent(name)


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
