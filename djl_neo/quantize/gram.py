"""Summing up Gram matrices [..., K, K]. They are symmetric, so only their lower stripes are computed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.host.compute import reusable_size

_STRIPES = 8
_ENERGY_FLOOR = 0.01


def add_rows_(gram: Tensor, rows: Tensor) -> None:
    if spare := reusable_size(rows.shape[-2], step=128) - rows.shape[-2]:
        rows = F.pad(rows, (0, 0, 0, spare))
    for stripe in _stripes(gram):
        _add_product_(gram[..., stripe, : stripe.stop], rows[..., stripe].mT, rows[..., : stripe.stop])


def mirror_lower_(gram: Tensor) -> None:
    for stripe in _stripes(gram)[1:]:
        gram[..., : stripe.start, stripe] = gram[..., stripe, : stripe.start].mT


def floored(energy: Tensor) -> Tensor:
    """Mean squares [..., K]. A channel that was silent here may not be in service, so it must not count as free."""
    typical = torch.maximum(energy.median(-1, keepdim=True).values, energy.mean(-1, keepdim=True) * 1e-6)
    return energy + _ENERGY_FLOOR * typical.clamp(min=1e-20)


def _stripes(gram: Tensor) -> list[slice]:
    channels = gram.shape[-1]
    height = max(192, -(-channels // (_STRIPES * 64)) * 64)
    return [slice(start, min(start + height, channels)) for start in range(0, channels, height)]


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left @ right to a float32 total, with no rounding to half precision on the way where the device can."""
    multiply, add_product_ = (torch.mm, total.addmm_) if total.dim() == 2 else (torch.bmm, total.baddbmm_)
    if left.dtype == torch.float32:
        add_product_(left, right)
    elif not left.is_cuda:
        total.add_(left @ right)
    elif hasattr(torch.ops.aten.mm, "dtype"):  # torch 2.8 and later
        total.add_(multiply(left, right, out_dtype=torch.float32))
    else:
        add_product_(left.float(), right.float())  # in TF32, which holds bfloat16 exactly
