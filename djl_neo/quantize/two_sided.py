"""Two-sided rounding: an error is taken up by the rows that follow it, as well as by the columns.

With G = B B^T for the inputs and H = A A^T for the outputs, a weight error E costs |A^T E B|^2 (as in YAQA). The weight
is cut into tiles, a slab of rows by a panel of columns. A tile needs only those before it on both axes, so all the
tiles of one diagonal are rounded together.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.numbers import Grid
from djl_neo.quantize.compensation import Compensation, diagonal_blocks

# From the least and the greatest values of groups [tiles, rows]: scales, and perhaps zero points [candidates, ...].
Offer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Side:
    """A weight's columns or its rows. A factorization of rows may have more, to fill the last slab."""

    compensation: Compensation
    spread: Tensor  # the RMS of each column's input, or of the gradient of each row's output


def round_two_sided(weight: Tensor, scale: Tensor, columns: Side, rows: Side | None, grid: Grid) -> Tensor:
    """Codes [N, K], as float32, for weight [N, K] with scale [N, groups]."""
    tiles = _Tiles(weight, columns, rows, columns.compensation.panel, grid)
    scales = tiles.cut(scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1), padding=1.0)
    for diagonal in tiles.diagonals():
        tiles.round(diagonal, scales[diagonal.tiles][:, :, None], None)
    return tiles.joined(tiles.codes)


