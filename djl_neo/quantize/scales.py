"""Choosing scales: how much to clip, and where the grid of codes should fall."""

import torch
from torch import Tensor

from djl_neo.formats.numbers import FORMATS, Format, covering_scale, storable_scale
from djl_neo.formats.scheme import Scheme

# Candidates, as multiples of the scale that just covers the values.
_INT4_RATIOS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.78, 0.72)
# FP8's grid repeats every octave, and has range to spare: a larger scale clips nothing and shifts the grid.
_FP8_RATIOS = tuple(2 ** (sixteenth / 16) for sixteenth in range(16))
_FP8_SMALLEST = 2.0**-9
_ELEMENTS_IN_CACHE = 1 << 17


def weight_scale(weight: Tensor, sensitivity: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """The scales [N, groups] of weight [N, K], by channel or by group. `sensitivity` [K] weighs squared errors."""
    number_format = FORMATS[scheme.weights]
    if scheme.granularity != "group":
        return covering_scale(weight.abs().amax(1, keepdim=True), number_format, dtype)
    rows = len(weight) if weight.is_cuda else max(1, _ELEMENTS_IN_CACHE // weight.shape[1])
    groups = weight.unflatten(1, (-1, scheme.group_size))  # [N, groups, G]
    cover = torch.maximum(groups.amax(2) / number_format.highest, groups.amin(2) / number_format.lowest)
    candidates = storable_scale(cover * cover.new_tensor(_INT4_RATIOS)[:, None, None], dtype)  # [ratios, N, groups]
    errors = torch.empty_like(candidates)
    root = sensitivity.sqrt().view(-1, groups.shape[2])
    for start in range(0, len(weight), rows):
        block = groups[start : start + rows]
        for scale, error in zip(candidates[:, start : start + rows], errors[:, start : start + rows], strict=True):
            scaled = block / scale[..., None]
            missed = scaled.clamp(number_format.lowest, number_format.highest).round_().sub_(scaled)
            torch.linalg.vector_norm(missed.mul_(root), dim=2, out=error)
    return candidates.gather(0, errors.mul_(candidates).min(0, keepdim=True).indices)[0]


def input_scale(maximum: Tensor, sample: Tensor, columns: Tensor, number_format: Format, dtype: torch.dtype) -> Tensor:
    """The static scale [1] of inputs like `sample` [rows, K]. `columns` [K] weighs each channel's squared error."""
    cover = covering_scale(maximum.max().reshape(1), number_format, dtype)
    if number_format.is_integer or not len(sample):
        return cover
    # Only channels that are large and steady can gain from where the grid falls. The others can only lose, beside a
    # massive activation, by sinking into the subnormal range, whose even spacing adds the same noise to each.
    loudest = (sample.square().sum(0) * columns).topk(min(16, len(columns))).indices
    sample = sample[:, loudest]
    candidates = storable_scale(cover * cover.new_tensor(_FP8_RATIOS), dtype)
    missed = number_format.simulate(sample, candidates[:, None, None]).sub_(sample)
    underflow = (candidates * _FP8_SMALLEST).square() / 12 * columns.sum()
    return candidates[(missed.square_().mean(1) @ columns[loudest] + underflow).argmin(0, keepdim=True)]
