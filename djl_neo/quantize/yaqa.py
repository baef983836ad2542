"""YAQA (Tseng et al., arXiv:2505.22988), or `rounding=thorough`: rows compensate an error, as well as columns.

GPTQ knows the Hessian H = B B^T of a linear's inputs. YAQA adds the Fisher information F = A A^T of its outputs, from
gradients, so that a weight error E costs |A^T E B|^2. The weight is cut into tiles, each a slab of rows by a panel of
columns. A tile depends only on those before it on both axes, so all tiles of one diagonal are rounded together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.grids import Grid
from djl_neo.host.compute import reusable_size
from djl_neo.quantize.cholesky import product_dtype
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.gptq import (
    Factorization,
    diagonal_blocks,
    factorize_in,
    floored,
    interleave,
)
from djl_neo.quantize.gradients import Gradients
from djl_neo.quantize.products import add_rows_, mirror_lower_
from djl_neo.quantize.walk import Step

# A few tokens have most of the gradient, and would leave the correlations to chance. A token's weight therefore falls
# with this power of its squared size.
_FLATTENING = 0.75
_LEAST_DAMPING = 0.2
_DAMPING_PER_ROW = 2.0
_BAND_ROWS = 4096  # that compensate each other, at most
_WIDE = 8192  # channels, beyond which a band has half as many rows, since its solve holds several copies of it
_SLABS = 32  # in a band. The rows of one slab cannot compensate each other
_SPAN = 256  # a product's length is rounded up to this, so that few kernels are compiled

# From the least and the greatest values of groups [tiles, rows]: scales, and perhaps zero points [candidates, ...].
Candidates = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Fisher:
    """The Fisher information of fused linears' outputs, in diagonal blocks. Such a band has the same part of each."""

    diagonal: Tensor  # [N] the mean squared gradient of each of the stacked rows
    bands: list[Factorization]


