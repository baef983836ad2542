"""Any model folder as linears and tensors: our checkpoint, another tool's compressed-tensors one, or a plain model."""

from pathlib import Path

from torch import Tensor

from djl_neo.checkpoint.schema import read_scheme
from djl_neo.errors import InputError
from djl_neo.formats.numbers import StoredLinear
from djl_neo.formats.packing import unpack_int4
from djl_neo.model.architectures import layer_prefix
from djl_neo.model.config import read_config
from djl_neo.model.weights import Weights


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_config(folder)
        self.scheme = read_scheme(self.config)
        self.weights = Weights(folder)

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self.weights

    def stored_name(self, name: str) -> str:
        return self.weights.resolve(name, self.config)

    def tensor(self, name: str) -> Tensor:
        return self.weights.read(self.stored_name(name))

    def linear(self, name: str) -> StoredLinear:
        """The linear called `name`, such as `model.layers.0.mlp.up_proj` or `lm_head`."""
        bias = self.tensor(f"{name}.bias") if f"{name}.bias" in self else None
        if self.scheme is None or f"{name}.weight_scale" not in self:
            weight = self.tensor(f"{name}.weight")
            if weight.element_size() == 1:
                raise InputError(f"{name} in {self.folder} is quantized but has no scale; export the model again.")
            return StoredLinear(weight, bias=bias)
        packed = f"{name}.weight_packed" in self
        weight = unpack_int4(self.tensor(f"{name}.weight_packed")) if packed else self.tensor(f"{name}.weight")
        scale = self.tensor(f"{name}.weight_scale").float()
        scale = scale.reshape(len(weight) if scale.numel() > 1 else 1, -1)
        input_scale = self._scalar(f"{name}.input_scale") if self.scheme.static_activations else None
        return StoredLinear(weight, scale, input_scale, bias)

    def kv_scales(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """The scales of K and V, each float32 [1], if the cache is quantized."""
        if self.scheme is None or self.scheme.kv_cache is None:
            return None
        attention = f"{layer_prefix(layer)}self_attn"
        return self._scalar(f"{attention}.k_scale"), self._scalar(f"{attention}.v_scale")

    def _scalar(self, name: str) -> Tensor:
        return self.tensor(name).float().reshape(1)
