"""The one walk over a model's layers, and the streams of hidden states that go through them.

    stream = Stream(model.runner(device), samples, compute)
    for step in walk(model, compute):
        stream.advance(step.layer, step.module())

Only the current layer is in memory. Calibration, gradients, scoring and probes are all loops of this form.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from djl_neo.formats.grids import GRIDS
from djl_neo.formats.linear import StoredLayer
from djl_neo.formats.scheme import Scheme
from djl_neo.host.background import BackgroundQueue
from djl_neo.host.compute import ComputeDevice, reusable_size
from djl_neo.host.offload import DiskOffload
from djl_neo.model.attention import set_kv_hook, set_query_hook
from djl_neo.model.fallbacks import mend_fallbacks
from djl_neo.model.graph import Layer
from djl_neo.model.layer_graph import LayerGraph, expert_lists
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import Batch, ModelRunner
from djl_neo.model.sample import Sample, collate
from djl_neo.model.skeleton import fill, put
from djl_neo.model.weights import checked_cast
from djl_neo.quantize.fake_quant import FakeQuantLinear
from djl_neo.quantize.moe import batch_experts

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_GPU_SHARE = 0.125  # of free GPU memory that hidden states may take. Experts' inputs take as much again
# Experts with more weights than this in all are dequantized for each product, so that no second copy of them exists.
_DEQUANTIZED_ONCE = 1 << 26
_LOGITS_AT_ONCE = 1 << 23


@dataclass
class Step:
    """One layer with its weights. It is emptied when the walk moves on, so that no loop variable keeps them alive."""

    layer: Layer
    graph: LayerGraph
    weights: StoredLayer
    compute: ComputeDevice
    is_last: bool

    def module(self, dtype: torch.dtype = torch.float32, batched_experts: bool = True) -> nn.Module:
        return layer_module(self.layer, self.weights, None, self.compute, dtype, batched_experts)


def walk(model: LazyModel, compute: ComputeDevice, reverse: bool = False, start: int = 0) -> Iterator[Step]:
    """Reads each layer once. On a GPU, the next one is read while the caller works."""
    layers, read = model.layers[start:][:: -1 if reverse else 1], partial(read_layer, model, compute.device)
    with BackgroundQueue(compute.device) as reading:
        pending = reading.start(partial(read, layers[0]))
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            graph = model.graph.folded_layer_graphs[layer.number]
            step = Step(layer, graph, pending(), compute, layer is model.layers[-1])
            if following:
                pending = reading.start(partial(read, following))
            yield step
            vars(step).clear()


def logit_rows(vocab_size: int) -> int:
    """How many tokens' logits to compute at once."""
    return max(64, _LOGITS_AT_ONCE // vocab_size)


def read_layer(model: LazyModel, device: torch.device, layer: Layer) -> StoredLayer:
    tensors = {}
    for name, stored in model.read(layer.origins.items()):
        tensor = tensors[name] = stored.to(device)
        checked_cast(layer.origins[name].sources[0], tensor, tensor.dtype, may_be_table=True)
        if tensor.is_cuda:  # allocated on the reading stream, and used on the default one
            tensor.record_stream(torch.cuda.default_stream(device))
    return StoredLayer.unquantized(tensors, model.graph.linears(layer))


def layer_module(
    layer: Layer,
    weights: StoredLayer,
    scheme: Scheme | None,
    compute: ComputeDevice,
    dtype: torch.dtype = torch.float32,
    batched_experts: bool = True,
) -> nn.Module:
    """transformers' module for hidden states of `dtype`, with fake-quantized linears and the scheme's KV cache."""
    module, batched_experts = layer.template.new(), batched_experts and compute.device.type == "cuda"
    lists = tuple(f"{path}." for path in expert_lists(module))
    routed = {name for name in weights.linears if name.startswith(lists)}
    few = not batched_experts and sum(weights.linears[name].weight.numel() for name in routed) <= _DEQUANTIZED_ONCE
    for name, stored in weights.linears.items():
        linear = FakeQuantLinear(stored, compute.dtype, name in routed, few or name not in routed)
        linear.weight = linear.weight.new_empty(0, dtype=dtype)  # some layers ask it which type to compute in
        put(module, name, linear)
    fill(module, lambda name, _: (tensor := weights.tensors[name]).to(dtype if tensor.is_floating_point() else None))
    mend_fallbacks(module)
    if batched_experts:
        batch_experts(module)
    if scheme and scheme.kv_cache and weights.kv_scales and layer.attention:
        rounded, (key_scale, value_scale) = GRIDS[scheme.kv_cache].fake_quantize, weights.kv_scales
        attention = module.get_submodule(layer.attention)
        set_kv_hook(attention, lambda key, value: (rounded(key, key_scale), rounded(value, value_scale)))
        if scheme.rounds_queries:  # under a scale of 1, since we store none
            set_query_hook(attention, lambda query: rounded(query, torch.ones_like(key_scale)))
    return module.to(compute.device)  # for the buffers that it makes itself


class Stream:
    """Samples at some depth of one model, original or quantized. `runner` has that model's embeddings and head."""

    def __init__(
        self,
        runner: ModelRunner,
        samples: Sequence[Sample],
        compute: ComputeDevice,
        dtype: torch.dtype = torch.float32,
        batch_size: int | None = None,
        tokens: int | None = None,
        padded: bool = False,
        apart: int = 0,
    ) -> None:
        """A batch has `batch_size` samples, or else up to `tokens`: by default half of what suits 16-bit states.

        Samples of a batch are equally long, unless they may be `padded`. The first `apart` share none with the others.
        """
        self.runner, self.samples, self.device = runner, samples, compute.device
        self.home = torch.device("cpu")  # where the hidden states wait between layers
        self.batches: list[Batch] = []

        def kind(number: int) -> tuple[bool, int, int]:
            sample = samples[number]
            length = reusable_size(len(sample), step=8) if padded and sample.is_text else len(sample)
            return number >= apart, length, -1 if sample.is_text else number

        for (_, length, _), alike in groupby(sorted(range(len(samples)), key=kind), kind):
            members, size = list(alike), batch_size or max(1, (tokens or compute.batch_tokens // 2) // length)
            self.batches += (self._start(members[i : i + size], length, dtype) for i in range(0, len(members), size))

    def fork(self, first: int | None = None) -> "Stream":
        """A copy that moves on by itself: of all samples, or of the `first` that were kept apart."""
        other = copy.copy(self)
        other.batches = [batch.fork() for batch in self.batches if first is None or batch.members[0] < first]
        return other

    def advance(self, layer: Layer, module: nn.Module) -> None:
        for batch, output in self.map(lambda batch: batch.run(layer.number, module, self.device)):
            batch.hidden.copy_(output)

    def map(self, work: Callable[[Batch], Result]) -> Iterator[tuple[Batch, Result]]:
        """Each batch with its result. Where the GPU runs out of memory, `work` is tried again on smaller batches."""
        done = 0
        while done < len(self.batches):
            try:
                results = [work(self.batches[done])]
            except torch.OutOfMemoryError:
                if self._use_less_memory(done):
                    continue
                raise
            yield self.batches[done], results.pop()
            done += 1

    def keep_on_gpu(self) -> None:
        """Spares two copies at each layer if the hidden states fit, and pins them for quicker copies if not."""
        if self.device.type == "cuda":
            size = sum(batch.hidden.nbytes for batch in self.batches)
            self._move_home(size < _GPU_SHARE * torch.cuda.mem_get_info(self.device)[0])

    def save(self, offload: DiskOffload) -> Callable[[], None]:
        """Writes the state to disk. Calling the result, once, puts the stream back at this depth."""
        load = offload.put([batch.hidden for batch in self.batches])
        emptied = [replace(batch, hidden=torch.empty(0)).fork() for batch in self.batches]

        def restore() -> None:
            self.batches = [replace(batch, hidden=hidden) for batch, hidden in zip(emptied, load(), strict=True)]
            self.home = self.device

        return restore

    def state_dict(self) -> list[dict[str, Any]]:
        """All of each batch but the layers' arguments, which its samples give again, and what layers left in those."""
        return [
            vars(batch) | {"calls": [dict(table) for table in batch.shared_tables()], "members": list(batch.members)}
            for batch in self.batches
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        """Moves a new stream of the same samples to that state."""
        new, self.batches = {tuple(batch.members): batch for batch in self.batches}, []
        for saved in state:
            members, hidden, tables = saved["members"], saved.pop("hidden"), saved.pop("calls")
            # Batches differ from a new stream's where a GPU ran out of memory.
            batch = new.get(tuple(members)) or self._start(members, saved["ids"].shape[1], hidden.dtype)
            batch.hidden.copy_(hidden)
            for table, contents in zip(batch.shared_tables(), tables, strict=True):
                table.update(contents)
            self.batches.append(replace(batch, **saved))

    def states(self) -> list[Tensor]:
        """Each sample's hidden states [T, ...], without padding."""
        found = {
            number: states[: len(self.samples[number])]
            for batch in self.batches
            for number, states in zip(batch.members, self.runner.by_sample(batch), strict=True)
        }
        return [found[number] for number in sorted(found)]

    def _start(self, members: Sequence[int], length: int, dtype: torch.dtype) -> Batch:
        inputs, images = collate([self.samples[number] for number in members], length), self.samples[members[0]].images
        assert not (images and images.process), "the samples must first go through with_image_features"
        start = partial(self.runner.start_with_images, features=images.features) if images else self.runner.start
        batch = start(inputs, dtype=dtype)
        return replace(batch, members=members)

    def _use_less_memory(self, done: int) -> bool:
        failed = self.batches[done]
        if len(failed.members) > 1 and not failed.carries_state:
            size = len(failed.members) // 2
            tokens = size * failed.ids.shape[1]
            self.batches[done:] = [part for batch in self.batches[done:] for part in self._split(batch, tokens)]
            log.warning("Out of GPU memory: going on with batches of %d sequences.", size)
        elif self.home.type == "cuda":
            self._move_home(on_gpu=False)
            log.warning("Out of GPU memory: going on with the hidden states on the host.")
        else:
            return False
        return True

    def _split(self, batch: Batch, tokens: int) -> Iterator[Batch]:
        """Masks and positions have a batch's size, so the runner makes them again."""
        length = batch.ids.shape[1]
        size = max(1, tokens // length)
        for number, hidden in enumerate(batch.hidden.split(size, self.runner.token_axis)):
            members = batch.members[number * size : (number + 1) * size]
            yield replace(self._start(members, length, hidden.dtype), hidden=hidden)

    def _move_home(self, on_gpu: bool) -> None:
        self.home = self.device if on_gpu else torch.device("cpu")
        for batch in self.batches:
            batch.hidden = batch.hidden.to(self.device) if on_gpu else batch.hidden.cpu().pin_memory()
