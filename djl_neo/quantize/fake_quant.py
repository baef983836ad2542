"""Fake quantization: a module that computes in floating point what a runtime's quantized kernel would."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from djl_neo.formats.grids import quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import codes_to_float
from djl_neo.host.compute import reusable_size

_USUAL_ROWS = 1024  # of a product, by which oneDNN chooses a weight's layout


class FakeQuantLinear(nn.Module):
    """Its output has the type of its inputs. Only the product is in `dtype`, which is far finer than 8 bits.

    A stack of linears takes a stack of rows [E, rows, K].
    """

    def __init__(self, stored: StoredLinear, dtype: torch.dtype, routed: bool, keep_weight: bool) -> None:
        """`routed` is for an expert's linear. Without `keep_weight`, the weight is dequantized for each product."""
        super().__init__()
        self.stored, self.scheme, self.dtype = stored, stored.scheme, dtype
        self.out_features, self.in_features = stored.weight.shape[-2:]
        self.in_float16 = False  # whether to round inputs and outputs to float16
        # 8-bit codes are exact in bfloat16 and scaled ones are not, so a row's scale is applied to the output.
        self._row_scale = stored.scale.mT if stored.scale is not None and stored.scale.shape[-1] == 1 else None
        self._input_scale = None if stored.input_scale is None else stored.input_scale[..., None]
        self._keeps_weight, self._kept = keep_weight, cast(Tensor | None, None)
        self._pads = routed and dtype != torch.float32 and not stored.weight.is_cuda
        is_dense_on_cpu = keep_weight and not routed and not stored.weight.is_cuda
        self._packs = is_dense_on_cpu and dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        self._packed: Tensor | None = None
        self.weight, self.bias = torch.empty(0, device=stored.weight.device), stored.bias

    @staticmethod
    def stack(linears: Sequence["FakeQuantLinear"]) -> "FakeQuantLinear":
        first, stored = linears[0], StoredLinear.stack([linear.stored for linear in linears])
        stack = FakeQuantLinear(stored, first.dtype, routed=False, keep_weight=False)
        stack.weight, stack.in_float16 = first.weight, first.in_float16
        return stack

    def dequantized(self) -> Tensor:
        weight = self._dequantize() if self._kept is None else self._kept
        self._kept = weight if self._keeps_weight else None
        return weight

    def _dequantize(self) -> Tensor:
        if self.stored.scale is None:
            return self.stored.weight.to(self.dtype)
        wide = self.stored.dequantize() if self._row_scale is None else codes_to_float(self.stored.weight)
        return wide.to(self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = _as_float16(inputs) if self.in_float16 else inputs
        rows = quantize_activations(inputs, self.scheme, self._input_scale) if self.scheme else inputs
        output = self._product(rows.to(self.dtype)).to(inputs.dtype)
        if self._row_scale is not None:
            output *= self._row_scale
        if self.bias is not None:
            output += self.bias[..., None, :]
        return _as_float16(output) if self.in_float16 else output

    def _product(self, rows: Tensor) -> Tensor:
        if self._packs and rows.numel():
            if self._packed is None:  # oneDNN would otherwise lay the weight out again for each product
                self._packed = torch.ops.mkldnn._reorder_linear_weight(self._dequantize().contiguous(), _USUAL_ROWS)
            return torch.ops.mkldnn._linear_pointwise(rows, self._packed, None, "none", [], "")
        weight = self.dequantized().mT
        if self._pads and rows.dim() == 2:  # an expert's rows vary, and each new shape compiles a kernel
            return (F.pad(rows, (0, 0, 0, reusable_size(len(rows), step=16) - len(rows))) @ weight)[: len(rows)]
        return rows @ weight


def as_served(layer: nn.Module, dtype: str) -> nn.Module:
    """For a model served in float16, rounds the layer's activations to that, overflows included.

    bfloat16 needs nothing: it has the range of float32, and the original is served with the same noise.
    """
    if dtype == "float16":
        layer.register_forward_hook(lambda _, inputs, output: _as_float16(output))
        for part in layer.modules():
            if isinstance(part, FakeQuantLinear):
                part.in_float16 = True
    return layer


def _as_float16(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_float16, value))
    return value.half().to(value.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
