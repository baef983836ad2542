"""Recognizes a finished deployment, of an earlier release, that vLLM would load and then compute wrongly."""

from collections.abc import Mapping
from pathlib import Path

from djl_neo.model.files import read_json, weight_files
from djl_neo.model.headers import read_index
from djl_neo.runtimes.vllm.kernels import MARLIN_TILE
from djl_neo.runtimes.vllm.unquantized import LATENT


def stored_fault(folder: Path, properties: Mapping[str, str]) -> str | None:
    config = read_json(folder / "config.json")
    if (config.get("quantization_config") or {}).get("quant_method") != "compressed-tensors":
        return None
    names = [name for file in weight_files(folder) for name in read_index(file)]
    if any(name.endswith((f".{LATENT}.input_scale", f".{LATENT}.input_global_scale")) for name in names):
        return f"has a static input scale for {LATENT}, with which vLLM decodes wrongly; build it again"
    packed = any(name.endswith(".w13_weight_packed") for name in names)
    if packed and config.get("hidden_size", 0) % MARLIN_TILE and properties.get("option.moe_backend") != "humming":
        return "would lose its experts' biases in vLLM's default kernel; set option.moe_backend=humming"
    return None
