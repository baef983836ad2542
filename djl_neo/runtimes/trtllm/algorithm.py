"""The `quant_algo` under which TensorRT-LLM computes what a scheme describes."""

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme

FP8 = "FP8"
FP8_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
INT8 = "W8A8_SQ_PER_CHANNEL"
INT8_PER_TOKEN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
W4A16 = "W4A16_AWQ"
W4A8 = "W4A8_AWQ"

# (weights, activations, per token). Where a layout wants a scale for each row, a per-tensor scale is repeated.
_ALGORITHMS = {
    ("fp8", "fp8", False): FP8,
    ("fp8", "fp8", True): FP8_PER_TOKEN,
    ("int8", "int8", False): INT8,
    ("int8", "int8", True): INT8_PER_TOKEN,
    ("int4", None, False): W4A16,
    ("int4", "fp8", False): W4A8,
}
GROUP_SIZES = {W4A16: (64, 128), W4A8: (128,)}


def quant_algo(scheme: Scheme | None) -> str | None:
    """None for an unquantized model. Raises InputError for a scheme that no engine can hold."""
    if scheme is None:
        return None
    algorithm = _ALGORITHMS.get((scheme.weights, scheme.activations, scheme.per_token))
    if algorithm is None:
        # Its 8-bit weight-only modes take float weights and round them again.
        timing = "per-token" if scheme.per_token else "static"
        inputs = f"{timing} {scheme.activations.upper()}" if scheme.activations else "unquantized"
        raise InputError(
            f"TensorRT-LLM cannot load {scheme.weights.upper()} weights with {inputs} activations; "
            "serve this checkpoint with option.runtime=vllm, or quantize the original model."
        )
    if algorithm == FP8 and scheme.granularity != "tensor":
        raise InputError(
            "TensorRT-LLM cannot run per-channel FP8 weights with static activations; quantize with "
            "option.smoothquant_per_channel=false or option.smoothquant_per_token=true, or set option.runtime=vllm."
        )
    if algorithm in GROUP_SIZES and scheme.group_size not in GROUP_SIZES[algorithm]:
        sizes = " or ".join(map(str, GROUP_SIZES[algorithm]))
        raise InputError(f"TensorRT-LLM's {algorithm} has no kernel for groups of {scheme.group_size}, only {sizes}.")
    return algorithm


def kv_cache_quant_algo(scheme: Scheme | None) -> str | None:
    return scheme.kv_cache.upper() if scheme and scheme.kv_cache else None
