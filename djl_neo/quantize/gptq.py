"""GPTQ (Frantar et al., arXiv:2210.17323): rounding in which the columns still to come compensate each error.

The Hessian is H = X^T X / tokens over a linear's inputs X. With its Cholesky factor H = L L^T, a weight error E costs
|E L|^2, and column j of E L involves only the columns of E from j on. So columns are rounded from last to first, each
cancelling what the others have left in E L. That is the paper's update, but needs no inverse of H.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.errors import NeoError
from djl_neo.formats.grids import Grid
from djl_neo.host.compute import release_host_memory
from djl_neo.quantize.cholesky import cholesky, product_dtype

_DIAGONAL_FLOOR = 0.01
# Columns are rounded several at a time, in about this many steps whatever the width. Columns of one step cannot
# compensate each other, which costs about 1 / STEPS of the gain and keeps the loop, and a GPU's launches, short.
_STEPS = 192
_STEPS_PER_PANEL = 16
_STEPS_PER_GROUP = 16
_LEAST_DAMPING = 0.01
_DAMPING_PER_CHANNEL = 0.5
_WIDE = 8192  # channels


def floored(hessian_diag: Tensor) -> Tensor:
    """Raises it a little. A channel that was zero in calibration may not be in serving, so its errors must cost."""
    typical = torch.maximum(hessian_diag.median(-1, keepdim=True).values, hessian_diag.mean(-1, keepdim=True) * 1e-6)
    return hessian_diag + _DIAGONAL_FLOOR * typical.clamp(min=1e-20)


@dataclass(frozen=True)
class Factorization:
    """The Cholesky factor of a Hessian scaled to a unit diagonal. Smoothing leaves it as it is, so recipes share it."""

    order: Tensor  # [..., K] the channels by rising diagonal: GPTQ's act-order, since the last is rounded first
    feedback: Tensor  # [..., K, K] in that order: how much of column i's error column j takes up, below the diagonal
    uncompensated: Tensor  # [..., K] by channel: the share of a column's error that no later column can take up
    step: int

    @property
    def panel(self) -> int:
        """A few whole steps that divide the width."""
        return self.step * largest_divisor(self.order.shape[-1] // self.step, _STEPS_PER_PANEL)


def factorize(
    hessian: Tensor, hessian_diag: Tensor, tokens: int | Tensor, group_size: int | None = None
) -> Factorization:
    """Factorizes a Hessian [..., K, K] from so many `tokens`, and overwrites it. `hessian_diag` is `floored`.

    With a `group_size`, each group's channels stay together, so that its scale can be chosen when its turn comes.
    That takes a single matrix.
    """
    channels = hessian.shape[-1]
    if group_size:
        step, groups = max(2, group_size // _STEPS_PER_GROUP), hessian_diag.view(-1, group_size)
        within = interleave(groups.argsort(stable=True), step)
        starts = torch.arange(0, channels, group_size, device=hessian.device)[:, None]
        order = (within + starts)[groups.sum(1).argsort(stable=True)].flatten()
    else:
        step = largest_divisor(channels, channels // _STEPS)
        order = interleave(hessian_diag.argsort(stable=True), step)
    # Correlations seen in few tokens are mostly noise. More damping then moves toward round-to-nearest.
    return factorize_in(order, step, hessian, hessian_diag, _LEAST_DAMPING + _DAMPING_PER_CHANNEL * channels / tokens)


def factorize_in(
    order: Tensor, step: int, hessian: Tensor, hessian_diag: Tensor, damping: float | Tensor
) -> Factorization:
    """As `factorize`, in a given order. Damping is raised until the factorization succeeds."""
    channels = hessian.shape[-1]
    if channels >= _WIDE and not hessian.is_cuda:  # two such matrices are a build's peak memory
        release_host_memory()
    inverse_rms = hessian_diag.gather(-1, order).rsqrt()
    correlation = torch.gather(_pick_rows(hessian, order), -1, order[..., None, :].expand_as(hessian), out=hessian)
    correlation.mul_(inverse_rms[..., None, :]).mul_(inverse_rms[..., None])
    for _ in range(8):
        correlation.diagonal(0, -2, -1).fill_(1).add_(damping)
        lower, failure = cholesky(correlation)
        if not failure.any():
            break
        lower = correlation  # lets go of the failed factor before the next is made
        damping = damping * torch.where(failure[..., None] > 0, 4, 1)
    else:
        raise NeoError("A Hessian cannot be factorized even when damped; set option.rounding=nearest.")

    blocks = diagonal_blocks(lower, step)
    uncompensated = torch.empty_like(hessian_diag).scatter_(
        -1, order, blocks.square().sum(-1).flatten(-2) / (1 + damping)
    )
    identity = torch.eye(step, device=hessian.device)
    inverses = torch.linalg.solve_triangular(blocks.flatten(0, -3), identity, upper=False)  # [steps, step, step]
    # Transposed, a step's feedback is a run of whole rows. LAPACK's column-major result is already laid out so.
    torch.bmm(inverses.mT, lower.mT.reshape(-1, step, channels), out=hessian.view(-1, step, channels))
    return Factorization(order, hessian.mT, uncompensated, step)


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
    """Puts neighbours in different steps. They are often near copies, which compensate each other best."""
    whole = order.shape[-1] // (4 * step) * 4 * step
    runs = order[..., :whole].unflatten(-1, (whole // (4 * step), step, 4)).mT.flatten(-3)
    rest = order[..., whole:].unflatten(-1, (step, (order.shape[-1] - whole) // step)).mT.flatten(-2)
    return torch.cat([runs, rest], -1)


def round_gptq(
    weight: Tensor, scale: Tensor, rms: Tensor, factorization: Factorization, grid: Grid, zero: Tensor | None = None
) -> Tensor:
    """Codes, as float32, for weight [..., N, K] with scale and zero [..., N, groups]. `rms` is each input channel's."""
    order, step, channels = factorization.order, factorization.step, weight.shape[-1]
    feedback = factorization.feedback.mT  # row j: what column j takes up from each column after it
    add_product = torch.addmm if order.dim() == 1 else torch.baddbmm

    def by_column(values: Tensor) -> Tensor:
        """[..., K, N] in the factorization's order. Weights that share a factorization become rows of one."""
        columns = values.reshape(*order.shape[:-1], -1, values.shape[-1]).mT
        return _pick_rows(columns, order // (channels // values.shape[-1]))

    rms = rms.gather(-1, order)[..., None]  # everything below is in units where every input has an RMS of one
    unit, zeros = by_column(scale).mul_(rms), None if zero is None else by_column(zero)
    error = by_column(weight).mul_(rms)  # the weight, until a column's turn makes it its error
    codes = torch.empty_like(error)  # the value to aim at, until a column's turn makes it its code
    dtype = product_dtype(feedback)
    narrow = error if dtype == error.dtype else torch.empty_like(error, dtype=dtype)  # the errors, for long products
    panel = step * _STEPS_PER_PANEL
    for end in range(channels, 0, -panel):
        start = max(0, end - panel)
        whole, earlier = (..., slice(start, end), slice(None)), feedback[..., start:end, end:]
        if narrow is error or end == channels:
            add_product(error[whole], earlier, error[..., end:, :], out=codes[whole])
        else:
            torch.add(error[whole], earlier.to(dtype) @ narrow[..., end:, :], out=codes[whole])
        for last in range(end, start, -step):
            now = ..., slice(last - step, last), slice(None)
            aim, size = codes[now], unit[now]
            add_product(aim, feedback[..., last - step : last, last:end], error[..., last:end, :], out=aim)
            rounded = grid.round_around_(aim.div_(size), None if zeros is None else zeros[now])
            error[now].addcmul_(rounded, size, value=-1)
        if narrow is not error:
            narrow[whole] = error[whole]
    return _pick_rows(codes, order.argsort(), out=error).mT.reshape(weight.shape)
