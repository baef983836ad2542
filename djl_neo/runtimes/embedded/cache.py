"""One sequence's keys and values, allocated ahead and attended to in buckets, as optimum-habana does."""

import torch
from torch import Tensor

from djl_neo.model.config import ModelConfig


class KVCache:
    """Room for `capacity` tokens.

    A decoding step attends over `span()` slots and masks those that are not filled:

    | bucket_size | bucket_internal | allocated | span                            |
    | 0 or -1     |                 | capacity  | capacity                        |
    | B           | true            | capacity  | filled, rounded up to a bucket  |
    | B           | false           | span      | filled, rounded up to a bucket  |
    """

    def __init__(
        self,
        config: ModelConfig,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        bucket_size: int,
        bucket_internal: bool,
    ) -> None:
        self.capacity = capacity
        self.bucket_size = bucket_size if bucket_size > 0 else capacity
        self.grows = bucket_size > 0 and not bucket_internal
        self.length = 0
        shape = (1, config.kv_heads, 0 if self.grows else capacity, config.head_size)
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(config.layers)]
        self.values = [torch.zeros_like(keys) for keys in self.keys]

    def span(self) -> int:
        return min(-(-self.length // self.bucket_size) * self.bucket_size, self.capacity)

    def extend(self, count: int) -> range:
        """Takes the next `count` slots."""
        if self.length + count > self.capacity:
            raise ValueError(f"{self.length + count} tokens do not fit a KV cache of {self.capacity}")
        self.length += count
        if self.grows and self.span() > self.keys[0].shape[2]:
            self._resize(self.span())
        return range(self.length - count, self.length)

    def clear(self) -> None:
        # A masked slot still gets a weight of zero, and zero times an infinity left by an earlier request is NaN.
        for tensor in (*self.keys, *self.values):
            tensor[:, :, : self.length].zero_()
        self.length = 0
        if self.grows:
            self._resize(0)

    def update(self, layer: int, positions: Tensor, key: Tensor, value: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """Stores [1, KV, T, D] at `positions` [T], and returns the first `span` slots."""
        keys = self.keys[layer].index_copy_(2, positions, key)
        values = self.values[layer].index_copy_(2, positions, value)
        return keys.narrow(2, 0, span), values.narrow(2, 0, span)

    def _resize(self, slots: int) -> None:
        for tensors in (self.keys, self.values):
            for layer, tensor in enumerate(tensors):  # one at a time, so the cache is never held twice
                tensors[layer] = torch.nn.functional.pad(tensor, (0, 0, 0, slots - tensor.shape[2]))


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * config.head_size * dtype.itemsize
