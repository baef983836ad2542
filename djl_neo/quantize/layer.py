"""One decoder layer, from its tensors and its statistics to what a checkpoint stores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import GRIDS, covering_scale
from djl_neo.formats.scheme import Scheme
from djl_neo.model.layer_graph import Fold, InputGroup, LayerGraph
from djl_neo.quantize import folding, scales, smoothing
from djl_neo.quantize.alignment import align
from djl_neo.quantize.calibrate import LayerSummary
from djl_neo.quantize.outputs import OutputSummary
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.rounding import Readers, round_fused, sensitivity_of
from djl_neo.quantize.simulation import StoredLayer
from djl_neo.quantize.statistics import InputSummary


class LayerQuantizer:
    """Smooths on creation, then rounds experts team by team, then the rest. It leaves the original's tensors alone."""

    def __init__(
        self,
        original: StoredLayer,
        layer_graph: LayerGraph,
        summary: LayerSummary,
        recipe: Recipe,
        schemes: Mapping[str, Scheme | None],
        kept_wide: Collection[str] = (),
        ranks: Ranks = ONE_RANK,
        outputs: Mapping[str, OutputSummary] | None = None,
    ) -> None:
        """`schemes` has each linear's, or None to leave it unquantized. The tensors in `kept_wide` keep their type.

        `outputs` is for thorough rounding, by the first name of fused linears.
        """
        self.recipe, self.schemes = recipe, schemes
        self._original, self._layer_graph, self._summary = original, layer_graph, summary
        self._kept_wide, self._ranks = kept_wide, ranks
        self._dtype = getattr(torch, recipe.dtype)
        self._tensors = {name: tensor.to(self._dtype_of(name)) for name, tensor in original.tensors.items()}
        self._outputs = outputs if outputs and recipe.is_thorough else {}
        self._divisors: dict[str, Tensor] = {}
        self._factors: dict[str, Tensor] = {}
        # From last to first: a site that folds into another's rows must do so before those rows are looked at.
        self._readers = {
            site: self._prepare(site, original.linears, summary.inputs[site], ranks)
            for site in reversed(layer_graph.input_groups)
        }

    @property
    def takes_teams(self) -> bool:
        """Experts are rounded together only to one scheme. Thorough rounding has many tiles at once as it is."""
        by_reader = self._members(range(self._layer_graph.experts)).values()
        return not self.recipe.is_thorough and all(len({self.schemes[n] for n in names}) == 1 for names in by_reader)

    def round_team(self, team: Sequence[int], inner: Mapping[InputGroup, InputSummary]) -> dict[str, StoredLinear]:
        """`inner` has the summaries of the sites inside these experts. This process does the work alone."""
        members, originals = self._members(team), self._original.linears
        stacks = {first: StoredLinear.stack([originals[name] for name in names]) for first, names in members.items()}
        rounded: dict[str, StoredLinear] = {}
        for site in reversed(self._layer_graph.expert_groups):
            own = site.of_expert(team[0])
            rounded |= self._round(own, self._prepare(own, stacks, inner[site], ONE_RANK), inner[site], ONE_RANK)
        for site, readers in self._readers.items():
            own, inputs = site.of_expert(team[0]), self._summary.inputs[site]
            rounded |= self._round(own, replace(readers, linears=stacks), inputs, ONE_RANK)
        linears: dict[str, StoredLinear] = {}
        for first, names in members.items():
            linears.update(zip(names, rounded[first].unstack(), strict=True))
            for applied in (self._factors, self._divisors):
                if first in applied:
                    applied.update(zip(names, applied[first].expand(len(names), -1), strict=True))
        return linears

    def finish(self, experts: dict[str, StoredLinear]) -> StoredLayer:
        """`experts` has what `round_team` gave for all of them."""
        layer = StoredLayer(experts, self._tensors)
        for site in self._layer_graph.expert_groups:
            names = [name for number in range(self._layer_graph.experts) for name in site.of_expert(number).linears]
            _share_input_scales(experts, [name for name in names if name in experts])
        for site, readers in self._readers.items():
            layer.linears |= self._round(site, readers, self._summary.inputs[site], self._ranks)
        if self.recipe.scheme.kv_cache and self._layer_graph.attention:
            layer.kv_scales = self._kv_scales(self.recipe.scheme.kv_cache)
        return layer

    def smoothing_of(self, name: str) -> tuple[Tensor, Tensor | float]:
        """Of a linear that has been rounded: what its input and its output are divided by."""
        return self._factors[name], self._divisors.get(name, 1.0)

    def _members(self, team: Sequence[int]) -> dict[str, tuple[str, ...]]:
        """The names of each linear in all these experts. Their stack goes by the first."""
        input_groups = *self._layer_graph.input_groups, *self._layer_graph.expert_groups
        by_site = ([site.of_expert(number).linears for number in team] for site in input_groups)
        return {names[0]: names for readers in by_site for names in zip(*readers, strict=True)}

    def _dtype_of(self, name: str) -> torch.dtype:
        tensor = self._original.tensors[name]
        return self._dtype if tensor.is_floating_point() and name not in self._kept_wide else tensor.dtype

    def _prepare(
        self, site: InputGroup, linears: Mapping[str, StoredLinear], inputs: InputSummary, ranks: Ranks
    ) -> Readers:
        """Settles what a site's readers share: the smoothing, and a static scale of the input."""
        routed = (name for number in range(self._layer_graph.experts) for name in site.of_expert(number).linears)
        by_name = {name: scheme for name in (*site.linears, *routed) if (scheme := self.schemes[name])}
        names, schemes = tuple(by_name), list(dict.fromkeys(by_name.values()))
        readers = Readers(linears, self._divisors, torch.ones_like(inputs.maximum), {})
        if names and site.fold and self.recipe.smoothing is not None:
            narrowest = min(schemes, key=lambda scheme: scheme.weight_format.bits)  # it has the most to gain
            weights = self._row_weights(site)
            factors = ranks.agree_(_smoothing_factors(readers, names, weights, narrowest, inputs, site, self.recipe))
            readers = replace(readers, factors=self._fold(site, site.fold, factors))
        static = {
            scheme: GRIDS[scheme.activations] for scheme in schemes if scheme.activations and not scheme.per_token
        }
        if not static:
            return readers
        columns = torch.zeros_like(inputs.maximum)
        for _, block in readers.thinned(names, 8).blocks(names):
            columns += block.square_().sum(-2)
        seen = inputs.maximum / readers.factors, inputs.sample / readers.factors[..., None, :], columns
        found = {scheme: ranks.agree_(scales.input_scale(*seen, grid, self._dtype)) for scheme, grid in static.items()}
        return replace(readers, input_scales=found)

    def _row_weights(self, site: InputGroup) -> dict[str, Tensor]:
        """By reader: how much an error in each row counts. Empty unless that is known of them all."""
        fused = site.fused_linears
        if site.expert_linears or not all(names[0] in self._outputs for names in fused):
            return {}
        spread = torch.cat([self._outputs[names[0]].energy for names in fused]).sqrt()
        sizes = {name: len(self._original.linears[name].weight) for names in fused for name in names}
        return dict(zip(sizes, (spread / spread.mean())[:, None].split(list(sizes.values())), strict=True))

    def _fold(self, site: InputGroup, fold: Fold, factors: Tensor) -> Tensor:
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
        for name in (f"{bystander}.weight" for bystander in site.unquantized):
            self._tensors[name] = (originals[name] * factors).to(self._dtype_of(name))
        return factors

    def _round(self, site: InputGroup, readers: Readers, inputs: InputSummary, ranks: Ranks) -> dict[str, StoredLinear]:
        linears: dict[str, StoredLinear] = {}
        self._factors |= dict.fromkeys(site.linears, readers.factors)
        for names in site.fused_linears:
            if scheme := self.schemes[names[0]]:
                linears |= round_fused(readers, names, scheme, inputs, self._outputs.get(names[0]), self.recipe, ranks)
            else:
                linears |= {name: StoredLinear(readers.weight(name).to(self._dtype)) for name in names}
        for name, linear in linears.items():
            if (bias := readers.linears[name].bias) is not None:
                linears[name] = replace(linear, bias=(bias.float() / self._divisors.get(name, 1.0)).to(self._dtype))
        return linears

    def _kv_scales(self, kv_cache: str) -> tuple[Tensor, Tensor]:
        """One scale for both K and V, which is all that TensorRT-LLM can hold."""
        values, site = self._summary.value_maximum, self._layer_graph.value_group
        if site and site.fold:
            values = values / folding.own_factors(self._readers[site].factors, site.fold)
        peak = torch.maximum(self._summary.key_maximum, values.max())
        scale = covering_scale(peak, GRIDS[kv_cache], self._dtype)
        return scale, scale


