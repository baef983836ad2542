"""The calibration windows' hidden states, and their single pass through each original layer."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from djl_neo.errors import InputError
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.attention import set_kv_hook
from djl_neo.model.graph import Layer
from djl_neo.model.layer_graph import InputGroup, LayerGraph
from djl_neo.model.runner import Batch, ModelRunner
from djl_neo.quantize.ranks import Ranks
from djl_neo.quantize.routing import ExpertInputs, Turn, skip_product
from djl_neo.quantize.simulation import StoredLayer, simulated_layer
from djl_neo.quantize.statistics import CostlyStatistics, InputStatistics, InputSummary, opening_weight

log = logging.getLogger(__name__)

_DEVICE_SHARE = 0.125  # of free GPU memory that hidden states may take, with as much again for experts' inputs


@dataclass(frozen=True)
class LayerSummary:
    inputs: Mapping[InputGroup, InputSummary]
    experts: Callable[[bool], Iterator[Turn | None]]  # in teams, or each alone; computed as read, in step on all ranks
    starved: Mapping[int, int]  # the experts that saw too little text, each with its number of tokens
    key_maximum: Tensor  # [1], after RoPE
    value_maximum: Tensor  # [kv_heads x head_size]
    input_maximum: float
    output_maximum: float


class Calibration:
    def __init__(
        self,
        runner: ModelRunner,
        sequences: Tensor,
        batch_size: int | None,
        wanted: CostlyStatistics,
        compute: ComputeDevice,
        ranks: Ranks,
    ) -> None:
        self.runner, self.wanted, self.compute, self.ranks = runner, wanted, compute, ranks
        self.device = self.home = compute.device
        self.shape = max(len(sequences), 1), max(sequences.shape[1], 1)
        self.batch_size = batch_size or compute.batch_windows(self.shape[1])
        own = ranks.share(sequences).split(self.batch_size)
        self.batches = [runner.start(ids, compute.dtype) for ids in own if ids.numel()]  # updated in place
        if self.device.type == "cuda":
            size = sum(batch.hidden.nbytes for batch in self.batches)
            self._keep_on(self.device if size < _DEVICE_SHARE * torch.cuda.mem_get_info(self.device)[0] else None)

    def observe(self, layer: Layer, layer_graph: LayerGraph, original: StoredLayer, last: bool) -> LayerSummary:
        """Runs the windows through the layer, keeps its output for the next, and sums up what its linears saw."""
        module = simulated_layer(layer, original, None, self.compute, self.compute.dtype)
        statistics, unwatched = {}, None
        for site in layer_graph.input_groups:
            weight = opening_weight(site, first=site is layer_graph.input_groups[0])
            seen = statistics[site] = InputStatistics(site.channels, self.shape, self.wanted, self.device, weight)
            if watched := next(iter((*site.linears, *site.unquantized)), None):
                module.get_submodule(watched).register_forward_pre_hook(partial(self._add, seen))
            else:  # only experts read it
                unwatched = seen
        if last:
            _skip_last_products(module, layer_graph)
        peaks = [torch.zeros(size, device=self.device) for size in layer.kv_widths]  # of K and of V

        def observe_kv(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            for peak, states in zip(peaks, (key, value), strict=True):
                torch.maximum(peak, states.abs().amax((0, 2)).flatten(), out=peak)
            return key, value

        if self.wanted.maxima and layer.attention:
            set_kv_hook(module.get_submodule(layer.attention), observe_kv)
        like = torch.empty(0, dtype=self.compute.dtype, device=self.home)
        experts = ExpertInputs(module, layer_graph, self.wanted, like, self.device) if layer_graph.has_experts else None
        output_peak = self._run(layer.number, module, experts, unwatched)
        del module  # its widened weights, before the factorizations

        starved = experts.end_pass(self.ranks) if experts else {}
        maxima = [*(seen.maximum for seen in statistics.values()), *(experts.maxima.values() if experts else ())]
        largest = torch.stack([output_peak, *(maximum.max() for maximum in maxima)])
        if not self.ranks.sum_(largest.clone()).isfinite().all():
            raise InputError(
                f"Layer {layer.number} of the original model gives NaN or infinity; check its weights and config."
            )
        output_maximum, *input_maxima = self.ranks.max_(largest).tolist()
        inputs = {site: seen.summarize(self.ranks) for site, seen in statistics.items()}
        sample = next((summary.sample for site, summary in inputs.items() if site.expert_linears), like)
        keys, values = map(self.ranks.max_, peaks)
        return LayerSummary(
            inputs,
            partial(experts.summaries, sample, self.ranks) if experts else lambda in_teams: iter(()),
            starved,
            keys.max().reshape(1),
            values,
            max(input_maxima, default=0.0),
            output_maximum,
        )

    def _add(self, seen: InputStatistics, reader: nn.Module, args: tuple[Tensor, ...]) -> None:
        """Some layers run their windows together as rows."""
        rows, (sequences, length) = args[0].reshape(-1, args[0].shape[-1]), self._running.ids.shape
        seen.add(rows.view(sequences, length, -1) if len(rows) == sequences * length else rows)

    def _run(
        self, number: int, module: nn.Module, experts: ExpertInputs | None, unwatched: InputStatistics | None
    ) -> Tensor:
        """Replaces the hidden states by the layer's output, and returns its largest magnitude."""
        peak, done = torch.zeros((), device=self.device), 0
        while done < len(self.batches):
            batch = self._running = self.batches[done]
            try:
                if experts:
                    experts.start_batch()
                output = batch.run(number, module, self.device)
                peak = torch.maximum(peak, torch.stack(output.aminmax()).abs().max())
                if experts and len(rows := experts.end_batch()) and unwatched:
                    unwatched.add(rows.to(self.device))
            except torch.OutOfMemoryError:
                if not self._use_less_memory(done):
                    raise
                continue
            batch.hidden.copy_(output, non_blocking=True)
            done += 1
        return peak

    def _use_less_memory(self, done: int) -> bool:
        if self.batch_size > 1 and not self.batches[done].carries_state:
            self.batch_size //= 2
            self.batches[done:] = [
                part for big in self.batches[done:] for part in self.runner.split(big, self.batch_size)
            ]
            log.warning("Out of GPU memory: going on with batches of %d windows.", self.batch_size)
        elif self.home.type == "cuda":
            self._keep_on(None)
            log.warning("Out of GPU memory: going on with the hidden states on the host.")
        else:
            return False
        return True

    def _keep_on(self, gpu: torch.device | None) -> None:
        self.home = gpu or torch.device("cpu")
        batch: Batch
        for batch in self.batches:
            batch.hidden = batch.hidden.to(gpu) if gpu else batch.hidden.cpu().pin_memory()


def _skip_last_products(module: nn.Module, layer_graph: LayerGraph) -> None:
    """Nothing reads the last layer's output."""
    names = [
        name
        for site in layer_graph.input_groups[-1:]
        if not site.expert_linears and not layer_graph.has_experts
        for name in site.linears
    ]
    for site in (
        layer_graph.expert_groups[-1:]
        if layer_graph.input_groups and layer_graph.input_groups[-1].expert_linears
        else ()
    ):
        names += [name for number in range(layer_graph.experts) for name in site.of_expert(number).linears]
    for name in names:
        skip_product(module.get_submodule(name))
