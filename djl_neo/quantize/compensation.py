"""Error-compensated rounding: the GPTQ solve, from one Cholesky factorization and with no inverse.

With the inputs' Gram matrix G = L L^T, a weight error E costs |E L|^2, and column j of E L involves only the columns
of E from j on. So columns are rounded from last to first, each aiming to cancel what the ones before it left in E L.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.errors import NeoError
from djl_neo.formats.numbers import Grid
from djl_neo.host.compute import release_host_memory

# Columns are rounded several at a time, in about this many steps whatever the width. Columns of one step cannot
# compensate each other, which costs about 1 / STEPS of the gain and keeps the loop, and a GPU's launches, short.
_STEPS = 192
_STEPS_PER_PANEL = 16
_STEPS_PER_GROUP = 16
_LEAST_SHRINKAGE = 0.01
_SHRINKAGE_PER_CHANNEL = 0.5
_WIDE = 8192


@dataclass(frozen=True)
class Compensation:
    """A factorization of the inputs' correlations. It holds for any smoothing, so every recipe shares it."""

    order: Tensor  # [..., K] the channels by rising energy
    feedback: Tensor  # [..., K, K] in that order: how much of column i's error column j takes up, below the diagonal
    uncompensated: Tensor  # [..., K] by channel: the share of a column's error that no later column can take up
    step: int

    @property
    def panel(self) -> int:
        """A few whole steps that divide the width."""
        return self.step * largest_divisor(self.order.shape[-1] // self.step, _STEPS_PER_PANEL)


def factorize(gram: Tensor, energy: Tensor, tokens: int | Tensor, group_size: int | None = None) -> Compensation:
    """From the Gram matrix's mean [..., K, K] over `tokens`, which is consumed, and its floored diagonal `energy`.

    With a `group_size`, each group's channels stay together, so that its scale can be chosen when its turn comes.
    That is for a single matrix.
    """
    channels = gram.shape[-1]
    if group_size:
        step, groups = max(2, group_size // _STEPS_PER_GROUP), energy.view(-1, group_size)
        within = interleave(groups.argsort(stable=True), step)
        starts = torch.arange(0, channels, group_size, device=gram.device)[:, None]
        order = (within + starts)[groups.sum(1).argsort(stable=True)].flatten()
    else:
        step = largest_divisor(channels, channels // _STEPS)
        order = interleave(energy.argsort(stable=True), step)
    # Correlations seen in few tokens are mostly noise, so they shrink toward none, which is nearest rounding.
    return factorize_in(order, step, gram, energy, _LEAST_SHRINKAGE + _SHRINKAGE_PER_CHANNEL * channels / tokens)


def factorize_in(order: Tensor, step: int, gram: Tensor, energy: Tensor, shrinkage: float | Tensor) -> Compensation:
    channels = gram.shape[-1]
    if channels >= _WIDE and not gram.is_cuda:  # two such matrices make a build's fullest moment
        release_host_memory()
    spread = energy.gather(-1, order).rsqrt()
    correlation = torch.gather(_pick_rows(gram, order), -1, order[..., None, :].expand_as(gram), out=gram)
    correlation.mul_(spread[..., None, :]).mul_(spread[..., None])
    for _ in range(8):
        correlation.diagonal(0, -2, -1).fill_(1).add_(shrinkage)
        lower, failure = torch.linalg.cholesky_ex(correlation)
        if not failure.any():
            break
        lower = correlation  # lets go of the failed factor before the next is made
        shrinkage = shrinkage * torch.where(failure[..., None] > 0, 4, 1)
    else:
        raise NeoError("A Gram matrix cannot be factored even when damped; set option.rounding=nearest.")

    blocks = diagonal_blocks(lower, step)
    uncompensated = torch.empty_like(energy).scatter_(-1, order, blocks.square().sum(-1).flatten(-2) / (1 + shrinkage))
    identity = torch.eye(step, device=gram.device)
    inverses = torch.linalg.solve_triangular(blocks.flatten(0, -3), identity, upper=False)  # [steps, step, step]
    # Transposed, a step's feedback is a run of whole rows. LAPACK's column-major result is already laid out so.
    torch.bmm(inverses.mT, lower.mT.reshape(-1, step, channels), out=gram.view(-1, step, channels))
    return Compensation(order, gram.mT, uncompensated, step)


def _pick_rows(matrix: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
    """Of each matrix [..., R, C], its own rows [..., n]. `gather` would copy them a number at a time."""
    if rows.dim() > 1:
        rows = rows + torch.arange(len(rows), device=rows.device)[:, None] * matrix.shape[-2]
    room = None if out is None else out.flatten(0, -2)
    return torch.index_select(matrix.contiguous().flatten(0, -2), 0, rows.flatten(), out=room).unflatten(0, rows.shape)


def diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    """A view [..., blocks, size, size]."""
    return matrix.unflatten(-2, (-1, size)).unflatten(-1, (-1, size)).diagonal(0, -4, -2).movedim(-1, -3)


def largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, max(1, most) + 1) if number % size == 0)


def interleave(order: Tensor, step: int) -> Tensor:
    """Channels of like energy are often near copies, which need each other most: put them in different steps."""
    whole = order.shape[-1] // (4 * step) * 4 * step
    runs = order[..., :whole].unflatten(-1, (whole // (4 * step), step, 4)).mT.flatten(-3)
    rest = order[..., whole:].unflatten(-1, (step, (order.shape[-1] - whole) // step)).mT.flatten(-2)
    return torch.cat([runs, rest], -1)


def round_compensated(
    weight: Tensor, scale: Tensor, spread: Tensor, compensation: Compensation, grid: Grid, zero: Tensor | None = None
) -> Tensor:
    """Codes, as float32, for weight [..., N, K] with scale and zero [..., N, groups]. `spread` is the inputs' RMS."""
    order, step, channels = compensation.order, compensation.step, weight.shape[-1]
    feedback = compensation.feedback.mT  # row j: what column j takes up from each column after it
    add_product = torch.addmm if order.dim() == 1 else torch.baddbmm

    def by_column(values: Tensor) -> Tensor:
        """[..., K, N] in the factorization's order. Weights that share a factorization become rows of one."""
        columns = values.reshape(*order.shape[:-1], -1, values.shape[-1]).mT
        return _pick_rows(columns, order // (channels // values.shape[-1]))

    spread = spread.gather(-1, order)[..., None]  # everything below is in units where every input has an RMS of one
    unit, zeros = by_column(scale).mul_(spread), None if zero is None else by_column(zero)
    error = by_column(weight).mul_(spread)  # the weight, until a column's turn makes it its error
    codes = torch.empty_like(error)  # the value to aim at, until a column's turn makes it its code
    panel = step * _STEPS_PER_PANEL
    for end in range(channels, 0, -panel):
        start = max(0, end - panel)
        now = ..., slice(start, end), slice(None)
        add_product(error[now], feedback[..., start:end, end:], error[..., end:, :], out=codes[now])
        for last in range(end, start, -step):
            now = ..., slice(last - step, last), slice(None)
            aim, size = codes[now], unit[now]
            add_product(aim, feedback[..., last - step : last, last:end], error[..., last:end, :], out=aim)
            rounded = grid.round_around_(aim.div_(size), None if zeros is None else zeros[now])
            error[now].addcmul_(rounded, size, value=-1)
    return _pick_rows(codes, order.argsort(), out=error).mT.reshape(weight.shape)
