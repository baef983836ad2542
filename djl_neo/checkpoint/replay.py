"""Running a stored model over token windows, one layer in memory at a time."""

from pathlib import Path

from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.host.arithmetic import choose_arithmetic, using_the_hardware
from djl_neo.quantize.simulation import Head, advance, simulated_layer, start_scoring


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
