"""The number formats of a linear's weights, its inputs and the KV cache. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

ByteFormat = Literal["fp8", "int8"]


@dataclass(frozen=True)
class Scheme:
    """All formats are symmetric. A weight [N, K] has scales [1, 1] by tensor, [N, 1] by channel, [N, K/G] by group."""

    weights: Literal["fp8", "int8", "int4"]
    granularity: Literal["tensor", "channel", "group"]
    group_size: int | None = None
    activations: ByteFormat | None = None
    per_token: bool = False  # activations are scaled as they come, token by token, instead of by one stored scale
    kv_cache: ByteFormat | None = None

    @property
    def is_4_bit(self) -> bool:
        return self.weights == "int4"

    @property
    def static_activations(self) -> bool:
        return self.activations is not None and not self.per_token
