"""Rounding to a format's grid of codes, and the scales that can be stored."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.catalog import FORMATS, FP8, Format, Scales
from djl_neo.formats.scheme import Scheme

_LEAST_SCALE = 2.0**-60  # keeps squares and reciprocals finite
_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Grid:
    format: Format

    @property
    def lowest(self) -> float:
        return self.format.lowest

    @property
    def highest(self) -> float:
        return self.format.highest

    @property
    def storage(self) -> torch.dtype:
        """The type of unpacked codes. FP8 holds every FP4 number."""
        return torch.int8 if self.format.is_integer else torch.float8_e4m3fn

    def round_(self, values: Tensor) -> Tensor:
        """Float32 values, already divided by their scale, to the nearest code: in place, and still float32."""
        values.clamp_(self.lowest, self.highest)
        if self.format.mantissa_bits is None:
            return values.round_()
        if values.is_cuda and not self.format.is_packed:
            return values.copy_(values.to(self.storage))
        # A CPU converts to FP8 one number at a time, and nothing converts to FP4. Adding and subtracting a large
        # multiple of a value's power of two makes float32 itself drop the mantissa bits that the format lacks.
        power = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=self.format.least_normal)
        large = 1.5 * 2 ** (23 - self.format.mantissa_bits)
        return values.add_(power, alpha=large).sub_(power, alpha=large)

    def round_around_(self, values: Tensor, zero: Tensor | None) -> Tensor:
        """As `round_`, where the code `zero` stands for zero. The result has it taken off again."""
        return self.round_(values) if zero is None else self.round_(values.add_(zero)).sub_(zero)

    def simulate(self, values: Tensor, scale: Tensor) -> Tensor:
        """What is left of `values` after quantizing and dequantizing them, in float32."""
        return self.round_(values.float() / scale).mul_(scale)


GRIDS = {name: Grid(each) for name, each in FORMATS.items()}
SCALE_GRID = GRIDS[FP8.name]  # of two-level scales, in units of the tensor's


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once, since each copy to a GPU waits for all its work so far."""
    return torch.tensor(values, device=device)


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
    return scale.clamp(max(limits.smallest_normal * limits.eps, _LEAST_SCALE), limits.max).to(dtype).float()


def covering_scale(maximum: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """A storable scale under which nothing up to `maximum` is clipped."""
    exact = maximum.float() / grid.highest
    scale = storable_scale(exact, dtype)
    above = torch.nextafter(scale.to(dtype), scale.new_full((), torch.finfo(dtype).max, dtype=dtype)).float()
    return torch.where(scale < exact, above, scale)


def power_of_two_above(scale: Tensor) -> Tensor:
    """The least power of two that is no smaller, and not zero."""
    bits = scale.float().clamp(min=_LEAST_SCALE).view(torch.int32)
    return ((bits + 0x007FFFFF) & _EXPONENT_BITS).view(torch.float32)


def covering_tensor_scale(maximum: Tensor, grid: Grid) -> Tensor:
    """The upper of two levels of scales. One stored layout holds it and the other its reciprocal, and as a power of
    two it is exact in both. So are the weights that it gives, even in bfloat16."""
    return power_of_two_above(maximum.float() / (grid.highest * SCALE_GRID.highest))


def two_level_scale(scale: Tensor, tensor_scale: Tensor) -> Tensor:
    """The nearest scale that FP8 holds under `tensor_scale`, and that is not zero."""
    least = FP8.least_normal / 2 ** (FP8.mantissa_bits or 0)
    return SCALE_GRID.round_(scale / tensor_scale).clamp_(min=least).mul_(tensor_scale)


def quantize_activations(inputs: Tensor, scheme: Scheme, input_scale: Tensor | None) -> Tensor:
    """What a linear's input [..., K] becomes under the scheme, in its own type. `input_scale` broadcasts to it."""
    if scheme.activations is None:
        return inputs
    grid, channels = GRIDS[scheme.activations], inputs.shape[-1]
    size = scheme.input_group_size
    if size is None and not scheme.per_token and input_scale is not None:
        return grid.simulate(inputs, input_scale).to(inputs.dtype)
    size = size or channels
    groups = (F.pad(inputs, (0, -channels % size)) if channels % size else inputs).unflatten(-1, (-1, size))
    scale = groups.abs().amax(-1, keepdim=True).float().clamp_(min=1e-20) / grid.highest
    if grid.format.scales is Scales.TWO_LEVEL and input_scale is not None:
        scale = SCALE_GRID.simulate(scale, input_scale[..., None]).clamp_(min=1e-30)  # one that underflows leaves zeros
    return grid.simulate(groups, scale).flatten(-2)[..., :channels].to(inputs.dtype)
