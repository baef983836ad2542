"""Running a stored model over token windows, one layer in memory at a time."""

from pathlib import Path
from typing import Any

from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.host.compute import choose_device, using_the_hardware
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.quality import layer_loss, measure
from djl_neo.quantize.simulation import Head, advance, as_served, simulated_layer, start_scoring, unquantized_layer


def replay(folder: Path, ids: Tensor, trust_remote_code: bool = False) -> tuple[Head, Tensor]:
    """The model's head, and the last layer's hidden states [windows, T, H] with the stored scheme's numerics."""
    checkpoint, compute = Checkpoint(folder, trust_remote_code), choose_device()
    model, device = checkpoint.model, compute.device
    if model.graph.obstacle:
        raise InputError(model.graph.obstacle)
    with using_the_hardware():
        head = Head(model.runner(device), device, model.vocab_size)
        batches = start_scoring(head.runner, ids, compute)
        for layer in model.layers:
            stored = checkpoint.layer(layer).to(device)
            advance(batches, layer, simulated_layer(layer, stored, checkpoint.scheme, compute), compute)
            del stored
        return head, head.states(batches)


def score(
    folder: Path, source: Path, ids: Tensor, answers: Tensor, trust_remote_code: bool = False
) -> dict[str, Any] | None:
    """The figures that a build gives, for a checkpoint that exists."""
    if not len(ids):
        return None
    checkpoint, compute = Checkpoint(folder, trust_remote_code), choose_device()
    original, device, losses = LazyModel(source, trust_remote_code), compute.device, []
    with using_the_hardware():
        head = Head(original.runner(device), device, original.vocab_size)
        reference = start_scoring(head.runner, ids, compute)
        batches = [batch.fork() for batch in reference]
        for layer, stored in zip(original.layers, checkpoint.model.layers, strict=True):
            first_input = reference[0].fork()
            plain = unquantized_layer(dict(original.read(layer.origins.items())), original.graph.linears(layer))
            advance(reference, layer, simulated_layer(layer, plain.to(device), None, compute), compute)
            del plain
            module = simulated_layer(layer, checkpoint.layer(stored).to(device), checkpoint.scheme, compute)
            advance(batches, layer, as_served(module, checkpoint.config.dtype), compute)
            output = first_input.run(layer.number, module, device)
            losses.append(float(layer_loss(reference[0].hidden.to(output.device), output)))
            del module
        return measure(head, ids, head.states(reference), [head.states(batches)], [losses], answers)[0]