def _smoothing_factors(
    readers: Readers,
    names: tuple[str, ...],
    row_weights: Mapping[str, Tensor],
    scheme: Scheme,
    inputs: InputSummary,
    site: InputGroup,
    recipe: Recipe,
) -> Tensor:
    fold = site.fold
    assert fold
    maximum = smoothing.tie(inputs.maximum, fold.sharing, torch.amax)
    if recipe.smoothing == "search":
        stride = -(-sum(map(readers.rows, names)) // smoothing.SEARCH_ROWS)
        rows = torch.cat([readers.linears[name].weight[..., ::stride, :] for name in names], -2).float()
        if row_weights:
            rows *= torch.cat([row_weights[name][::stride] for name in names])
        factors = smoothing.search(rows, inputs, sensitivity_of(inputs, scheme, recipe), scheme, fold.sharing)
    else:
        weight_maximum = smoothing.tie(readers.column_maximum(names), fold.sharing, torch.amax)
        factors = smoothing.smoothquant(maximum, weight_maximum, float(recipe.smoothing or 0))
    factors = folding.within_range(factors, maximum, getattr(torch, recipe.dtype))
    if not scheme.has_coarse_scales:
        return factors
    # Each linear has its say in the choice, but the experts have one between them.
    parts = [(name,) for name in names if name in site.linears] + [tuple(n for n in names if n not in site.linears)]
    blocks = (block for part in parts for _, block in replace(readers, factors=factors).blocks(part))
    return factors * align(blocks, sensitivity_of(inputs, scheme, recipe) / factors.square(), scheme, fold.sharing)


def _share_input_scales(linears: dict[str, StoredLinear], names: list[str]) -> None:
    """Runtimes scale the inputs of all experts' down projections alike, by the largest scale."""
    if input_scales := {name: scale for name in names if (scale := linears[name].input_scale) is not None}:
        largest = torch.stack(list(input_scales.values())).amax(0)
        linears |= {name: replace(linears[name], input_scale=largest) for name in input_scales}
