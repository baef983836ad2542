"""Smoothing as in SmoothQuant (arXiv:2211.10438) and AWQ (arXiv:2306.00978): finding the factors, and folding them.

A linear's inputs are divided by factors s [..., K] and its weight's columns multiplied, which leaves x W^T as it was.
The division is folded into the norm or linear that produces the input, so no runtime needs to know of it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from djl_neo.formats.grids import quantize_activations
from djl_neo.formats.scheme import Scheme
from djl_neo.model.layer_graph import Fold, Sharing
from djl_neo.quantize.observers import InputStats

_FLOOR = 1e-5  # of a magnitude, as a share of the largest: dead channels must not get infinite factors
SEARCH_ROWS, SIGN_ROWS = 2048, 4096
_NORM = 8  # this p-norm stands in for a maximum, since it has a gradient in every channel
_ITERATIONS, _WEIGHT_ITERATIONS = 10, 8  # weights alone settle sooner
_FP4_LEAST = 0.1  # of a channel's RMS, which a sampled input is raised to
_ALPHAS = (0.0, 0.25, 0.5, 0.75)
# Smoothed activations stay this far below the model type's largest number; serving sees larger ones than calibration.
_HEADROOM = 16


def smoothquant(input_maximum: Tensor, weight_maximum: Tensor, alpha: float) -> Tensor:
    """SmoothQuant's s = max|x|^alpha / max|w|^(1 - alpha), up to a common factor, which changes no code."""
    return _floored(input_maximum).pow(alpha) / _floored(weight_maximum).pow(1 - alpha)


