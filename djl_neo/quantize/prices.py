"""What each linear adds to the KL in a recipe's format and in its wider one, for a budget to choose by.

Each layer is quantized both ways on some windows. On others, the errors of its linears are weighed by the gradients.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.formats.linear import StoredLinear
from djl_neo.host.compute import choose_device
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.budget import BitAllocator
from djl_neo.quantize.calibrate import Calibration
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.ranks import ONE_RANK
from djl_neo.quantize.recipe import BUDGET_SWEEPS, Recipe
from djl_neo.quantize.simulated_linear import FakeQuantLinear
from djl_neo.quantize.statistics import CostlyStatistics
from djl_neo.quantize.sweep import Step, gradient_windows, reverse_sweep


def spend_budget(
    model: LazyModel, recipe: Recipe, sequences: Tensor, scratch: Path
) -> tuple[Recipe, list[dict[str, Any]]]:
    """The recipe with its choice as overrides, and for the report each unit with its prices."""
    allocator = BitAllocator(model.graph.shape, recipe)
    prices = [
        {name: sum(each[linear] for linear in unit.linears) for name, unit in allocator.units.items()}
        for each in measure_prices(model, recipe, sequences, scratch)
    ]
    chosen = allocator.choose({name: prices[0][name] - prices[1][name] for name in allocator.units})
    choice = [
        {"layer": model.layers[unit.layer].number, "first_linear": name, "widened": name in chosen}
        | {"kl": prices[0][name], "wider_kl": prices[1][name]}
        for name, unit in allocator.units.items()
    ]
    return allocator.spent_on(chosen), choice


def measure_prices(model: LazyModel, recipe: Recipe, sequences: Tensor, scratch: Path | None) -> list[dict[str, float]]:
    """In nats a token, by full stored name: in the recipe's own scheme, and in the wider one."""
    assert recipe.budget
    compute, share = choose_device(), gradient_windows(sequences, BUDGET_SWEEPS)
    priced = share[: max(1, len(share) // 3)]
    seen = share[len(priced) :] if len(share) > 1 else share
    trial = replace(recipe, rounding="compensated") if recipe.is_thorough else recipe
    wanted, departures = CostlyStatistics.read_by([trial]), recipe.assignment(model.graph.shape).overrides
    calibration = Calibration(model.runner(compute.device), seen, None, wanted, compute, ONE_RANK)
    prices: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]  # no token may reach an expert
    for step in reverse_sweep(model, priced, compute, scratch, onlookers=seen):
        calibration.batches = step.onlookers
        summary = calibration.observe(step.layer, step.layer_graph, step.original, last=True)
        stored = {name: step.layer.stored_name(name) for name in step.original.linears}
        quantizers = [
            LayerQuantizer(
                step.original,
                step.layer_graph,
                summary,
                trial,
                {name: departures.get(full, usual) for name, full in stored.items()},
            )
            for usual in (recipe.scheme, recipe.budget.wider)
        ]
        experts: list[dict[str, StoredLinear]] = [{}, {}]
        for turn in filter(None, summary.experts(all(quantizer.takes_teams for quantizer in quantizers))):
            experts = [done | quantizer.round_team(*turn) for done, quantizer in zip(experts, quantizers, strict=True)]
        rounded = [_Rounded(each, each.finish(done).linears) for each, done in zip(quantizers, experts, strict=True)]
        for name, sums in _weighed_errors(step, rounded).items():
            for each, total in zip(prices, sums, strict=True):
                each[stored[name]] = total / (2 * priced.numel())
        del summary, quantizers, experts, rounded
    return prices


class _Rounded:
    """A layer's quantized linears, as they act on the original's unsmoothed inputs."""

    def __init__(self, quantizer: LayerQuantizer, linears: dict[str, StoredLinear]) -> None:
        self._linears, self._smoothing = linears, {name: quantizer.smoothing_of(name) for name in linears}

    def output(self, name: str, inputs: Tensor) -> Tensor:
        factors, divisors = self._smoothing[name]
        return _product(self._linears[name], inputs / factors).mul_(divisors)


def _weighed_errors(step: Step, rounded: list[_Rounded]) -> dict[str, list[float]]:
    """Rows err independently, so only the squares of gradient x error are summed: their products are just noise."""
    sums: dict[str, Tensor] = {}
    for products in step.products:
        for name, calls in products.items():
            for inputs, gradient in calls:
                exact = _product(step.original.linears[name], wide := inputs.float())
                errors = (each.output(name, wide).sub_(exact).mul_(gradient) for each in rounded)
                sums[name] = torch.stack([error.square_().sum() for error in errors]) + sums.get(name, 0)
    return dict(zip(sums, torch.stack(list(sums.values())).nan_to_num_().tolist(), strict=True)) if sums else {}


def _product(linear: StoredLinear, inputs: Tensor) -> Tensor:
    return FakeQuantLinear(replace(linear, bias=None), torch.float32, routed=False, widen_once=False)(inputs)
