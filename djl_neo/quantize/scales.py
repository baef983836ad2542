"""Choosing scales: how much to clip, and where the grid of codes should fall."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.catalog import FP8, Scales
from djl_neo.formats.numbers import (
    GRIDS,
    Grid,
    constant,
    covering_scale,
    covering_tensor_scale,
    power_of_two_above,
    storable_scale,
    two_level_scale,
)
from djl_neo.formats.scheme import Scheme

# Candidates, as multiples of the scale that just covers the values.
_INTEGER_RATIOS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.78, 0.72)
# FP4's codes are 2 apart at the top and 1 below 4, so a scale that leaves the top code unused can be the finer one.
# These are FP8 numbers, counted from the one nearest to that scale. Eight make an octave.
_TWO_LEVEL_PLACES = tuple(range(-1, 7))
_EXPONENT_RATIOS = (1.0, 0.5)
# Thorough rounding tries each one out. Neighbours then differ by luck too, so more of them are worth having.
_MANY_INTEGER_RATIOS = tuple(1.05 * 0.98**number for number in range(16))
_MANY_TWO_LEVEL_PLACES = tuple(range(-2, 8))
# FP8's grid repeats every octave, and has range to spare: a larger scale clips nothing and shifts the grid.
_FP8_RATIOS = tuple(2 ** (sixteenth / 16) for sixteenth in range(16))
_FP8_PLACE = 1 << 20  # its last mantissa bit, within a float32
_FP8_SMALLEST = 2.0**-9
_MOST_HEADROOM = 4
_ELEMENTS_IN_CACHE = 1 << 17


def weight_scale(
    weight: Tensor, sensitivity: Tensor, scheme: Scheme, dtype: torch.dtype, tensor_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The scales [..., N, groups] of weight [..., N, K], by channel or by group, and its zero points if it has any.

    `sensitivity` [..., K] weighs squared errors.
    """
    grid = GRIDS[scheme.weights]
    if scheme.granularity != "group":
        return covering_scale(weight.abs().amax(-1, keepdim=True), grid, dtype), None
    groups = weight.unflatten(-1, (-1, scheme.group_size))  # [..., N, groups, G]
    candidates, zeros = candidate_scales(groups.amin(-1), groups.amax(-1), scheme, dtype, tensor_scale)
    best = candidate_errors(groups, candidates, zeros, sensitivity, grid).min(0, keepdim=True).indices
    scale = candidates.gather(0, best)[0]
    if scheme.holds_scales_by_row:  # rounding them now lets the codes make up for it
        scale = storable_scale(two_level_scale(scale, scale.amax(-1, keepdim=True) / FP8.highest), dtype)
    return scale, None if zeros is None else zeros.gather(0, best)[0]


