"""The attention function that transformers' layers call. It is where K and V can be seen, after RoPE."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

WHOLE_WINDOWS = "djl_neo_windows"


def register_attention(name: str, function: Callable[..., tuple[Tensor, None]]) -> None:
    ALL_ATTENTION_FUNCTIONS.register(name, function)


def attend(
    query: Tensor, key: Tensor, value: Tensor, scaling: float, visible: Tensor | None, softcap: float | None = None
) -> Tensor:
    """Query [B, heads, T, D] over key and value [B, kv_heads, S, D], giving [B, T, heads, D].

    `visible` [T, S] says which keys each query sees; None means causal, with T = S.
    """
    if softcap is None and visible is None:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2)
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    if softcap is None:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scaling).transpose(1, 2)
    if visible is None:
        visible = causal_band(query.shape[2], None, query.device)
    scores = torch.tanh(query @ key.mT * (scaling / softcap)) * softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
    return (weights.to(value.dtype) @ value).transpose(1, 2)


def causal_band(length: int, window: int | None, device: torch.device) -> Tensor:
    """[length, length]: each position sees itself and what precedes it, at most `window` positions in all."""
    visible = torch.ones(length, length, dtype=torch.bool, device=device).tril_()
    return visible.triu_(1 - window) if window else visible


def _attend_whole_windows(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Unpadded windows need no mask and no cache. A module's `kv_hook` may observe or replace K and V."""
    if kv_hook := getattr(module, "kv_hook", None):
        key, value = kv_hook(key, value)
    length = query.shape[2]
    visible = causal_band(length, sliding_window, query.device) if sliding_window and sliding_window < length else None
    return attend(query, key, value, scaling, visible, softcap), None


register_attention(WHOLE_WINDOWS, _attend_whole_windows)
