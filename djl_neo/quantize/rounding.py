"""Rounding smoothed weights to a scheme: choosing their scales, then round-to-nearest, GPTQ or YAQA."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from djl_neo.formats.compressed_tensors import spread_block_scales
from djl_neo.formats.grids import GRIDS
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import column_maximum
from djl_neo.formats.scheme import Scheme
from djl_neo.quantize.distributed import ONE_RANK, Ranks
from djl_neo.quantize.gptq import round_gptq
from djl_neo.quantize.observers import InputStats
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.yaqa import Fisher, Side, band_of, round_yaqa, round_yaqa_groups

_SOLVE_ELEMENTS = 1 << 24  # weights in one solve on a CPU, which needs about five float32 copies of them
_CUDA_SOLVE_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class SmoothedWeights:
    """The smoothed weights of linears that share an input. They are made on demand, so no layer is ever in float32.

    For a batch of experts they are stacks. So are the factors, unless the experts all read one input.
    """

    linears: Mapping[str, StoredLinear]  # the originals
    divisors: Mapping[str, Tensor]  # by linear: the smoothing of the input that it produces, folded into its rows
    factors: Tensor
    input_scales: Mapping[Scheme, Tensor]  # for those of the linears' schemes that have static activations
    shift: Tensor | None = None  # [N, K] the refit of a linear that is alone in reading its input

    def rows(self, name: str) -> int:
        return self.linears[name].weight.shape[-2]

    def weight(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self.joined({name: rows})

    def blocks(self, names: tuple[str, ...], ranks: Ranks = ONE_RANK) -> Iterator[tuple[slice, Tensor]]:
        """This process's share of the named weights' joined rows, in blocks of bounded size, each with its place."""
        total = sum(map(self.rows, names))
        first, last = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        height = (_CUDA_SOLVE_ELEMENTS if self.factors.is_cuda else _SOLVE_ELEMENTS) // self.factors.shape[-1]
        for start in range(first, last, height):
            parts, end = {}, min(start + height, last)
            place = slice(start, end)
            for name in names:
                parts[name] = slice(max(start, 0), max(end, 0))
                start, end = start - self.rows(name), end - self.rows(name)
            yield place, self.joined(parts)

    def column_maximum(self, names: tuple[str, ...]) -> Tensor:
        return column_maximum(block for _, block in self.blocks(names))

    def thinned(self, names: tuple[str, ...], stride: int) -> "SmoothedWeights":
        """With only every so many of the named weights' rows."""
        linears = {name: StoredLinear(self.linears[name].weight[..., ::stride, :]) for name in names}
        divisors = {name: self.divisors[name][..., ::stride] for name in names if name in self.divisors}
        return replace(self, linears=linears, divisors=divisors)

    def joined(self, parts: Mapping[str, slice]) -> Tensor:
        originals = [self.linears[name].weight[..., rows, :] for name, rows in parts.items()]
        weight = torch.cat(originals, -2).float().mul_(self.factors[..., None, :])
        places = weight.split([original.shape[-2] for original in originals], -2)
        for (name, rows), own in zip(parts.items(), places, strict=True):
            if name in self.divisors:
                own.div_(self.divisors[name][..., rows, None])
            if self.shift is not None:
                own.add_(self.shift[rows])
        return weight


def sensitivity_of(inputs: InputStats, scheme: Scheme, recipe: Recipe) -> Tensor:
    """[..., K]: what a squared error in each weight column costs the output, once rounding has done what it can."""
    if recipe.compensates:
        return inputs.hessian_diag * inputs.factorization(recipe.solved_group(scheme)).uncompensated
    return inputs.hessian_diag


def round_fused(
    weights: SmoothedWeights,
    names: tuple[str, ...],
    scheme: Scheme,
    inputs: InputStats,
    fisher: Fisher | None,
    recipe: Recipe,
    ranks: Ranks,
) -> dict[str, StoredLinear]:
    """Rounds linears that runtimes fuse, such as q, k and v, as one weight, so that they share any per-tensor scale."""
    solver = _Solver(weights, names, scheme, inputs, recipe)
    solved = solver.by_bands(fisher, ranks) if fisher else solver.by_blocks(ranks)
    parts = (tensor.split([weights.rows(name) for name in names], -2) for tensor in solved)
    input_scale, batch = weights.input_scales.get(scheme), solved[0].shape[:-2]
    return {
        name: StoredLinear(
            codes,
            scale[..., :1, :] if scheme.granularity == "tensor" else scale,
            None if input_scale is None else input_scale.expand(*batch, 1),
            zero=next(iter(zeros), None),
            global_scale=solver.global_scale,
            scheme=scheme,
        )
        for name, codes, scale, *zeros in zip(names, *parts, strict=True)
    }


