"""Sizes worked out from config.json, for refusing in seconds what would otherwise fail after an hour."""

import math
from collections import Counter
from dataclasses import dataclass

from djl_neo.model.outline import EXPERT, LayerOutline, Outline
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS

# Both GPU runtimes keep about a tenth of the memory for activations, workspaces and CUDA itself.
USABLE_MEMORY = 0.9
_LIBRARIES_AND_SCRATCH = 1_200_000_000
_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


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
        build_memory_bytes=_build_bytes(plan) if plan.recipe else 0,
        disk_bytes=copies * size,
    )


def weight_bytes(plan: Plan) -> int:
    outline = plan.config.outline
    count = sum(layer.parameters for layer in outline.layers)
    return round(count * bits_per_weight(plan) / 8 + (outline.parameters - count) * _BYTES[plan.dtype])


def bits_per_weight(plan: Plan) -> float:
    """Over the layers' linears, with their scales."""
    plain, bits, count = 8 * _BYTES[plan.dtype], 0, 0
    if plan.prequantized and not plan.scheme:
        return 4.0  # a scheme that only vLLM knows gets the benefit of the doubt
    for scheme, linears in plan.linears_by_scheme.items():
        for shape, copies in Counter(linears.values()).items():
            bits += copies * (scheme.stored_bits(shape, plain) if scheme else math.prod(shape) * plain)
            count += copies * math.prod(shape)
    return bits / count if count else plain


def format_shares(plan: Plan) -> dict[str, float]:
    """Each format's share of the weights of the layers' linears. `none` is what stays unquantized."""
    counts: Counter[str] = Counter()
    for scheme, linears in plan.linears_by_scheme.items():
        counts[scheme.weights if scheme else "none"] += sum(map(math.prod, linears.values()))
    return {name: count / counts.total() for name, count in counts.most_common()}


def kv_bytes_per_token(plan: Plan) -> int:
    narrow = plan.scheme.kv_format if plan.scheme else None
    return plan.config.outline.kv_values * (narrow.bits // 8 if narrow else _BYTES[plan.dtype])


def gpu_bytes(plan: Plan, degree: int, tokens: int) -> int:
    """What each GPU holds at that TP degree. KV heads are copied once there are more ranks than heads."""
    cache = tokens * kv_bytes_per_token(plan) / min(degree, plan.config.outline.kv_heads)
    return round((weight_bytes(plan) / degree + cache) / plan.pipeline_parallel)


def _build_bytes(plan: Plan) -> int:
    sampling, compensated = plan.sampling, plan.settings.options.rounding == "compensated"
    sizes = sampling.calib_size, sampling.eval_size, sampling.window_length, sampling.batch_size
    return build_bytes(plan.config.outline, *sizes, compensated, round(_BYTES[plan.config.dtype]))


def build_bytes(
    outline: Outline, windows: int, held_out: int, length: int, batch: int | None, compensated: bool, width: int
) -> int:
    """The most memory that quantizing takes on a CPU that computes in float32. `width` is that of a stored weight."""
    hidden, batch_tokens = outline.hidden_size, max(2048, (batch or 1) * length)

    def of_layer(layer: LayerOutline) -> int:
        dense = sum(math.prod(shape) for name, shape in layer.shapes.items() if EXPERT not in name)
        largest = max(map(math.prod, layer.shapes.values()), default=0)
        # The layer as stored, what is widened to be run, and the codes. Experts' codes replace them one by one.
        weights = width * layer.parameters + 5 * dense + 8 * largest + 4 * min(layer.parameters - dense, 1 << 26)
        inputs = [layer.shapes[group[0]][1] for group in layer.groups]
        # Each Gram matrix, and two more copies of the one that is being factored.
        grams = 4 * (sum(size**2 for size in inputs) + 2 * max(inputs, default=0) ** 2) if compensated else 0
        widest = max((max(shape) for shape in layer.shapes.values()), default=0)
        activations = 4 * batch_tokens * (4 * widest + 8 * hidden + 128 * outline.heads) + 4 * 2048 * sum(inputs)
        routed = 4 * (windows * length + 8 * batch_tokens) * hidden if layer.experts else 0
        return weights + grams + activations + routed

    states = 4 * (windows + 4 * held_out) * length * hidden
    head = 4 * outline.vocab_size * hidden
    return _LIBRARIES_AND_SCRATCH + states + max(head, *map(of_layer, outline.layers))
