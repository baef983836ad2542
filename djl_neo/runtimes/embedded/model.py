"""transformers' own model around a checkpoint's weights, with the numerics of its method."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.formats.grids import GRIDS, Grid
from djl_neo.formats.linear import StoredLinear
from djl_neo.host.compute import choose_device
from djl_neo.model.attention import KVHook, set_kv_hook
from djl_neo.model.config import ModelConfig
from djl_neo.model.dummy import is_plain_linear
from djl_neo.model.fallbacks import mend_fallbacks
from djl_neo.model.graph import Layer, ModelGraph
from djl_neo.model.leftovers import summarized, unused_tensors
from djl_neo.model.origins import Origin
from djl_neo.model.skeleton import fill, put
from djl_neo.model.tower import map_tensors, moved
from djl_neo.runtimes.embedded.cache import KVCache
from djl_neo.runtimes.embedded.kernels import choose_kernel
from djl_neo.runtimes.embedded.linears import (
    FloatLinear,
    Linear,
    QuantizedEmbedding,
    QuantizedLinear,
    SharedProduct,
    stack,
)
from djl_neo.runtimes.embedded.sequence import Sequence, new_sequence

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """For one thread at a time."""

    native: Any
    config: ModelConfig
    graph: ModelGraph
    dtype: torch.dtype
    device: torch.device
    kv_rounding: dict[int, KVHook]  # by layer, if the KV cache is quantized
    load_tower: Callable[[], None]  # reads the weights for images, the first time that it is called

    @torch.inference_mode()
    def logits(self, ids: Tensor) -> Tensor:
        """Unpadded ids [B, T] to float32 logits [B, T, V], without a cache."""
        attentions = self._attentions()
        try:
            for number, hook in self.kv_rounding.items():
                set_kv_hook(attentions[number], hook)
            return Sequence(self.native).extend(ids.to(self.device), ids.shape[1]).float()
        finally:
            for attention in attentions.values():
                set_kv_hook(attention, None)

    @torch.inference_mode()
    def sequence(self, capacity: int, bucket_size: int, bucket_internal: bool) -> Sequence:
        kv = KVCache(capacity, bucket_size, bucket_internal, self.kv_rounding)
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        return new_sequence(self.native, self.graph.dummy, kv, like, self.kv_rounding, self._attentions())

    def _attentions(self) -> dict[int, nn.Module]:
        layers = (layer for layer in self.graph.layers if layer.number in self.kv_rounding)
        return {layer.number: self.native.get_submodule(f"{layer.template.path}{layer.attention}") for layer in layers}


def load_model(
    folder: Path,
    dtype: torch.dtype | None = None,
    quantize_activations: bool = True,
    kernels: bool = True,
    trust_remote_code: bool = False,
) -> Model:
    """Any folder that `Checkpoint` opens, on CUDA if there is one.

    `dtype` is the type of everything unquantized, by default the checkpoint's. Without `quantize_activations`, only
    weights are quantized: neither the inputs of linears nor the KV cache. Without `kernels`, every product is emulated.
    """
    return Loader(Checkpoint(Path(folder), trust_remote_code), dtype, quantize_activations, kernels).load()


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype | None, quantize_activations: bool, kernels: bool
    ) -> None:
        self.checkpoint, self.source, self.kernels = checkpoint, checkpoint.model, kernels
        self.graph = self.source.graph
        self.dtype: torch.dtype = dtype or getattr(torch, checkpoint.config.dtype)
        self.compute = choose_device()
        self.scheme, self.quantize_activations = checkpoint.scheme, quantize_activations
        self.formats: set[str] = set()
        self.products: set[str] = set()
        self.kv_rounding: dict[int, KVHook] = {}

    def load(self) -> Model:
        native, device = self.graph.new_model(), self.compute.device
        self._load_outside_layers(native)
        for layer in self.source.layers:
            self._load_layer(layer, native.get_submodule(layer.template.path[:-1]))
        for module in native.modules():  # the buffers that the model makes itself, such as rotary frequencies
            for name in module._non_persistent_buffers_set & module._buffers.keys():
                module._buffers[name] = None if (buffer := module._buffers[name]) is None else buffer.to(device)
        if self.scheme:
            formats, products = (" and ".join(sorted(names)) or "none" for names in (self.formats, self.products))
            logger.info("Weights stay in %s. Their products: %s.", formats, products)
        elif unused := unused_tensors(self.source):
            logger.warning("The model does not use %s.", summarized(unused))
        config = replace(self.checkpoint.config, known_shape=self.graph.shape_without_trial)
        load_tower = cache(partial(self._load_tower, native))
        return Model(native, config, self.graph, self.dtype, device, self.kv_rounding, load_tower)

    def make_linear(self, stored: StoredLinear) -> Linear:
        if stored.scheme is None:
            return FloatLinear(stored, self.dtype, self.compute)
        scheme = stored.scheme if self.quantize_activations else stored.scheme.weights_only()
        kernel = choose_kernel(stored, scheme, self.dtype, self.compute) if self.kernels else QuantizedLinear
        self.formats.add(str(scheme.weight_format))
        self.products.add(kernel.label)
        return kernel(stored, scheme, self.dtype, self.compute.device)

    def _load_tower(self, native: Any) -> None:
        """In float32 on a CPU that only emulates the model's type, which takes five times as long."""
        device = self.compute.device
        dtype = self.dtype if device.type == "cuda" or self.dtype == self.compute.dtype else torch.float32
        self.source.fill_tower(native, device, dtype)
        widened, narrowed = (partial(map_tensors, partial(moved, device, each)) for each in (dtype, self.dtype))
        for module in map(native.get_submodule, self.graph.tower if dtype != self.dtype else ()):
            module.register_forward_pre_hook(lambda _, *given: widened(given), with_kwargs=True)
            module.register_forward_hook(lambda _, __, output: narrowed(output))

    def _load_outside_layers(self, native: Any) -> None:
        loaded: dict[Origin, Tensor] = {}  # so that tied parameters are one tensor
        head = native.get_output_embeddings()
        head_name = next((name for name, module in native.named_modules() if module is head), None)
        origins, table = self.source.outer_origins, self.graph.tables.get("embedding")
        quantized_head = head_name and self.checkpoint.quantized(origins[f"{head_name}.weight"])
        embedding_name = table and f"{table.name}.weight"
        embedding = self.checkpoint.quantized(origins[embedding_name]) if embedding_name else None

        def value(name: str, origin: Origin) -> Tensor | None:
            if (quantized_head and name == f"{head_name}.weight") or (embedding and name == embedding_name):
                return None
            if origin not in loaded:
                loaded[origin] = self._placed(*next(self.source.read([(name, origin)])))
            return loaded[origin]

        self.source.fill_outside_layers(native, value, torch.empty(0, dtype=self.dtype, device=self.compute.device))
        if embedding:
            QuantizedEmbedding.adopt(native.get_input_embeddings(), embedding, self.dtype, self.compute.device)
        if head_name and is_plain_linear(head):
            put(native, head_name, self.make_linear(quantized_head or StoredLinear(head.weight, bias=head.bias)))

    def _load_layer(self, layer: Layer, module: nn.Module) -> None:
        stored, layer_graph = self.checkpoint.layer(layer), self.graph.layer_graphs[layer.number]
        input_groups = (*layer_graph.input_groups, *layer_graph.expert_groups)
        for group in (
            *input_groups,
            *(each.of_expert(number) for each in input_groups for number in range(layer_graph.experts)),
        ):
            for names in group.fused_linears:
                readers = self._readers([stored.linears.pop(name) for name in names])
                for name, reader in zip(names, readers, strict=True):
                    put(module, name, reader)
        fill(module, lambda name, _: self._placed(layer.template.path + name, stored.tensors[name]))
        mend_fallbacks(module)
        if self.quantize_activations and self.scheme and self.scheme.kv_cache and stored.kv_scales:
            scales = (scale.to(self.compute.device) for scale in stored.kv_scales)
            self.kv_rounding[layer.number] = partial(_round_kv, GRIDS[self.scheme.kv_cache], *scales)

    def _readers(self, linears: list[StoredLinear]) -> list[Linear]:
        """Linears that read one input. Where they can, they share one product and one rounding of that input."""
        if len(linears) > 1 and (stacked := stack(linears)):
            return SharedProduct(self.make_linear(stacked), [len(linear.weight) for linear in linears]).readers()
        return [self.make_linear(linear) for linear in linears]

    def _placed(self, name: str, tensor: Tensor) -> Tensor:
        """In the type that transformers would load it in."""
        dtype = torch.float32 if self.graph.stays_float32(name, self.dtype) else self.dtype
        return tensor.to(self.compute.device, dtype if tensor.is_floating_point() else None)


def _round_kv(grid: Grid, key_scale: Tensor, value_scale: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    simulate = grid.fake_quantize
    return simulate(key, key_scale).to(key.dtype), simulate(value, value_scale).to(value.dtype)
