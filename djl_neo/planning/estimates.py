"""Estimates a plan's sizes and build time from config.json, so that what cannot fit is refused before the build."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FORMATS
from djl_neo.host.gpus import Gpu, local_gpu
from djl_neo.model.files import weight_files
from djl_neo.planning import build_cost
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS

_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


@dataclass(frozen=True)
class Estimates:
    parameters: int
    size_bytes: int  # of the weights that are served
    kv_bytes_per_token: int
    gpu_memory_bytes: int  # on each GPU: its share of the weights, and of one sequence of the greatest length
    build_memory_bytes: int
    build_seconds: int  # roughly, for the checkpoint alone
    ready_seconds: int  # of a first start, until it serves
    ready_parts: dict[str, int]  # its seconds of fetching, quantizing and loading
    disk_bytes: int  # the cache's peak during a build


def estimate(plan: Plan) -> Estimates:
    size = weight_bytes(plan)
    # The rank files stay on disk until the engine is complete, which makes two further copies.
    backend = BACKENDS[plan.runtime]
    copies = bool(plan.recipe) + (2 if backend.builds_engine else backend.rewrites_weights(plan))
    scratch = build_cost.scratch_bytes(plan.config.shape, plan.recipe, plan.calib_config) if plan.recipe else 0
    parts = ready_parts(plan)
    return Estimates(
        parameters=plan.config.shape.parameters,
        size_bytes=size,
        kv_bytes_per_token=kv_bytes_per_token(plan),
        gpu_memory_bytes=gpu_bytes(plan, plan.tensor_parallel, plan.limits.max_seq_len),
        build_memory_bytes=_build_bytes(plan),
        build_seconds=round(estimated_seconds(plan)),
        ready_seconds=sum(parts.values()),
        ready_parts=parts,
        disk_bytes=max(copies * size, size + scratch if scratch else 0),
    )


def weight_bytes(plan: Plan) -> int:
    if plan.prequantized and (folder := plan.source.local):
        with suppress(InputError):  # config.json alone can be checked too
            return sum(file.stat().st_size for file in weight_files(folder))
    model_shape = plan.config.shape
    count = sum(layer.parameters for layer in model_shape.layers)
    return round(count * bits_per_weight(plan) / 8 + (model_shape.parameters - count) * _BYTES[plan.dtype])


def bits_per_weight(plan: Plan) -> float:
    """The mean over the decoder layers' linears, scales included."""
    plain, bits, count = 8 * _BYTES[plan.dtype], 0, 0
    for scheme, linears in plan.linears_by_storage.items():
        for shape, copies in Counter(linears.values()).items():
            bits += copies * (scheme.stored_bits(shape, plain) if scheme else math.prod(shape) * plain)
            count += copies * math.prod(shape)
    return bits / count if count else plain


def format_shares(plan: Plan) -> dict[str, float]:
    """Each format's share of the weights of the layers' linears. `none` is what stays unquantized."""
    counts: Counter[str] = Counter()
    for scheme, linears in plan.linears_by_storage.items():
        counts[scheme.weights if scheme else "none"] += sum(map(math.prod, linears.values()))
    return {name: count / counts.total() for name, count in counts.most_common()}


def kv_bytes_per_token(plan: Plan) -> int:
    stored = plan.scheme or plan.foreign
    narrow = FORMATS.get(stored.kv_cache or "") if stored else None
    return plan.config.shape.kv_values * (max(narrow.bits // 8, 1) if narrow else _BYTES[plan.dtype])


def gpu_bytes(plan: Plan, degree: int, tokens: int) -> int:
    """What each GPU holds at that TP degree. KV heads are copied once there are more ranks than heads."""
    cache = _cached_tokens(plan, tokens) * kv_bytes_per_token(plan) / min(degree, plan.config.shape.kv_heads)
    return round((weight_bytes(plan) / degree + cache) / plan.pipeline_parallel)


def _cached_tokens(plan: Plan, tokens: int) -> float:
    """Of one sequence, as a mean over the layers. A runtime may free what has left a sliding layer's window."""
    shape, slack = plan.config.shape, BACKENDS[plan.runtime].window_slack(plan)
    if slack is None or not shape.kv_values:
        return tokens
    held = (min(tokens, window + slack) if window else tokens for window in plan.config.windows)
    return sum(layer.kv_values * each for layer, each in zip(shape.layers, held, strict=True)) / shape.kv_values


def estimated_seconds(plan: Plan) -> float:
    """The checkpoint's time: on the GPUs that will serve or that this host has, and else on this host's cores."""
    if not (recipe := plan.any_recipe):
        return 0.0
    gpu = plan.gpu or (Gpu("unknown", None, None) if BACKENDS[plan.runtime].needs_gpu else local_gpu())
    gpu = gpu and replace(gpu, count=plan.tensor_parallel * plan.pipeline_parallel)  # all that a server's worker sees
    stated = plan.config.text.get("num_experts_per_tok")
    experts_per_token = stated if isinstance(stated, int) else 2
    return build_cost.seconds(plan.config.shape, recipe, plan.calib_config, experts_per_token, gpu)


def ready_parts(plan: Plan) -> dict[str, int]:
    """The seconds of a first start: with an empty cache or, under `require_cached`, with a filled one."""
    size, backend, config = weight_bytes(plan), BACKENDS[plan.runtime], plan.config
    is_cached = bool(plan.recipe) and plan.build.require_cached
    is_for_this_host = not any(option.startswith("target_") for option in plan.spellings)
    is_here = plan.source.local or (is_for_this_host and any(config.path.parent.glob("*.safetensors")))
    original = 0 if is_here else size if plan.prequantized else config.shape.parameters * _BYTES[config.dtype]
    return {
        "fetching": round(build_cost.fetching_seconds(size if is_cached else original)),
        "quantizing": 0 if is_cached else round(estimated_seconds(plan)),
        "loading": round(build_cost.loading_seconds(size, backend.needs_gpu, backend.builds_engine)),
    }


def _build_bytes(plan: Plan) -> int:
    if not plan.recipe:
        return 0
    return build_cost.memory_bytes(plan.config.shape, plan.recipe, plan.calib_config, _BYTES[plan.config.dtype])
