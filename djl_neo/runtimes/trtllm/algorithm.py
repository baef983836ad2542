"""The `quant_algo` under which TensorRT-LLM computes what a scheme describes."""

from djl_neo.errors import InputError
from djl_neo.formats.quant_algo import FP8, FP8_PER_TOKEN, INT8, INT8_PER_TOKEN, W4A8, W4A16, algorithm_of
from djl_neo.formats.scheme import Scheme

# Where an engine's layout wants a scale for each row, a per-tensor scale is repeated.
ENGINE_ALGORITHMS = (FP8, FP8_PER_TOKEN, INT8, INT8_PER_TOKEN, W4A16, W4A8)
GROUP_SIZES = {W4A16: (64, 128), W4A8: (128,)}


def quant_algo(scheme: Scheme | None) -> str | None:
    """None for an unquantized model. Raises InputError for a scheme that no engine can hold."""
    if scheme is None:
        return None
    algorithm = algorithm_of(scheme)
    if algorithm and algorithm not in ENGINE_ALGORITHMS:
        raise InputError(f"A TensorRT-LLM engine cannot hold {scheme}; set option.runtime=trtllm_pytorch or vllm.")
    if scheme.zero_point:
        raise InputError("TensorRT-LLM takes no zero points; set option.awq_zero_point=false, or option.runtime=vllm.")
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
