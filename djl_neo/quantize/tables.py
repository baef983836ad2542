"""Rounds the head and the embedding, a block of rows at a time, so that neither is ever in memory as a whole.

The head is a linear like any other: GPTQ, on the Hessian of the final norm's outputs. An embedding's rows are looked
up and not multiplied, so nothing can compensate an error, and each is rounded to nearest under searched scales.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from djl_neo.formats.linear import StoredLinear
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.lazy import LazyModel
from djl_neo.model.shape import Role
from djl_neo.model.weights import checked_cast
from djl_neo.quantize.distributed import ONE_RANK, Ranks
from djl_neo.quantize.observers import InputObserver, InputStats, StatsNeeded
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.rounding import SmoothedWeights, round_fused
from djl_neo.quantize.walk import Stream


def observe_head(
    model: LazyModel, stream: Stream, recipes: Sequence[Recipe], compute: ComputeDevice, ranks: Ranks
) -> InputStats:
    """The statistics of the head's inputs, from a stream that has passed the last layer."""
    needed = StatsNeeded(hessian=any(recipe.compensates for recipe in recipes), maxima=False)
    width, sequences = model.graph.tables["head"].shape[1], ranks.total(len(stream.samples), compute.device)
    observer = InputObserver(width, sequences, needed, compute.device)
    for sample, states in zip(stream.samples, stream.states(), strict=True):
        states = states[sample.predicts_text.to(states.device)] if sample.images else states
        observer.add(stream.runner.head_inputs(states.float()).to(compute.device, compute.dtype))
    return observer.finish(ranks)


def round_head(model: LazyModel, recipe: Recipe, inputs: InputStats) -> Iterator[StoredLinear]:
    # YAQA would need the Fisher matrix over the vocabulary, so `thorough` gets GPTQ too.
    return _round(model, "head", replace(recipe, rounding="compensated") if recipe.is_thorough else recipe, inputs)


def round_embedding(model: LazyModel, recipe: Recipe, device: torch.device) -> Iterator[StoredLinear]:
    width = model.graph.tables["embedding"].shape[1]
    unseen = InputObserver(width, 0, StatsNeeded(hessian=False, maxima=False), device).finish(ONE_RANK)
    all_columns_alike = replace(unseen, hessian_diag=torch.ones(width, device=device))
    return _round(model, "embedding", replace(recipe, rounding="nearest"), all_columns_alike)


def _round(model: LazyModel, role: Role, recipe: Recipe, inputs: InputStats) -> Iterator[StoredLinear]:
    (source,) = model.outer_origins[f"{model.graph.tables[role].name}.weight"].sources
    unsmoothed = torch.ones_like(inputs.hessian_diag)
    for block in model.weights.row_blocks(source):
        rows = StoredLinear(checked_cast(source, block.to(unsmoothed.device), block.dtype))
        weights = SmoothedWeights({role: rows}, {}, unsmoothed, {})
        yield round_fused(weights, (role,), recipe.tables[role], inputs, None, recipe, ONE_RANK)[role]
