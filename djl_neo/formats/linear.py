"""A linear and a layer in memory, in one form for every format and every stored layout."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.formats.numbers import codes_to_float
from djl_neo.formats.scheme import Scheme


@dataclass(frozen=True)
class StoredLinear:
    """Its weight is always `weight` x `scale`. Without a scale, `weight` is the unquantized weight.

    A block's scale is repeated for each of its rows, and for equal groups of columns where the last block is cut short.
    In a stack of linears, such as a batch of experts, every tensor has a further leading axis.
    """

    weight: Tensor  # [N, K] codes, in their grid's storage type, and less their zero point
    scale: Tensor | None = None  # float32 [N or 1, groups]
    input_scale: Tensor | None = None  # float32 [1], for static activations. It multiplies, as all these scales do
    bias: Tensor | None = None
    zero: Tensor | None = None  # int8 [N, groups]
    global_scale: Tensor | None = (
        None  # float32 [1]: NVFP4's scale for the whole tensor, which `scale` already includes
    )
    scheme: Scheme | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> "StoredLinear":
        return StoredLinear(**{name: function(tensor) for name, tensor in self.tensors().items()}, scheme=self.scheme)

    def to(self, device: torch.device) -> "StoredLinear":
        return self.map(lambda tensor: tensor.to(device))

    @staticmethod
    def stack(linears: Sequence["StoredLinear"]) -> "StoredLinear":
        """One linear stays as it is, without the axis."""
        if len(linears) == 1:
            return linears[0]
        stacks = {name: torch.stack([getattr(each, name) for each in linears]) for name in linears[0].tensors()}
        return StoredLinear(**stacks, scheme=linears[0].scheme)

    def unstack(self) -> list["StoredLinear"]:
        if self.weight.dim() == 2:
            return [self]
        tensors = self.tensors()
        members = zip(*tensors.values(), strict=True)
        return [StoredLinear(**dict(zip(tensors, each, strict=True)), scheme=self.scheme) for each in members]

    def dequantize(self) -> Tensor:
        """The weight in float32."""
        if self.scale is None:
            return self.weight.float()
        groups = codes_to_float(self.weight).unflatten(-1, (self.scale.shape[-1], -1))
        return groups.mul_(self.scale[..., None]).flatten(-2)

    def own_codes(self) -> Tensor:
        """The codes as they are stored, with their zero points."""
        if self.zero is None:
            return self.weight
        return (self.weight.unflatten(1, (self.zero.shape[1], -1)) + self.zero[..., None]).flatten(1)


@dataclass
class StoredLayer:
    """A decoder layer's weights, quantized or not, by names such as `mlp.up_proj` and `input_layernorm.weight`."""

    linears: dict[str, StoredLinear]
    tensors: dict[str, Tensor]  # the rest: norms, routers, convolutions
    kv_scales: tuple[Tensor, Tensor] | None = None  # of K and of V, each [1]

    @staticmethod
    def unquantized(tensors: Mapping[str, Tensor], linears: Iterable[str]) -> "StoredLayer":
        stored = {name: StoredLinear(tensors[f"{name}.weight"], bias=tensors.get(f"{name}.bias")) for name in linears}
        return StoredLayer(stored, {name: t for name, t in tensors.items() if name.rpartition(".")[0] not in stored})

    def map(self, function: Callable[[Tensor], Tensor]) -> "StoredLayer":
        return StoredLayer(
            {name: linear.map(function) for name, linear in self.linears.items()},
            {name: function(tensor) for name, tensor in self.tensors.items()},
            self.kv_scales and (function(self.kv_scales[0]), function(self.kv_scales[1])),
        )
