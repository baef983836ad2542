"""The attention function that transformers' layers call. It is where K and V can be seen, after RoPE."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

WHOLE_WINDOWS = "djl_neo_windows"
_QUERY_BLOCK = 64


def register_attention(name: str, function: Callable[..., tuple[Tensor, None]]) -> None:
    ALL_ATTENTION_FUNCTIONS.register(name, function)


def set_kv_hook(layer: Any, hook: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """Lets `hook` observe or replace the layer's K and V, each [B, kv_heads, T, D], over whole windows."""
    layer.self_attn.kv_hook = hook


def attend(
    query: Tensor, key: Tensor, value: Tensor, scaling: float, visible: Tensor | None, softcap: float | None = None
) -> Tensor:
    """Query [B, heads, T, D] over key and value [B, kv_heads, S, D], giving [B, T, heads, D].

    `visible` [T, S] says which keys each query sees; None means causal, with T = S.
    """
    flash = query.is_cuda and query.dtype != torch.float32 and softcap is None
    if visible is None and not flash:
        return _attend_by_blocks(query, key, value, scaling, softcap)
    if visible is None:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2)
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    if softcap is None:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scaling).transpose(1, 2)
    scores = _capped(query @ key.mT * scaling, softcap)
    return (scores.masked_fill_(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def _attend_by_blocks(query: Tensor, key: Tensor, value: Tensor, scaling: float, softcap: float | None) -> Tensor:
    """Causal attention, a block of queries at a time over the keys so far, with each KV head's queries in one product.

    It skips the masked half and stays in cache, which on a CPU is up to three times as quick as torch's fused kernel.
    """
    batch, heads, length, size = query.shape
    kv_heads = key.shape[1]
    sharing = heads // kv_heads
    block = _QUERY_BLOCK * (8 if query.is_cuda else 1)
    # [B * kv_heads, T, sharing, D]: a block of positions is then a run of rows, which a product reads in place.
    query = query.unflatten(1, (kv_heads, sharing)).transpose(2, 3).flatten(0, 1).contiguous()
    key, value = (key * scaling).flatten(0, 1).contiguous(), value.flatten(0, 1).contiguous()  # [B * kv_heads, T, D]
    future = query.new_full((block, block), -torch.inf).triu_(1).repeat_interleave(sharing, 0)
    output = query.new_empty(batch, length, kv_heads, sharing, size)
    for start in range(0, length, block):
        rows = min(block, length - start)
        end = start + rows
        scores = _capped(query[:, start:end].flatten(1, 2).bmm(key[:, :end].mT), softcap)
        scores[..., start:].add_(future[: rows * sharing, :rows])
        mixed = scores.softmax(-1).bmm(value[:, :end])
        output[:, start:end] = mixed.view(batch, kv_heads, rows, sharing, size).transpose(1, 2)
    return output.flatten(2, 3)


def _capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)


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
    """Unpadded windows need no mask and no cache."""
    if kv_hook := getattr(module, "kv_hook", None):
        key, value = kv_hook(key, value)
    length = query.shape[2]
    visible = causal_band(length, sliding_window, query.device) if sliding_window and sliding_window < length else None
    return attend(query, key, value, scaling, visible, softcap), None


register_attention(WHOLE_WINDOWS, _attend_whole_windows)
