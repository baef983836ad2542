"""Describes what each layer keeps for a request on one GPU: keys and values, a latent, or a recurrent state."""

from collections.abc import Iterator
from dataclasses import dataclass

from djl_neo.formats.catalog import FORMATS
from djl_neo.runtimes import DTYPE_BYTES
from djl_neo.runtimes.plan import Plan


@dataclass(frozen=True)
class LayerCache:
    """Either `token_bytes` or `state_bytes` is zero. A layer that has both attention and a state has two of these."""

    token_bytes: int = 0
    window: int | None = None  # how many tokens it attends to, if not to all
    state_bytes: int = 0  # of linear attention or Mamba, whatever the request's length


def value_bytes(plan: Plan) -> int:
    """The width of one cached key or value. A runtime's own option may narrow it without our scales."""
    stored = plan.scheme or plan.foreign
    narrow = FORMATS.get(stored.kv_cache or "") if stored else None
    by_runtime = plan.serving.passthrough.get("option.kv_cache_dtype", "").strip().lower().startswith("fp8")
    return 1 if narrow or by_runtime else DTYPE_BYTES[plan.dtype]


def layer_caches(plan: Plan, degree: int) -> Iterator[LayerCache]:
    """At that TP degree. Each rank holds a whole latent, and KV heads are copied once there are more ranks."""
    shape, text = plan.config.shape, plan.config.text
    ranks = 1 if text.get("kv_lora_rank") else min(degree, shape.kv_heads)
    shared = text.get("num_kv_shared_layers")  # the last layers, which read an earlier one's cache
    owners = len(shape.layers) - (shared if isinstance(shared, int) else 0)
    width, state_width = value_bytes(plan), _state_bytes(plan)
    for layer, window in zip(shape.layers[:owners], plan.config.windows, strict=False):
        if layer.kv_values:
            yield LayerCache(-(-layer.kv_values * width // ranks), window)
        if state := layer.conv_values * DTYPE_BYTES[plan.dtype] + layer.state_values * state_width:
            yield LayerCache(state_bytes=-(-state // degree))


def _state_bytes(plan: Plan) -> int:
    """A recurrent state has the model's dtype, unless an option, config.json or the architecture asks for another."""
    text = plan.config.text
    in_float32 = text.get("model_type") in ("nemotron_h", "kimi_linear")
    stated = (
        plan.serving.passthrough.get("option.mamba_ssm_cache_dtype", "").strip(),
        *(str(text.get(key)) for key in ("mamba_ssm_cache_dtype", "mamba_ssm_dtype")),
        "float32" if in_float32 else plan.dtype,
    )
    return next(DTYPE_BYTES[name] for name in stated if name in DTYPE_BYTES)


def whole_request_bytes(plan: Plan, degree: int, tokens: int) -> int:
    """For a runtime that keeps every token in every layer, a sliding one included."""
    return sum(layer.token_bytes * tokens + layer.state_bytes for layer in layer_caches(plan, degree))
