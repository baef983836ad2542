"""Number formats, and rounding to them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.formats.scheme import Scheme


@dataclass(frozen=True)
class Format:
    lowest: float
    highest: float
    storage: torch.dtype

    @property
    def is_integer(self) -> bool:
        return not self.storage.is_floating_point

    def round_(self, values: Tensor) -> Tensor:
        """Float32 values, already divided by their scale, to the nearest code: in place, and still float32."""
        values.clamp_(self.lowest, self.highest)
        if self.is_integer:
            return values.round_()
        if values.is_cuda:
            return values.copy_(values.to(self.storage))
        # A CPU converts to FP8 one number at a time. Adding and subtracting 1.5 x 2^20 times a value's power of two
        # makes float32 itself drop all but three mantissa bits; below 2^-6, E4M3's spacing stays as it is there.
        power = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**-6)
        return values.add_(power, alpha=1.5 * 2**20).sub_(power, alpha=1.5 * 2**20)

    def simulate(self, values: Tensor, scale: Tensor) -> Tensor:
        """What is left of `values` after quantizing and dequantizing them, in float32."""
        return self.round_(values.float() / scale).mul_(scale)


FORMATS = {
    "fp8": Format(-448, 448, torch.float8_e4m3fn),
    "int8": Format(-128, 127, torch.int8),
    "int4": Format(-8, 7, torch.int8),
}


@dataclass(frozen=True)
class StoredLinear:
    """A linear as a checkpoint holds it. Without a scale, `weight` is the unquantized weight."""

    weight: Tensor  # [N, K]: FP8, or int8 for both INT8 and INT4
    scale: Tensor | None = None  # float32 [N or 1, K/G or 1]
    input_scale: Tensor | None = None  # float32 [1], for static activations
    bias: Tensor | None = None

    def to(self, device: torch.device) -> "StoredLinear":
        return StoredLinear(**{name: value.to(device) for name, value in vars(self).items() if value is not None})

    def dequantize(self) -> Tensor:
        """The weight in float32."""
        if self.scale is None:
            return self.weight.float()
        groups = codes_to_float(self.weight).unflatten(1, (self.scale.shape[1], -1))
        return groups.mul_(self.scale[..., None]).flatten(1)


def codes_to_float(codes: Tensor) -> Tensor:
    """Codes as a new float32 tensor."""
    if codes.dtype != torch.float8_e4m3fn or codes.is_cuda:
        return codes.to(torch.float32, copy=True)
    # Moved into float16's bit positions, an E4M3 number reads as itself / 2^8. That conversion is vectorized.
    bits = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


def storable_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 scale that `dtype` holds exactly and that is not zero, since loaders keep scales in that type."""
    limits = torch.finfo(dtype)
    smallest = max(limits.smallest_normal * limits.eps, 2.0**-60)  # the second bound keeps squares finite
    return scale.clamp(smallest, limits.max).to(dtype).float()


def covering_scale(maximum: Tensor, number_format: Format, dtype: torch.dtype) -> Tensor:
    """A storable scale under which nothing up to `maximum` is clipped."""
    exact = maximum.float() / number_format.highest
    scale = storable_scale(exact, dtype)
    above = torch.nextafter(scale.to(dtype), scale.new_tensor(torch.finfo(dtype).max, dtype=dtype)).float()
    return torch.where(scale < exact, above, scale)


def quantize_activations(inputs: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """What a linear's input [..., K] becomes under the scheme, in the input's own type."""
    if scheme.activations is None:
        return inputs
    number_format = FORMATS[scheme.activations]
    if scheme.per_token or input_scale is None:
        input_scale = inputs.abs().amax(-1, keepdim=True).float().clamp_(min=1e-20) / number_format.highest
    return number_format.simulate(inputs, input_scale).to(inputs.dtype)
