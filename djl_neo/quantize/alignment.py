"""Coarse scales cannot move the grid of codes onto a weight. Smoothing factors can move the weight instead.

That matters because a few large weights, on loud channels, make much of a model's loss.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.catalog import Scales
from djl_neo.formats.numbers import GRIDS, SCALE_GRID, constant, power_of_two_above
from djl_neo.formats.scheme import Scheme
from djl_neo.model.layer_graph import Sharing
from djl_neo.quantize.scales import candidate_errors, candidate_scales, column_maximum
from djl_neo.quantize.smoothing import tie

_SHIFTS = tuple(2 ** (eighth / 8) for eighth in range(-4, 4))
_FINE_SHIFTS = tuple(2 ** (step / 24) for step in range(-12, 12))
_ROWS = 64  # that stand for a block


def align(blocks: Iterable[Tensor], sensitivity: Tensor, scheme: Scheme, shared: Sharing) -> Tensor:
    """Further factors for smoothed weights, which come in blocks [..., rows, K]. They span an octave at most."""
    if scheme.weight_format.scales is Scales.TWO_LEVEL:
        return _pin(column_maximum(blocks), scheme, shared)
    by_column = scheme.weight_format.has_range_to_spare
    shifts = constant(_FINE_SHIFTS if by_column else _SHIFTS, sensitivity.device)
    measure = _column_errors if by_column else _group_errors
    errors = sensitivity.new_zeros(len(shifts), *sensitivity.shape)
    for block in blocks:
        rows = _peaks(block) if by_column else _weightiest(block, sensitivity)
        for shift, total in zip(shifts, errors, strict=True):
            total += measure(rows * shift, sensitivity, scheme) / shift.square()
    return shifts[tie(errors, shared, torch.mean).argmin(0)]


def _pin(maximum: Tensor, scheme: Scheme, shared: Sharing) -> Tensor:
    """Makes each column's largest weight the top code under some FP8 scale. The tensor's own is a power of two."""
    cover = tie(maximum, shared, torch.amax).clamp(min=1e-15) / scheme.weight_format.highest
    mantissa = cover / power_of_two_above(cover)
    return SCALE_GRID.round_(mantissa.clone()) / mantissa


def _peaks(block: Tensor) -> Tensor:
    """The largest magnitudes of runs of rows. FP8's errors are relative, and the many small ones even out."""
    runs = F.pad(block.abs(), (0, 0, 0, -block.shape[-2] % _ROWS)).unflatten(-2, (_ROWS, -1))
    return runs.amax(-2)


def _weightiest(block: Tensor, sensitivity: Tensor) -> Tensor:
    rows = (block.square() @ sensitivity[..., None]).topk(min(_ROWS, block.shape[-2]), -2).indices
    return block.take_along_dim(rows, -2)


def _column_errors(rows: Tensor, sensitivity: Tensor, scheme: Scheme) -> Tensor:
    """FP8's grid repeats every octave, so its scale makes no difference, and each column can move by itself."""
    grid = GRIDS[scheme.weights]
    scale = power_of_two_above(rows.abs().amax((-2, -1), keepdim=True) / grid.highest)
    return grid.simulate(rows, scale).sub_(rows).square_().sum(-2) * sensitivity


def _group_errors(rows: Tensor, sensitivity: Tensor, scheme: Scheme) -> Tensor:
    """A group's columns move together, which keeps the balance that smoothing found among them."""
    groups = rows.unflatten(-1, (-1, scheme.group_size))
    scales, _ = candidate_scales(groups.amin(-1), groups.amax(-1), scheme, rows.dtype, None)
    errors = candidate_errors(groups, scales, None, sensitivity, GRIDS[scheme.weights])
    return errors.amin(0).square_().sum(-2).repeat_interleave(groups.shape[-1], -1)