def tie(shared: Sharing, values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Channels that share a factor, as under GQA, get the `torch.amax` or `torch.mean` of their values [..., K]."""
    if shared[1] == 1:
        return values
    grouped = values.unflatten(-1, shared)
    return reduce(grouped, -2, keepdim=True).expand_as(grouped).flatten(-3)


def search(weight: Tensor, inputs: InputStats, sensitivity: Tensor, scheme: Scheme, shared: Sharing) -> Tensor:
    """The factors under which the scheme loses least. `sensitivity` is the cost of a squared weight error."""
    columns = weight.square().mean(-2)
    if scheme.smoothing == "columns":
        return _floored(tie(shared, columns, torch.mean).sqrt()).reciprocal()
    if scheme.smoothing == "alpha":
        return _best_alpha(columns, inputs, scheme, shared)
    rows = weight.abs().amax(-2, keepdim=True) if scheme.granularity == "tensor" else weight.abs()
    return _balance(rows, columns, inputs, sensitivity, scheme, shared)


def signs(weight: Tensor, group_size: int | None, shared: Sharing) -> Tensor:
    """1 or -1 for each column of a smoothed weight [..., rows, K], which is overwritten.

    A group's step is an eighth smaller if its largest weight is negative. Each weight therefore votes on its column's
    sign, by its group's noise and by how near it comes to being the largest.
    """
    groups = weight.unflatten(-1, (-1, group_size or weight.shape[-1]))
    peaks = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-15)
    votes = groups.div_(peaks).square().square_().square_().mul_(groups).mul_(peaks.square_()).sum(-3).flatten(-2)
    return torch.where(tie(shared, votes, torch.mean) > 0, -1.0, 1.0)


def _balance(
    rows: Tensor, columns: Tensor, inputs: InputStats, sensitivity: Tensor, scheme: Scheme, shared: Sharing
) -> Tensor:
    """For integers and FP4, where rounding noise is a twelfth of the squared step, and the step follows a maximum:

        error(s) = sum over groups of  step(W s)^2 . sum(sensitivity / s^2)   +   step(x / s)^2 . sum(columns s^2)

    Each factor moves until what raising it would cost equals what it would save. No exponent is shared by channels.
    """
    start = (_floored(tie(shared, sensitivity, torch.mean)) / _floored(tie(shared, columns, torch.mean))).pow(0.25)
    weights = _Steps(rows * start[..., None, :], scheme.group_size, scheme.weight_format.highest)
    activations = None
    if scheme.input_format and scheme.input_format.smoothing == "steps":
        least, is_fp4 = inputs.hessian_diag.sqrt()[..., None, :], not scheme.input_format.is_integer
        if scheme.per_token or scheme.input_group_size:
            tokens = _tokens(inputs, least * (_FP4_LEAST if is_fp4 else 1))
        else:
            tokens = torch.maximum(inputs.maximum[..., None, :], least)
        steps = _Fp4Steps if is_fp4 else _Steps
        activations = steps(tokens / start[..., None, :], scheme.input_group_size, scheme.input_format.highest)
    sensitivity, columns = sensitivity / start.square(), columns * start.square()
    factors = torch.ones_like(start)
    for _ in range(_ITERATIONS if activations else _WEIGHT_ITERATIONS):
        cost, saving = weights.derivatives(factors, sensitivity)
        if activations is not None:
            input_saving, input_cost = activations.derivatives(1 / factors, columns)
            cost, saving = cost + input_cost, saving + input_saving
        balance = (tie(shared, saving, torch.mean) / tie(shared, cost, torch.mean)).nan_to_num_(1.0)
        factors.mul_(balance.clamp_(1e-3, 1e3).pow_((activations or weights).PACE / (_NORM + 2))).clamp_(1 / 16, 16)
    return start * factors


def _tokens(inputs: InputStats, least: Tensor) -> Tensor:
    """Magnitudes [..., rows, K] of sampled and first tokens. Noise grows with a row's square, so scaling weights it."""
    sampled = inputs.sample.shape[-2]
    rows = torch.maximum(torch.cat([inputs.sample, inputs.first_tokens], -2).abs_(), least)
    rows[..., sampled:, :] *= (inputs.first_token_weight * sampled / max(inputs.first_tokens.shape[-2], 1)) ** 0.5
    return rows


class _Steps:
    """The rounding noise of magnitudes [..., rows, K] as a function of the smoothing factors, at one scale a group."""

    PACE = 1.5  # of the factors' moves toward the balance

    def __init__(self, magnitudes: Tensor, group_size: int | None, highest: float) -> None:
        rows, channels = magnitudes.shape[-2:]
        groups = magnitudes.unflatten(-1, (-1, group_size or channels)).transpose(-3, -2)  # [..., groups, rows, G]
        peaks = groups.amax(-1, keepdim=True).clamp_(min=1e-15)
        self._powers = (groups / peaks).clamp_(min=0.01).square_().square_().square_().contiguous()
        self._noise = (peaks.mT / highest).square() / rows  # [..., groups, 1, rows]

    def derivatives(self, factors: Tensor, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
        """How much error a rise in each log factor adds through larger steps, and removes in its own channel."""
        raised = factors.pow(_NORM).unflatten(-1, (-1, 1, self._powers.shape[-1]))
        exposure = (sensitivity / factors.square()).view_as(raised)
        totals = raised @ self._powers.mT  # [..., groups, 1, rows]
        noise = self._noise * totals.pow(2 / _NORM)
        added = (noise / totals) @ self._powers * raised * exposure.sum(-1, keepdim=True)
        return added.flatten(-3), (noise.sum(-1, keepdim=True) * exposure).flatten(-3)


class _Fp4Steps(_Steps):
    """For inputs in FP4. Most of their noise is relative to each value, which no factor changes. But a group's largest
    value sets the scale and so is all but exact. It pays to make that the channel whose errors cost most.
    """

    PACE = 3.0
    # In units of the weights' noise, which their search for scales makes lower than that of the same grid here.
    _OF_STEPS, _OF_LARGEST = 0.64, 1.0

    def __init__(self, magnitudes: Tensor, group_size: int | None, highest: float) -> None:
        super().__init__(magnitudes, group_size, highest)
        groups = magnitudes.unflatten(-1, (-1, self._powers.shape[-1])).transpose(-3, -2)
        self._squares = (self._powers * groups.square()).mul_(self._OF_LARGEST / magnitudes.shape[-2])

    def derivatives(self, factors: Tensor, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
        """A rise also makes a channel the largest more often, at the cost of the others in its group."""
        added, removed = super().derivatives(factors, sensitivity)
        raised = factors.pow(_NORM).unflatten(-1, (-1, 1, self._powers.shape[-1]))
        weighed = raised * sensitivity.view_as(raised)
        shares = (raised @ self._powers.mT).reciprocal_()  # [..., groups, 1, rows]
        spared = shares @ self._squares * weighed
        displaced = (weighed @ self._squares.mT * shares * shares) @ self._powers * raised
        return self._OF_STEPS * added + displaced.flatten(-3), self._OF_STEPS * removed + spared.flatten(-3)


def _best_alpha(columns: Tensor, inputs: InputStats, scheme: Scheme, shared: Sharing) -> Tensor:
    """FP8's noise is relative, so factors matter only for which inputs land on a code exactly, and which underflow."""
    maximum, norms = tie(shared, inputs.maximum, torch.amax), tie(shared, columns, torch.mean).sqrt()
    candidates = torch.stack([smoothquant(maximum, norms, alpha) for alpha in _ALPHAS])
    sample = inputs.sample[..., :: -(-inputs.sample.shape[-2] // 256), :]
    errors = []
    for factors in candidates:
        smoothed = sample / factors[..., None, :]
        static_scale = (inputs.maximum / factors).amax(-1).clamp(min=1e-20) / scheme.weight_format.highest
        rounded = quantize_activations(smoothed, scheme, static_scale[..., None, None])
        errors.append(((rounded - smoothed).square_().sum(-2) * columns * factors.square()).sum(-1, keepdim=True))
    return candidates.take_along_dim(torch.stack(errors).argmin(0, keepdim=True), 0)[0]


def _floored(magnitudes: Tensor) -> Tensor:
    return torch.maximum(magnitudes, (magnitudes.amax(-1, keepdim=True) * _FLOOR).clamp(min=1e-20))


def within_range(factors: Tensor, input_maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Factors centred on one, and raised where a smoothed input could overflow `dtype`."""
    centred = (factors / factors.log().mean(-1, keepdim=True).exp()).clamp(2.0**-10, 2.0**14)
    return torch.maximum(centred, input_maximum * (_HEADROOM / torch.finfo(dtype).max))


def fold_into_norm(weight: Tensor, factors: Tensor, fold: Fold, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm's new weight in `dtype`, and the factors [K] that this rounded weight really applies."""
    assert fold.norm_offset is not None
    before = weight.float() + fold.norm_offset
    own = own_factors(factors, fold)
    folded = (before / own - fold.norm_offset).to(dtype)
    applied = before / (folded.float() + fold.norm_offset)
    # A weight that is zero, or that would round to zero or overflow, stays as it is.
    usable = applied.isfinite() & (applied * own > 0)
    applied = torch.where(usable, applied, 1.0).repeat(len(factors) // len(weight))
    return torch.where(usable, folded, weight.to(dtype)), applied


def row_divisors(factors: Tensor, fold: Fold, rows: int) -> Tensor:
    """[..., rows]: what to divide a producing linear's rows by."""
    own, divisors = own_factors(factors, fold), factors.new_ones(*factors.shape[:-1], rows)
    divisors[..., fold.first_row : fold.first_row + own.shape[-1]] = own
    return divisors


def own_factors(factors: Tensor, fold: Fold) -> Tensor:
    """One for each of the producer's channels, from one for each of the input's."""
    return factors.unflatten(-1, fold.sharing)[..., 0, :].flatten(-2)
