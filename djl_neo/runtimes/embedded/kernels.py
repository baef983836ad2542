"""torch's low-precision products, and the hardware on which each is quicker than emulation."""

import logging
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.grids import GRIDS
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.scheme import Scheme
from djl_neo.host.compute import ComputeDevice
from djl_neo.runtimes.embedded.linears import FEW_ROWS, QuantizedLinear

logger = logging.getLogger(__name__)


class Int8Product(QuantizedLinear):
    label = "torch._int_mm"

    def multiply(self, rows: Tensor) -> Tensor:
        codes = rows.to(torch.int8)
        if not codes.is_cuda:
            return torch._int_mm(codes, self.codes.T)
        padded = F.pad(codes, (0, 0, 0, -len(codes) % 32))  # cuBLAS wants more than 16 rows
        return torch._int_mm(padded, self.codes.T)[: len(codes)]


class Int8Weights(QuantizedLinear):
    """For a CPU without VNNI. bfloat16 holds every INT8 code exactly, so rounded inputs lose nothing more."""

    label = "torch._weight_int8pack_mm"

    def keep(self, codes: Tensor, group_scale: Tensor | None) -> None:
        super().keep(codes.clone(), group_scale)  # the kernel's loads are aligned, and a slice of a tensor need not be
        self.ones = torch.ones(len(codes), dtype=torch.bfloat16)

    def multiply(self, rows: Tensor) -> Tensor:
        if len(rows) > FEW_ROWS:
            return super().multiply(rows)
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.codes, self.ones)


class Fp8Product(QuantizedLinear):
    label = "torch._scaled_mm"

    def multiply(self, rows: Tensor) -> Tensor:
        one = rows.new_ones(())
        return torch._scaled_mm(rows.to(self.codes.dtype), self.codes.T, one, one, out_dtype=torch.float32)


class Int4Weights(QuantizedLinear):
    label = "torch._weight_int4pack_mm"

    def keep(self, codes: Tensor, group_scale: Tensor | None) -> None:
        assert group_scale is not None
        self.group_size = codes.shape[1] // group_scale.shape[1]
        offset = torch.zeros_like(group_scale) if self.zero is None else -self.zero * group_scale
        self.scales_and_zeros = torch.stack([group_scale.T, offset.T], -1).bfloat16().contiguous()  # [K/G, N, 2]
        if codes.is_cuda:
            nibbles = (codes + 8).to(torch.uint8)
            self.codes = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 2)
        else:
            self.codes = torch._convert_weight_to_int4pack_for_cpu((codes + 8).int(), 2)

    def multiply(self, rows: Tensor) -> Tensor:
        product = torch._weight_int4pack_mm if rows.is_cuda else torch._weight_int4pack_mm_for_cpu
        return product(rows.bfloat16().contiguous(), self.codes, self.group_size, self.scales_and_zeros)


def choose_kernel(
    stored: StoredLinear, scheme: Scheme, dtype: torch.dtype, compute: ComputeDevice
) -> type[QuantizedLinear]:
    """The choice rests on the hardware and never on timing, so that one host always gives the same answers."""
    assert stored.scale is not None
    (outputs, inputs), groups, device = stored.weight.shape, stored.scale.shape[1], compute.device
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    own = scheme.weight_format
    bytewise = not own.is_packed and not scheme.group_size  # a byte a code, and scales that can wait for the sum
    both = bytewise and scheme.input_format is own
    narrow = dtype != torch.float32  # two kernels work in bfloat16, which whoever asks for float32 does not want
    packable = own.is_packed and own.is_integer and groups > 1 and scheme.group_size in (32, 64, 128, 256)
    candidates = {
        Int8Product: both and own.is_integer and compute.fast_int8,
        Int8Weights: bytewise and own.is_integer and narrow and x86,
        Fp8Product: both and not own.is_integer and capability >= scheme.native_from,
        Int4Weights: packable and narrow and (x86 or capability >= (8, 0)),
    }
    aligned = outputs % 16 == 0 and inputs % 32 == 0
    usable = (kernel for kernel, suits in candidates.items() if suits and aligned and works(kernel, scheme, device))
    return next(usable, QuantizedLinear)


@cache
def works(kernel: type[QuantizedLinear], scheme: Scheme, device: torch.device) -> bool:
    """These operators are private to torch and change with it, so each must first agree with emulation."""
    generator, grid = torch.Generator().manual_seed(0), GRIDS[scheme.weights]
    codes = grid.round_(torch.randn(64, 256, generator=generator) * grid.highest / 2)
    scale = 1 + torch.rand(64, 2 if scheme.group_size else 1, generator=generator)
    stored = StoredLinear(codes.to(grid.storage), scale)
    if scheme.zero_point:
        stored = replace(stored, weight=stored.weight - 3, zero=torch.full(scale.shape, 3, dtype=torch.int8))
    inputs = torch.randn(3, 256, generator=generator).to(device)
    expected = QuantizedLinear(stored, scheme, inputs.dtype, device)(inputs)
    try:
        if (kernel(stored, scheme, inputs.dtype, device)(inputs) - expected).norm() < 0.02 * expected.norm():
            return True
        fault = "gives wrong results"
    except (RuntimeError, AttributeError, TypeError) as error:
        fault = f"fails ({' '.join(str(error).split())})"
    logger.warning("%s %s in torch %s, so its products are emulated.", kernel.label, fault, torch.__version__)
    return False
