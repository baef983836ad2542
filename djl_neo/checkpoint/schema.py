"""What config.json and our manifest say of how a checkpoint is quantized. Imports no torch."""

from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import QUANT_METHOD, StoredSchemes, UnsupportedScheme, is_plain_fp8, read_schemes
from djl_neo.formats.foreign import FP8_LAYOUTS
from djl_neo.model.config import ModelConfig
from djl_neo.model.files import read_json

MANIFEST = "djl_neo.json"
FORMAT_VERSION = 1


def is_fp8_source(config: ModelConfig) -> bool:
    """Whether the model was published in FP8, and so can be the source of a 4-bit one. Ours have an original."""
    stored = config.quantization or {}
    if stored.get("quant_method") != QUANT_METHOD:
        return stored.get("quant_method") in FP8_LAYOUTS and config.raw.get("expert_dtype") != "fp4"
    return is_plain_fp8(stored) and not (config.path.parent / MANIFEST).exists()


def stored_schemes(config: ModelConfig) -> StoredSchemes | None:
    """The schemes of a compressed-tensors checkpoint, ours or another tool's; None for an unquantized model."""
    stored = config.quantization
    if stored is None:
        return None
    if (method := stored.get("quant_method")) != QUANT_METHOD:
        raise UnsupportedScheme(f"the layout {method!r}")
    return read_schemes(stored)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """What we recorded in a checkpoint of ours: format_version, recipe, smoothed and probes."""
    if not (folder / MANIFEST).is_file():
        return None
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{folder / MANIFEST} has format version {manifest.get('format_version')!r}, and this djl_neo reads "
            f"version {FORMAT_VERSION}; upgrade djl_neo."
        )
    return manifest
