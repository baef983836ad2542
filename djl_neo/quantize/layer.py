"""One decoder layer, from its tensors and its statistics to what a checkpoint stores."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from djl_neo.formats.numbers import FORMATS, StoredLinear, covering_scale
from djl_neo.model.sites import Fold, Site, Wiring
from djl_neo.quantize import folding, scales, smoothing
from djl_neo.quantize.calibrate import LayerSummary
from djl_neo.quantize.compensation import round_compensated
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.simulation import QuantizedLayer
from djl_neo.quantize.statistics import InputSummary

_SOLVE_ELEMENTS = 1 << 24  # of the weights in one solve on a CPU, which needs about five float32 copies of them
_CUDA_SOLVE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class _Readers:
    """A site's weights with smoothing applied. They are made on demand, so no float32 copy of a layer ever exists."""

    linears: Mapping[str, StoredLinear]  # the originals
    divisors: Mapping[str, Tensor]  # by linear: the smoothing of the site that it feeds, folded into its rows
    factors: Tensor
    input_scale: Tensor | None = None

    def rows(self, name: str) -> int:
        return len(self.linears[name].weight)

    def weight(self, name: str, rows: slice = slice(None)) -> Tensor:
        weight = self.linears[name].weight[rows].to(torch.float32, copy=True).mul_(self.factors)
        return weight.div_(self.divisors[name][rows, None]) if name in self.divisors else weight

    def blocks(self, names: tuple[str, ...], ranks: Ranks = ONE_RANK) -> Iterator[Tensor]:
        """This process's share of the named weights' stacked rows, in blocks of bounded size."""
        total = sum(map(self.rows, names))
        first, last = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        height = (_CUDA_SOLVE_ELEMENTS if self.factors.is_cuda else _SOLVE_ELEMENTS) // len(self.factors)
        for start in range(first, last, height):
            parts, end = [], min(start + height, last)
            for name in names:
                parts.append(self.weight(name, slice(max(start, 0), max(end, 0))))
                start, end = start - self.rows(name), end - self.rows(name)
            yield parts[0] if len(parts) == 1 else torch.cat(parts)

    def column_maximum(self, names: tuple[str, ...]) -> Tensor:
        return torch.stack([block.abs_().amax(0) for name in names for block in self.blocks((name,))]).amax(0)


