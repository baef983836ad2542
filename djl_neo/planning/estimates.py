"""Sizes worked out from config.json, for refusing in seconds what would otherwise fail after an hour."""

import math
from dataclasses import dataclass

from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS

# Both GPU runtimes keep about a tenth of the memory for activations, workspaces and CUDA itself.
USABLE_MEMORY = 0.9
_BYTES = {"int4": 0.5, "int8": 1, "fp8": 1, "float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class Estimates:
    parameters: int
    size_bytes: int  # of the weights that are served
    kv_bytes_per_token: int
    gpu_memory_bytes: int  # on each GPU: its share of the weights, and of one sequence of the greatest length
    build_memory_bytes: int
    disk_bytes: int  # in the cache, at the fullest moment of a build


def estimate(plan: Plan) -> Estimates:
    size = weight_bytes(plan)
    # Rank files and engine stand side by side until the engine is complete.
    copies = (1 if plan.recipe else 0) + (2 if BACKENDS[plan.runtime].builds_engine else 0)
    return Estimates(
        parameters=plan.config.layers * _layer_parameters(plan) + _embedding_parameters(plan),
        size_bytes=size,
        kv_bytes_per_token=kv_bytes_per_token(plan),
        gpu_memory_bytes=gpu_bytes(plan, plan.tensor_parallel, plan.limits.max_seq_len),
        build_memory_bytes=_build_bytes(plan) if plan.recipe else 0,
        disk_bytes=copies * size,
    )


def weight_bytes(plan: Plan) -> int:
    config, scheme, plain = plan.config, plan.scheme, _BYTES[plan.dtype]
    if scheme:
        quantized = _BYTES[scheme.weights] + (plain / scheme.group_size if scheme.group_size else 0)
    else:
        # A scheme that only vLLM knows gets the benefit of the doubt.
        quantized = _BYTES["int4"] if plan.prequantized else plain
    linears = config.linears
    # A full name is `model.layers.<number>.` and the name within the layer.
    left_out = sum(math.prod(linears[name.split(".", 3)[3]]) for name in plan.excluded)
    layers = config.layers * _layer_parameters(plan)
    return round((layers - left_out) * quantized + (left_out + _embedding_parameters(plan)) * plain)


def kv_bytes_per_token(plan: Plan) -> int:
    config = plan.config
    number = plan.scheme.kv_cache if plan.scheme and plan.scheme.kv_cache else plan.dtype
    return round(2 * config.layers * config.kv_heads * config.head_size * _BYTES[number])


def gpu_bytes(plan: Plan, degree: int, tokens: int) -> int:
    """What each GPU holds at that TP degree. KV heads are copied once there are more ranks than heads."""
    cache = tokens * kv_bytes_per_token(plan) / min(degree, plan.config.kv_heads)
    return round((weight_bytes(plan) / degree + cache) / plan.pipeline_parallel)


def _layer_parameters(plan: Plan) -> int:
    return sum(rows * width for rows, width in plan.config.linears.values())


def _embedding_parameters(plan: Plan) -> int:
    config = plan.config
    return config.vocab_size * config.hidden_size * (1 if config.tied_embeddings else 2)


def _build_bytes(plan: Plan) -> int:
    """One layer as stored and in float32, the widest Gram matrix with its factorization, and the hidden states."""
    options = plan.settings.options
    widest = max(width for _, width in plan.config.linears.values())
    gram = 3 * 4 * widest**2 if options.rounding == "compensated" else 0
    tokens = (options.calib_size + 2 * options.eval_size) * plan.sampling.window_length
    return 6 * _layer_parameters(plan) + gram + 4 * tokens * plan.config.hidden_size