def choose_and_round(
    weight: Tensor, offer: Offer, group_size: int, columns: Side, rows: Side | None, grid: Grid
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes [N, K], scales [N, groups] and zero points. A group is rounded under every scale, and keeps the best."""
    tiles = _Tiles(weight, columns, rows, group_size, grid)
    scales, zeros = (torch.empty_like(tiles.codes[:, :, :1]) for _ in range(2))
    for diagonal in tiles.diagonals():
        values = diagonal.ideal / tiles.spread[diagonal.panels]
        scale, zero = (None if x is None else x.movedim(0, 1)[:, None] for x in offer(values.amin(1), values.amax(1)))
        assert scale is not None
        best = tiles.round(diagonal, scale, zero)
        scales[diagonal.tiles] = scale.gather(2, best)[:, :, 0]
        if zero is not None:
            zeros[diagonal.tiles] = zero.gather(2, best)[:, :, 0]
    return tiles.joined(tiles.codes), tiles.joined(scales), None if zero is None else tiles.joined(zeros)


@dataclass(frozen=True)
class _Diagonal:
    """The tiles whose turn it is. Tensors are [tiles, width, height]."""

    tiles: tuple[Tensor, Tensor]  # each one's slab and panel
    panels: slice
    shift: Tensor  # from the weights to `ideal`
    ideal: Tensor  # the values that would leave the least error, if they did not have to be rounded
    from_columns: Tensor  # what these columns take up from the panels before them


class _Tiles:
    """Tensors are [slabs, panels, width, height], in units where every input has an RMS of one.

    Panels are rounded from last to first and slabs from first to last, so that both indices rise along a diagonal.
    """

    def __init__(self, weight: Tensor, columns: Side, rows: Side | None, width: int, grid: Grid) -> None:
        self._grid, self._width, self._count = grid, width, len(weight)
        self._order, self._step = columns.compensation.order, columns.compensation.step
        self._feedback = columns.compensation.feedback.mT.unflatten(0, (-1, width))  # [panels, width, K]
        self._within = diagonal_blocks(columns.compensation.feedback.mT, width).contiguous()
        identity = torch.eye(width, device=weight.device)
        self._undo = torch.linalg.solve_triangular(self._within, identity, upper=True, unitriangular=True)
        self._cost = columns.compensation.uncompensated[self._order].view(-1, 1, width)
        self.spread = columns.spread[self._order].view(-1, width, 1)
        self._row_order, self._row_feedback = _slabs(rows, weight)
        self._weight = self.cut(weight, padding=0.0).mul_(self.spread)
        self._errors, self.codes = torch.zeros_like(self._weight), torch.empty_like(self._weight)
        slabs, panels, _, height = self._weight.shape
        self._left = weight.new_zeros(panels, width, slabs, height)  # of the errors, by the columns' compensation

    def cut(self, matrix: Tensor, padding: float) -> Tensor:
        if spare := len(self._row_order) - len(matrix):
            matrix = F.pad(matrix, (0, 0, 0, spare), value=padding)
        slabs = matrix[self._row_order].unflatten(0, (len(self._row_feedback), -1)).mT.contiguous()
        return slabs[:, self._order].unflatten(1, (-1, self._width))

    def joined(self, tiles: Tensor) -> Tensor:
        """The inverse of `cut`, also for one value a panel."""
        order = self._order if tiles.shape[2] == self._width else self._order[:: self._width]
        matrix = tiles.flatten(1, 2)[:, order.argsort()].mT.flatten(0, 1)
        return matrix[self._row_order.argsort()[: self._count]]

    def diagonals(self) -> Iterator[_Diagonal]:
        slabs, panels, width, height = self._weight.shape
        numbers = torch.arange(max(slabs, panels), device=self._weight.device)
        for turn in range(slabs + panels - 1):
            first, end = max(0, turn - panels + 1), min(slabs, turn + 1)
            lowest = panels - 1 - turn + first
            down, across = slice(first, end), slice(lowest, lowest + end - first)
            # What is not rounded yet has no error, so one length of product serves every tile.
            from_columns = self._feedback[across, :, lowest * width :] @ self._errors[down, lowest:].flatten(1, 2)
            shift = from_columns
            if end > 1:
                earlier = self._left[across, :, : end - 1].flatten(2)
                shift = torch.baddbmm(shift, earlier, self._row_feedback[down, : (end - 1) * height])
            tiles, shift = (numbers[down], numbers[across]), self._undo[across] @ shift
            yield _Diagonal(tiles, across, shift, self._weight[tiles].add_(shift), from_columns)

    def round(self, diagonal: _Diagonal, scale: Tensor, zero: Tensor | None) -> Tensor:
        """Under each of the scales [tiles, width or 1, candidates, height]. Returns each row's best, as an index."""
        within, spread = self._within[diagonal.panels], self.spread[diagonal.panels]
        candidates, height = scale.shape[2:]
        units = (scale.flatten(2) * spread).split(self._step, 1)
        zero = None if zero is None else zero.flatten(2)
        missed = diagonal.ideal.repeat(1, 1, candidates)  # the ideal value, until a column's turn makes it its error
        for end, unit in zip(range(self._width, 0, -self._step), reversed(units), strict=True):
            now = missed[:, end - self._step : end]
            aim = torch.baddbmm(now, within[:, end - self._step : end, end:], missed[:, end:])
            now.addcmul_(self._grid.round_around_(aim.div_(unit), zero), unit, value=-1)
        costs = (self._cost[diagonal.panels] @ (within @ missed).square_()).unflatten(2, (candidates, height))
        best = costs.min(2, keepdim=True).indices  # [tiles, 1, 1, height]
        missed = missed.unflatten(2, (candidates, height)).gather(2, best.expand(-1, self._width, -1, -1))[:, :, 0]
        chosen = scale.gather(2, best.expand(-1, scale.shape[1], -1, -1))[:, :, 0]
        codes = (diagonal.ideal - missed).div_(chosen * spread)  # which float32 has left a hair off the grid
        self.codes[diagonal.tiles] = codes.round_() if self._grid.format.is_integer else self._grid.round_(codes)
        self._errors[diagonal.tiles] = errors = missed - diagonal.shift
        slabs, panels = diagonal.tiles
        self._left[panels, :, slabs] = torch.baddbmm(diagonal.from_columns, within, errors)
        return best


def _slabs(rows: Side | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in the order of rounding, and [slabs, N, height]: what each slab takes up from the rows before it."""
    if rows is None:
        return torch.arange(len(weight), device=weight.device), weight.new_empty(1, 0, len(weight))
    order, height = rows.compensation.order, rows.compensation.step
    spread = F.pad(rows.spread, (0, len(order) - len(rows.spread)), value=1.0)[order]
    feedback = (rows.compensation.feedback.float() * spread[:, None] / spread).flip(0, 1)
    return order.flip(0), feedback.unflatten(1, (-1, height)).transpose(0, 1).contiguous()
