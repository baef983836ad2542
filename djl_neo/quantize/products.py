"""Sums of products over many tokens, such as a Hessian X^T X, in the quickest arithmetic that is exact enough."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.host.compute import choose_device, reusable_size

_STRIPES = 8
_INT8_STRIPE = 512
# With fewer channels, or without VNNI fewer than twice as many, converting the rows costs what their product saves.
_INT8_CHANNELS = 1536
# Without VNNI, two products of an unsigned and a signed byte are added in 16 bits: 2 x 180 x 90 just fits.
_LARGEST_CODE = 90
_TILE = 1024  # rows of one product on a CPU. Larger temporaries would be mapped, and faulted in, afresh each time
_CACHED = 1 << 17  # numbers that stay in a core's cache from one operation to the next


def add_rows_(hessian: Tensor, rows: Tensor) -> None:
    """Adds X^T X for rows X [..., n, K]. It is symmetric, so only stripes up to the diagonal are computed."""
    if spare := reusable_size(rows.shape[-2], step=128) - rows.shape[-2]:
        rows = F.pad(rows, (0, 0, 0, spare))
    if _in_int8(hessian):
        _add_rows_in_int8_(hessian, rows)
        return
    for stripe in _stripes(hessian):
        add_product_(hessian[..., stripe, : stripe.stop], rows[..., stripe].mT, rows[..., : stripe.stop])


def _in_int8(hessian: Tensor) -> bool:
    """An x86 CPU multiplies INT8 twice as fast as its quickest floats.

    Among n rows, a channel's largest value is at most sqrt(n) times its RMS. So for n = 2,048 the rounding adds at
    most 2% to the diagonal, and far less in most channels. That acts as a part of the damping.
    """
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if hessian.dim() > 2 or hessian.is_cuda or not is_x86:
        return False
    return len(hessian) >= _INT8_CHANNELS * (1 if choose_device().fast_int8 else 2)


def mirror_lower_(hessian: Tensor) -> None:
    """Fills in what `add_rows_` left out."""
    for stripe in _stripes(hessian)[1:]:
        hessian[..., : stripe.start, stripe] = hessian[..., stripe, : stripe.start].mT


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to a float32 total, with no rounding to half precision on the way where the device can."""
    multiply, accumulate_ = (torch.mm, total.addmm_) if total.dim() == 2 else (torch.bmm, total.baddbmm_)
    if left.dtype == torch.float32:
        accumulate_(left, right)
    elif not left.is_cuda:
        for rows, columns in product(runs(total.shape[-2], _TILE), runs(total.shape[-1], 2 * _TILE)):
            total[..., rows, columns].add_(left[..., rows, :] @ right[..., columns])
    elif hasattr(torch.ops.aten.mm, "dtype"):  # torch 2.8 and later
        total.add_(multiply(left, right, out_dtype=torch.float32))
    else:
        accumulate_(left.float(), right.float())  # in TF32, which holds bfloat16 exactly


def raise_maximum_(maximum: Tensor, inputs: Tensor) -> None:
    """Raises `maximum` [K] or [E, K] to the largest magnitudes among inputs [..., K] or [E, ..., K]."""
    # The bits of magnitudes sort as integers do, with NaN last, and a CPU compares integers quicker.
    rows = inputs.flatten(maximum.dim() - 1, -2)
    bits = rows.abs().view(torch.int32 if inputs.dtype == torch.float32 else torch.int16)
    if bits.numel():
        torch.maximum(maximum, bits.amax(-2).view(inputs.dtype), out=maximum)


def _add_rows_in_int8_(hessian: Tensor, rows: Tensor) -> None:
    codes, scales = _int8_columns(rows)
    tiles = _sums_with_vnni if choose_device().fast_int8 else _sums_without_vnni
    for down, across, sums in tiles(codes, _stripes(hessian)):
        hessian[down, across].addcmul_(sums.mul_(scales[down, None]), scales[across])


def _sums_with_vnni(codes: Tensor, stripes: list[slice]) -> Iterator[tuple[slice, slice, Tensor]]:
    """Tiles of X^T X for codes X [n, K], in float32 and each with its place. They cover the lower triangle."""
    for down in stripes:
        for across in runs(down.stop, 2 * _TILE):
            yield down, across, torch._int_mm(codes[:, down].mT, codes[:, across]).float()


def _sums_without_vnni(codes: Tensor, stripes: list[slice]) -> Iterator[tuple[slice, slice, Tensor]]:
    """The same through oneDNN's quantized linear, since `torch._int_mm` has no kernel for such a CPU."""
    codes, onednn = codes.mT.contiguous(), torch.ops.onednn
    unsigned = codes.view(torch.uint8) + _LARGEST_CODE
    for across in stripes:
        down, ones = slice(across.start, None), torch.ones(across.stop - across.start)
        inputs = unsigned[down], 1.0, _LARGEST_CODE
        weight = onednn.qlinear_prepack(codes[across], list(unsigned[down].shape)), ones, torch.zeros_like(ones).long()
        yield down, across, onednn.qlinear_pointwise(*inputs, *weight, None, 1.0, 0, torch.float32, "none", [], "")


def _int8_columns(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [n, K] and scales [K] for rows [n, K]."""
    codes, scales = torch.empty_like(rows, dtype=torch.int8), rows.new_full(rows.shape[1:], 1e-20, dtype=torch.float32)
    parts = rows.split(height := max(1, _CACHED // rows.shape[1]))
    for part in parts:
        raise_maximum_(scales, part)
    scales /= _LARGEST_CODE
    for part, own in zip(parts, codes.split(height), strict=True):
        own.copy_(part.to(torch.float32, copy=True).div_(scales).round_())
    return codes, scales


def _stripes(hessian: Tensor) -> list[slice]:
    channels = hessian.shape[-1]
    height = max(192, -(-channels // (_STRIPES * 64)) * 64)
    height = min(height, _INT8_STRIPE) if _in_int8(hessian) else height
    return runs(channels, height)


def runs(count: int, size: int) -> list[slice]:
    """Slices of `size` that cover `count`. The last may be shorter."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
