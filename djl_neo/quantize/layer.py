"""Quantizing one decoder layer: smooth each group of linears that share an input, then round their weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from djl_neo.formats.grids import GRIDS
from djl_neo.formats.linear import StoredLayer, StoredLinear
from djl_neo.formats.scheme import Scheme
from djl_neo.model.layer_graph import Fold, InputGroup, LayerGraph
from djl_neo.quantize import smoothing
from djl_neo.quantize.calibrate import LayerStats
from djl_neo.quantize.distributed import ONE_RANK, Ranks
from djl_neo.quantize.observers import InputStats
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.rounding import SmoothedWeights, round_fused, sensitivity_of
from djl_neo.quantize.yaqa import Fisher


class LayerQuantizer:
    """Smooths when it is created. Call `round_experts` for each batch of them, then `finish`. The original is kept."""

    def __init__(
        self,
        original: StoredLayer,
        graph: LayerGraph,
        stats: LayerStats,
        recipe: Recipe,
        schemes: Mapping[str, Scheme | None],
        kept_wide: Collection[str] = (),
        ranks: Ranks = ONE_RANK,
        fisher: Mapping[str, Fisher] | None = None,
    ) -> None:
        """`schemes` has each linear's, or None to leave it unquantized. The tensors in `kept_wide` keep their type.

        `fisher` is for YAQA, by the first name of fused linears.
        """
        self.recipe, self.schemes = recipe, schemes
        self._original, self._graph, self._stats = original, graph, stats
        self._kept_wide, self._ranks = kept_wide, ranks
        self._dtype = getattr(torch, recipe.dtype)
        self._tensors = {name: tensor.to(self._dtype_of(name)) for name, tensor in original.tensors.items()}
        self._fisher = fisher if fisher and recipe.is_thorough else {}
        self._divisors: dict[str, Tensor] = {}
        self._factors: dict[str, Tensor] = {}
        # From last to first: down_proj's factors change up_proj's rows, which the search for up_proj's own reads.
        self._weights = {
            group: self._prepare(group, original.linears, stats.inputs[group], ranks)
            for group in reversed(graph.input_groups)
        }
        self._rounded: dict[InputGroup, dict[str, StoredLinear]] = {}

    @property
    def batches_experts(self) -> bool:
        """Only experts of one scheme can be batched. YAQA gains nothing by it, having many tiles at once already."""
        by_linear = self._members(range(self._graph.experts)).values()
        return not self.recipe.is_thorough and all(len({self.schemes[n] for n in names}) == 1 for names in by_linear)

    def round_experts(self, batch: Sequence[int], inner: Mapping[InputGroup, InputStats]) -> dict[str, StoredLinear]:
        """`inner` has the statistics of the inputs inside these experts. No other rank takes part."""
        members, originals = self._members(batch), self._original.linears
        stacks = {first: StoredLinear.stack([originals[name] for name in names]) for first, names in members.items()}
        rounded: dict[str, StoredLinear] = {}
        for group in reversed(self._graph.expert_groups):
            own = group.of_expert(batch[0])
            rounded |= self._round(own, self._prepare(own, stacks, inner[group], ONE_RANK), inner[group], ONE_RANK)
        for group, weights in self._weights.items():
            own, inputs = group.of_expert(batch[0]), self._stats.inputs[group]
            rounded |= self._round(own, replace(weights, linears=stacks), inputs, ONE_RANK)
        linears: dict[str, StoredLinear] = {}
        for first, names in members.items():
            linears.update(zip(names, rounded[first].unstack(), strict=True))
            for applied in (self._factors, self._divisors):
                if first in applied:
                    applied.update(zip(names, applied[first].expand(len(names), -1), strict=True))
        return linears

    def finish(self, experts: dict[str, StoredLinear]) -> StoredLayer:
        """`experts` has what `round_experts` gave for all of them."""
        for group in self._weights:
            self.round_group(group)
        return self._layer(experts, {})

    def refit(self, group: InputGroup, shift: Tensor) -> None:
        """Adds to the smoothed weight of a group's only linear, before it is rounded."""
        self._weights[group] = replace(self._weights[group], shift=shift)

    def round_group(self, group: InputGroup) -> None:
        """Rounds its linears, but for experts', unless that has been done."""
        if group not in self._rounded:
            self._rounded[group] = self._round(group, self._weights[group], self._stats.inputs[group], self._ranks)
            self._weights[group] = replace(self._weights[group], shift=None)

    def so_far(self, experts: dict[str, StoredLinear], unrounded: str | None) -> StoredLayer:
        """A layer that can run as far as it is rounded, and through one more linear, which is only smoothed."""
        rest = dict(self._original.linears)
        for group, weights in self._weights.items():
            if unrounded in group.linears:
                rest[unrounded] = replace(rest[unrounded], weight=weights.weight(unrounded))
        return self._layer(experts, rest)

    def _layer(self, experts: dict[str, StoredLinear], rest: dict[str, StoredLinear]) -> StoredLayer:
        for group in self._graph.expert_groups:
            names = [name for number in range(self._graph.experts) for name in group.of_expert(number).linears]
            _share_input_scales(experts, [name for name in names if name in experts])
        layer = StoredLayer(rest | experts, self._tensors)
        for group in self._weights:
            layer.linears |= self._rounded.get(group, {})
        if self.recipe.scheme.kv_cache and self._graph.attention:
            layer.kv_scales = self._kv_scales(self.recipe.scheme.kv_cache)
        return layer

    def smoothing_of(self, name: str) -> tuple[Tensor, Tensor | float]:
        """Of a linear that has been rounded: what its input and its output are divided by."""
        return self._factors[name], self._divisors.get(name, 1.0)

    def _members(self, batch: Sequence[int]) -> dict[str, tuple[str, ...]]:
        """Each linear's names in all these experts. Their stack has the first one's name."""
        input_groups = *self._graph.input_groups, *self._graph.expert_groups
        by_group = ([group.of_expert(number).linears for number in batch] for group in input_groups)
        return {names[0]: names for weights in by_group for names in zip(*weights, strict=True)}

    def _dtype_of(self, name: str) -> torch.dtype:
        tensor = self._original.tensors[name]
        return self._dtype if tensor.is_floating_point() and name not in self._kept_wide else tensor.dtype

    def _prepare(
        self, group: InputGroup, linears: Mapping[str, StoredLinear], inputs: InputStats, ranks: Ranks
    ) -> SmoothedWeights:
        """Chooses what a group's linears share: the smoothing factors, and the input's static scale."""
        routed = (name for number in range(self._graph.experts) for name in group.of_expert(number).linears)
        by_name = {name: scheme for name in (*group.linears, *routed) if (scheme := self.schemes[name])}
        names, schemes = tuple(by_name), list(dict.fromkeys(by_name.values()))
        weights = SmoothedWeights(linears, self._divisors, torch.ones_like(inputs.maximum), {})
        if names and group.fold and self.recipe.smoothing is not None:
            narrowest = min(schemes, key=lambda scheme: scheme.weight_format.bits)  # it has the most to gain
            factors = _smoothing_factors(
                weights, names, self._row_weights(group), narrowest, inputs, group, self.recipe
            )
            weights = replace(weights, factors=self._fold(group, group.fold, ranks.broadcast_(factors)))
        static = {
            scheme: GRIDS[scheme.activations] for scheme in schemes if scheme.activations and not scheme.per_token
        }
        if not static:
            return weights
        columns = torch.zeros_like(inputs.maximum)
        for _, block in weights.thinned(names, 8).blocks(names):
            columns += block.square_().sum(-2)
        seen = inputs.maximum / weights.factors.abs(), inputs.sample / weights.factors[..., None, :], columns
        found = {scheme: ranks.broadcast_(grid.input_scale(*seen, self._dtype)) for scheme, grid in static.items()}
        return replace(weights, input_scales=found)

    def _row_weights(self, group: InputGroup) -> dict[str, Tensor]:
        """By linear: how much an error in each row counts. Empty unless all have a Fisher estimate."""
        fused = group.fused_linears
        if group.expert_linears or not all(names[0] in self._fisher for names in fused):
            return {}
        rms = torch.cat([self._fisher[names[0]].diagonal for names in fused]).sqrt()
        sizes = {name: len(self._original.linears[name].weight) for names in fused for name in names}
        return dict(zip(sizes, (rms / rms.mean())[:, None].split(list(sizes.values())), strict=True))

    def _fold(self, group: InputGroup, fold: Fold, factors: Tensor) -> Tensor:
        """Divides the producer's output, and returns the factors that this really applies."""
        originals, weight, bias = self._original.tensors, f"{fold.producer}.weight", f"{fold.producer}.bias"
        if fold.norm_offset is None:
            divisors = smoothing.row_divisors(factors, fold, len(self._original.linears[fold.producer].weight))
            self._divisors[fold.producer] = divisors * self._divisors.get(fold.producer, 1.0)
        else:
            self._tensors[weight], factors = smoothing.fold_into_norm(
                originals[weight], factors, fold, self._dtype_of(weight)
            )
            if bias in originals:
                self._tensors[bias] = (originals[bias] / smoothing.own_factors(factors, fold)).to(self._dtype_of(bias))
        for name in (f"{other}.weight" for other in group.unquantized):
            self._tensors[name] = (originals[name] * factors).to(self._dtype_of(name))
        return factors

    def _round(
        self, group: InputGroup, weights: SmoothedWeights, inputs: InputStats, ranks: Ranks
    ) -> dict[str, StoredLinear]:
        linears: dict[str, StoredLinear] = {}
        self._factors |= dict.fromkeys(group.linears, weights.factors)
        for names in group.fused_linears:
            if scheme := self.schemes[names[0]]:
                linears |= round_fused(weights, names, scheme, inputs, self._fisher.get(names[0]), self.recipe, ranks)
            else:
                plain = replace(weights, shift=None)  # what the user excluded keeps its values
                linears |= {name: StoredLinear(plain.weight(name).to(self._dtype)) for name in names}
        for name, linear in linears.items():
            if (bias := weights.linears[name].bias) is not None:
                linears[name] = replace(linear, bias=(bias.float() / self._divisors.get(name, 1.0)).to(self._dtype))
        return linears

    def _kv_scales(self, kv_cache: str) -> tuple[Tensor, Tensor]:
        """One scale for both K and V, which is all that TensorRT-LLM can hold."""
        values, group = self._stats.value_maximum, self._graph.value_group
        if group and group.fold:
            values = values / smoothing.own_factors(self._weights[group].factors, group.fold).abs()
        peak = torch.maximum(self._stats.key_maximum, values.max())
        scale = GRIDS[kv_cache].covering_scale(peak, self._dtype)
        return scale, scale


