"""Small operations on floating-point numbers, which the formats share."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

EXPONENT_BITS = 0x7F800000  # of a float32
_LEAST_SCALE = 2.0**-60  # keeps squares and reciprocals finite


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to a GPU waits for all of its queued work."""
    return torch.tensor(values, device=device)


def codes_to_float(codes: Tensor) -> Tensor:
    """Codes as a new float32 tensor."""
    if codes.dtype != torch.float8_e4m3fn or codes.is_cuda:
        return codes.to(torch.float32, copy=True)
    # Moved into float16's bit positions, an E4M3 number reads as itself / 2^8. That conversion is vectorized.
    bits = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def storable_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 scale that `dtype` holds exactly and that is not zero, since loaders keep scales in that type."""
    limits = torch.finfo(dtype)
    return scale.clamp(max(limits.smallest_normal * limits.eps, _LEAST_SCALE), limits.max).to(dtype).float()


def power_of_two_above(scale: Tensor) -> Tensor:
    """The least power of two that is no smaller, and not zero."""
    bits = scale.float().clamp(min=_LEAST_SCALE).view(torch.int32)
    return ((bits + 0x007FFFFF) & EXPONENT_BITS).view(torch.float32)


def column_maximum(blocks: Iterable[Tensor]) -> Tensor:
    """[..., K]: the largest magnitudes in blocks [..., rows, K]."""
    return torch.stack([block.abs().amax(-2) for block in blocks]).amax(0)
