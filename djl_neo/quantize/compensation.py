"""Error-compensated rounding: the GPTQ solve, from one Cholesky factorization and with no inverse.

With the inputs' Gram matrix G = L L^T, a weight error E costs |E L|^2, and column j of E L involves only the columns
of E from j on. So columns are rounded from last to first, each aiming to cancel what the ones before it left in E L.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.errors import NeoError
from djl_neo.formats.numbers import Grid
from djl_neo.host.arithmetic import release_host_memory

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

    order: Tensor  # [K] the channels by rising energy
    feedback: Tensor  # [K, K] in that order: how much of column i's error column j takes up, below the diagonal
    uncompensated: Tensor  # [K] by channel: the share of a column's error that no later column can take up
    step: int

    @property
    def panel(self) -> int:
        """A few whole steps that divide the width."""
        return self.step * largest_divisor(len(self.order) // self.step, _STEPS_PER_PANEL)


def factorize(gram: Tensor, energy: Tensor, tokens: int, group_size: int | None = None) -> Compensation:
    """From the Gram matrix's mean [K, K], which is consumed, and its floored diagonal `energy` [K].

    With a `group_size`, each group's channels stay together, so that its scale can be chosen when its turn comes.
    """
    channels = len(gram)
    if group_size:
        step, groups = max(2, group_size // _STEPS_PER_GROUP), energy.view(-1, group_size)
        within = interleave(groups.argsort(stable=True), step)
        starts = torch.arange(0, channels, group_size, device=gram.device)[:, None]
        order = (within + starts)[groups.sum(1).argsort(stable=True)].flatten()
    else:
        step = largest_divisor(channels, channels // _STEPS)
        order = interleave(energy.argsort(stable=True), step)
    # Correlations seen in few tokens are mostly noise, so they shrink toward none, which is nearest rounding.
    return factorize_in(
        order, step, gram, energy, _LEAST_SHRINKAGE + _SHRINKAGE_PER_CHANNEL * channels / max(tokens, 1)
    )


def factorize_in(order: Tensor, step: int, gram: Tensor, energy: Tensor, shrinkage: float) -> Compensation:
    channels = len(gram)
    if channels >= _WIDE and not gram.is_cuda:  # two such matrices make a build's fullest moment
        release_host_memory()
    spread = energy[order].rsqrt()
    correlation = torch.index_select(gram.index_select(0, order), 1, order, out=gram)
    correlation.mul_(spread).mul_(spread[:, None])
    for _ in range(8):
        correlation.diagonal().fill_(1 + shrinkage)
        lower, failure = torch.linalg.cholesky_ex(correlation)
        if not failure:
            break
        lower = correlation  # lets go of the failed factor before the next is made
        shrinkage *= 4
    else:
        raise NeoError("A Gram matrix cannot be factored even when damped; set option.rounding=nearest.")

    blocks = diagonal_blocks(lower, step)
    uncompensated = torch.empty_like(energy).scatter_(0, order, blocks.square().sum(2).flatten() / (1 + shrinkage))
    identity = torch.eye(step, device=gram.device)
    inverses = torch.linalg.solve_triangular(blocks, identity, upper=False)  # [steps, step, step]
    # Transposed, a step's feedback is a run of whole rows. LAPACK's column-major result is already laid out so.
    torch.bmm(inverses.mT, lower.mT.unflatten(0, (-1, step)), out=gram.view(-1, step, channels))
    return Compensation(order, gram.mT, uncompensated, step)


def diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    """A view [blocks, size, size]."""
    return matrix.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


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
    """Codes [N, K], as float32, for weight [N, K] with scale and zero [N, groups]. `spread` [K] is the inputs' RMS."""
    order, step = compensation.order, compensation.step
    channels = len(order)
    feedback = compensation.feedback.mT  # row j: what column j takes up from each column after it
    spread = spread[order, None]
    # Everything below is [K, N] in the factorization's order, in units where every input has an RMS of one.
    group = order // (channels // scale.shape[1])
    unit = scale.T.contiguous()[group].mul_(spread)
    zeros = None if zero is None else zero.T.contiguous()[group]
    error = weight.T.contiguous()[order].mul_(spread)  # the weight, until a column's turn makes it its error
    codes = torch.empty_like(error)  # the value to aim at, until a column's turn makes it its code
    panel = step * _STEPS_PER_PANEL
    for end in range(channels, 0, -panel):
        start = max(0, end - panel)
        torch.addmm(error[start:end], feedback[start:end, end:], error[end:], out=codes[start:end])
        for last in range(end, start, -step):
            now = slice(last - step, last)
            aim, size = codes[now].addmm_(feedback[now, last:end], error[last:end]), unit[now]
            rounded = grid.round_around_(aim.div_(size), None if zeros is None else zeros[now])
            error[now].addcmul_(rounded, size, value=-1)
    return torch.index_select(codes, 0, order.argsort(), out=error).T
