"""Each format's arithmetic: rounding to its grid of codes, and choosing the scales of weights and activations.

`Grid` is all that integers need, and the floating-point formats override what differs. Throughout, `sensitivity`
[..., K] is the cost of a squared error in each column of a weight.
"""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.catalog import FP8, INT4, INT8, MXFP4, MXFP8, NVFP4, Format
from djl_neo.formats.numbers import EXPONENT_BITS, column_maximum, constant, power_of_two_above, storable_scale
from djl_neo.formats.scheme import Scheme

# Gives channels that must share a smoothing factor the `torch.amax` or `torch.mean` of their values [..., K].
Tie = Callable[[Tensor, Callable[..., Tensor]], Tensor]

_ELEMENTS_IN_CACHE = 1 << 17
_ALIGNED_ROWS = 64  # of each block of weights, on which shifts are tried


class Grid:
    # Candidate scales, as multiples of the one that clips nothing. With `many`, each is tried in the solve itself,
    # where neighbours also differ by luck, so a few more are worth having.
    _RATIOS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.78, 0.72)
    _MANY_RATIOS = tuple(1.03 * 0.972**number for number in range(10))

    def __init__(self, own: Format) -> None:
        self.format, self.lowest, self.highest = own, own.lowest, own.highest
        self.storage = torch.int8 if own.is_integer else torch.float8_e4m3fn  # of unpacked codes: FP8 holds all of FP4

    def round_(self, values: Tensor) -> Tensor:
        """Rounds float32 values, already divided by their scale, to the nearest code: in place, and still float32."""
        values.clamp_(self.lowest, self.highest)
        if self.format.mantissa_bits is None:
            return values.round_()
        if values.is_cuda and not self.format.is_packed:
            return values.copy_(values.to(self.storage))
        # A CPU converts to FP8 one number at a time, and nothing converts to FP4. Adding and subtracting a large
        # multiple of a value's power of two makes float32 itself drop the mantissa bits that the format lacks.
        power = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_(min=self.format.least_normal)
        large = 1.5 * 2 ** (23 - self.format.mantissa_bits)
        return values.add_(power, alpha=large).sub_(power, alpha=large)

    def round_around_(self, values: Tensor, zero: Tensor | None) -> Tensor:
        """As `round_`, with a zero point. The result has that subtracted again."""
        return self.round_(values) if zero is None else self.round_(values.add_(zero)).sub_(zero)

    def fake_quantize(self, values: Tensor, scale: Tensor) -> Tensor:
        """Quantizes and dequantizes, in float32."""
        return self.round_(values.float() / scale).mul_(scale)

    def covering_scale(self, maximum: Tensor, dtype: torch.dtype) -> Tensor:
        """The least scale that `dtype` holds and under which nothing up to `maximum` is clipped."""
        exact = maximum.float() / self.highest
        scale = storable_scale(exact, dtype)
        above = torch.nextafter(scale.to(dtype), scale.new_full((), torch.finfo(dtype).max, dtype=dtype)).float()
        return torch.where(scale < exact, above, scale)

    def global_scale(self, blocks: Iterable[Tensor]) -> Tensor | None:
        """[..., 1] for a weight that comes in blocks [..., rows, K], if the format has a scale above its groups'."""
        return None

    def weight_scale(
        self,
        weight: Tensor,
        sensitivity: Tensor,
        scheme: Scheme,
        dtype: torch.dtype,
        global_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The scales [..., N, groups] of weight [..., N, K], by channel or by group, and any zero points.

        A group gets the candidate with the least error under round-to-nearest.
        """
        if scheme.granularity != "group":
            return self.covering_scale(weight.abs().amax(-1, keepdim=True), dtype), None
        groups = weight.unflatten(-1, (-1, scheme.group_size))  # [..., N, groups, G]
        candidates, zeros = self.candidate_scales(groups.amin(-1), groups.amax(-1), scheme, dtype, global_scale)
        best = self._errors(groups, candidates, zeros, sensitivity).min(0, keepdim=True).indices
        scale = candidates.gather(0, best)[0]
        if scheme.holds_scales_by_row:  # the kernel will round them, and doing so now lets the codes make up for it
            scale = storable_scale(fp8_scale(scale, scale.amax(-1, keepdim=True) / FP8.highest), dtype)
        return scale, None if zeros is None else zeros.gather(0, best)[0]

    def candidate_scales(
        self,
        least: Tensor,
        most: Tensor,
        scheme: Scheme,
        dtype: torch.dtype,
        global_scale: Tensor | None = None,
        many: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Scales and zero points [candidates, ..., N, groups], for groups of values from `least` to `most`."""
        if not scheme.zero_point:
            cover = torch.maximum(most / self.highest, least / self.lowest)
            return self._scales_near(cover, dtype, global_scale, many), None
        least, most = least.clamp(max=0), most.clamp(min=0)
        scales = self._scales_near((most - least) / (self.highest - self.lowest), dtype, global_scale, many)
        return scales, self.round_((self.highest + self.lowest - (most + least) / scales) / 2)

    def block_scale(self, rows: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        """The scales [..., blocks] of a row of blocks: powers of two, since Blackwell would round any other again."""
        maxima = F.pad(rows.abs().amax(-2), (0, -rows.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1)
        return storable_scale(power_of_two_above(maxima / self.highest), dtype)

    def input_scale(self, maximum: Tensor, sample: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        """The static scale [..., 1] of inputs like `sample` [..., rows, K]. `columns` weighs each channel's error."""
        return self.covering_scale(maximum.amax(-1, keepdim=True), dtype)

    def dynamic_scale(self, cover: Tensor, input_scale: Tensor | None) -> Tensor:
        """The scale that a kernel takes for activations at run time, where `cover` would just avoid clipping."""
        return cover

    def align(self, blocks: Iterable[Tensor], sensitivity: Tensor, scheme: Scheme, tie: Tie) -> Tensor:
        """Further smoothing factors [..., K], within an octave, for a weight that comes in blocks [..., rows, K].

        A few large weights on large channels cause much of a model's loss. A fine scale moves the grid of codes onto
        them. A coarse one cannot, so these factors move the weights onto the grid.
        """
        return torch.ones_like(sensitivity)

    def _scales_near(self, cover: Tensor, dtype: torch.dtype, global_scale: Tensor | None, many: bool) -> Tensor:
        return storable_scale(cover * _leading(self._MANY_RATIOS if many else self._RATIOS, cover), dtype)

    def _errors(self, groups: Tensor, scales: Tensor, zeros: Tensor | None, sensitivity: Tensor) -> Tensor:
        """[candidates, ..., N, groups]: the weighted norm of the rounding error in groups [..., N, groups, G]."""
        errors, root = torch.empty_like(scales), sensitivity.sqrt().unflatten(-1, (1, *groups.shape[-2:]))
        rows = groups.shape[-3]
        at_once = rows if groups.is_cuda else max(1, _ELEMENTS_IN_CACHE * rows // groups.numel())
        for start in range(0, rows, at_once):
            now = slice(start, start + at_once)
            for number, scale in enumerate(scales[..., now, :, None]):
                scaled = groups[..., now, :, :] / scale
                if zeros is not None:
                    scaled += zeros[number, ..., now, :, None]
                missed = self.round_(scaled.clone()).sub_(scaled)
                torch.linalg.vector_norm(missed.mul_(root), dim=-1, out=errors[number, ..., now, :])
        return errors.mul_(scales)


class Fp8Grid(Grid):
    """E4M3. Its grid repeats every octave, so a larger scale clips nothing and only shifts where the codes fall."""

    _SHIFTS = tuple(2 ** (step / 24) for step in range(-12, 12))
    _INPUT_RATIOS = tuple(2 ** (sixteenth / 16) for sixteenth in range(16))
    SMALLEST = 2.0**-9

    def input_scale(self, maximum: Tensor, sample: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        cover = super().input_scale(maximum, sample, columns, dtype)
        if not sample.numel():
            return cover
        # Only large and steady channels can gain from a shift. The others can only lose, when a massive activation
        # pushes them into the subnormal range, whose even spacing adds the same noise to each.
        largest = (sample.square().sum(-2) * columns).topk(min(16, columns.shape[-1])).indices
        sample = sample.take_along_dim(largest[..., None, :], -1)
        candidates = storable_scale(cover * _leading(self._INPUT_RATIOS, cover), dtype)
        missed = self.fake_quantize(sample, candidates[..., None]).sub_(sample)
        errors = (missed.square_().mean(-2) * columns.gather(-1, largest)).sum(-1, keepdim=True)
        underflow = (candidates * self.SMALLEST).square() / 12 * columns.sum(-1, keepdim=True)
        return candidates.gather(0, (errors + underflow).argmin(0, keepdim=True))[0]

    def align(self, blocks: Iterable[Tensor], sensitivity: Tensor, scheme: Scheme, tie: Tie) -> Tensor:
        """Under a power of two, the scale makes no difference to the error, so each column can move by itself."""

        def peaks(block: Tensor) -> Tensor:
            """The largest magnitude in each run of rows. Errors are relative, and the many small ones even out."""
            padded = F.pad(block.abs(), (0, 0, 0, -block.shape[-2] % _ALIGNED_ROWS))
            return padded.unflatten(-2, (_ALIGNED_ROWS, -1)).amax(-2)

        def errors(rows: Tensor) -> Tensor:
            scale = power_of_two_above(rows.abs().amax((-2, -1), keepdim=True) / self.highest)
            return self.fake_quantize(rows, scale).sub_(rows).square_().sum(-2) * sensitivity

        return _best_shift(self._SHIFTS, map(peaks, blocks), errors, sensitivity, tie)


class Nvfp4Grid(Grid):
    """E2M1 codes, with an FP8 scale for each group under one global scale."""

    # FP4's codes are 2 apart at the top and 1 below 4, so a scale that leaves the top code unused can be the finer
    # one. Candidates are FP8 numbers, counted from the one nearest to the covering scale. Eight make an octave.
    _PLACES, _MANY_PLACES = tuple(range(-1, 7)), tuple(range(-2, 8))
    _FP8_PLACE = 1 << 20  # its last mantissa bit, within a float32
    _MOST_HEADROOM = 4

    def global_scale(self, blocks: Iterable[Tensor]) -> Tensor:
        """It leaves room for every candidate of the group with the largest weight."""
        return self._global_scale(column_maximum(blocks).amax(-1, keepdim=True) * 2 ** (max(self._PLACES) / 8))

    def input_scale(self, maximum: Tensor, sample: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        """Serving sees larger inputs than calibration did. They get the range that the smallest groups can spare."""
        cover = self._global_scale(maximum.amax(-1, keepdim=True))
        if not sample.numel():
            return cover
        peaks = sample.abs().unflatten(-1, (-1, self.format.group_size)).amax(-1).flatten(-2)
        small = peaks.kthvalue(1 + peaks.shape[-1] // 100, keepdim=True).values
        spare = small / (self.highest * FP8.least_normal * cover)
        return cover * (power_of_two_above(spare) / 2).clamp(1, self._MOST_HEADROOM)

    def dynamic_scale(self, cover: Tensor, input_scale: Tensor | None) -> Tensor:
        if input_scale is None:
            return cover
        return _FP8.fake_quantize(cover, input_scale[..., None]).clamp_(min=1e-30)  # one that underflows leaves zeros

    def align(self, blocks: Iterable[Tensor], sensitivity: Tensor, scheme: Scheme, tie: Tie) -> Tensor:
        """Makes each column's largest weight the top code under some FP8 scale."""
        cover = tie(column_maximum(blocks), torch.amax).clamp(min=1e-15) / self.highest
        mantissa = cover / power_of_two_above(cover)
        return _FP8.round_(mantissa.clone()) / mantissa

    def _global_scale(self, maximum: Tensor) -> Tensor:
        """A power of two, which is exact both in the layout that stores it and in the one that stores its reciprocal.
        The dequantized weights are then exact even in bfloat16."""
        return power_of_two_above(maximum.float() / (self.highest * FP8.highest))

    def _scales_near(self, cover: Tensor, dtype: torch.dtype, global_scale: Tensor | None, many: bool) -> Tensor:
        assert global_scale is not None
        places, above = _leading(self._MANY_PLACES if many else self._PLACES, cover).int(), global_scale[..., None]
        neighbours = fp8_scale(cover, above).view(torch.int32) + places * self._FP8_PLACE
        return fp8_scale(neighbours.view(torch.float32), above)


class MxGrid(Grid):
    """The OCP microscaling formats, in which a group's scale is a power of two (E8M0)."""

    _SHIFTS = tuple(2 ** (eighth / 8) for eighth in range(-4, 4))

    def dynamic_scale(self, cover: Tensor, input_scale: Tensor | None) -> Tensor:
        return power_of_two_above(cover)

    def align(self, blocks: Iterable[Tensor], sensitivity: Tensor, scheme: Scheme, tie: Tie) -> Tensor:
        """A group's columns move together, which keeps the balance that smoothing found among them."""

        def costliest(block: Tensor) -> Tensor:
            rows = (block.square() @ sensitivity[..., None]).topk(min(_ALIGNED_ROWS, block.shape[-2]), -2).indices
            return block.take_along_dim(rows, -2)

        def errors(rows: Tensor) -> Tensor:
            groups = rows.unflatten(-1, (-1, scheme.group_size))
            scales, _ = self.candidate_scales(groups.amin(-1), groups.amax(-1), scheme, rows.dtype)
            least = self._errors(groups, scales, None, sensitivity).amin(0)
            return least.square_().sum(-2).repeat_interleave(groups.shape[-1], -1)

        return _best_shift(self._SHIFTS, map(costliest, blocks), errors, sensitivity, tie)

    def _scales_near(self, cover: Tensor, dtype: torch.dtype, global_scale: Tensor | None, many: bool) -> Tensor:
        return power_of_two_above(cover) * _leading((1.0, 0.5), cover)


class Mxfp8Grid(Fp8Grid, MxGrid):
    """Microscaling's scales, with FP8's alignment."""


_FP8 = Fp8Grid(FP8)
_GRIDS = _FP8, Grid(INT8), Grid(INT4), Nvfp4Grid(NVFP4), MxGrid(MXFP4), Mxfp8Grid(MXFP8)
GRIDS = {grid.format.name: grid for grid in _GRIDS}


def fp8_scale(scale: Tensor, global_scale: Tensor) -> Tensor:
    """The nearest scale that is an FP8 multiple of `global_scale`, and not zero."""
    return _FP8.round_(scale / global_scale).clamp_(min=_FP8.SMALLEST).mul_(global_scale)


def quantize_activations(inputs: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """Fake-quantizes a linear's input [..., K], in its own type. `input_scale` broadcasts to it."""
    if scheme.activations is None:
        return inputs
    grid, channels = GRIDS[scheme.activations], inputs.shape[-1]
    size = scheme.input_group_size
    if size is None and not scheme.per_token and input_scale is not None:
        return grid.fake_quantize(inputs, input_scale).to(inputs.dtype)
    size = size or channels
    groups = (F.pad(inputs, (0, -channels % size)) if channels % size else inputs).unflatten(-1, (-1, size))
    cover = groups.abs().amax(-1, keepdim=True).float().clamp_(min=1e-20) / grid.highest
    rounded = grid.fake_quantize(groups, grid.dynamic_scale(cover, input_scale))
    return rounded.flatten(-2)[..., :channels].to(inputs.dtype)


def _best_shift(
    shifts: tuple[float, ...], blocks: Iterable[Tensor], errors: Callable[[Tensor], Tensor], like: Tensor, tie: Tie
) -> Tensor:
    """For each column, the shift with the least sum of `errors` [..., K] over the blocks."""
    tried, totals = constant(shifts, like.device), like.new_zeros(len(shifts), *like.shape)
    for rows in blocks:
        for shift, total in zip(tried, totals, strict=True):
            total += errors(rows * shift) / shift.square()
    return tried[tie(totals, torch.mean).argmin(0)]


def _leading(values: tuple[float, ...], beside: Tensor) -> Tensor:
    """The values along an axis of their own, before all of `beside`'s."""
    return constant(values, beside.device).view(-1, *[1] * beside.dim())