class LayerQuantizer:
    """Smooths on creation, then rounds experts one by one, then the rest. It leaves the original's tensors alone."""

    def __init__(
        self,
        original: QuantizedLayer,
        wiring: Wiring,
        summary: LayerSummary,
        recipe: Recipe,
        excluded: Collection[str] = (),
        kept_wide: Collection[str] = (),
        ranks: Ranks = ONE_RANK,
    ) -> None:
        """`excluded` are the linears that stay unquantized, and `kept_wide` the tensors that keep their type."""
        self.recipe = recipe
        self._original, self._wiring, self._summary = original, wiring, summary
        self._excluded, self._kept_wide, self._ranks = excluded, kept_wide, ranks
        self._dtype = getattr(torch, recipe.dtype)
        self._tensors = {name: tensor.to(self._dtype_of(name)) for name, tensor in original.tensors.items()}
        self._divisors: dict[str, Tensor] = {}
        # From last to first: a site that folds into another's rows must do so before those rows are looked at.
        self._readers = {site: self._prepare(site, summary.inputs[site], ranks) for site in reversed(wiring.sites)}

    def round_expert(self, number: int, inner: Mapping[Site, InputSummary]) -> dict[str, StoredLinear]:
        """`inner` has the summaries of the sites inside it. This process does the work alone."""
        linears: dict[str, StoredLinear] = {}
        for site in reversed(self._wiring.expert_sites):
            own = site.of_expert(number)
            linears |= self._round(own, self._prepare(own, inner[site], ONE_RANK), inner[site], ONE_RANK)
        for site, readers in self._readers.items():
            linears |= self._round(site.of_expert(number), readers, self._summary.inputs[site], ONE_RANK)
        return linears

    def finish(self, experts: dict[str, StoredLinear]) -> QuantizedLayer:
        """`experts` has what `round_expert` gave for all of them."""
        layer = QuantizedLayer(experts, self._tensors)
        for site in self._wiring.expert_sites:
            names = [name for number in range(self._wiring.experts) for name in site.of_expert(number).readers]
            _share_input_scales(experts, [name for name in names if name in experts])
        for site, readers in self._readers.items():
            layer.linears |= self._round(site, readers, self._summary.inputs[site], self._ranks)
        if self.recipe.scheme.kv_cache and self._wiring.attention:
            layer.kv_scales = self._kv_scales(self.recipe.scheme.kv_cache)
        return layer

    def _dtype_of(self, name: str) -> torch.dtype:
        tensor = self._original.tensors[name]
        return self._dtype if tensor.is_floating_point() and name not in self._kept_wide else tensor.dtype

    def _prepare(self, site: Site, inputs: InputSummary, ranks: Ranks) -> _Readers:
        """Settles what a site's readers share: the smoothing, and a static scale of the input."""
        routed = (name for number in range(self._wiring.experts) for name in site.of_expert(number).readers)
        names = tuple(name for name in (*site.readers, *routed) if name not in self._excluded)
        readers = _Readers(self._original.linears, self._divisors, torch.ones_like(inputs.maximum))
        if names and site.fold and self.recipe.smoothing is not None:
            factors = ranks.agree_(_smoothing_factors(readers, names, inputs, site.fold, self.recipe))
            readers = replace(readers, factors=self._fold(site, site.fold, factors))
        if names and (activations := self.recipe.scheme.activations) and not self.recipe.scheme.per_token:
            every_eighth_row = (readers.weight(name, slice(None, None, 8)) for name in names)
            columns = torch.stack([rows.square_().sum(0) for rows in every_eighth_row]).sum(0)
            maximum, sample = inputs.maximum / readers.factors, inputs.sample / readers.factors
            scale = scales.input_scale(maximum, sample, columns, FORMATS[activations], self._dtype)
            readers = replace(readers, input_scale=ranks.agree_(scale))
        return readers

    def _fold(self, site: Site, fold: Fold, factors: Tensor) -> Tensor:
        """Divides the producer's output, and returns the factors that this really applies."""
        originals, weight, bias = self._original.tensors, f"{fold.producer}.weight", f"{fold.producer}.bias"
        if fold.norm_offset is None:
            divisors = folding.row_divisors(factors, fold, len(self._original.linears[fold.producer].weight))
            self._divisors[fold.producer] = divisors * self._divisors.get(fold.producer, 1.0)
        else:
            self._tensors[weight], factors = folding.fold_into_norm(
                originals[weight], factors, fold, self._dtype_of(weight)
            )
            if bias in originals:
                self._tensors[bias] = (originals[bias] / folding.own_factors(factors, fold)).to(self._dtype_of(bias))
        for name in (f"{bystander}.weight" for bystander in site.bystanders):
            self._tensors[name] = (originals[name] * factors).to(self._dtype_of(name))
        return factors

    def _round(self, site: Site, readers: _Readers, inputs: InputSummary, ranks: Ranks) -> dict[str, StoredLinear]:
        linears: dict[str, StoredLinear] = {}
        for names in site.fused_readers:
            if names[0] in self._excluded:
                linears |= {name: StoredLinear(readers.weight(name).to(self._dtype)) for name in names}
            else:
                linears |= round_fused(readers, names, inputs, self.recipe, ranks)
        for name, linear in linears.items():
            if (bias := self._original.linears[name].bias) is not None:
                linears[name] = replace(linear, bias=(bias.float() / self._divisors.get(name, 1.0)).to(self._dtype))
        return linears

    def _kv_scales(self, number_format: str) -> tuple[Tensor, Tensor]:
        """One scale for both K and V, which is all that TensorRT-LLM can hold."""
        values, site = self._summary.value_maximum, self._wiring.value_site
        if site and site.fold:
            values = values / folding.own_factors(self._readers[site].factors, site.fold)
        peak = torch.maximum(self._summary.key_maximum, values.max())
        scale = covering_scale(peak, FORMATS[number_format], self._dtype)
        return scale, scale


