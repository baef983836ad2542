"""Folding smoothing factors into whatever produces a site's input, so that no runtime needs to know of them."""

import torch
from torch import Tensor

from djl_neo.model.layer_graph import Fold

# Smoothed activations stay this far below the model type's largest number; service sees larger ones than calibration.
_HEADROOM = 16


def within_range(factors: Tensor, input_maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Factors centred on one, and raised where a smoothed input could overflow `dtype`."""
    centred = (factors / factors.log().mean(-1, keepdim=True).exp()).clamp(2.0**-10, 2.0**14)
    return torch.maximum(centred, input_maximum * (_HEADROOM / torch.finfo(dtype).max))


def fold_into_norm(weight: Tensor, factors: Tensor, fold: Fold, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm's new weight in `dtype`, and the factors [K] that this rounded weight really applies."""
    assert fold.norm_offset is not None
    before = weight.float() + fold.norm_offset
    folded = (before / own_factors(factors, fold) - fold.norm_offset).to(dtype)
    applied = before / (folded.float() + fold.norm_offset)
    # A weight that is zero, or that would round to zero or overflow, stays as it is.
    usable = applied.isfinite() & (applied > 0)
    applied = torch.where(usable, applied, 1.0).repeat(len(factors) // len(weight))
    return torch.where(usable, folded, weight.to(dtype)), applied


def row_divisors(factors: Tensor, fold: Fold, rows: int) -> Tensor:
    """[..., rows]: what to divide a producing linear's rows by."""
    own, divisors = own_factors(factors, fold), factors.new_ones(*factors.shape[:-1], rows)
    divisors[..., fold.first_row : fold.first_row + own.shape[-1]] = own
    return divisors


def own_factors(factors: Tensor, fold: Fold) -> Tensor:
    """One for each of the producer's channels, from one for each of the site's."""
    return factors.unflatten(-1, fold.sharing)[..., 0, :].flatten(-2)
