"""Implements attention for transformers' layers, with no T x T mask for text, and with a hook on K and V after RoPE."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from djl_neo.errors import NeoError
from djl_neo.host.compute import reusable_size

BANDED, EAGER = "djl_neo_banded", "eager"
# Before 4.53 a model built its own mask. We have it build none, and take its sliding window from its arguments.
DESCRIBES_MASKS = importlib.util.find_spec("transformers.masking_utils") is not None
_QUERY_BLOCK = 64

KVHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def use_attention(model: nn.Module, implementation: str) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PretrainedConfig):
            config._attn_implementation = implementation
        if hasattr(module, "_update_causal_mask"):
            vars(module).pop("_update_causal_mask", None)
            if implementation == BANDED:
                vars(module)["_update_causal_mask"] = lambda *_, **__: None


def use_own_attention(model: Any, paths: Sequence[str]) -> None:
    """Gives transformers' attention back to those modules. A vision tower's is not causal, as ours is."""
    inside, configs, shared = tuple(f"{path}." for path in paths), {}, set()
    for name, module in model.named_modules():
        if isinstance(config := getattr(module, "config", None), PretrainedConfig):
            configs[id(config)] = config
            if not f"{name}.".startswith(inside):
                shared.add(id(config))
    for key in configs.keys() - shared:
        configs[key]._attn_implementation = "sdpa" if model._supports_sdpa else EAGER


def set_kv_hook(attention: nn.Module, hook: KVHook | None) -> None:
    """Lets `hook` observe or replace the K and V, each [B, kv_heads, S, D], that an attention module attends over."""
    vars(attention)["kv_hook"] = hook


def set_query_hook(attention: nn.Module, hook: Callable[[Tensor], Tensor]) -> None:
    """Lets `hook` replace the queries [B, heads, T, D], after RoPE and before they are scaled."""
    vars(attention)["query_hook"] = hook


@dataclass
class Band:
    """A causal, sliding or chunked mask: each query sees one run of keys, which ends at its own."""

    allows: Callable[[Tensor, Tensor], Tensor]  # by the indices of queries and of keys
    queries: int
    offset: int  # the index of the first query's own key
    device: torch.device
    _first_keys: list[int] | None = field(default=None, init=False)
    _bias: Tensor | None = field(default=None, init=False)

    @cached_property
    def looks_ahead(self) -> bool:
        """Whether it is no such band, since some query sees the key after its own, as within an image of Gemma 3."""
        queries = torch.arange(self.queries - 1, device=self.device)
        return self.queries > 1 and bool(self.allows(queries, queries + self.offset + 1).any())

    def first_keys(self) -> list[int]:
        """The first key that each query sees, by bisection."""
        if self._first_keys is None:
            queries = torch.arange(self.queries, device=self.device)
            low, high = torch.zeros_like(queries), queries + self.offset
            if not self.allows(queries, low).all():
                while (low < high).any():
                    middle = (low + high) // 2
                    seen = self.allows(queries, middle)
                    low, high = torch.where(seen, low, middle + 1), torch.where(seen, middle, high)
            keys, ends = torch.arange(self.offset + self.queries, device=self.device), queries[[0, -1], None]
            if not (self.allows(ends, keys) == ((keys >= low[ends]) & (keys <= ends + self.offset))).all():
                raise NeoError("This model's attention mask is not causal, sliding or chunked.")
            self._first_keys = low.tolist()
        return self._first_keys

    def bias(self, key: Tensor) -> Tensor:
        """[1, S], for a single query: zero for the keys that it sees, and minus infinity elsewhere. Layers share it."""
        if self._bias is None:
            keys = torch.arange(key.shape[2], device=self.device)[None]
            seen = self.allows(keys[:, :1], keys.clamp(max=self.offset)) & (keys <= self.offset)
            self._bias = torch.where(seen, 0.0, -torch.inf).to(key)
        return self._bias


def _describe_mask(mask_function: Callable[..., Tensor], kv_offset: int = 0, **given: Any) -> Band:
    """Returns a `Band` where transformers would build a mask. Nothing is padded, so all sequences share it."""
    if (positions := given.get("cache_position")) is not None:
        given |= {"q_length": len(positions), "q_offset": positions[0], "device": positions.device}
    first, zero = int(given["q_offset"]), torch.zeros((), dtype=torch.int64, device=given["device"])

    def allows(queries: Tensor, keys: Tensor) -> Tensor:
        return mask_function(zero, zero, queries + first, keys + kv_offset)

    return Band(allows, given["q_length"], first - kv_offset, zero.device)


def _sliding_band(queries: int, keys: int, window: int | None) -> Band:
    offset, reach = keys - queries, window or keys

    def allows(query: Tensor, key: Tensor) -> Tensor:
        return (key <= query + offset) & (key > query + offset - reach)

    return Band(allows, queries, offset, torch.device("cpu"))


def banded_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Band | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Query [B, heads, T, D] over key and value [B, kv_heads, S, D], giving [B, T, heads, D].

    `s_aux` [heads] are the scores of sinks: keys that every query sees, and whose value is zero.
    """
    for name, given in others.items():
        if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
            raise NeoError(f"This model's attention takes {name}.")
    if kv_hook := vars(module).get("kv_hook"):
        key, value = kv_hook(key, value)
    if query_hook := vars(module).get("query_hook"):
        query = query_hook(query)
    batch, heads, length, size = query.shape
    band = _sliding_band(length, key.shape[2], sliding_window) if attention_mask is None else attention_mask
    scaling = size**-0.5 if scaling is None else scaling
    fusable = softcap is None and s_aux is None and value.shape[3] == size
    if fusable and length == 1:
        # The heads that share a KV head pass as the rows of one query, so the cache is read once and never copied.
        grouped = query.reshape(batch, key.shape[1], -1, size)
        output = F.scaled_dot_product_attention(grouped, key, value, band.bias(key), scale=scaling)
        return output.reshape(batch, 1, heads, size), None
    if band.looks_ahead:
        if not fusable:
            raise NeoError("This model's attention looks ahead, and also has sinks or a soft cap.")
        queries, keys = (torch.arange(count, device=band.device) for count in (length, key.shape[2]))
        mask = band.allows(queries[:, None], keys).to(query.device)
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None
    flash = fusable and query.is_cuda and query.dtype != torch.float32
    if flash and length == key.shape[2] and not band.first_keys()[-1]:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None
    return _attend_by_blocks(query, key * scaling, value, band, softcap, s_aux), None