class _Solver:
    """Gives the stacked rows' codes, their scales, and their zero points if they have any. Ranks share out the rows."""

    def __init__(
        self, weights: SmoothedWeights, names: tuple[str, ...], scheme: Scheme, inputs: InputStats, recipe: Recipe
    ) -> None:
        self._weights, self._names, self._scheme, self._inputs, self._recipe = weights, names, scheme, inputs, recipe
        self._grid, self._dtype = GRIDS[scheme.weights], getattr(torch, recipe.dtype)
        self._sensitivity = sensitivity_of(inputs, scheme, recipe) / weights.factors.square()
        self._shared = _scales_across_rows(weights, names, scheme, self._dtype)
        self.global_scale = self._grid.global_scale(block for _, block in weights.blocks(names))

    def by_blocks(self, ranks: Ranks) -> list[Tensor]:
        solved = [self._solve(place, weight, None) for place, weight in self._weights.blocks(self._names, ranks)]
        return [ranks.join(torch.cat(blocks, -2)) for blocks in zip(*solved, strict=True)]

    def by_bands(self, fisher: Fisher, ranks: Ranks) -> list[Tensor]:
        weights, names, like = self._weights, self._names, self._sensitivity
        sizes, channels = [weights.rows(name) for name in names], len(like)
        width = self._scheme.group_size or channels
        shape = sum(sizes), channels // math.gcd(channels, width)
        whole = [like.new_zeros(shape[0], channels, dtype=self._grid.storage), like.new_zeros(shape)]
        whole += [like.new_zeros(shape, dtype=torch.int8)] if self._scheme.zero_point else []
        places = torch.arange(shape[0], device=like.device).split(sizes)
        # Dividing a row for smoothing multiplies the gradient at its output by as much.
        divisors = torch.cat([weights.divisors.get(name, like.new_ones(weights.rows(name))) for name in names])
        rms = fisher.diagonal.sqrt() * divisors
        for number in range(ranks.rank, len(fisher.bands), ranks.size):
            parts = [band_of(size, number, len(fisher.bands)) for size in sizes]
            place = torch.cat([rows[part] for rows, part in zip(places, parts, strict=True)])
            weight = weights.joined(dict(zip(names, parts, strict=True)))
            solved = self._solve(place, weight, Side(fisher.bands[number], rms[place]))
            for tensor, part in zip(whole, solved, strict=True):
                tensor.view(torch.uint8)[place] = part.view(torch.uint8)  # not every torch indexes FP8
        for tensor in whole:
            ranks.sum_(tensor.view(torch.uint8))
        return whole

    def _solve(self, place: slice | Tensor, weight: Tensor, rows: Side | None) -> list[Tensor]:
        scheme, recipe, grid = self._scheme, self._recipe, self._grid
        rms = self._inputs.hessian_diag.sqrt() / self._weights.factors
        if recipe.is_thorough:
            columns = Side(self._inputs.factorization(recipe.solved_group(scheme)), rms)
            if scheme.granularity == "group" and not scheme.holds_scales_by_row:
                candidates = partial(
                    grid.candidate_scales, scheme=scheme, dtype=self._dtype, global_scale=self.global_scale, many=True
                )
                codes, scale, zero = round_yaqa_groups(weight, candidates, scheme.group_size or 0, columns, rows, grid)
            else:
                scale, zero = self._scales(place, weight)
                codes = round_yaqa(weight, scale, columns, rows, grid)
        elif recipe.compensates:
            scale, zero = self._scales(place, weight)
            codes = round_gptq(weight, scale, rms, self._inputs.factorization(), grid, zero)
        else:
            scale, zero = self._scales(place, weight)
            groups = weight.unflatten(-1, (scale.shape[-1], -1)).div_(scale[..., None])
            codes = grid.round_around_(groups, None if zero is None else zero[..., None]).flatten(-2)
        solved = codes.to(grid.storage), scale, *(() if zero is None else (zero.to(torch.int8),))
        return [tensor.contiguous() for tensor in solved]

    def _scales(self, place: slice | Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._shared is not None:
            return self._shared[..., place, :], None
        return self._grid.weight_scale(weight, self._sensitivity, self._scheme, self._dtype, self.global_scale)


def _scales_across_rows(
    weights: SmoothedWeights, names: tuple[str, ...], scheme: Scheme, dtype: torch.dtype
) -> Tensor | None:
    """[..., rows, groups], where rows share scales, which must then be settled before the rows are shared out."""
    grid = GRIDS[scheme.weights]
    if scheme.granularity == "tensor":
        scale = grid.covering_scale(weights.column_maximum(names).amax(-1), dtype)
        return scale[..., None, None].expand(*scale.shape, sum(map(weights.rows, names)), 1)
    if not scheme.in_blocks or not (size := scheme.group_size):
        return None

    def of_linear(name: str) -> Tensor:
        bands = (weights.weight(name, slice(start, start + size)) for start in range(0, weights.rows(name), size))
        by_block = torch.stack([grid.block_scale(band, size, dtype) for band in bands], -2)
        return spread_block_scales(by_block, (weights.rows(name), weights.factors.shape[-1]), scheme)

    return torch.cat([of_linear(name) for name in names], -2)
