"""A stored linear's numerics, as a module."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import codes_to_float, quantize_activations
from djl_neo.host.compute import reusable_size


class FakeQuantLinear(nn.Module):
    """It answers in the type of its inputs. Only the product is in `dtype`, which is far finer than 8 bits.

    A stack of linears takes a stack of rows [E, rows, K].
    """

    def __init__(self, stored: StoredLinear, dtype: torch.dtype, routed: bool, widen_once: bool) -> None:
        super().__init__()
        self.stored, self.scheme, self.dtype = stored, stored.scheme, dtype
        self.out_features, self.in_features = stored.weight.shape[-2:]
        self.in_float16 = False  # whether inputs and outputs are rounded to that
        # 8-bit codes are exact in bfloat16, and their products with a scale are not.
        self._row_scale = stored.scale.mT if stored.scale is not None and stored.scale.shape[-1] == 1 else None
        self._input_scale = None if stored.input_scale is None else stored.input_scale[..., None]
        self._widened = self._widen() if widen_once else None
        self._pads = routed and dtype != torch.float32 and not stored.weight.is_cuda
        self.weight, self.bias = torch.empty(0, device=stored.weight.device), stored.bias

    @staticmethod
    def stack(linears: Sequence["FakeQuantLinear"]) -> "FakeQuantLinear":
        first, stored = linears[0], StoredLinear.stack([linear.stored for linear in linears])
        stack = FakeQuantLinear(stored, first.dtype, routed=False, widen_once=False)
        stack.weight, stack.in_float16 = first.weight, first.in_float16
        return stack

    def widened(self) -> Tensor:
        return self._widen() if self._widened is None else self._widened

    def _widen(self) -> Tensor:
        if self.stored.scale is None:
            return self.stored.weight.to(self.dtype)
        wide = self.stored.dequantize() if self._row_scale is None else codes_to_float(self.stored.weight)
        return wide.to(self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = as_float16(inputs) if self.in_float16 else inputs
        rows = quantize_activations(inputs, self.scheme, self._input_scale) if self.scheme else inputs
        rows, weight = rows.to(self.dtype), self.widened().mT
        if self._pads and rows.dim() == 2:  # an expert gets another number of rows each time
            output = (F.pad(rows, (0, 0, 0, reusable_size(len(rows), step=16) - len(rows))) @ weight)[: len(rows)]
        else:
            output = rows @ weight
        output = output.to(inputs.dtype)
        if self._row_scale is not None:
            output *= self._row_scale
        if self.bias is not None:
            output += self.bias[..., None, :]
        return as_float16(output) if self.in_float16 else output


def as_float16(values: Tensor) -> Tensor:
    """What float16 holds of them, infinities included, in their own type."""
    return values.half().to(values.dtype)
