"""Folding smoothing factors into whatever produces a site's input, so that no runtime needs to know of them."""

import torch
from torch import Tensor

from djl_neo.model.architectures import Site
from djl_neo.model.config import ModelConfig

# Smoothed activations stay this far below the model type's largest number; service sees larger ones than calibration.
_HEADROOM = 16

# A shape for a site's channels in which those along the middle axis have one producer, and so one factor.
Sharing = tuple[int, int, int]


def sharing(site: Site, config: ModelConfig) -> Sharing:
    """Heads that share a KV head read the same V rows. Elsewhere each channel has a producer of its own."""
    return (config.kv_heads, -1, config.head_size) if site.kind == "value" else (1, 1, -1)


def within_range(factors: Tensor, input_maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Factors centred on one, and raised where a smoothed input could overflow `dtype`."""
    centred = (factors / factors.log().mean().exp()).clamp(2.0**-10, 2.0**14)
    return torch.maximum(centred, input_maximum * (_HEADROOM / torch.finfo(dtype).max))


def fold_into_norm(weight: Tensor, factors: Tensor, offset: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm's new weight in `dtype`, and the factors that this rounded weight really applies."""
    before = weight.float() + offset
    folded = (before / factors - offset).to(dtype)
    applied = before / (folded.float() + offset)
    # A weight that is zero, or that would round to zero or overflow, stays as it is.
    usable = applied.isfinite() & (applied > 0)
    return torch.where(usable, folded, weight.to(dtype)), torch.where(usable, applied, 1.0)


def row_divisors(factors: Tensor, shared: Sharing, rows: int) -> Tensor:
    """[rows]: what to divide a producing linear's rows by. Its last rows are the ones that the site reads."""
    own = factors.view(shared)[:, 0].flatten()
    return torch.cat([own.new_ones(rows - len(own)), own])
