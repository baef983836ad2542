"""transformers' decoder layers around a checkpoint's weights, with the numerics of its method."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.formats.numbers import FORMATS, Format, StoredLinear
from djl_neo.host.arithmetic import choose_arithmetic
from djl_neo.model.architectures import EMBEDDING, layer_prefix
from djl_neo.model.config import ModelConfig
from djl_neo.model.skeleton import empty_model
from djl_neo.runtimes.embedded.attention import CACHED, Step
from djl_neo.runtimes.embedded.kernels import choose_kernel
from djl_neo.runtimes.embedded.linears import FirstReader, FloatLinear, Linear, QuantizedLinear, stack
from djl_neo.runtimes.limits import rope_settings

logger = logging.getLogger(__name__)

Rotary = tuple[Tensor, Tensor]  # cosines and sines, each [1, T, D]


class Model(nn.Module):
    """For one thread at a time."""

    def __init__(self, native: Any, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.decoder, self.lm_head = config, native.model, native.lm_head
        self.embedding: Tensor = native.model.embed_tokens.weight.data
        self.dtype, self.device = self.embedding.dtype, self.embedding.device
        self.embedding_scale = self.embedding.new_tensor(config.hidden_size**0.5)
        self.softcap = getattr(native.config, "final_logit_softcapping", None)
        # LongRoPE (Phi-3) turns every position differently once the sequence is longer than this.
        rope = rope_settings(config)
        self.short_rope_length = None
        if "long_factor" in rope:
            self.short_rope_length = (rope | config.raw).get("original_max_position_embeddings")

    @torch.inference_mode()
    def logits(self, ids: Tensor) -> Tensor:
        """Unpadded ids [B, T] to float32 logits [B, T, V], without a cache."""
        positions = torch.arange(ids.shape[1], device=self.device)
        return self.head(self(ids.to(self.device), self.rotary(positions), Step(positions, len(positions), None)))

    def rotary(self, positions: Tensor) -> Rotary:
        return self.decoder.rotary_emb(self.embedding, positions[None])  # it reads only the type of its first argument

    def forward(self, ids: Tensor, rotary: Rotary, step: Step) -> Tensor:
        """Ids [B, T] to the last layer's output [B, T, H]."""
        hidden = self.embedding[ids]
        if self.config.layout.scaled_embedding:
            hidden = hidden * self.embedding_scale
        for layer in self.decoder.layers:
            output = layer(hidden, attention_mask=None, position_embeddings=rotary, step=step)
            hidden = output[0] if isinstance(output, tuple) else output
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(self.decoder.norm(hidden)).float()
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


def load_model(
    folder: Path, dtype: torch.dtype | None = None, quantize_activations: bool = True, kernels: bool = True
) -> Model:
    """Any folder that `Checkpoint` opens, on CUDA if there is one.

    `dtype` is the type of everything unquantized, by default the checkpoint's. Without `quantize_activations`, only
    weights are quantized: neither the inputs of linears nor the KV cache. Without `kernels`, every product is emulated.
    """
    loader = Loader(Checkpoint(Path(folder)), dtype, quantize_activations, kernels)
    return loader.load()


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype | None, quantize_activations: bool, kernels: bool
    ) -> None:
        self.checkpoint, self.config, self.kernels = checkpoint, checkpoint.config, kernels
        self.dtype: torch.dtype = dtype or getattr(torch, self.config.dtype)
        self.arithmetic = choose_arithmetic()
        self.scheme = checkpoint.scheme
        if self.scheme and not quantize_activations:
            self.scheme = replace(self.scheme, activations=None, per_token=False, kv_cache=None)
        self.native = empty_model(checkpoint.folder, attention=CACHED)
        self.products: set[str] = set()

    def load(self) -> Model:
        for number, layer in enumerate(self.native.model.layers):
            for site in self.config.sites:
                for names in site.fused_readers:
                    self.load_linears([layer_prefix(number) + name for name in names])
            layer.self_attn.kv_hook = self.kv_hook(number)
        self.load_linears(["lm_head"])
        for name in dict(self.native.named_parameters()):  # norms, routers and the embedding are left
            tied = name == EMBEDDING and self.config.tied_embeddings and isinstance(self.native.lm_head, FloatLinear)
            tensor = self.native.lm_head.weight if tied else self.checkpoint.tensor(name)
            self.check_shape(name, tensor)
            parameter = nn.Parameter(tensor.to(self.arithmetic.device, self.dtype), requires_grad=False)
            self.put(name, parameter)
        self.native.model.rotary_emb.to(self.arithmetic.device)
        if self.scheme:
            products = " and ".join(sorted(self.products)) or "none"
            logger.info("Weights stay in %s. Their products: %s.", self.scheme.weights.upper(), products)
        return Model(self.native, self.config)

    def load_linears(self, names: list[str]) -> None:
        """Linears that read one input. Where they can, they share one product and one rounding of that input."""
        linears = [self.checkpoint.linear(name) for name in names]
        for name, linear in zip(names, linears, strict=True):
            self.check_shape(f"{name}.weight", linear.weight)
        if len(linears) > 1 and (stacked := stack(linears)):
            first = FirstReader(self.make_linear(stacked), [len(linear.weight) for linear in linears])
            readers: list[Linear] = [first, *(first.next_output for _ in linears[1:])]
        else:
            readers = [self.make_linear(linear) for linear in linears]
        for name, reader in zip(names, readers, strict=True):
            self.put(name, reader)

    def make_linear(self, stored: StoredLinear) -> Linear:
        if self.scheme is None or stored.scale is None:
            return FloatLinear(stored, self.dtype, self.arithmetic)
        kernel = choose_kernel(stored, self.scheme, self.dtype, self.arithmetic) if self.kernels else QuantizedLinear
        self.products.add(kernel.label)
        return kernel(stored, self.scheme, self.dtype, self.arithmetic.device)

    def kv_hook(self, layer: int) -> partial[tuple[Tensor, Tensor]] | None:
        if not (self.scheme and self.scheme.kv_cache and (scales := self.checkpoint.kv_scales(layer))):
            return None
        return partial(round_kv, FORMATS[self.scheme.kv_cache], *(scale.to(self.arithmetic.device) for scale in scales))

    def check_shape(self, name: str, tensor: Tensor) -> None:
        if tensor.shape != (expected := self.native.get_parameter(name).shape):
            raise InputError(
                f"{name} in {self.checkpoint.folder} has the shape {list(tensor.shape)}, but config.json implies "
                f"{list(expected)}; use the config.json that belongs to these weights."
            )

    def put(self, name: str, value: Linear | nn.Parameter) -> None:
        path, _, attribute = name.rpartition(".")
        parent = self.native.get_submodule(path)
        delattr(parent, attribute)  # or torch would insist on another module in a module's place
        setattr(parent, attribute, value)


def round_kv(
    number_format: Format, key_scale: Tensor, value_scale: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    return number_format.simulate(key, key_scale).to(key.dtype), number_format.simulate(value, value_scale).to(
        key.dtype
    )
