"""Quantizing a model one layer at a time, by several recipes from one calibration pass.

Each layer is calibrated on the original model's hidden states, so no recipe depends on another's results. A thorough
recipe also has a second stream of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import compress, count
from pathlib import Path

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.formats.linear import StoredLayer, StoredLinear
from djl_neo.host.compute import ComputeDevice, release_host_memory
from djl_neo.host.offload import DiskOffload
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import ModelRunner
from djl_neo.model.sample import Sample
from djl_neo.quantize.calibrate import LayerStats, observe
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.gradients import backward_pass, gradient_samples
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.observers import InputStats, StatsNeeded
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.second_stream import LayerRefitter, Targets, refitted_on
from djl_neo.quantize.snapshots import Snapshots
from djl_neo.quantize.tables import observe_head
from djl_neo.quantize.walk import Step, Stream
from djl_neo.quantize.yaqa import estimate_fisher

Linears = dict[str, StoredLinear]


@dataclass(frozen=True)
class QuantizationJob:
    """All that another process needs to do its share."""

    model_folder: Path
    recipes: Sequence[Recipe]
    samples: Sequence[Sample]
    batch_size: int | None
    trust_remote_code: bool


class SequentialQuantizer:
    def __init__(self, model: LazyModel, job: QuantizationJob, compute: ComputeDevice, ranks: Ranks) -> None:
        self.starved: dict[int, dict[int, int]] = {}  # by layer and expert: the few tokens that it saw
        self.head_inputs: InputStats | None = None  # after the walk, if a recipe quantizes the head
        self._with_heads = [recipe for recipe in job.recipes if recipe.head]
        self._model, self._job, self._compute, self._ranks = model, job, compute, ranks
        self._overrides = [recipe.assignment(model.graph.shape).overrides for recipe in job.recipes]
        self._samples = job.samples if any(recipe.needs_data for recipe in job.recipes) else []

    @property
    def streams(self) -> list[Stream]:
        """All that carries over from one layer to the next, apart from `starved`. A resumed build restores these."""
        return [self._stream, *self._second_streams.values()]

    @contextmanager
    def started(self, snapshots: Snapshots) -> Iterator[None]:
        """For the length of the walk. YAQA first needs a backward pass, whose results `snapshots` keeps."""
        model, compute, ranks = self._model, self._compute, self._ranks
        self._snapshots = snapshots
        with DiskOffload(snapshots.folder, compute.device) as offload:
            if any(recipe.is_thorough for recipe in self._job.recipes) and not snapshots.is_resumed:
                samples = ranks.share(gradient_samples(self._samples))
                for step, gradients in backward_pass(model, samples, compute, offload):
                    snapshots.put(f"fisher-{step.layer.number}", estimate_fisher(step, gradients, ranks))
            runner, samples = model.runner(compute.device), ranks.share(self._samples)
            self._stream = self._new_stream(runner, samples)
            self._chosen = list(compress(count(), ranks.share(refitted_on(self._samples))))
            self._second_streams = {
                number: self._new_stream(runner, [samples[each] for each in self._chosen])
                for number, recipe in enumerate(self._job.recipes)
                if recipe.is_thorough
            }
            yield
        if self._with_heads:
            self.head_inputs = observe_head(model, self._stream, self._with_heads, compute, ranks)
        del self._stream, self._second_streams
        release_host_memory()  # the head is read next, and may be as large as a layer

    def quantize(self, step: Step, sink: Callable[[int, StoredLayer], None]) -> None:
        """Gives `sink` each recipe's number and its layer, which is whole only on rank 0. Consumes `step.weights`."""
        needed, ranks, refitters = StatsNeeded.of(self._job.recipes), self._ranks, {}
        with ExitStack() as files:
            if self._second_streams:
                targets = Targets(step, self._chosen, self._snapshots.folder, files)
                stats = observe(step, self._stream, needed, ranks, False, targets.record)
            else:
                stats = observe(step, self._stream, needed, ranks, step.is_last and not self._with_heads)
            if stats.starved and self._samples:
                self.starved[step.layer.number] = dict(stats.starved)
            quantizers = self._quantizers(step, stats)
            for number, stream in self._second_streams.items():
                refitters[number] = LayerRefitter(step, stream, targets, quantizers[number], ranks)
                refitters[number].until_experts()
            experts = round_experts(stats, quantizers, ranks, free=step.weights.linears)
            for number in range(len(quantizers)):
                if number in refitters:
                    refitters.pop(number).finish(experts[0])
                sink(number, quantizers.pop(0).finish(experts.pop(0)))

    def _new_stream(self, runner: ModelRunner, samples: Sequence[Sample]) -> Stream:
        compute = self._compute
        stream = Stream(runner, samples, compute, compute.dtype, self._job.batch_size, compute.batch_tokens)
        stream.keep_on_gpu()
        return stream

    def _quantizers(self, step: Step, stats: LayerStats) -> list[LayerQuantizer]:
        layer, original, recipes = step.layer, step.weights, self._job.recipes
        kept_wide = {name for name in original.tensors if self._model.is_kept_wide(layer.origins[name])}
        fisher = self._snapshots.get(f"fisher-{layer.number}") or {}
        quantizers = []
        for recipe, overrides in zip(recipes, self._overrides, strict=True):
            _refuse_overflow(layer.number, stats, recipe)
            schemes = {name: overrides.get(layer.stored_name(name), recipe.scheme) for name in original.linears}
            quantizers.append(
                LayerQuantizer(original, step.graph, stats, recipe, schemes, kept_wide, self._ranks, fisher)
            )
        return quantizers


def round_experts(
    stats: LayerStats, quantizers: Sequence[LayerQuantizer], ranks: Ranks, free: Linears | None = None
) -> list[Linears]:
    """Quantizes the layer's experts under each recipe, and gathers them on rank 0. Originals leave `free` when done."""
    experts: list[Linears] = [{} for _ in quantizers]
    for batch in stats.experts(all(quantizer.batches_experts for quantizer in quantizers)):
        rounded = [quantizer.round_experts(*batch) if batch else {} for quantizer in quantizers]
        del batch  # with its factorizations, before the next batch's are made
        if free is not None:
            for name in rounded[0]:
                del free[name]
        for of_rank in _gathered(rounded, quantizers, ranks, stats.key_maximum.device):
            for linears, more in zip(experts, of_rank, strict=True):
                linears |= more
    return experts


def _gathered(
    rounded: list[Linears], quantizers: Sequence[LayerQuantizer], ranks: Ranks, device: torch.device
) -> list[list[Linears]]:
    if ranks.size == 1:
        return [rounded]

    def received(linears: dict[str, dict[str, Tensor]], quantizer: LayerQuantizer) -> Linears:
        return {name: StoredLinear(**each, scheme=quantizer.schemes[name]).to(device) for name, each in linears.items()}

    message = [{name: linear.tensors() for name, linear in linears.items()} for linears in rounded]
    everywhere = any(quantizer.recipe.is_thorough for quantizer in quantizers)  # each rank has a second stream
    return [list(map(received, sent, quantizers)) for sent in ranks.gather(message, everywhere)]


def _refuse_overflow(number: int, stats: LayerStats, recipe: Recipe) -> None:
    """Calibration computes in a wider type. The quality check would see this too, but later, and only if it runs."""
    peak = max(stats.output_maximum, stats.input_maximum if recipe.smoothing is None else 0)
    if recipe.dtype == "float16" and peak > torch.finfo(torch.float16).max:
        raise InputError(
            f"Layer {number}'s activations reach {peak:.3g}, which overflows float16; set option.dtype=bf16."
        )
