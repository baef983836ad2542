"""A scheme as compressed-tensors writes it in config.json, in both directions, and our manifest. Imports no torch."""

from pathlib import Path
from typing import Any, Literal, cast

from djl_neo.errors import InputError
from djl_neo.formats.scheme import ByteFormat, Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.model.files import read_json

MANIFEST = "djl_neo.json"
FORMAT_VERSION = 1

_NUMBERS = {"fp8": ("float", 8), "int8": ("int", 8), "int4": ("int", 4)}
_STORAGE = {"fp8": "float-quantized", "int8": "int-quantized", "int4": "pack-quantized"}


class UnsupportedScheme(InputError):
    """A valid compressed-tensors checkpoint that only vLLM can serve."""

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"The checkpoint uses {feature}, which neither a TensorRT-LLM engine nor the embedded runtime can take; "
            "serve it with option.runtime=vllm, or quantize the original model."
        )


def quantization_config(scheme: Scheme, ignored: list[str]) -> dict[str, Any]:
    def arguments(number_format: str, strategy: str, **extra: Any) -> dict[str, Any]:
        kind, bits = _NUMBERS[number_format]
        return {"type": kind, "num_bits": bits, "symmetric": True, "strategy": strategy, "dynamic": False} | extra

    inputs = None
    if scheme.activations:
        inputs = arguments(scheme.activations, "token" if scheme.per_token else "tensor", dynamic=scheme.per_token)
    group = {
        "targets": ["Linear"],
        "format": _STORAGE[scheme.weights],
        "weights": arguments(scheme.weights, scheme.granularity, group_size=scheme.group_size),
        "input_activations": inputs,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _STORAGE[scheme.weights],
        "config_groups": {"group_0": group},
        "ignore": ignored,
        "kv_cache_scheme": arguments(scheme.kv_cache, "tensor") if scheme.kv_cache else None,
    }


def is_fp8_source(config: ModelConfig) -> bool:
    """Whether the model was published in FP8, and so can be the source of a 4-bit one. Ours have an original."""
    stored = config.quantization or {}
    if stored.get("quant_method") != "compressed-tensors":
        return stored.get("quant_method") in ("fp8", "fbgemm_fp8") and config.raw.get("expert_dtype") != "fp4"
    groups = stored.get("config_groups")
    weights = [isinstance(g, dict) and g.get("weights") for g in groups.values()] if isinstance(groups, dict) else []
    fp8 = [isinstance(w, dict) and (w.get("type"), w.get("num_bits")) == _NUMBERS["fp8"] for w in weights]
    plain = stored.get("format") != "mxfp8-quantized" and not stored.get("transform_config")
    return bool(fp8) and all(fp8) and plain and not (config.path.parent / MANIFEST).exists()


def read_scheme(config: ModelConfig) -> Scheme | None:
    """The scheme of a compressed-tensors checkpoint, ours or another tool's; None for an unquantized model."""
    stored = config.quantization
    if stored is None:
        return None
    method = stored.get("quant_method")
    if method != "compressed-tensors" and is_fp8_source(config):
        raise InputError(
            "The model is an FP8 checkpoint in its makers' own layout, which can only be taken to 4 bits; set "
            "option.quantize=awq, or serve it as it is with LMI's own vLLM handler."
        )
    if method != "compressed-tensors":
        tool = {"gptq": "GPTQ", "awq": "AutoAWQ"}.get(str(method), repr(method))
        raise InputError(
            f"The model is already a {tool} checkpoint, and of quantized models only compressed-tensors ones can be "
            "read; set option.model_id to the original, unquantized model."
        )
    try:
        return _read_compressed_tensors(stored)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"config.json has a malformed quantization_config ({error!r}); export it again.") from error


def _read_compressed_tensors(stored: dict[str, Any]) -> Scheme:
    if (stored.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedScheme("sparse storage")
    if stored.get("transform_config"):
        raise UnsupportedScheme("transforms at run time")
    if stored.get("quantization_status", "compressed") not in ("compressed", "frozen"):
        raise UnsupportedScheme(f"the status {stored['quantization_status']!r}")
    schemes = {_read_group(group, stored) for group in (stored.get("config_groups") or {}).values()}
    if len(schemes) != 1:
        raise UnsupportedScheme("different schemes for different layers" if schemes else "no weight quantization")
    return schemes.pop()


def _read_group(group: dict[str, Any], stored: dict[str, Any]) -> Scheme:
    weights, inputs, cache = group.get("weights"), group.get("input_activations"), stored.get("kv_cache_scheme")
    if not weights or group.get("output_activations"):
        raise UnsupportedScheme("quantized outputs or attention")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedScheme("reordered groups (actorder)")
    weight_format = cast(Literal["fp8", "int8", "int4"], _read_format(weights, "weights", *_NUMBERS))
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if strategy not in (("group",) if weight_format == "int4" else ("tensor", "channel")):
        raise UnsupportedScheme(f"{weight_format.upper()} weights scaled by {strategy}")
    storage = group.get("format") or stored.get("format")
    if storage not in (_STORAGE[weight_format], "naive-quantized"):
        raise UnsupportedScheme(f"{weight_format.upper()} weights stored as {storage!r}")
    per_token = bool(inputs and inputs.get("dynamic"))
    if inputs and inputs.get("strategy") not in (None, "token" if per_token else "tensor"):
        raise UnsupportedScheme(f"{'dynamic' if per_token else 'static'} activations scaled by {inputs['strategy']}")
    if cache and (cache.get("dynamic") or cache.get("strategy") not in (None, "tensor")):
        raise UnsupportedScheme("a KV cache with more than one scale a layer")
    return Scheme(
        weights=weight_format,
        granularity=cast(Literal["tensor", "channel", "group"], strategy),
        group_size=weights["group_size"] if strategy == "group" else None,
        activations=cast(ByteFormat, _read_format(inputs, "activations", "fp8", "int8")) if inputs else None,
        per_token=per_token,
        kv_cache=cast(ByteFormat, _read_format(cache, "KV cache", "fp8", "int8")) if cache else None,
    )


def _read_format(arguments: dict[str, Any], role: str, *allowed: str) -> str:
    if not arguments.get("symmetric", True):
        raise UnsupportedScheme(f"zero points in its {role}")
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    for name in allowed:
        if _NUMBERS[name] == (kind, bits):
            return name
    raise UnsupportedScheme(f"{bits}-bit {kind} {role}")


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
