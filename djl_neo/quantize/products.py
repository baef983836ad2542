"""Sums of products over many tokens, such as a Hessian X^T X, in the quickest arithmetic that is exact enough."""

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.host.compute import reusable_size

_STRIPES = 8
_INT8_STRIPE = 512
_INT8_CHANNELS = 3072  # below that, converting the rows costs about what their product saves
# Without VNNI, two products of an unsigned and a signed byte are added in 16 bits: 2 x 180 x 90 just fits.
_LARGEST_CODE = 90


def add_rows_(hessian: Tensor, rows: Tensor) -> None:
    """Adds X^T X for rows X [..., n, K]. It is symmetric, so only stripes up to the diagonal are computed."""
    if spare := reusable_size(rows.shape[-2], step=128) - rows.shape[-2]:
        rows = F.pad(rows, (0, 0, 0, spare))
    if in_int8(hessian):
        _add_rows_in_int8_(hessian, rows)
        return
    for stripe in _stripes(hessian):
        add_product_(hessian[..., stripe, : stripe.stop], rows[..., stripe].mT, rows[..., : stripe.stop])


def in_int8(hessian: Tensor) -> bool:
    """An x86 CPU multiplies INT8 twice as fast as its quickest floats.

    Among n rows, a channel's largest value is at most sqrt(n) times its RMS. So for n = 4,096 the rounding adds at
    most 4% to the diagonal, and far less in most channels. That acts as a part of the damping.
    """
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return hessian.dim() == 2 and len(hessian) >= _INT8_CHANNELS and not hessian.is_cuda and is_x86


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
        total.add_(left @ right)
    elif hasattr(torch.ops.aten.mm, "dtype"):  # torch 2.8 and later
        total.add_(multiply(left, right, out_dtype=torch.float32))
    else:
        accumulate_(left.float(), right.float())  # in TF32, which holds bfloat16 exactly


def _add_rows_in_int8_(hessian: Tensor, rows: Tensor) -> None:
    """Through oneDNN's quantized linear, since `torch._int_mm` has no kernel for a CPU without VNNI."""
    codes, scales = _int8_columns(rows)
    unsigned, onednn = codes.view(torch.uint8) + _LARGEST_CODE, torch.ops.onednn
    for stripe in _stripes(hessian):
        below, own = slice(stripe.start, None), scales[stripe]
        weight = onednn.qlinear_prepack(codes[stripe], list(unsigned[below].shape)), own, own.new_zeros(len(own)).long()
        sums = onednn.qlinear_pointwise(
            unsigned[below], 1.0, _LARGEST_CODE, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        hessian[below, stripe].addcmul_(sums, scales[below, None])


def _int8_columns(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [K, n] and scales [K] for rows [n, K]."""
    codes, scales = rows.new_empty(rows.shape, dtype=torch.int8), rows.new_empty(rows.shape[1], dtype=torch.float32)
    for part, own, scale in zip(rows.split(128, 1), codes.split(128, 1), scales.split(128), strict=True):
        part = part.to(torch.float32, copy=True)  # few enough channels to stay in the cache
        torch.div(part.abs().amax(0).clamp_(min=1e-20), _LARGEST_CODE, out=scale)
        own.copy_(part.div_(scale).round_())
    return codes.mT.contiguous(), scales


def _stripes(hessian: Tensor) -> list[slice]:
    channels = hessian.shape[-1]
    height = max(192, -(-channels // (_STRIPES * 64)) * 64)
    height = min(height, _INT8_STRIPE) if in_int8(hessian) else height
    return [slice(start, min(start + height, channels)) for start in range(0, channels, height)]
