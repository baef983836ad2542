"""Rounding the linears of one site to a scheme."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from djl_neo.formats.catalog import Scales
from djl_neo.formats.compressed_tensors import spread_block_scales
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import GRIDS, covering_scale
from djl_neo.formats.scheme import Scheme
from djl_neo.quantize import scales
from djl_neo.quantize.compensation import round_compensated
from djl_neo.quantize.outputs import OutputSummary, band_of
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.recipe import CUDA_SOLVE_ELEMENTS, SOLVE_ELEMENTS, Recipe
from djl_neo.quantize.statistics import InputSummary
from djl_neo.quantize.two_sided import Side, choose_and_round, round_two_sided


@dataclass(frozen=True)
class Readers:
    """A site's weights with smoothing applied. They are made on demand, so no float32 copy of a layer ever exists.

    Those of a team of experts are stacks. Their factors are then too, unless they all read one input.
    """

    linears: Mapping[str, StoredLinear]  # the originals
    divisors: Mapping[str, Tensor]  # by linear: the smoothing of the site that it feeds, folded into its rows
    factors: Tensor
    input_scales: Mapping[Scheme, Tensor]  # for those of the readers' schemes that have static activations

    def rows(self, name: str) -> int:
        return self.linears[name].weight.shape[-2]

    def weight(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self.joined({name: rows})

    def blocks(self, names: tuple[str, ...], ranks: Ranks = ONE_RANK) -> Iterator[tuple[slice, Tensor]]:
        """This process's share of the named weights' joined rows, in blocks of bounded size, each with its place."""
        total = sum(map(self.rows, names))
        first, last = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        height = (CUDA_SOLVE_ELEMENTS if self.factors.is_cuda else SOLVE_ELEMENTS) // self.factors.shape[-1]
        for start in range(first, last, height):
            parts, end = {}, min(start + height, last)
            place = slice(start, end)
            for name in names:
                parts[name] = slice(max(start, 0), max(end, 0))
                start, end = start - self.rows(name), end - self.rows(name)
            yield place, self.joined(parts)

    def column_maximum(self, names: tuple[str, ...]) -> Tensor:
        return scales.column_maximum(block for _, block in self.blocks(names))

    def thinned(self, names: tuple[str, ...], stride: int) -> "Readers":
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
        return weight


def sensitivity_of(inputs: InputSummary, scheme: Scheme, recipe: Recipe) -> Tensor:
    """[..., K]: what a squared error in each weight column costs the output, once rounding has done what it can."""
    if recipe.compensates:
        return inputs.energy * inputs.compensation(recipe.solved_group(scheme)).uncompensated
    return inputs.energy


def round_fused(
    readers: Readers,
    names: tuple[str, ...],
    scheme: Scheme,
    inputs: InputSummary,
    outputs: OutputSummary | None,
    recipe: Recipe,
    ranks: Ranks,
) -> dict[str, StoredLinear]:
    """Linears that runtimes fuse, solved as one, so that they share every scale of a whole tensor."""
    solver = _Solver(readers, names, scheme, inputs, recipe)
    solved = solver.by_bands(outputs, ranks) if outputs else solver.by_blocks(ranks)
    parts = (tensor.split([readers.rows(name) for name in names], -2) for tensor in solved)
    input_scale, team = readers.input_scales.get(scheme), solved[0].shape[:-2]
    return {
        name: StoredLinear(
            codes,
            scale[..., :1, :] if scheme.granularity == "tensor" else scale,
            None if input_scale is None else input_scale.expand(*team, 1),
            zero=next(iter(zeros), None),
            tensor_scale=solver.tensor_scale,
            scheme=scheme,
        )
        for name, codes, scale, *zeros in zip(names, *parts, strict=True)
    }


class _Solver:
    """Gives the stacked rows' codes, their scales, and their zero points if they have any. Ranks share out the rows."""

    def __init__(
        self, readers: Readers, names: tuple[str, ...], scheme: Scheme, inputs: InputSummary, recipe: Recipe
    ) -> None:
        self._readers, self._names, self._scheme, self._inputs, self._recipe = readers, names, scheme, inputs, recipe
        self._grid, self._dtype = GRIDS[scheme.weights], getattr(torch, recipe.dtype)
        self._sensitivity = sensitivity_of(inputs, scheme, recipe) / readers.factors.square()
        self._shared, self.tensor_scale = _scales_across_rows(readers, names, scheme, self._dtype), None
        if self._grid.format.scales is Scales.TWO_LEVEL:
            self.tensor_scale = scales.weight_tensor_scale(readers.column_maximum(names).amax(-1), self._grid)

    def by_blocks(self, ranks: Ranks) -> list[Tensor]:
        solved = [self._solve(place, weight, None) for place, weight in self._readers.blocks(self._names, ranks)]
        return [ranks.join(torch.cat(blocks, -2)) for blocks in zip(*solved, strict=True)]

    def by_bands(self, outputs: OutputSummary, ranks: Ranks) -> list[Tensor]:
        readers, names, like = self._readers, self._names, self._sensitivity
        sizes, channels = [readers.rows(name) for name in names], len(like)
        width = self._scheme.group_size or channels
        shape = sum(sizes), channels // math.gcd(channels, width)
        whole = [like.new_zeros(shape[0], channels, dtype=self._grid.storage), like.new_zeros(shape)]
        whole += [like.new_zeros(shape, dtype=torch.int8)] if self._scheme.zero_point else []
        places = torch.arange(shape[0], device=like.device).split(sizes)
        # Rows that smoothing has divided give outputs that are so much smaller, and that count for so much more.
        divisors = torch.cat([readers.divisors.get(name, like.new_ones(readers.rows(name))) for name in names])
        spread = outputs.energy.sqrt() * divisors
        for number in range(ranks.rank, len(outputs.bands), ranks.size):
            parts = [band_of(size, number, len(outputs.bands)) for size in sizes]
            place = torch.cat([rows[part] for rows, part in zip(places, parts, strict=True)])
            weight = readers.joined(dict(zip(names, parts, strict=True)))
            solved = self._solve(place, weight, Side(outputs.bands[number], spread[place]))
            for tensor, part in zip(whole, solved, strict=True):
                tensor.view(torch.uint8)[place] = part.view(torch.uint8)  # not every torch indexes FP8
        for tensor in whole:
            ranks.sum_(tensor.view(torch.uint8))
        return whole

    def _solve(self, place: slice | Tensor, weight: Tensor, rows: Side | None) -> list[Tensor]:
        scheme, recipe, grid = self._scheme, self._recipe, self._grid
        spread = self._inputs.energy.sqrt() / self._readers.factors
        if recipe.is_thorough:
            columns = Side(self._inputs.compensation(recipe.solved_group(scheme)), spread)
            if scheme.granularity == "group" and not scheme.holds_scales_by_row:
                offer = partial(
                    scales.candidate_scales, scheme=scheme, dtype=self._dtype, tensor_scale=self.tensor_scale, many=True
                )
                codes, scale, zero = choose_and_round(weight, offer, scheme.group_size or 0, columns, rows, grid)
            else:
                scale, zero = self._scales(place, weight)
                codes = round_two_sided(weight, scale, columns, rows, grid)
        elif recipe.compensates:
            scale, zero = self._scales(place, weight)
            codes = round_compensated(weight, scale, spread, self._inputs.compensation(), grid, zero)
        else:
            scale, zero = self._scales(place, weight)
            groups = weight.unflatten(-1, (scale.shape[-1], -1)).div_(scale[..., None])
            codes = grid.round_around_(groups, None if zero is None else zero[..., None]).flatten(-2)
        solved = codes.to(grid.storage), scale, *(() if zero is None else (zero.to(torch.int8),))
        return [tensor.contiguous() for tensor in solved]

    def _scales(self, place: slice | Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._shared is not None:
            return self._shared[..., place, :], None
        return scales.weight_scale(weight, self._sensitivity, self._scheme, self._dtype, self.tensor_scale)


def _scales_across_rows(readers: Readers, names: tuple[str, ...], scheme: Scheme, dtype: torch.dtype) -> Tensor | None:
    """[..., rows, groups], where rows share scales, which must then be settled before the rows are shared out."""
    if scheme.granularity == "tensor":
        scale = covering_scale(readers.column_maximum(names).amax(-1), GRIDS[scheme.weights], dtype)
        return scale[..., None, None].expand(*scale.shape, sum(map(readers.rows, names)), 1)
    if not scheme.in_blocks or not (size := scheme.group_size):
        return None

    def of_linear(name: str) -> Tensor:
        bands = (readers.weight(name, slice(start, start + size)) for start in range(0, readers.rows(name), size))
        by_block = torch.stack([scales.block_scale(band, scheme, dtype) for band in bands], -2)
        return spread_block_scales(by_block, (readers.rows(name), readers.factors.shape[-1]), scheme)

    return torch.cat([of_linear(name) for name in names], -2)