def _smoothing_factors(
    weights: SmoothedWeights,
    names: tuple[str, ...],
    row_weights: Mapping[str, Tensor],
    scheme: Scheme,
    inputs: InputStats,
    group: InputGroup,
    recipe: Recipe,
) -> Tensor:
    fold = group.fold
    assert fold
    tie = partial(smoothing.tie, fold.sharing)
    maximum, rows = tie(inputs.maximum, torch.amax), partial(_some_rows, weights, names, row_weights)
    if recipe.smoothing == "search":
        sensitivity = sensitivity_of(inputs, scheme, recipe)
        factors = smoothing.search(rows(smoothing.SEARCH_ROWS), inputs, sensitivity, scheme, fold.sharing)
    else:
        weight_maximum = tie(weights.column_maximum(names), torch.amax)
        factors = smoothing.smoothquant(maximum, weight_maximum, float(recipe.smoothing or 0))
    factors = smoothing.within_range(factors, maximum, getattr(torch, recipe.dtype))
    if scheme.favours_negatives and fold.takes_signs and recipe.smoothing == "search":
        factors *= smoothing.signs(
            rows(smoothing.SIGN_ROWS).mul_(factors[..., None, :]), scheme.group_size, fold.sharing
        )
    if not scheme.has_coarse_scales:
        return factors
    # Each dense linear has equal weight in the choice. All experts together count as one.
    parts = [(name,) for name in names if name in group.linears] + [tuple(n for n in names if n not in group.linears)]
    blocks = (block for part in parts for _, block in replace(weights, factors=factors).blocks(part))
    sensitivity = sensitivity_of(inputs, scheme, recipe) / factors.square()
    return factors * GRIDS[scheme.weights].align(blocks, sensitivity, scheme, tie)


def _some_rows(
    weights: SmoothedWeights, names: tuple[str, ...], row_weights: Mapping[str, Tensor], most: int
) -> Tensor:
    """Evenly spread over the linears, and weighted. Of a later input's smoothing, they have only the signs."""
    stride = -(-sum(map(weights.rows, names)) // most)
    signs = {name: weights.divisors[name].sign() for name in names if name in weights.divisors}
    rows = replace(weights, divisors=signs).thinned(names, stride).joined(dict.fromkeys(names, slice(None)))
    return rows.mul_(torch.cat([row_weights[name][::stride] for name in names])) if row_weights else rows


def _share_input_scales(linears: dict[str, StoredLinear], names: list[str]) -> None:
    """Runtimes give the inputs of all experts' down projections one scale, the largest."""
    if input_scales := {name: scale for name in names if (scale := linears[name].input_scale) is not None}:
        largest = torch.stack(list(input_scales.values())).amax(0)
        linears |= {name: replace(linears[name], input_scale=largest) for name in input_scales}
