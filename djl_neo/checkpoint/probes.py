"""A checkpoint's most likely next tokens after a few dozen prefixes: what a runtime's self-test is compared with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.model.architectures import layer_prefix
from djl_neo.quantize.arithmetic import choose_arithmetic, using_the_hardware
from djl_neo.quantize.layer import QuantizedLayer
from djl_neo.quantize.running import Head, Parts

_SHORTEST_PREFIX = 8
_PREFIX_STEP = 5
_TOP_TOKENS = 5


def prompt_ids(prompts: Sequence[Sequence[int]]) -> Tensor:
    """[prompts, T], cut to the shortest."""
    length = min(map(len, prompts), default=0)
    return torch.tensor([list(prompt[:length]) for prompt in prompts], dtype=torch.int64).view(len(prompts), length)


def describe_probes(head: Head, ids: Tensor, hidden: Tensor) -> list[dict[str, Any]]:
    """From the last layer's hidden states [prompts, T, H] for ids [prompts, T]."""
    ends = range(_SHORTEST_PREFIX, ids.shape[1] + 1, _PREFIX_STEP)
    last_states = hidden[:, [end - 1 for end in ends]].flatten(0, 1).to(head.weight.device)
    top = head.log_probabilities(last_states).topk(_TOP_TOKENS)
    prefixes = [prompt[:end] for prompt in ids.tolist() for end in ends]
    return [
        {"prompt_ids": prefix, "top_ids": tokens, "top_probs": [round(share, 5) for share in shares]}
        for prefix, tokens, shares in zip(
            prefixes, top.indices.tolist(), top.values.exp().nan_to_num().tolist(), strict=True
        )
    ]


def compute_probes(folder: Path, prompts: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    """The probes of a model that we did not quantize, one layer in memory at a time."""
    checkpoint, arithmetic, ids = Checkpoint(folder), choose_arithmetic(), prompt_ids(prompts)
    with using_the_hardware():
        parts = Parts(checkpoint.weights, checkpoint.config, arithmetic)
        hidden = parts.embed(ids, torch.float32).to(arithmetic.device)
        for number in range(checkpoint.config.layers):
            stored = _read_layer(checkpoint, parts, number)
            hidden = parts.run(parts.simulated_layer(number, stored, checkpoint.scheme), hidden)
        return describe_probes(parts.head(), ids, hidden)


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
