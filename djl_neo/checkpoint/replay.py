"""Running a stored model over token windows, one layer in memory at a time."""

from pathlib import Path
from typing import Any

from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.host.arithmetic import choose_arithmetic, using_the_hardware
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.quality import layer_loss, measure
from djl_neo.quantize.simulation import Head, advance, as_served, simulated_layer, start_scoring, unquantized_layer


def replay(folder: Path, ids: Tensor, trust_remote_code: bool = False) -> tuple[Head, Tensor]:
    """The model's head, and the last layer's hidden states [windows, T, H] with the stored scheme's numerics."""
    checkpoint, arithmetic = Checkpoint(folder, trust_remote_code), choose_arithmetic()
    model, device = checkpoint.model, arithmetic.device
    if model.blueprint.obstacle:
        raise InputError(model.blueprint.obstacle)
    with using_the_hardware():
        head = Head(model.outer(device), device, model.vocab_size)
        batches = start_scoring(head.outer, ids, arithmetic)
        for layer in model.layers:
            stored = checkpoint.layer(layer).to(device)
            advance(batches, layer, simulated_layer(layer, stored, checkpoint.scheme, arithmetic), arithmetic)
            del stored
        return head, head.states(batches)


def score(
    folder: Path, source: Path, ids: Tensor, answers: Tensor, trust_remote_code: bool = False
) -> dict[str, Any] | None:
    """The figures that a build gives, for a checkpoint that exists."""
    if not len(ids):
        return None
    checkpoint, arithmetic = Checkpoint(folder, trust_remote_code), choose_arithmetic()
    original, device, losses = LazyModel(source, trust_remote_code), arithmetic.device, []
    with using_the_hardware():
        head = Head(original.outer(device), device, original.vocab_size)
        reference = start_scoring(head.outer, ids, arithmetic)
        batches = [batch.fork() for batch in reference]
        for layer, stored in zip(original.layers, checkpoint.model.layers, strict=True):
            first_input = reference[0].fork()
            plain = unquantized_layer(dict(original.read(layer.origins.items())), original.blueprint.linears(layer))
            advance(reference, layer, simulated_layer(layer, plain.to(device), None, arithmetic), arithmetic)
            del plain
            module = simulated_layer(layer, checkpoint.layer(stored).to(device), checkpoint.scheme, arithmetic)
            advance(batches, layer, as_served(module, checkpoint.config.dtype), arithmetic)
            output = first_input.run(layer.number, module, device)
            losses.append(float(layer_loss(reference[0].hidden.to(output.device), output)))
            del module
        return measure(head, ids, head.states(reference), [head.states(batches)], [losses], answers)[0]