def band_of(rows: int, number: int, bands: int) -> slice:
    return slice(rows * number // bands, rows * (number + 1) // bands)


def estimate_fisher(step: Step, gradients: Iterator[Gradients], ranks: Ranks) -> dict[str, Fisher]:
    """For each set of fused linears, by its first name.

    An expert sees too few tokens for an estimate of its own. But all experts' down projections write to the residual
    stream, and so share one.
    """
    graph, linears = step.graph, step.weights.linears
    sharing = [[names] for group in graph.input_groups for names in group.fused_linears]
    for group in graph.expert_groups[-1:]:
        sharing.append([group.of_expert(number).linears for number in range(graph.experts)])
    observers = [FisherObserver([linears[name].weight for name in each[0]]) for each in sharing]
    for of_batch in gradients:
        for each, observer in zip(sharing, observers, strict=True):
            calls = [call for names in each for call in zip(*(of_batch.get(name, ()) for name in names), strict=False)]
            at_outputs = [[gradient for _, gradient in call] for call in calls]
            if len(each) > 1 and at_outputs:  # too few at a time for a quick product
                at_outputs = [[torch.cat([g.flatten(0, -2) for g in parts]) for parts in zip(*at_outputs, strict=True)]]
            for parts in at_outputs:
                observer.add(parts)
    fishers = [observer.finish(ranks) for observer in observers]
    return {names[0]: fisher for each, fisher in zip(sharing, fishers, strict=True) for names in each}


class FisherObserver:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._sizes, self._tokens = [len(weight) for weight in weights], 0
        most = _BAND_ROWS // 2 if weights[0].shape[1] > _WIDE else _BAND_ROWS
        self._count = 1 << ((sum(self._sizes) - 1) // most).bit_length()  # a power of two, for bands of whole heads
        self._norms = torch.cat([torch.linalg.vector_norm(weight, dim=1).float() for weight in weights])
        self._squares = torch.zeros_like(self._norms)
        self._fishers = [band.new_zeros(len(band), len(band)) for band in self._bands(self._norms)]

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Of each linear: sequences [B, T, N], or rows [tokens, N]."""
        stacked = torch.cat([part.flatten(0, -3) if part.dim() > 2 else part[None] for part in gradients], -1)
        squares = stacked.float().square()
        self._squares += (by_sequence := squares.sum(1, keepdim=True)).sum((0, 1))
        self._tokens += stacked.shape[0] * stacked.shape[1]
        size = squares @ floored(by_sequence).reciprocal().mT  # [B, T, 1], with every row counting alike
        size = size / size.mean(1, keepdim=True).clamp(min=1e-20)
        stacked *= (size + 0.1 * size.median(1, keepdim=True).values).clamp(min=1e-6).pow(-_FLATTENING / 2)
        for fisher, rows in zip(self._fishers, self._bands(stacked.flatten(0, 1)), strict=True):
            add_rows_(fisher, rows)

    def finish(self, ranks: Ranks) -> Fisher:
        tokens = max(ranks.total(self._tokens, self._squares.device), 1)
        diagonal = torch.cat([floored(part) for part in (ranks.sum_(self._squares) / tokens).split(self._sizes)])
        bands = []
        for importance in self._bands(diagonal * self._norms.square()):  # a row's errors grow with its weights
            fisher, height = ranks.sum_(self._fishers.pop(0)), -(-len(importance) // _SLABS)
            mirror_lower_(fisher)
            spare = -len(fisher) % height
            fisher, order = F.pad(fisher, (0, spare, 0, spare)), F.pad(importance, (0, spare)).argsort(stable=True)
            damping = _LEAST_DAMPING + _DAMPING_PER_ROW * len(fisher) / tokens
            band = factorize_in(interleave(order, height), height, fisher, fisher.diagonal().clamp(min=1e-30), damping)
            bands.append(replace(band, feedback=band.feedback.half()))  # far finer than the estimate itself
        return Fisher(diagonal, bands)

    def _bands(self, stacked: Tensor) -> list[Tensor]:
        """Along the last axis."""
        if self._count == 1:
            return [stacked]
        parts = stacked.split(self._sizes, -1)
        return [
            torch.cat([part[..., band_of(part.shape[-1], number, self._count)] for part in parts], -1)
            for number in range(self._count)
        ]


@dataclass(frozen=True)
class Side:
    """A weight's columns or its rows. A factorization of rows may have more, to fill the last slab."""

    factorization: Factorization
    rms: Tensor  # the RMS of each column's input, or of the gradient of each row's output


def round_yaqa(weight: Tensor, scale: Tensor, columns: Side, rows: Side | None, grid: Grid) -> Tensor:
    """Codes [N, K], as float32, for weight [N, K] with scale [N, groups]. Without `rows`, this is GPTQ."""
    tiles = _Tiles(weight, columns, rows, columns.factorization.panel, grid)
    scales = tiles.cut(scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1), padding=1.0)
    for diagonal in tiles.diagonals():
        tiles.round(diagonal, scales[diagonal.tiles][:, :, None], None)
    return tiles.joined(tiles.codes)


def round_yaqa_groups(
    weight: Tensor, candidates: Candidates, group_size: int, columns: Side, rows: Side | None, grid: Grid
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes [N, K], scales [N, groups] and zero points. A group is rounded under every scale, and keeps the best."""
    tiles = _Tiles(weight, columns, rows, group_size, grid)
    scales, zeros = (torch.empty_like(tiles.codes[:, :, :1]) for _ in range(2))
    for diagonal in tiles.diagonals():
        values = diagonal.ideal / tiles.rms[diagonal.panels]
        scale, zero = (
            None if x is None else x.movedim(0, 1)[:, None] for x in candidates(values.amin(1), values.amax(1))
        )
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
    slabs: slice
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
        self._order, self._step = columns.factorization.order, columns.factorization.step
        feedback = columns.factorization.feedback.mT
        self._feedback = feedback.unflatten(0, (-1, width))  # [panels, width, K]
        self._within = diagonal_blocks(feedback, width).contiguous()
        identity = torch.eye(width, device=weight.device)
        self._undo = torch.linalg.solve_triangular(self._within, identity, upper=True, unitriangular=True)
        self._cost = columns.factorization.uncompensated[self._order].view(-1, 1, width)
        self.rms = columns.rms[self._order].view(-1, width, 1)
        self._row_order, self._row_rms, self._row_feedback = _slabs(rows, weight)
        self._weight = self.cut(weight, padding=0.0).mul_(self.rms)
        self._errors = torch.zeros_like(self._weight, dtype=product_dtype(feedback))
        self.codes = torch.empty_like(self._weight)
        slabs, panels, _, height = self._weight.shape
        self._left = self._row_feedback.new_zeros(panels, width, slabs, height)  # what columns could not compensate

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
            shift = from_columns = _products(
                self._feedback[across, :, lowest * width :],
                self._errors[down, lowest:].flatten(1, 2),
                [slice(-reusable_size((panels - panel) * width, _SPAN), None) for panel in range(panels)[across]],
            )
            if end > 1:
                from_rows = _products(
                    self._left[across, :, : end - 1].flatten(2),
                    self._row_feedback[down, : (end - 1) * height],
                    [slice(reusable_size(slab * height, _SPAN)) for slab in range(first, end)],
                )
                shift = shift.addcdiv(from_rows, self._row_rms[down])
            tiles, shift = (numbers[down], numbers[across]), self._undo[across] @ shift
            yield _Diagonal(tiles, down, across, shift, self._weight[tiles].add_(shift), from_columns)

    def round(self, diagonal: _Diagonal, scale: Tensor, zero: Tensor | None) -> Tensor:
        """Under each of the scales [tiles, width or 1, candidates, height]. Returns each row's best, as an index."""
        within, rms = self._within[diagonal.panels], self.rms[diagonal.panels]
        candidates, height = scale.shape[2:]
        units = (scale.flatten(2) * rms).split(self._step, 1)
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
        codes = (diagonal.ideal - missed).div_(chosen * rms)  # which float32 has left a hair off the grid
        self.codes[diagonal.tiles] = codes.round_() if self._grid.format.is_integer else self._grid.round_(codes)
        errors, (slabs, panels) = missed - diagonal.shift, diagonal.tiles
        self._errors[diagonal.tiles] = errors.to(self._errors.dtype)
        left = torch.baddbmm(diagonal.from_columns, within, errors).mul_(self._row_rms[diagonal.slabs])
        self._left[panels, :, slabs] = left.to(self._left.dtype)
        return best


def _products(left: Tensor, right: Tensor, rounded: list[slice]) -> Tensor:
    """Each tile's left @ right, in float32. Beyond its `rounded` part of the inner axis, all errors are zero."""
    if right.dtype == torch.float32:
        return left @ right
    # A CPU would copy the operands of a batched product in bfloat16, which takes longer than the product.
    tiles = zip(left, right, rounded, strict=True)
    return torch.stack([rows[:, part].to(right.dtype) @ columns[part] for rows, columns, part in tiles]).float()


def _slabs(rows: Side | None, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows in the order of rounding, their RMS [slabs, 1, height], and their feedback [slabs, N, height].

    That is what each slab takes up from the rows before it, in units where every gradient has an RMS of one.
    """
    if rows is None:
        count = len(weight)
        return torch.arange(count, device=weight.device), weight.new_ones(1, 1, count), weight.new_empty(1, 0, count)
    order, height = rows.factorization.order.flip(0), rows.factorization.step
    rms = F.pad(rows.rms, (0, len(order) - len(rows.rms)), value=1.0)[order]
    feedback = rows.factorization.feedback.mT.flip(0, 1)
    return order, rms.view(-1, 1, height), feedback.to(product_dtype(feedback)).unflatten(0, (-1, height)).mT
