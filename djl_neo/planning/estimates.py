"""Sizes worked out from config.json, for refusing in seconds what would otherwise fail after an hour."""

import math
from dataclasses import dataclass

from djl_neo.planning.build_memory import build_bytes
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
        parameters=plan.config.outline.parameters,
        size_bytes=size,
        kv_bytes_per_token=kv_bytes_per_token(plan),
        gpu_memory_bytes=gpu_bytes(plan, plan.tensor_parallel, plan.limits.max_seq_len),
        build_memory_bytes=_build_bytes(plan),
        disk_bytes=copies * size,
    )


def weight_bytes(plan: Plan) -> int:
    outline, scheme, plain = plan.config.outline, plan.scheme, _BYTES[plan.dtype]
    if scheme:
        quantized = _BYTES[scheme.weights] + (plain / scheme.group_size if scheme.group_size else 0)
    else:
        # A scheme that only vLLM knows gets the benefit of the doubt.
        quantized = _BYTES["int4"] if plan.prequantized else plain
    linears = outline.linears() if plan.excluded else {}
    count = sum(layer.parameters for layer in outline.layers) - sum(math.prod(linears[name]) for name in plan.excluded)
    return round(count * quantized + (outline.parameters - count) * plain)


def kv_bytes_per_token(plan: Plan) -> int:
    number = plan.scheme.kv_cache if plan.scheme and plan.scheme.kv_cache else plan.dtype
    return round(plan.config.outline.kv_values * _BYTES[number])


def gpu_bytes(plan: Plan, degree: int, tokens: int) -> int:
    """What each GPU holds at that TP degree. KV heads are copied once there are more ranks than heads."""
    cache = tokens * kv_bytes_per_token(plan) / min(degree, plan.config.outline.kv_heads)
    return round((weight_bytes(plan) / degree + cache) / plan.pipeline_parallel)


def _build_bytes(plan: Plan) -> int:
    config = plan.config
    return build_bytes(config.outline, plan.recipe, plan.sampling, round(_BYTES[config.dtype])) if plan.recipe else 0
