"""Estimates a plan's sizes and build time from config.json, so that what cannot fit is refused before the build."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from djl_neo.errors import InputError
from djl_neo.host.gpus import Gpu, local_gpu
from djl_neo.model.files import weight_files
from djl_neo.planning import build_cost
from djl_neo.runtimes import DTYPE_BYTES
from djl_neo.runtimes.kv_cache import value_bytes
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS

_NAMING_MEMORY = {"target_gpu_memory_gb", "target_gpu", "target_instance_type"}
# A runtime's working memory, which it measures as it starts. These are allowances, and no GPU has checked them.
_CUDA_BYTES = 1_000_000_000  # CUDA graphs, workspaces and the buffers of NCCL
_STEP_TOKENS, _LOGITS_COPIES = 2048, 9


@dataclass(frozen=True)
class Estimates:
    parameters: int
    size_bytes: int  # of the weights that are served
    kv_bytes_per_token: int
    gpu_memory_bytes: int  # on each GPU: its share of the weights, and of one sequence of the greatest length
    kv_cache_bytes: int | None  # on each GPU. This and the next two are None where no GPU is known
    kv_tokens: int | None  # as vLLM's log counts them: the requests that fit, times their length
    concurrent_requests: int | None  # of the greatest length, in one replica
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
    memory, degree = serving_memory(plan), plan.tensor_parallel
    cache = kv_cache_bytes(plan, degree, memory, size) if memory else 0
    requests = concurrency(plan, degree, cache)
    return Estimates(
        parameters=plan.config.shape.parameters,
        size_bytes=size,
        kv_bytes_per_token=kv_bytes_per_token(plan),
        gpu_memory_bytes=gpu_bytes(plan, plan.tensor_parallel, plan.limits.max_seq_len),
        kv_cache_bytes=int(cache) if memory else None,
        kv_tokens=int(requests * plan.limits.max_seq_len) if memory else None,
        concurrent_requests=int(requests) if memory else None,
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
    plain = (model_shape.parameters - count) * DTYPE_BYTES[plan.dtype]
    return round(count * bits_per_weight(plan) / 8 + plain - saved_on_tables(plan))


def saved_on_tables(plan: Plan) -> int:
    """The bytes that a quantized head and embedding save. Untying them may cost more than that."""
    shape, plain = plan.config.shape, 8 * DTYPE_BYTES[plan.dtype]
    sizes = {role: math.prod(table.shape) * plain for role, table in shape.tables.items()}
    saved = (sizes[role] - each.stored_bits(shape.tables[role].shape, plain) for role, each in plan.tables.items())
    return (sum(saved) - (sizes["head"] if shape.tied and plan.tables else 0)) // 8


def bits_per_weight(plan: Plan) -> float:
    """The mean over the decoder layers' linears, scales included."""
    plain, bits, count = 8 * DTYPE_BYTES[plan.dtype], 0, 0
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
    return plan.config.shape.kv_values * value_bytes(plan)


def gpu_bytes(plan: Plan, degree: int, tokens: int) -> int:
    """What each GPU holds at that TP degree: its share of the weights, and of one request of that length."""
    cache = BACKENDS[plan.runtime].request_bytes(plan, degree, tokens)
    return round((weight_bytes(plan) / degree + cache) / plan.pipeline_parallel)


def serving_memory(plan: Plan) -> int | None:
    """The memory of one serving GPU. The embedded runtime needs none, unless the user names a target."""
    matters = BACKENDS[plan.runtime].needs_gpu or plan.spellings.keys() & _NAMING_MEMORY
    return plan.gpu.memory_bytes if plan.gpu and matters else None


def usable_bytes(plan: Plan, memory: int) -> float:
    return BACKENDS[plan.runtime].usable_memory(plan) * memory


def kv_cache_bytes(plan: Plan, degree: int, memory: int, weights: int) -> float:
    """What a GPU of that memory has left for the KV cache, beside its share of the `weights` bytes."""
    shape = plan.config.shape
    step = plan.serving.max_num_tokens or _STEP_TOKENS
    # A step's gate, up and their product, and a few hidden states; then the sampler's copies of the logits.
    activations = step * (3 * max(shape.split_widths, default=0) / degree + 4 * shape.hidden_size)
    logits = _LOGITS_COPIES * 4 * plan.limits.max_batch_size * shape.vocab_size
    working = _CUDA_BYTES + activations * DTYPE_BYTES[plan.dtype] + logits
    return max(usable_bytes(plan, memory) - weights / degree / plan.pipeline_parallel - working, 0)


def concurrency(plan: Plan, degree: int, cache_bytes: float) -> float:
    """How many requests of the greatest length fit in a KV cache of that size on each GPU."""
    request = BACKENDS[plan.runtime].request_bytes(plan, degree, plan.limits.max_seq_len)
    return cache_bytes * plan.pipeline_parallel / request if request else plan.limits.max_batch_size


def estimated_seconds(plan: Plan) -> float:
    """The checkpoint's time: on the GPUs that will serve or that this host has, and else on this host's cores."""
    if not (recipe := plan.any_recipe):
        return 0.0
    gpu = plan.gpu or (Gpu("unknown", None, None) if BACKENDS[plan.runtime].needs_gpu else local_gpu())
    gpu = gpu and replace(gpu, count=plan.tensor_parallel * plan.pipeline_parallel)  # all that a server's worker sees
    return build_cost.seconds(plan.config.shape, recipe, plan.calib_config, experts_per_token(plan), gpu)


def experts_per_token(plan: Plan) -> int:
    stated = plan.config.text.get("num_experts_per_tok")
    return stated if isinstance(stated, int) else 2


def ready_parts(plan: Plan) -> dict[str, int]:
    """The seconds of a first start: with an empty cache or, under `require_cached`, with a filled one."""
    size, backend, config = weight_bytes(plan), BACKENDS[plan.runtime], plan.config
    is_cached = bool(plan.recipe) and plan.build.require_cached
    is_for_this_host = not any(option.startswith("target_") for option in plan.spellings)
    is_here = plan.source.local or (is_for_this_host and any(config.path.parent.glob("*.safetensors")))
    original = 0 if is_here else size if plan.prequantized else config.shape.parameters * DTYPE_BYTES[config.dtype]
    return {
        "fetching": round(build_cost.fetching_seconds(size if is_cached else original)),
        "quantizing": 0 if is_cached else round(estimated_seconds(plan)),
        "loading": round(build_cost.loading_seconds(size, backend.needs_gpu, backend.builds_engine)),
    }


def _build_bytes(plan: Plan) -> int:
    if not plan.recipe:
        return 0
    return build_cost.memory_bytes(plan.config.shape, plan.recipe, plan.calib_config, DTYPE_BYTES[plan.config.dtype])