def _attend_by_blocks(
    query: Tensor, key: Tensor, value: Tensor, band: Band, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """A block of queries at a time over the keys that it sees, with each KV head's queries in one product.

    It skips what is masked and stays in cache, which on a CPU is up to three times as quick as torch's fused kernel.
    """
    (batch, heads, length, _), (_, kv_heads, keys, size) = query.shape, value.shape
    sharing, first_keys = heads // kv_heads, band.first_keys()
    block = min(length, _QUERY_BLOCK * (8 if query.is_cuda else 1))
    # [B * kv_heads, T, sharing, D]: a block of positions is then a run of rows, which a product reads in place.
    query = query.unflatten(1, (kv_heads, sharing)).transpose(2, 3).flatten(0, 1).contiguous()
    key, value = key.flatten(0, 1).contiguous(), value.flatten(0, 1).contiguous()  # [B * kv_heads, S, D]
    future = query.new_full((block, block), -torch.inf).triu_(1).repeat_interleave(sharing, 0)
    output = query.new_empty(batch, length, kv_heads, sharing, size)
    for start in range(0, length, block):
        rows = min(block, length - start)
        low, own = first_keys[start], band.offset + start
        high = min(keys, low + reusable_size(own + rows - low, step=_QUERY_BLOCK))
        scores = query[:, start : start + rows].flatten(1, 2).bmm(key[:, low:high].mT)  # [.., rows * sharing, keys]
        if softcap is not None:
            scores = scores.div_(softcap).tanh_() * softcap  # a copy, since a backward pass needs the tanh
        scores[..., own - low : own - low + rows].add_(future[: rows * sharing, :rows])
        if high > own + rows:
            scores[..., own - low + rows :] = -torch.inf
        if behind := first_keys[start + rows - 1] - low:
            firsts = torch.tensor(first_keys[start : start + rows], device=query.device).repeat_interleave(sharing)
            passed = torch.arange(low, low + behind, device=query.device) < firsts[:, None]
            scores[..., :behind].masked_fill_(passed, -torch.inf)
        mixed = scores.softmax(-1).bmm(value[:, low:high]).view(batch, kv_heads, rows, sharing, size)
        if sinks is not None:  # a sink takes its share of the softmax, and adds no value
            totals = scores.float().logsumexp(-1).view(batch, kv_heads, rows, sharing)
            mixed = mixed * (totals - sinks.view(kv_heads, 1, sharing)).sigmoid_()[..., None]
        output[:, start : start + rows] = mixed.transpose(1, 2)
    return output.flatten(2, 3)


ALL_ATTENTION_FUNCTIONS.register(BANDED, banded_attention)
if DESCRIBES_MASKS:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    ALL_MASK_ATTENTION_FUNCTIONS.register(BANDED, _describe_mask)