def _sensitivity(inputs: InputSummary, recipe: Recipe) -> Tensor:
    """[K]: what a squared error in each weight column costs the output, once rounding has done what it can."""
    if recipe.rounding == "compensated" and inputs.compensation:
        return inputs.energy * inputs.compensation.uncompensated
    return inputs.energy


def _smoothing_factors(
    readers: _Readers, names: tuple[str, ...], inputs: InputSummary, fold: Fold, recipe: Recipe
) -> Tensor:
    maximum = smoothing.tie(inputs.maximum, fold.sharing, torch.amax)
    if recipe.smoothing == "search":
        stride = -(-sum(map(readers.rows, names)) // smoothing.SEARCH_ROWS)
        rows = torch.cat([readers.linears[name].weight[::stride].float() for name in names])
        factors = smoothing.search(rows, inputs, _sensitivity(inputs, recipe), recipe.scheme, fold.sharing)
    else:
        weight_maximum = smoothing.tie(readers.column_maximum(names), fold.sharing, torch.amax)
        factors = smoothing.smoothquant(maximum, weight_maximum, float(recipe.smoothing or 0))
    return folding.within_range(factors, maximum, getattr(torch, recipe.dtype))


def round_fused(
    readers: _Readers, names: tuple[str, ...], inputs: InputSummary, recipe: Recipe, ranks: Ranks
) -> dict[str, StoredLinear]:
    """Linears that runtimes fuse, solved as one. The ranks share out its rows."""
    scheme, dtype, factors = recipe.scheme, getattr(torch, recipe.dtype), readers.factors
    number_format = FORMATS[scheme.weights]
    sensitivity = _sensitivity(inputs, recipe) / factors.square()
    tensor_scale = None
    if scheme.granularity == "tensor":
        tensor_scale = covering_scale(readers.column_maximum(names).max().view(1, 1), number_format, dtype)
    code_blocks, scale_blocks = [], []
    for weight in readers.blocks(names, ranks):
        if tensor_scale is None:
            scale = scales.weight_scale(weight, sensitivity, scheme, dtype)
        else:
            scale = tensor_scale.expand(len(weight), 1)
        if recipe.rounding == "compensated" and inputs.compensation:
            spread = inputs.energy.sqrt() / factors
            codes = round_compensated(weight, scale, spread, inputs.compensation, number_format)
        else:
            groups = weight.unflatten(1, (scale.shape[1], -1))
            codes = number_format.round_(groups.div_(scale[..., None])).flatten(1)
        code_blocks.append(codes.to(number_format.storage).contiguous())
        scale_blocks.append(scale)
    sizes = [readers.rows(name) for name in names]
    all_codes, all_scales = (ranks.join(torch.cat(blocks)).split(sizes) for blocks in (code_blocks, scale_blocks))
    return {
        name: StoredLinear(codes, scale if tensor_scale is None else tensor_scale, readers.input_scale)
        for name, codes, scale in zip(names, all_codes, all_scales, strict=True)
    }


def _share_input_scales(linears: dict[str, StoredLinear], names: list[str]) -> None:
    """Runtimes scale the inputs of all experts' down projections alike, by the largest scale."""
    if input_scales := {name: scale for name in names if (scale := linears[name].input_scale) is not None}:
        largest = torch.stack(list(input_scales.values())).amax(0)
        linears |= {name: replace(linears[name], input_scale=largest) for name in input_scales}
