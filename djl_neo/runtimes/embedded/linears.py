"""Linears that keep their weights in the stored width. These two run anywhere, and define what kernels must compute.

No linear is an `nn.Module`: on one token, a small model spends more time in Python than in its products.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from djl_neo.formats.grids import GRIDS, quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.numbers import codes_to_float
from djl_neo.formats.packing import pack, unpack
from djl_neo.formats.scheme import Scheme
from djl_neo.host.compute import ComputeDevice


class Linear(Protocol):
    weight: Tensor

    def __call__(self, inputs: Tensor) -> Tensor: ...


# Up to this many rows, a product is limited by reading the weights, not by arithmetic.
FEW_ROWS = 8
# Weights are widened this many at a time: on a CPU, so that they stay in its cache.
BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**24}


def block_rows(weight: Tensor, columns: int) -> int:
    return max(64, BLOCK_ELEMENTS[weight.device.type] // columns)


class FloatLinear:
    def __init__(self, stored: StoredLinear, dtype: torch.dtype, compute: ComputeDevice) -> None:
        self.weight = stored.weight.to(compute.device, dtype)
        self.bias = None if stored.bias is None else stored.bias.to(compute.device, dtype)
        # Without instructions for a 16-bit type, a CPU is much quicker to widen the weights first.
        self.widens = compute.device.type == "cpu" and dtype not in (torch.float32, compute.dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.widens and self.bias is None and inputs.numel() == inputs.shape[-1]:
            return self.weight.mv(inputs.flatten()).view(*inputs.shape[:-1], -1)  # a quarter quicker on such a CPU
        if not self.widens or inputs.numel() <= FEW_ROWS * inputs.shape[-1]:
            return F.linear(inputs, self.weight, self.bias)
        wide, blocks = inputs.float(), self.weight.split(block_rows(self.weight, inputs.shape[-1]))
        outputs = torch.cat([F.linear(wide, block.float()) for block in blocks], -1)
        return (outputs if self.bias is None else outputs.add_(self.bias)).to(inputs.dtype)


class QuantizedLinear:
    """Rounds the input to its codes, multiplies codes by codes, and scales the sums, as a GPU kernel does.

    This class emulates the product in float32. A kernel overrides `multiply`.
    """

    label = "emulated in float32"

    def __init__(self, stored: StoredLinear, scheme: Scheme, dtype: torch.dtype, device: torch.device) -> None:
        assert stored.scale is not None
        stored, self.scheme = stored.to(device), scheme
        self.bias = None if stored.bias is None else stored.bias.to(dtype)
        self.input_grid = GRIDS[scheme.activations] if scheme.activations else None
        self.input_scale = stored.input_scale if scheme.static_activations else None
        self.weight = torch.empty(0, dtype=dtype, device=device)  # some layers ask it which type to compute in
        self.row_scale, group_scale = _split_scales(stored, scheme)
        self.zero = stored.zero
        self.keep(stored.own_codes(), group_scale)

    def keep(self, codes: Tensor, group_scale: Tensor | None) -> None:
        """Stores codes [N, K] and scales [N, K/G] as `multiply` wants them."""
        self.codes = pack(codes) if self.scheme.weight_format.is_packed else codes
        self.group_scale = group_scale

    def multiply(self, rows: Tensor) -> Tensor:
        """[M, K] to [M, N]. Group scales apply here; a scale per row or tensor applies afterwards."""
        rows, step, sums = rows.float(), block_rows(self.codes, rows.shape[1]), []
        for start in range(0, len(self.codes), step):
            now = slice(start, start + step)
            block = codes_to_float(unpack(self.codes[now]) if self.scheme.weight_format.is_packed else self.codes[now])
            if self.zero is not None:
                block.view(*self.zero[now].shape, -1).sub_(self.zero[now, :, None])
            if self.group_scale is not None:
                block.view(*self.group_scale[now].shape, -1).mul_(self.group_scale[now, :, None].float())
            sums.append(F.linear(rows, block))
        return torch.cat(sums, 1)

    def __call__(self, inputs: Tensor) -> Tensor:
        rows, scale = inputs.flatten(0, -2), self.input_scale
        if self.scheme.input_group_size:  # a group's scale cannot wait until after the sum
            rows, scale = quantize_activations(rows.float(), self.scheme, scale), None
        elif self.input_grid:
            rows = rows.float()
            if scale is None:
                scale = rows.abs().amax(1, keepdim=True).clamp_(min=1e-20).div_(self.input_grid.highest)
            rows = self.input_grid.round_(rows / scale)
        outputs = self.multiply(rows)
        if self.row_scale is not None:
            outputs = outputs * self.row_scale
        if scale is not None:
            outputs = outputs * scale
        if self.bias is not None:
            outputs = outputs + self.bias
        if outputs.dtype != inputs.dtype:
            outputs = outputs.to(inputs.dtype)
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _split_scales(stored: StoredLinear, scheme: Scheme) -> tuple[Tensor | None, Tensor | None]:
    """Those [N or 1] that apply after the sum, and those [N, K/G] that apply before it."""
    assert stored.scale is not None
    if stored.scale.shape[1] == 1:
        return stored.scale[:, 0], None
    if not scheme.weight_format.scale_dtype:
        return None, stored.scale
    # They were stored in a byte, so bfloat16 holds them, and they are too many to keep in float32.
    own = stored.scale if stored.global_scale is None else stored.scale / stored.global_scale
    return stored.global_scale, own.bfloat16()


class SharedProduct:
    """One product for several linears with the same input, such as q, k and v. The first to be called computes it."""

    def __init__(self, stacked: Linear, sizes: Sequence[int]) -> None:
        self.stacked, self.sizes = stacked, list(sizes)
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def readers(self) -> list[Linear]:
        return [_Reader(self, part) for part in range(len(self.sizes))]

    def claim(self, part: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or part not in self._unclaimed:
            self._unclaimed = dict(enumerate(self.stacked(inputs).split_with_sizes(self.sizes, -1)))
        output = self._unclaimed.pop(part)
        self._inputs = inputs if self._unclaimed else None
        return output if inputs.numel() == inputs.shape[-1] else output.contiguous()  # a layer may take a view of it


class _Reader:
    def __init__(self, product: SharedProduct, part: int) -> None:
        self.product, self.part, self.weight = product, part, product.stacked.weight[:0]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.product.claim(self.part, inputs)


class QuantizedEmbedding(nn.Embedding):
    """Keeps the codes in their stored width, and dequantizes the rows that are looked up."""

    table: StoredLinear
    rows_dtype: torch.dtype

    @classmethod
    def adopt(cls, module: Any, stored: StoredLinear, dtype: torch.dtype, device: torch.device) -> None:
        """Goes beneath the module's own class, whose `forward` may scale the rows, as Gemma's does."""
        own, packs = type(module), stored.scheme is not None and stored.scheme.weight_format.is_packed
        module.__class__ = cls if own is nn.Embedding else type(own.__name__, (own, cls), {})
        module.table = replace(stored, weight=pack(stored.own_codes()) if packs else stored.weight).to(device)
        module.rows_dtype = dtype

    def forward(self, input: Tensor) -> Tensor:
        table, ids = self.table, input.flatten()
        assert table.scale is not None and table.scheme
        codes = table.weight.view(torch.uint8)[ids].view(table.weight.dtype)  # not every torch indexes FP8
        codes = unpack(codes) if table.scheme.weight_format.is_packed else codes
        if table.zero is not None:
            codes = (codes.unflatten(1, (table.zero.shape[1], -1)) - table.zero[ids, :, None]).flatten(1)
        rows = StoredLinear(codes, table.scale.expand(len(table.weight), -1)[ids]).dequantize()
        return rows.to(self.rows_dtype).view(*input.shape, -1)


def stack(linears: Sequence[StoredLinear]) -> StoredLinear | None:
    """One linear with the rows of all; None unless they are stored alike and round their input alike."""

    def kind(linear: StoredLinear) -> object:
        scalars = [None if scale is None else scale.item() for scale in (linear.input_scale, linear.global_scale)]
        return linear.weight.dtype, linear.scale is None, linear.bias is None, linear.scheme, *scalars

    def joined(parts: list[Tensor | None]) -> Tensor | None:
        present = [part for part in parts if part is not None]
        return torch.cat(present) if present else None

    if len({kind(linear) for linear in linears}) > 1:
        return None
    return replace(
        linears[0],
        weight=torch.cat([linear.weight for linear in linears]),
        scale=joined([None if each.scale is None else each.scale.expand(len(each.weight), -1) for each in linears]),
        bias=joined([linear.bias for linear in linears]),
        zero=joined([linear.zero for linear in linears]),
    )
