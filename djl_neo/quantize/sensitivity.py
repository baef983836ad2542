"""Sensitivity: the KL that each linear adds in a recipe's format and in its wider one, for a budget to choose by.

Each layer is quantized both ways on some samples. On others, its linears' errors are weighted by their gradients.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.formats.linear import StoredLinear
from djl_neo.host.compute import choose_device
from djl_neo.host.offload import DiskOffload
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import Sample, count_tokens
from djl_neo.quantize.allocation import BitAllocator
from djl_neo.quantize.calibrate import observe
from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.fake_quant import FakeQuantLinear
from djl_neo.quantize.gradients import Gradients, backward_pass, gradient_samples
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.observers import StatsNeeded
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.sequential import round_experts
from djl_neo.quantize.walk import Step, Stream


def spend_budget(
    model: LazyModel, recipe: Recipe, samples: Sequence[Sample], scratch: Path
) -> tuple[Recipe, list[dict[str, Any]]]:
    """The recipe with the chosen units as overrides, and for the report each unit with its KL in both formats."""
    allocator = BitAllocator(model.graph.shape, recipe)
    narrow, wide = (
        {name: sum(each[linear] for linear in unit.linears) for name, unit in allocator.units.items()}
        for each in measure_sensitivity(model, recipe, samples, scratch)
    )
    chosen = allocator.choose({name: narrow[name] - wide[name] for name in allocator.units})
    choice = [
        {"layer": model.layers[unit.layer].number, "first_linear": name, "widened": name in chosen}
        | {"kl": narrow[name], "wider_kl": wide[name]}
        for name, unit in allocator.units.items()
    ]
    return allocator.spent_on(chosen), choice


def measure_sensitivity(
    model: LazyModel, recipe: Recipe, samples: Sequence[Sample], scratch: Path | None
) -> list[dict[str, float]]:
    """In nats a token, by full stored name: in the recipe's own scheme, and in the wider one."""
    assert recipe.budget
    compute, share = choose_device(), gradient_samples(samples, times=1.5)
    scored = share[: max(1, len(share) // 3)]
    calibration = Stream(model.runner(compute.device), share[len(scored) :] or share, compute, compute.dtype)
    trial = replace(recipe, rounding="compensated") if recipe.is_thorough else recipe
    needed, overrides = StatsNeeded.of([trial]), recipe.assignment(model.graph.shape).overrides
    losses: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]  # an expert may get no token
    with DiskOffload(scratch, compute.device) as offload:
        for step, gradients in backward_pass(model, scored, compute, offload, calibration):
            stats = observe(step, calibration, needed, ONE_RANK, output_unused=True)
            stored = {name: step.layer.stored_name(name) for name in step.weights.linears}
            both = [
                {name: overrides.get(full, scheme) for name, full in stored.items()}
                for scheme in (recipe.scheme, recipe.budget.wider)
            ]
            quantizers = [LayerQuantizer(step.weights, step.graph, stats, trial, schemes) for schemes in both]
            rounded = list(map(_Rounded, quantizers, round_experts(stats, quantizers, ONE_RANK)))
            for name, sums in _weighted_errors(step, gradients, rounded).items():
                for each, total in zip(losses, sums, strict=True):
                    each[stored[name]] = total / (2 * count_tokens(scored))
            del stats, quantizers, rounded
    return losses


class _Rounded:
    """A layer's quantized linears, as they act on the original's unsmoothed inputs."""

    def __init__(self, quantizer: LayerQuantizer, experts: dict[str, StoredLinear]) -> None:
        self._linears = quantizer.finish(experts).linears
        self._smoothing = {name: quantizer.smoothing_of(name) for name in self._linears}

    def output(self, name: str, inputs: Tensor) -> Tensor:
        factors, divisors = self._smoothing[name]
        return _product(self._linears[name], inputs / factors).mul_(divisors)


def _weighted_errors(step: Step, gradients: Iterator[Gradients], rounded: list[_Rounded]) -> dict[str, list[float]]:
    """The sum of (gradient x error)^2. Rows' errors are independent, so cross terms would only add noise."""
    sums: dict[str, Tensor] = {}
    for of_batch in gradients:
        for name, calls in of_batch.items():
            for inputs, gradient in calls:
                exact = _product(step.weights.linears[name], wide := inputs.float())
                errors = (each.output(name, wide).sub_(exact).mul_(gradient) for each in rounded)
                sums[name] = torch.stack([error.square_().sum() for error in errors]) + sums.get(name, 0)
    return dict(zip(sums, torch.stack(list(sums.values())).nan_to_num_().tolist(), strict=True)) if sums else {}


def _product(linear: StoredLinear, inputs: Tensor) -> Tensor:
    return FakeQuantLinear(replace(linear, bias=None), torch.float32, routed=False, keep_weight=False)(inputs)
