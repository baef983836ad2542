"""Smoothing factors s [..., K]: inputs are divided by them and weights multiplied, which leaves x W^T as it was."""

from collections.abc import Callable

import torch
from torch import Tensor

from djl_neo.formats.numbers import quantize_activations
from djl_neo.formats.scheme import Scheme
from djl_neo.model.layer_graph import Sharing
from djl_neo.quantize.statistics import InputSummary

_FLOOR = 1e-5  # of a magnitude, as a share of the largest: dead channels must not get infinite factors
SEARCH_ROWS = 2048
_NORM = 8  # a maximum is followed as this norm, which has a gradient in every channel
_ITERATIONS = 10
_ALPHAS = (0.0, 0.25, 0.5, 0.75)


def smoothquant(input_maximum: Tensor, weight_maximum: Tensor, alpha: float) -> Tensor:
    """SmoothQuant's s = max|x|^alpha / max|w|^(1 - alpha), up to a common factor, which changes no code."""
    return _floored(input_maximum).pow(alpha) / _floored(weight_maximum).pow(1 - alpha)


def tie(values: Tensor, shared: Sharing, reduce: Callable[..., Tensor]) -> Tensor:
    """Channels that must have one factor all get the `torch.amax` or `torch.mean` of their values [..., K]."""
    if shared[1] == 1:
        return values
    grouped = values.unflatten(-1, shared)
    return reduce(grouped, -2, keepdim=True).expand_as(grouped).flatten(-3)


def search(weight: Tensor, inputs: InputSummary, sensitivity: Tensor, scheme: Scheme, shared: Sharing) -> Tensor:
    """The factors under which the scheme loses least. `sensitivity` is the cost of a squared weight error."""
    columns = weight.square().mean(-2)
    if scheme.in_blocks:  # a group's largest input is exact, and among columns of one size it is the one that matters
        return _floored(tie(columns, shared, torch.mean).sqrt()).reciprocal()
    if scheme.weight_format.has_range_to_spare:
        return _best_alpha(columns, inputs, scheme, shared)
    rows = weight.abs().amax(-2, keepdim=True) if scheme.granularity == "tensor" else weight.abs()
    return _balance(rows, columns, inputs, sensitivity, scheme, shared)


def _balance(
    rows: Tensor, columns: Tensor, inputs: InputSummary, sensitivity: Tensor, scheme: Scheme, shared: Sharing
) -> Tensor:
    """For integers and FP4, where rounding noise is a twelfth of the squared step, and the step follows a maximum:

        error(s) = sum over groups of  step(W s)^2 . sum(sensitivity / s^2)   +   step(x / s)^2 . sum(columns s^2)

    Each factor moves until what raising it would cost equals what it would save. No exponent is shared by channels.
    """
    start = (_floored(tie(sensitivity, shared, torch.mean)) / _floored(tie(columns, shared, torch.mean))).pow(0.25)
    weights = _Steps(rows * start[..., None, :], scheme.group_size, scheme.weight_format.highest)
    activations = None
    if scheme.input_format and not scheme.input_format.has_range_to_spare:
        own_steps = scheme.per_token or scheme.input_group_size
        tokens = _tokens(inputs) if own_steps else torch.maximum(inputs.maximum, inputs.energy.sqrt())[..., None, :]
        activations = _Steps(tokens / start[..., None, :], scheme.input_group_size, scheme.input_format.highest)
    sensitivity, columns = sensitivity / start.square(), columns * start.square()
    factors = torch.ones_like(start)
    for _ in range(_ITERATIONS):
        cost, saving = weights.pulls(factors, sensitivity)
        if activations is not None:
            input_saving, input_cost = activations.pulls(1 / factors, columns)
            cost, saving = cost + input_cost, saving + input_saving
        balance = (tie(saving, shared, torch.mean) / tie(cost, shared, torch.mean)).nan_to_num_(1.0)
        factors.mul_(balance.clamp_(1e-3, 1e3).pow_(1.5 / (_NORM + 2))).clamp_(1 / 16, 16)
    return start * factors


def _tokens(inputs: InputSummary) -> Tensor:
    """Magnitudes of sampled and opening tokens. Noise goes by a row's square, so its size sets its weight."""
    sampled = inputs.sample.shape[-2]
    rows = torch.maximum(torch.cat([inputs.sample, inputs.openings], -2).abs_(), inputs.energy.sqrt()[..., None, :])
    rows[..., sampled:, :] *= (inputs.opening_weight * sampled / max(inputs.openings.shape[-2], 1)) ** 0.5
    return rows


class _Steps:
    """The rounding noise of magnitudes [..., rows, K] whose channels are multiplied by factors, with a step a group."""

    def __init__(self, magnitudes: Tensor, group_size: int | None, highest: float) -> None:
        rows, channels = magnitudes.shape[-2:]
        groups = magnitudes.unflatten(-1, (-1, group_size or channels)).transpose(-3, -2)  # [..., groups, rows, G]
        peaks = groups.amax(-1, keepdim=True).clamp_(min=1e-15)
        self._powers = (groups / peaks).clamp_(min=0.01).square_().square_().square_().contiguous()
        self._noise = (peaks.mT / highest).square() / rows  # [..., groups, 1, rows]

    def pulls(self, factors: Tensor, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
        """How much error a rise in each log factor adds through larger steps, and removes in its own channel."""
        raised = factors.pow(_NORM).unflatten(-1, (-1, 1, self._powers.shape[-1]))
        exposure = (sensitivity / factors.square()).view_as(raised)
        totals = raised @ self._powers.mT  # [..., groups, 1, rows]
        noise = self._noise * totals.pow(2 / _NORM)
        added = (noise / totals) @ self._powers * raised * exposure.sum(-1, keepdim=True)
        return added.flatten(-3), (noise.sum(-1, keepdim=True) * exposure).flatten(-3)


def _best_alpha(columns: Tensor, inputs: InputSummary, scheme: Scheme, shared: Sharing) -> Tensor:
    """FP8's noise is relative, so factors matter only for which inputs land on a code exactly, and which underflow."""
    maximum, norms = tie(inputs.maximum, shared, torch.amax), tie(columns, shared, torch.mean).sqrt()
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
