"""The calibration windows' hidden states, and their single pass through each original layer."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.model.attention import set_kv_hook
from djl_neo.quantize.layer import LayerSummary
from djl_neo.quantize.ranks import Ranks
from djl_neo.quantize.running import Parts
from djl_neo.quantize.statistics import CostlyStatistics, InputStatistics, opening_weight

log = logging.getLogger(__name__)

_DEVICE_SHARE = 0.25  # of free GPU memory that hidden states may take before they stay on the host


class Calibration:
    def __init__(
        self, parts: Parts, windows: Tensor, batch_size: int | None, wanted: CostlyStatistics, ranks: Ranks
    ) -> None:
        self.parts, self.wanted, self.ranks = parts, wanted, ranks
        self.device = parts.arithmetic.device
        self.shape = max(len(windows), 1), max(windows.shape[1], 1)
        self.batch_size = batch_size or parts.arithmetic.batch_windows(self.shape[1])
        self.hidden = parts.embed(ranks.share(windows), parts.arithmetic.dtype)  # [windows, T, H], updated in place
        if self.device.type == "cuda":
            fits = self.hidden.nbytes < _DEVICE_SHARE * torch.cuda.mem_get_info(self.device)[0]
            self.hidden = self.hidden.to(self.device) if fits else self.hidden.pin_memory()

    def observe(self, number: int, tensors: Mapping[str, Tensor]) -> LayerSummary:
        """Runs the windows through layer `number`, keeps its output for the next, and sums up what its linears saw."""
        config = self.parts.config
        layer = self.parts.original_layer(number, tensors)
        statistics = {}
        for site in config.sites:
            channels = config.linears[site.readers[0]][1]
            seen = InputStatistics(channels, self.shape, self.wanted, self.device, opening_weight(site))
            reader: Any = layer.get_submodule(site.router or site.readers[0])
            reader.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.add(inputs[0]))
            if site.kind == "up" and number == config.layers - 1:  # nothing reads the last layer's output
                reader.forward = lambda inputs: inputs.new_zeros(*inputs.shape[:-1], config.hidden_size)
            statistics[site] = seen
        peaks = torch.zeros(2, config.kv_heads, config.head_size, device=self.device)  # of K and of V

        def observe_kv(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            torch.maximum(peaks, torch.stack([states.abs().amax((0, 2)) for states in (key, value)]), out=peaks)
            return key, value

        if self.wanted.maxima:
            set_kv_hook(layer, observe_kv)
        output_peak = self._run(layer)
        for site, seen in statistics.items():
            if site.router and len(sample := seen.sample()[::4]):
                # An expert that the router seldom chose still needs sound scales, so all of them see a few tokens.
                for expert in layer.get_submodule(site.router.rpartition(".")[0]).get_submodule("experts").children():
                    expert(sample.to(self.hidden.dtype))
        del layer, reader

        self.ranks.max_(peaks)
        maxima = [output_peak, *(seen.maximum.max() for seen in statistics.values())]
        if not self.ranks.sum_(torch.stack(maxima)).isfinite().all():
            raise InputError(
                f"Layer {number} of the original model gives NaN or infinity; check its weights and config."
            )
        inputs = {site: seen.summarize(self.ranks) for site, seen in statistics.items()}
        value_maximum = peaks[1].repeat_interleave(config.heads // config.kv_heads, dim=0).flatten()
        return LayerSummary(inputs, peaks[0].max().reshape(1), value_maximum, float(self.ranks.max_(output_peak)))

    def _run(self, layer: torch.nn.Module) -> Tensor:
        """Replaces the hidden states by the layer's output, and returns its largest magnitude."""
        peak, start = torch.zeros((), device=self.device), 0
        while start < len(self.hidden):
            batch = self.hidden[start : start + self.batch_size]
            try:
                output = self.parts.run(layer, batch.to(self.device, non_blocking=True))
                peak = torch.maximum(peak, torch.stack(output.aminmax()).abs().max())
            except torch.OutOfMemoryError:
                if not self._use_less_memory():
                    raise
                continue
            batch.copy_(output, non_blocking=True)
            start += len(batch)
        return peak

    def _use_less_memory(self) -> bool:
        if self.batch_size > 1:
            self.batch_size //= 2
            log.warning("Out of GPU memory: going on with batches of %d windows.", self.batch_size)
        elif self.hidden.is_cuda:
            self.hidden = self.hidden.cpu().pin_memory()
            log.warning("Out of GPU memory: going on with the hidden states on the host.")
        else:
            return False
        return True