def candidate_errors(groups: Tensor, scales: Tensor, zeros: Tensor | None, sensitivity: Tensor, grid: Grid) -> Tensor:
    """[candidates, ..., N, groups]: the size of nearest rounding's error in each of groups [..., N, groups, G]."""
    errors, root = torch.empty_like(scales), sensitivity.sqrt().unflatten(-1, (1, *groups.shape[-2:]))
    rows = groups.shape[-3]
    at_once = rows if groups.is_cuda else max(1, _ELEMENTS_IN_CACHE * rows // groups.numel())
    for start in range(0, rows, at_once):
        now = slice(start, start + at_once)
        for number, scale in enumerate(scales[..., now, :, None]):
            scaled = groups[..., now, :, :] / scale
            if zeros is not None:
                scaled += zeros[number, ..., now, :, None]
            missed = grid.round_(scaled.clone()).sub_(scaled)
            torch.linalg.vector_norm(missed.mul_(root), dim=-1, out=errors[number, ..., now, :])
    return errors.mul_(scales)


def candidate_scales(
    least: Tensor, most: Tensor, scheme: Scheme, dtype: torch.dtype, tensor_scale: Tensor | None, many: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points [candidates, ..., N, groups], for groups of values from `least` to `most`."""
    own, integer_ratios = scheme.weight_format, _MANY_INTEGER_RATIOS if many else _INTEGER_RATIOS

    def times(scale: Tensor, ratios: tuple[float, ...]) -> Tensor:
        return scale * _candidates(ratios, scale)

    if scheme.zero_point:
        least, most = least.clamp(max=0), most.clamp(min=0)
        scales = storable_scale(times((most - least) / (own.highest - own.lowest), integer_ratios), dtype)
        return scales, GRIDS[own.name].round_((own.highest + own.lowest - (most + least) / scales) / 2)
    cover = torch.maximum(most / own.highest, least / own.lowest)
    if tensor_scale is not None:
        places = _candidates(_MANY_TWO_LEVEL_PLACES if many else _TWO_LEVEL_PLACES, cover).int()
        tensor_scale = tensor_scale[..., None]
        neighbours = two_level_scale(cover, tensor_scale).view(torch.int32) + places * _FP8_PLACE
        return two_level_scale(neighbours.view(torch.float32), tensor_scale), None
    if own.scales is Scales.EXPONENTS:
        return times(power_of_two_above(cover), _EXPONENT_RATIOS), None
    return storable_scale(times(cover, integer_ratios), dtype), None


def _candidates(values: tuple[float, ...], beside: Tensor) -> Tensor:
    """Along an axis of their own, before all of `beside`'s."""
    return constant(values, beside.device).view(-1, *[1] * beside.dim())


def column_maximum(blocks: Iterable[Tensor]) -> Tensor:
    """[..., K]: the largest magnitudes in blocks [..., rows, K]."""
    return torch.stack([block.abs().amax(-2) for block in blocks]).amax(0)


def weight_tensor_scale(maximum: Tensor, grid: Grid) -> Tensor:
    """The upper of two levels [..., 1], which leaves room for every candidate of the group with the largest weight."""
    return covering_tensor_scale(maximum[..., None] * 2 ** (max(_TWO_LEVEL_PLACES) / 8), grid)


def block_scale(rows: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """The scales [..., blocks] of one row of blocks. Blackwell's kernels would round any but a power of two again."""
    size = scheme.group_size or rows.shape[-1]
    maxima = F.pad(rows.abs().amax(-2), (0, -rows.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1)
    return storable_scale(power_of_two_above(maxima / scheme.weight_format.highest), dtype)


def input_scale(maximum: Tensor, sample: Tensor, columns: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """The static scale [..., 1] of inputs like `sample` [..., rows, K]. `columns` weighs each channel's error."""
    if grid.format.scales is Scales.TWO_LEVEL:
        return _input_tensor_scale(maximum.amax(-1, keepdim=True), sample, grid)
    cover = covering_scale(maximum.amax(-1, keepdim=True), grid, dtype)
    if grid.format.is_integer or not sample.numel():
        return cover
    # Only channels that are large and steady can gain from where the grid falls. The others can only lose, beside a
    # massive activation, by sinking into the subnormal range, whose even spacing adds the same noise to each.
    loudest = (sample.square().sum(-2) * columns).topk(min(16, columns.shape[-1])).indices
    sample = sample.take_along_dim(loudest[..., None, :], -1)
    candidates = storable_scale(cover * _candidates(_FP8_RATIOS, cover), dtype)
    missed = grid.simulate(sample, candidates[..., None]).sub_(sample)
    errors = (missed.square_().mean(-2) * columns.gather(-1, loudest)).sum(-1, keepdim=True)
    underflow = (candidates * _FP8_SMALLEST).square() / 12 * columns.sum(-1, keepdim=True)
    return candidates.gather(0, (errors + underflow).argmin(0, keepdim=True))[0]


def _input_tensor_scale(maximum: Tensor, sample: Tensor, grid: Grid) -> Tensor:
    """Service sees larger inputs than calibration did. They get what room the smallest groups' scales can spare."""
    cover = covering_tensor_scale(maximum, grid)
    if not sample.numel():
        return cover
    peaks = sample.abs().unflatten(-1, (-1, grid.format.group_size)).amax(-1).flatten(-2)
    small = peaks.kthvalue(1 + peaks.shape[-1] // 100, keepdim=True).values
    spare = small / (grid.highest * FP8.least_normal * cover)
    return cover * (power_of_two_above(spare) / 2).clamp(1, _MOST_HEADROOM)
