"""Running a stored model over token windows, one layer in memory at a time."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.host.arithmetic import choose_arithmetic, using_the_hardware
from djl_neo.model.architectures import layer_prefix
from djl_neo.quantize.layer import QuantizedLayer
from djl_neo.quantize.running import Head, Parts


def replay(folder: Path, ids: Tensor) -> tuple[Head, Tensor]:
    """The model's head, and the last layer's hidden states [windows, T, H] with the stored scheme's numerics."""
    checkpoint = Checkpoint(folder)
    with using_the_hardware():
        parts = Parts(checkpoint.weights, checkpoint.config, choose_arithmetic())
        hidden = parts.embed(ids, torch.float32)
        for number in range(checkpoint.config.layers):
            stored = _read_layer(checkpoint, parts, number)
            parts.advance(parts.simulated_layer(number, stored, checkpoint.scheme), hidden)
        return parts.head(), hidden


def _read_layer(checkpoint: Checkpoint, parts: Parts, number: int) -> QuantizedLayer:
    prefix, device, layer = layer_prefix(number), parts.arithmetic.device, QuantizedLayer()
    for name in checkpoint.config.linears:
        linear = checkpoint.linear(prefix + name)
        moved = {field: tensor.to(device) for field, tensor in vars(linear).items() if tensor is not None}
        layer.linears[name] = replace(linear, **moved)
    for name in parts.layer_shapes():
        if name.rpartition(".")[0] not in layer.linears:
            layer.tensors[name] = checkpoint.tensor(prefix + name).to(device)
    if scales := checkpoint.kv_scales(number):
        layer.tensors |= {f"self_attn.{part}_scale": scale.to(device) for part, scale in zip("kv", scales, strict=True)}
    return layer
