"""The layer loop: read a layer, pass the windows through it once, quantize it by every recipe, hand it on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.formats.linear import StoredLinear
from djl_neo.host.compute import choose_device, release_host_memory
from djl_neo.model.graph import Layer
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import Batch
from djl_neo.quantize.calibrate import Calibration, LayerSummary
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.outputs import summarize_outputs
from djl_neo.quantize.overlap import BackgroundQueue
from djl_neo.quantize.quality import layer_loss
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.simulation import (
    Head,
    StoredLayer,
    advance,
    as_served,
    read_layer,
    simulated_layer,
    start_scoring,
)
from djl_neo.quantize.statistics import CostlyStatistics
from djl_neo.quantize.sweep import Shelf, gradient_windows, reverse_sweep


@dataclass
class Track:
    """One recipe on its way through the layers, with the hidden states that its model computes."""

    recipe: Recipe
    store: Callable[[Layer, StoredLayer], None] | None = None  # None in a process that only assists
    held_out: list[Batch] = field(default_factory=list)
    probes: list[Batch] = field(default_factory=list)
    layer_losses: list[float] = field(default_factory=list)


class LayerLoop:
    def __init__(self, model: LazyModel, tracks: Sequence[Track], ranks: Ranks = ONE_RANK) -> None:
        self.model, self.tracks, self.ranks = model, tracks, ranks
        self.compute = choose_device()
        self.head = Head(model.runner(self.compute.device), self.compute.device, model.vocab_size)
        self.reference: list[Batch] = []  # the original model's held-out hidden states
        self.starved: dict[int, dict[int, int]] = {}  # by layer and expert: the few tokens that it saw
        self._departures = [track.recipe.assignment(model.graph.shape).overrides for track in tracks]
        self._outputs: Shelf | None = None
        self._unfinished_writes: list[Callable[[], None]] = []

    def follow(self, held_out: Tensor, probes: Tensor) -> None:
        """Has these windows go through the original and the quantized layers, as those are made."""
        self.reference, first_probes = (
            start_scoring(self.head.runner, ids, self.compute) for ids in (held_out, probes)
        )
        for track in self.tracks:
            track.held_out, track.probes = ([batch.fork() for batch in each] for each in (self.reference, first_probes))

    @contextmanager
    def prepared(self, sequences: Tensor, scratch: Path | None = None) -> Iterator[None]:
        """Finds what thorough rounding must know before the first layer, and keeps it in `scratch` for `run`."""
        if not any(track.recipe.is_thorough for track in self.tracks):
            yield
            return
        with Shelf(scratch, self.compute.device) as self._outputs:
            own = self.ranks.share(gradient_windows(sequences))
            for step in reverse_sweep(self.model, own, self.compute, scratch):
                self._outputs.put(step.layer.number, summarize_outputs(step, self.ranks))
            del step
            yield

    def run(self, sequences: Tensor, batch_size: int | None, on_layer: Callable[[int], None]) -> None:
        recipes, layers = [track.recipe for track in self.tracks], self.model.layers
        wanted, read = CostlyStatistics.read_by(recipes), partial(read_layer, self.model, self.compute.device)
        sequences = sequences if any(recipe.needs_data for recipe in recipes) else sequences[:0]
        calibration = Calibration(self.head.runner, sequences, batch_size, wanted, self.compute, self.ranks)
        with BackgroundQueue(self.compute.device) as reading, BackgroundQueue(self.compute.device) as writing:
            read_next = reading.start(partial(read, layers[0]))
            for done, layer in enumerate(layers, 1):
                original = read_next()
                if done < len(layers):
                    read_next = reading.start(partial(read, layers[done]))
                layer_graph = self.model.graph.folded_layer_graphs[layer.number]
                summary = calibration.observe(layer, layer_graph, original, last=done == len(layers))
                if summary.starved and len(sequences):
                    self.starved[layer.number] = dict(summary.starved)
                self._quantize(layer, original, summary, writing)
                del original, summary
                on_layer(done)
            for finish in self._unfinished_writes:
                finish()
        del calibration
        release_host_memory()  # the head is read next, and may be as large as a layer

    def _quantize(self, layer: Layer, original: StoredLayer, summary: LayerSummary, writing: BackgroundQueue) -> None:
        compute, layer_graph = self.compute, self.model.graph.folded_layer_graphs[layer.number]
        first_input = [batch.fork() for batch in self.reference[:1]]
        if self.reference:
            advance(self.reference, layer, simulated_layer(layer, original, None, compute), compute)
        kept_wide = {name for name in original.tensors if self.model.is_kept_wide(layer.origins[name])}
        quantizers, outputs = [], self._outputs.take(layer.number) if self._outputs else None
        for track, departures in zip(self.tracks, self._departures, strict=True):
            _refuse_overflow(layer.number, summary, track.recipe)
            schemes = {name: departures.get(layer.stored_name(name), track.recipe.scheme) for name in original.linears}
            quantizers.append(
                LayerQuantizer(original, layer_graph, summary, track.recipe, schemes, kept_wide, self.ranks, outputs)
            )
        experts = self._round_experts(original, summary, quantizers)

        for track in self.tracks:
            quantized = quantizers.pop(0).finish(experts.pop(0))
            if track.store is None:
                continue
            self._unfinished_writes.append(writing.start(partial(track.store, layer, quantized)))
            while len(self._unfinished_writes) > writing.overlaps:
                self._unfinished_writes.pop(0)()
            simulated = as_served(simulated_layer(layer, quantized, track.recipe.scheme, compute), track.recipe.dtype)
            advance([*track.held_out, *track.probes], layer, simulated, compute)
            for batch in first_input:  # the original's, so that a layer is blamed for its own error alone
                output = batch.fork().run(layer.number, simulated, compute.device)
                track.layer_losses.append(float(layer_loss(self.reference[0].hidden.to(output.device), output)))
            del quantized, simulated

    def _round_experts(
        self, original: StoredLayer, summary: LayerSummary, quantizers: list[LayerQuantizer]
    ) -> list[dict[str, StoredLinear]]:
        """By each recipe: all experts' linears in the first process. Their originals are let go of on the way."""
        experts: list[dict[str, StoredLinear]] = [{} for _ in quantizers]
        for turn in summary.experts(all(quantizer.takes_teams for quantizer in quantizers)):
            rounded = [quantizer.round_team(*turn) if turn else {} for quantizer in quantizers]
            del turn  # its factorization, before the next team's is made
            for name in rounded[0]:
                del original.linears[name]
            for results in self._collect(rounded, quantizers):
                for linears, result in zip(experts, results, strict=True):
                    linears |= result
        return experts

    def _collect(
        self, rounded: list[dict[str, StoredLinear]], quantizers: list[LayerQuantizer]
    ) -> list[list[dict[str, StoredLinear]]]:
        if self.ranks.size == 1:
            return [rounded]

        def received(linears: dict[str, dict[str, Tensor]], quantizer: LayerQuantizer) -> dict[str, StoredLinear]:
            device, schemes = self.compute.device, quantizer.schemes
            return {name: StoredLinear(**tensors, scheme=schemes[name]).to(device) for name, tensors in linears.items()}

        message = [{name: linear.tensors() for name, linear in linears.items()} for linears in rounded]
        return [list(map(received, sent, quantizers)) for sent in self.ranks.collect(message)]


def _refuse_overflow(number: int, summary: LayerSummary, recipe: Recipe) -> None:
    """Calibration computes in a wider type. The quality check would see this too, but later, and only if it runs."""
    peak = max(summary.output_maximum, summary.input_maximum if recipe.smoothing is None else 0)
    if recipe.dtype == "float16" and peak > torch.finfo(torch.float16).max:
        raise InputError(
            f"Layer {number}'s activations reach {peak:.3g}, which overflows float16; set option.dtype=bf16."
        )
