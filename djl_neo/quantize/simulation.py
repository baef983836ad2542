"""A layer brought to life from tensors: as it is, or with the numerics of a quantized checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import GRIDS
from djl_neo.formats.scheme import Scheme
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.attention import set_kv_hook
from djl_neo.model.graph import Layer
from djl_neo.model.layer_graph import expert_lists
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import Batch, ModelRunner
from djl_neo.model.skeleton import fill, put
from djl_neo.model.weights import checked_cast
from djl_neo.quantize.simulated_linear import FakeQuantLinear, as_float16
from djl_neo.quantize.teams import team_up

# Experts with more weights than this in all are widened for each product, so that no second copy of them exists.
_WIDENED_ONCE = 1 << 26


@dataclass
class StoredLayer:
    """Names are relative to the layer, such as `mlp.up_proj` and `input_layernorm.weight`."""

    linears: dict[str, StoredLinear] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the rest: norms, routers, convolutions
    kv_scales: tuple[Tensor, Tensor] | None = None  # of K and of V, each [1]

    def to(self, device: torch.device) -> "StoredLayer":
        return StoredLayer(
            {name: linear.to(device) for name, linear in self.linears.items()},
            {name: tensor.to(device) for name, tensor in self.tensors.items()},
            self.kv_scales and (self.kv_scales[0].to(device), self.kv_scales[1].to(device)),
        )


def unquantized_layer(tensors: Mapping[str, Tensor], linears: Collection[str]) -> StoredLayer:
    stored = {name: StoredLinear(tensors[f"{name}.weight"], bias=tensors.get(f"{name}.bias")) for name in linears}
    return StoredLayer(stored, {name: t for name, t in tensors.items() if name.rpartition(".")[0] not in stored})


def read_layer(model: LazyModel, device: torch.device, layer: Layer) -> StoredLayer:
    tensors = {}
    for name, stored in model.read(layer.origins.items()):
        tensor = tensors[name] = stored.to(device)
        checked_cast(layer.origins[name].sources[0], tensor, tensor.dtype, may_be_table=True)
        if tensor.is_cuda:  # perhaps allocated on the reading stream, and used on the default one
            tensor.record_stream(torch.cuda.default_stream(device))
    return unquantized_layer(tensors, model.graph.linears(layer))


def simulated_layer(
    layer: Layer,
    stored: StoredLayer,
    scheme: Scheme | None,
    compute: ComputeDevice,
    dtype: torch.dtype = torch.float32,
    teams: bool = True,
) -> nn.Module:
    """The layer on hidden states of `dtype`, with each linear's own rounding of inputs, and the scheme's KV cache.

    Without `teams`, each expert's own linears are called even on a GPU.
    """
    module, teams = layer.template.new(), teams and compute.device.type == "cuda"
    lists = tuple(f"{path}." for path in expert_lists(module))
    routed = {name for name in stored.linears if name.startswith(lists)}
    few = not teams and sum(stored.linears[name].weight.numel() for name in routed) <= _WIDENED_ONCE
    for name, linear in stored.linears.items():
        simulated = FakeQuantLinear(linear, compute.dtype, name in routed, few or name not in routed)
        simulated.weight = simulated.weight.new_empty(0, dtype=dtype)  # some layers ask it which type to compute in
        put(module, name, simulated)
    fill(module, lambda name, _: (tensor := stored.tensors[name]).to(dtype if tensor.is_floating_point() else None))
    if teams:
        team_up(module)
    if scheme and scheme.kv_cache and stored.kv_scales and layer.attention:
        simulate, (key_scale, value_scale) = GRIDS[scheme.kv_cache].simulate, stored.kv_scales
        attention = module.get_submodule(layer.attention)
        set_kv_hook(attention, lambda key, value: (simulate(key, key_scale), simulate(value, value_scale)))
    return module.to(compute.device)  # for the buffers that it makes itself


def as_served(module: nn.Module, dtype: str) -> nn.Module:
    """Has what passes between a layer's parts rounded as float16 holds it, infinities included.

    bfloat16 has the range of float32, and the original is served with the same noise.
    """

    def narrowed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(narrowed, value))
        return as_float16(value) if isinstance(value, Tensor) and value.is_floating_point() else value

    if dtype == "float16":
        module.register_forward_hook(lambda _, inputs, output: narrowed(output))
        for part in module.modules():
            if isinstance(part, FakeQuantLinear):
                part.in_float16 = True
    return module


def start_scoring(runner: ModelRunner, ids: Tensor, compute: ComputeDevice) -> list[Batch]:
    """Windows [n, T] as float32 batches. The first is one window, on which each layer's own loss is measured."""
    if not ids.numel():
        return []
    size = compute.batch_windows(2 * ids.shape[1])  # twice the bytes a token
    return [runner.start(sequences, torch.float32) for sequences in (ids[:1], *ids[1:].split(size)) if len(sequences)]


def advance(batches: Sequence[Batch], layer: Layer, module: nn.Module, compute: ComputeDevice) -> None:
    for batch in batches:
        batch.advance(layer.number, module, compute.device)


@dataclass(frozen=True)
class Head:
    """From the last layer's hidden states to the next token."""

    runner: ModelRunner
    device: torch.device
    vocab_size: int

    def states(self, batches: Sequence[Batch]) -> Tensor:
        """[windows, T, ...]"""
        by_window = [self.runner.by_token(batch).unflatten(0, batch.ids.shape) for batch in batches]
        return torch.cat(by_window) if by_window else torch.empty(0, 0, 0)

    def log_probabilities(self, states: Tensor) -> Tensor:
        """[n, V] in float32, for the states of n tokens."""
        return self.runner.logits(states).to(self.device).log_softmax(-1)
