"""The layer loop: read a layer, pass the windows through it once, quantize it by every recipe, hand it on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.formats.numbers import StoredLinear
from djl_neo.model.architectures import layer_prefix
from djl_neo.model.weights import checked_cast
from djl_neo.quantize import layer as layers
from djl_neo.quantize.calibrate import Calibration
from djl_neo.quantize.layer import LayerSummary, QuantizedLayer
from djl_neo.quantize.overlap import BackgroundQueue
from djl_neo.quantize.quality import layer_loss
from djl_neo.quantize.ranks import Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.running import Parts
from djl_neo.quantize.statistics import CostlyStatistics


@dataclass
class Track:
    """One recipe on its way through the layers, with the hidden states [windows, T, H] that its model computes."""

    recipe: Recipe
    store: Callable[[int, QuantizedLayer], None] | None
    held_out: Tensor
    probes: Tensor
    layer_losses: list[float] = field(default_factory=list)


def quantize_layers(
    parts: Parts,
    tracks: Sequence[Track],
    windows: Tensor,
    reference: Tensor,
    batch_size: int | None,
    ranks: Ranks,
    on_layer: Callable[[int], None],
) -> None:
    """Advances the tracks' hidden states, and the original model's held-out ones in `reference`, to the last layer."""
    config, device = parts.config, parts.arithmetic.device
    wanted = CostlyStatistics(
        gram=any(track.recipe.rounding == "compensated" for track in tracks),
        maxima=any(track.recipe.needs_maxima for track in tracks),
    )
    windows = windows if any(track.recipe.needs_data for track in tracks) else windows[:0]
    calibration = Calibration(parts, windows, batch_size, wanted, ranks)
    excluded = [track.recipe.excluded(config) for track in tracks]

    with BackgroundQueue(device) as reading, BackgroundQueue(device) as writing:
        next_tensors = reading.start(partial(_read_layer, parts, 0))
        unfinished_writes: list[Callable[[], None]] = []

        def quantize(number: int, tensors: dict[str, Tensor]) -> None:
            prefix = layer_prefix(number)
            summary = calibration.observe(number, tensors)
            first_input = reference[:1].clone()
            if len(reference):
                parts.advance(parts.simulated_layer(number, _unquantized(parts, tensors), None), reference)
            for track, skipped in zip(tracks, excluded, strict=True):
                _refuse_overflow(number, summary, track.recipe)
                names = {name.removeprefix(prefix) for name in skipped if name.startswith(prefix)}
                quantized = layers.quantize_layer(tensors, summary, track.recipe, config, names, ranks)
                if track.store is None:
                    continue
                unfinished_writes.append(writing.start(partial(track.store, number, quantized)))
                while len(unfinished_writes) > writing.overlaps:
                    unfinished_writes.pop(0)()
                simulated = parts.simulated_layer(number, quantized, track.recipe.scheme)
                parts.advance(simulated, track.held_out)
                parts.advance(simulated, track.probes)
                if len(reference):  # on the original's input, so that a layer is blamed for its own error alone
                    output = parts.run(simulated, first_input.to(device))
                    track.layer_losses.append(float(layer_loss(reference[:1].to(device), output)))
                del quantized, simulated

        for number in range(config.layers):
            tensors = next_tensors()
            if number + 1 < config.layers:
                next_tensors = reading.start(partial(_read_layer, parts, number + 1))
            quantize(number, tensors)
            del tensors
            on_layer(number + 1)
        for finish in unfinished_writes:
            finish()


def _read_layer(parts: Parts, number: int) -> dict[str, Tensor]:
    device, tensors = parts.arithmetic.device, {}
    for name in parts.layer_shapes():
        tensor = parts.weights.read(layer_prefix(number) + name).to(device)
        tensors[name] = checked_cast(layer_prefix(number) + name, tensor, tensor.dtype)
        if tensor.is_cuda:  # allocated on the reading stream, and used on the default one
            tensor.record_stream(torch.cuda.default_stream(device))
    return tensors


def _unquantized(parts: Parts, tensors: dict[str, Tensor]) -> QuantizedLayer:
    linears = {
        name: StoredLinear(tensors[f"{name}.weight"], bias=tensors.get(f"{name}.bias")) for name in parts.config.linears
    }
    return QuantizedLayer(linears, tensors)


def _refuse_overflow(number: int, summary: LayerSummary, recipe: Recipe) -> None:
    """We compute in a wider type than float16, so without this the overflow would first show in service."""
    if recipe.dtype != "float16":
        return
    peak = summary.output_maximum
    if recipe.smoothing is None:
        peak = max(peak, *(float(inputs.maximum.max()) for inputs in summary.inputs.values()))
    if peak > torch.finfo(torch.float16).max:
        raise InputError(
            f"Layer {number}'s activations reach {peak:.3g}, which overflows float16; set option.dtype=bf16."
        )
