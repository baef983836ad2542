"""Rounding the linears of one site to a scheme."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.formats.catalog import Scales
from djl_neo.formats.compressed_tensors import spread_block_scales
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import GRIDS, covering_scale
from djl_neo.formats.scheme import Scheme
from djl_neo.quantize import scales
from djl_neo.quantize.compensation import round_compensated
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.statistics import InputSummary

_SOLVE_ELEMENTS = 1 << 24  # of the weights in one solve on a CPU, which needs about five float32 copies of them
_CUDA_SOLVE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Readers:
    """A site's weights with smoothing applied. They are made on demand, so no float32 copy of a layer ever exists."""

    linears: Mapping[str, StoredLinear]  # the originals
    divisors: Mapping[str, Tensor]  # by linear: the smoothing of the site that it feeds, folded into its rows
    factors: Tensor
    input_scales: Mapping[Scheme, Tensor]  # for those of the readers' schemes that have static activations

    def rows(self, name: str) -> int:
        return len(self.linears[name].weight)

    def weight(self, name: str, rows: slice = slice(None)) -> Tensor:
        weight = self.linears[name].weight[rows].to(torch.float32, copy=True).mul_(self.factors)
        return weight.div_(self.divisors[name][rows, None]) if name in self.divisors else weight

    def blocks(self, names: tuple[str, ...], ranks: Ranks = ONE_RANK) -> Iterator[tuple[slice, Tensor]]:
        """This process's share of the named weights' stacked rows, in blocks of bounded size, each with its place."""
        total = sum(map(self.rows, names))
        first, last = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        height = (_CUDA_SOLVE_ELEMENTS if self.factors.is_cuda else _SOLVE_ELEMENTS) // len(self.factors)
        for start in range(first, last, height):
            parts, end = [], min(start + height, last)
            place = slice(start, end)
            for name in names:
                parts.append(self.weight(name, slice(max(start, 0), max(end, 0))))
                start, end = start - self.rows(name), end - self.rows(name)
            yield place, parts[0] if len(parts) == 1 else torch.cat(parts)

    def column_maximum(self, names: tuple[str, ...]) -> Tensor:
        return torch.stack([block.abs_().amax(0) for name in names for _, block in self.blocks((name,))]).amax(0)


def sensitivity_of(inputs: InputSummary, recipe: Recipe) -> Tensor:
    """[K]: what a squared error in each weight column costs the output, once rounding has done what it can."""
    if recipe.rounding == "compensated" and inputs.compensation:
        return inputs.energy * inputs.compensation.uncompensated
    return inputs.energy


def round_fused(
    readers: Readers, names: tuple[str, ...], scheme: Scheme, inputs: InputSummary, recipe: Recipe, ranks: Ranks
) -> dict[str, StoredLinear]:
    """Linears that runtimes fuse, solved as one, so that they share every scale of a whole tensor.

    The ranks share out the rows.
    """
    grid, dtype, factors = GRIDS[scheme.weights], getattr(torch, recipe.dtype), readers.factors
    sensitivity, sizes = sensitivity_of(inputs, recipe) / factors.square(), [readers.rows(name) for name in names]
    shared, tensor_scale = _scales_across_rows(readers, names, scheme, dtype), None
    if grid.format.scales is Scales.TWO_LEVEL:
        tensor_scale = scales.weight_tensor_scale(readers.column_maximum(names).max(), grid)
    solved: list[tuple[Tensor, ...]] = []
    for place, weight in readers.blocks(names, ranks):
        if shared is None:
            scale, zero = scales.weight_scale(weight, sensitivity, scheme, dtype, tensor_scale)
        else:
            scale, zero = shared[place], None
        if recipe.rounding == "compensated" and inputs.compensation:
            codes = round_compensated(weight, scale, inputs.energy.sqrt() / factors, inputs.compensation, grid, zero)
        else:
            groups = weight.unflatten(1, (scale.shape[1], -1)).div_(scale[..., None])
            codes = grid.round_around_(groups, None if zero is None else zero[..., None]).flatten(1)
        solved.append((codes.to(grid.storage).contiguous(), scale, *(() if zero is None else (zero.to(torch.int8),))))
    parts = (ranks.join(torch.cat(blocks)).split(sizes) for blocks in zip(*solved, strict=True))
    return {
        name: StoredLinear(
            codes,
            scale[:1] if scheme.granularity == "tensor" else scale,
            readers.input_scales.get(scheme),
            zero=next(iter(zeros), None),
            tensor_scale=tensor_scale,
            scheme=scheme,
        )
        for name, codes, scale, *zeros in zip(names, *parts, strict=True)
    }


def _scales_across_rows(readers: Readers, names: tuple[str, ...], scheme: Scheme, dtype: torch.dtype) -> Tensor | None:
    """[rows, groups], where rows share scales, which must then be settled before the rows are shared out."""
    if scheme.granularity == "tensor":
        scale = covering_scale(readers.column_maximum(names).max().view(1, 1), GRIDS[scheme.weights], dtype)
        return scale.expand(sum(map(readers.rows, names)), 1)
    if not scheme.in_blocks or not (size := scheme.group_size):
        return None

    def of_linear(name: str) -> Tensor:
        bands = (readers.weight(name, slice(start, start + size)) for start in range(0, readers.rows(name), size))
        by_block = torch.stack([scales.block_scale(band, scheme, dtype) for band in bands])
        return spread_block_scales(by_block, (readers.rows(name), len(readers.factors)), scheme)

    return torch.cat([of_linear(name) for name in names])
