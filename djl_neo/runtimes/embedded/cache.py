"""Holds one sequence's KV cache, preallocated and attended to in buckets, as optimum-habana does."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from djl_neo.model.attention import DESCRIBES_MASKS, KVHook


class KVCache:
    """Room for `capacity` tokens.

    A decoding step attends over `span()` slots and masks those that are not filled:

    | bucket_size | bucket_internal | allocated | span                            |
    | 0 or -1     |                 | capacity  | capacity                        |
    | B           | true            | capacity  | filled, rounded up to a bucket  |
    | B           | false           | span      | filled, rounded up to a bucket  |
    """

    def __init__(
        self, capacity: int, bucket_size: int, bucket_internal: bool, rounding: Mapping[int, KVHook] | None = None
    ) -> None:
        self.capacity = capacity
        self.bucket_size = bucket_size if bucket_size > 0 else capacity
        self.grows = bucket_size > 0 and not bucket_internal
        self.length = 0  # before the tokens that are passing through the layers
        self.layers: dict[int, list[Tensor]] = {}  # K and V, each [B, kv_heads, slots, D]
        self._rounding = rounding or {}

    def allocate(self, layer: int, like: list[Tensor]) -> None:
        slots = 0 if self.grows else self.capacity
        self.layers[layer] = [states.new_zeros(*states.shape[:2], slots, states.shape[3]) for states in like]

    def span(self, new_tokens: int) -> int:
        """A prompt attends only to itself. So does a step where transformers cannot say which slots to mask."""
        filled = self.length + new_tokens
        if filled > self.capacity:
            raise ValueError(f"{filled} tokens do not fit a KV cache of {self.capacity}")
        return self._whole_buckets(filled) if new_tokens == 1 and DESCRIBES_MASKS else filled

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores [B, kv_heads, T, D] after what is there, and returns the slots to attend over."""
        if layer in self._rounding:
            key, value = self._rounding[layer](key, value)
        if layer not in self.layers:
            self.allocate(layer, [key, value])
        held, count = self.layers[layer], key.shape[2]
        span = self.span(count)
        for part, states in enumerate((key, value)):
            if span > held[part].shape[2]:
                held[part] = F.pad(held[part], (0, 0, 0, self._whole_buckets(span) - held[part].shape[2]))
            held[part][:, :, self.length : self.length + count] = states
        return held[0][:, :, :span], held[1][:, :, :span]

    def clear(self) -> None:
        # A masked slot still gets a weight of zero, and zero times an infinity left by an earlier request is NaN.
        for layer, held in self.layers.items():
            if self.grows:
                self.allocate(layer, held)
            for states in held:
                states[:, :, : self._whole_buckets(self.length + 1)].zero_()
        self.length = 0

    def _whole_buckets(self, slots: int) -> int:
        return min(-(-slots // self.bucket_size) * self.bucket_size, self.capacity)


class CacheView(DynamicCache):
    """A KVCache as transformers' layers use one. States of other kinds, such as linear attention's, stay its own."""

    def __init__(self, kv: KVCache, config: Any) -> None:
        super().__init__(**{"config": config} if "config" in inspect.signature(DynamicCache).parameters else {})
        self.kv = kv
        self._ends: dict[int, int] = {}  # by layer: the length once it has stored its latest tokens

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._ends[layer_idx] = self.kv.length + key.shape[2]
        return self.kv.update(layer_idx, key, value)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._ends.get(layer_idx, self.kv.length)

    def get_mask_sizes(self, queries: int | Tensor, layer_idx: int = 0) -> tuple[int, int]:
        return self.kv.span(len(queries) if isinstance(queries, torch.Tensor) else queries), 0
