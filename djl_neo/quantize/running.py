"""A model's parts brought to life one at a time, from tensors: the embedding, a decoder layer, the head."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from djl_neo.errors import InputError
from djl_neo.formats.numbers import FORMATS, StoredLinear, codes_to_float, quantize_activations
from djl_neo.formats.scheme import Scheme
from djl_neo.host.arithmetic import Arithmetic, choose_arithmetic
from djl_neo.model.architectures import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from djl_neo.model.attention import set_kv_hook
from djl_neo.model.config import ModelConfig, read_config
from djl_neo.model.skeleton import empty_model, run_layer
from djl_neo.model.weights import Weights
from djl_neo.quantize.layer import QuantizedLayer


class SimulatedLinear(nn.Module):
    """A stored linear's numerics on float32 inputs. Only the product is in `dtype`, far finer than 8 bits."""

    def __init__(self, stored: StoredLinear, scheme: Scheme | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored = stored
        self.scheme = scheme if stored.scale is not None else None
        self.row_scale = None
        if stored.scale is None:
            self.weight = stored.weight.to(dtype)
        elif stored.scale.shape[1] > 1:
            self.weight = stored.dequantize().to(dtype)
        else:  # 8-bit codes are exact in bfloat16, and their products with a scale are not
            self.weight, self.row_scale = codes_to_float(stored.weight).to(dtype), stored.scale.flatten()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.scheme:
            inputs = quantize_activations(inputs, self.scheme, self.stored.input_scale)
        output = F.linear(inputs.to(self.weight.dtype), self.weight).float()
        if self.row_scale is not None:
            output *= self.row_scale
        return output if self.stored.bias is None else output.add_(self.stored.bias)


@dataclass(frozen=True)
class Head:
    """The final norm and the output head, in float32: bfloat16 logits are too coarse to measure an 8-bit loss."""

    norm: nn.Module
    weight: Tensor  # [V, H]
    softcap: float | None

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        logits = F.linear(self.norm(hidden), self.weight)
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits.log_softmax(-1)


class Parts:
    def __init__(self, weights: Weights, config: ModelConfig, arithmetic: Arithmetic) -> None:
        self.weights, self.config, self.arithmetic = weights, config, arithmetic
        self._skeleton = empty_model(weights.folder).model
        self._rotary: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a layer is made of, by their names within it."""
        return {name: tuple(tensor.shape) for name, tensor in self._skeleton.layers[0].state_dict().items()}

    def embed(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Hidden states [B, T, H], on the CPU, for ids [B, T]."""
        hidden = torch.empty(*ids.shape, self.config.hidden_size, dtype=dtype)
        if not ids.numel():
            return hidden
        for start, block in self.weights.row_blocks(self.weights.resolve(EMBEDDING, self.config)):
            for window, states in zip(ids, hidden, strict=True):
                here = ((window >= start) & (window < start + len(block))).nonzero()[:, 0]
                states[here] = block[window[here] - start].to(dtype)
        return hidden.mul_(self.config.hidden_size**0.5) if self.config.layout.scaled_embedding else hidden

    def original_layer(self, number: int, tensors: Mapping[str, Tensor]) -> nn.Module:
        """The layer as it is, wholly in the quickest type."""
        layer = self._empty_layer(number)
        layer.load_state_dict({name: value.to(self.arithmetic.dtype) for name, value in tensors.items()}, assign=True)
        return layer

    def simulated_layer(self, number: int, stored: QuantizedLayer, scheme: Scheme | None) -> nn.Module:
        """The layer on float32 hidden states, with the scheme's activations and KV cache."""
        layer = self._empty_layer(number)
        for name, linear in stored.linears.items():
            layer.set_submodule(name, SimulatedLinear(linear, scheme, self.arithmetic.dtype))
        layer.load_state_dict({name: stored.tensors[name].float() for name in layer.state_dict()}, assign=True)
        if scheme and scheme.kv_cache:
            simulate = FORMATS[scheme.kv_cache].simulate
            key_scale, value_scale = (stored.tensors[f"self_attn.{part}_scale"].float() for part in "kv")
            set_kv_hook(layer, lambda key, value: (simulate(key, key_scale), simulate(value, value_scale)))
        return layer

    def run(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        key = length, dtype = hidden.shape[1], hidden.dtype
        if key not in self._rotary:  # made on the CPU, since TF32 is too coarse for angles
            cos, sin = self._skeleton.rotary_emb(torch.empty(0, dtype=dtype), torch.arange(length)[None])
            self._rotary[key] = cos.to(hidden.device), sin.to(hidden.device)
        return run_layer(layer, hidden, self._rotary[key])

    def advance(self, layer: nn.Module, hidden: Tensor) -> None:
        """Replaces float32 hidden states, wherever they are kept, by a simulated layer's output."""
        if hidden.numel():
            for batch in hidden.split(self.arithmetic.batch_windows(2 * hidden.shape[1])):  # twice the bytes a token
                batch.copy_(self.run(layer, batch.to(self.arithmetic.device)))

    def head(self) -> Head:
        device, name = self.arithmetic.device, self.weights.resolve(HEAD, self.config)
        norm = copy.deepcopy(self._skeleton.norm)
        norm.load_state_dict({"weight": self.weights.read(FINAL_NORM).to(device, torch.float32)}, assign=True)
        weight = torch.empty(self.weights.read(name).shape, device=device)
        for start, block in self.weights.row_blocks(name):
            weight[start : start + len(block)] = block
        return Head(norm, weight, getattr(self._skeleton.config, "final_logit_softcapping", None))

    def _empty_layer(self, number: int) -> nn.Module:
        layer = self._skeleton.layers[number]
        return copy.deepcopy(layer, {id(self._skeleton.config): self._skeleton.config})


def open_original(folder: Path) -> Parts:
    """An unquantized model, after checking from the files' headers that it has every tensor in the right shape."""
    config = read_config(folder)
    if config.quantization:
        raise InputError(
            f"The model in {folder} is already quantized, and nothing is quantized twice; use the original."
        )
    weights = Weights(folder)
    parts = Parts(weights, config, choose_arithmetic())
    table = (config.vocab_size, config.hidden_size)
    expected: dict[str, tuple[int, ...]] = {weights.resolve(name, config): table for name in (EMBEDDING, HEAD)}
    expected[FINAL_NORM] = (config.hidden_size,)
    shapes = parts.layer_shapes()
    expected |= {layer_prefix(layer) + name: shape for layer in range(config.layers) for name, shape in shapes.items()}
    for name, shape in expected.items():
        if (found := weights.shapes.get(name)) != shape:
            problem = f"lack {name}" if found is None else f"give {name} the shape {list(found)}"
            raise InputError(
                f"The weights in {folder} {problem}, where config.json implies {list(shape)}; "
                "use the config.json that belongs to them, or copy the model again."
            )
    # Leaving out a bias or a layer that the files hold would change the model without a word.
    for name in weights:
        if name.startswith("model.layers.") and name not in expected and "rotary_emb" not in name:
            raise InputError(
                f"The weights in {folder} hold {name}, which config.json has no place for; "
                "use the config.json that belongs to them, and merge any adapter first."
            )
    return parts
