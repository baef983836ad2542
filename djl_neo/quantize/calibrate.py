"""Calibration: one pass of the samples through an original layer, with observers on the inputs of its linears."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from djl_neo.errors import InputError
from djl_neo.model.attention import set_kv_hook
from djl_neo.model.layer_graph import InputGroup, LayerGraph
from djl_neo.model.runner import Batch
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.moe import ExpertBatch, RoutedInputs, skip_product
from djl_neo.quantize.observers import InputObserver, InputStats, StatsNeeded, first_token_weight
from djl_neo.quantize.walk import Step, Stream


@dataclass(frozen=True)
class LayerStats:
    inputs: Mapping[InputGroup, InputStats]
    # Given whether to batch the experts. Their statistics are computed as they are read, which all ranks do in step.
    experts: Callable[[bool], Iterator[ExpertBatch | None]]
    starved: Mapping[int, int]  # the experts that saw too little text, each with its number of tokens
    key_maximum: Tensor  # [1], after RoPE
    value_maximum: Tensor  # [kv_heads x head_size]
    input_maximum: float
    output_maximum: float


def observe(
    step: Step,
    stream: Stream,
    needed: StatsNeeded,
    ranks: Ranks,
    output_unused: bool,
    recording: Callable[[nn.Module, Batch], AbstractContextManager[object]] = lambda *_: nullcontext(),
) -> LayerStats:
    """Moves the stream, which has this rank's share of the samples, through the layer, each batch under `recording`."""
    graph, device, dtype = step.graph, stream.device, step.compute.dtype
    module, sequences = step.module(dtype), ranks.total(len(stream.samples), device)
    observers, of_experts_alone, shape = {}, None, torch.Size()

    def add(observer: InputObserver, linear: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows = args[0].reshape(-1, args[0].shape[-1])  # some layers flatten [B, T] themselves
        observer.add(rows.view(*shape, -1) if len(rows) == shape.numel() else rows)

    for group in graph.input_groups:
        weight = first_token_weight(group, first=group is graph.input_groups[0])
        observer = observers[group] = InputObserver(group.channels, sequences, needed, device, weight)
        if name := next(iter((*group.linears, *group.unquantized)), None):
            module.get_submodule(name).register_forward_pre_hook(partial(add, observer))
        else:
            of_experts_alone = observer
    if output_unused:
        _skip_last_products(module, graph)
    kv_maxima = [torch.zeros(size, device=device) for size in step.layer.kv_widths]
    if needed.maxima and step.layer.attention:
        set_kv_hook(module.get_submodule(step.layer.attention), partial(_observe_kv, kv_maxima))
    like = torch.empty(0, dtype=dtype, device=stream.home)
    experts = RoutedInputs(module, graph, needed, like, device) if graph.has_experts else None

    def run(module: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        nonlocal shape
        shape = batch.ids.shape
        if experts:
            experts.start_batch()
        with recording(module, batch):
            output = batch.run(step.layer.number, module, device)
        maximum = torch.stack(output.aminmax()).abs().max()
        if experts and len(rows := experts.end_batch()) and of_experts_alone:
            of_experts_alone.add(rows.to(device))
        return output, maximum

    output_maximum = torch.zeros((), device=device)
    for batch, (output, maximum) in stream.map(partial(run, module)):
        batch.hidden.copy_(output, non_blocking=True)
        output_maximum = torch.maximum(output_maximum, maximum)
    del module  # with its dequantized weights, before the Hessians are factorized

    starved = experts.end_pass(ranks) if experts else {}
    maxima = [*(each.maximum for each in observers.values()), *(experts.maxima.values() if experts else ())]
    largest = torch.stack([output_maximum, *(maximum.max() for maximum in maxima)])
    if not ranks.sum_(largest.clone()).isfinite().all():
        raise InputError(
            f"Layer {step.layer.number} of the original model gives NaN or infinity; check its weights and config."
        )
    largest_output, *largest_inputs = ranks.max_(largest).tolist()
    inputs = {group: observer.finish(ranks) for group, observer in observers.items()}
    sample = next((stats.sample for group, stats in inputs.items() if group.expert_linears), like)
    keys, values = map(ranks.max_, kv_maxima)
    return LayerStats(
        inputs,
        partial(experts.batches, sample, ranks) if experts else lambda batched: iter(()),
        starved,
        keys.max().reshape(1),
        values,
        max(largest_inputs, default=0.0),
        largest_output,
    )


def _observe_kv(maxima: list[Tensor], key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    for maximum, states in zip(maxima, (key, value), strict=True):  # [B, heads, T, head_size]
        torch.maximum(maximum, states.abs().amax((0, 2)).flatten(), out=maximum)
    return key, value


def _skip_last_products(module: nn.Module, graph: LayerGraph) -> None:
    """The layer's final linears need only show their inputs."""
    names: list[str] = []
    for last in graph.input_groups[-1:]:
        if last.expert_linears:
            groups = (group.of_expert(number) for group in graph.expert_groups[-1:] for number in range(graph.experts))
            names = [name for group in groups for name in group.linears]
        elif not graph.has_experts:
            names = list(last.linears)
    for name in names:
        skip_product(module.get_submodule(name))
