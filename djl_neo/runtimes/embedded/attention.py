"""The attention function that transformers' layers call here. It, not they, deals with the KV cache."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.model.attention import attend, register_attention
from djl_neo.runtimes.embedded.cache import KVCache

CACHED = "djl_neo_cached"


@dataclass
class Step:
    """One pass through the layers: the tokens at `positions` [T] attend over the first `span` positions."""

    positions: Tensor
    span: int
    cache: KVCache | None
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[T, span]: zero where a token may look, and minus infinity elsewhere. Layers share it."""
        if window not in self.masks:
            distance = self.positions[:, None] - torch.arange(self.span, device=self.positions.device)
            hidden = (distance < 0) | (distance >= window) if window else distance < 0
            self.masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self.masks[window]


def cached_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    step: Step,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Query [B, heads, T, D], key and value [B, kv_heads, T, D], all after RoPE. Gives [B, T, heads, D]."""
    if module.kv_hook:
        key, value = module.kv_hook(key, value)
    if step.cache:
        key, value = step.cache.update(module.layer_idx, step.positions, key, value, step.span)
    mask = step.mask(sliding_window, query.dtype)
    batch, heads, tokens, size = query.shape
    if tokens > 1 or softcap:
        return attend(query, key, value, scaling, mask == 0, softcap), None
    # The heads that share a KV head pass as the rows of one query, so the cache is read once and never copied.
    grouped = query.view(batch, key.shape[1], -1, size)
    output = F.scaled_dot_product_attention(grouped, key, value, mask, scale=scaling)
    return output.reshape(batch, 1, heads, size), None


register_attention(CACHED, cached_attention)
