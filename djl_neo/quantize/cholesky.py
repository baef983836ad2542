"""Cholesky factorization and solving in blocks, so that a CPU spends its time in its quickest matrix products."""

import torch
from torch import Tensor

from djl_neo.host.compute import choose_device

WIDE = 4096  # channels. Narrower matrices cost little beside the forward pass
_BLOCK = 512
_STRIPE = 2048


def product_dtype(matrix: Tensor) -> torch.dtype:
    """For products with that matrix [..., K, K] whose result is only a correction. A GPU has TF32 for them."""
    return choose_device().dtype if matrix.shape[-1] >= WIDE and not matrix.is_cuda else torch.float32


def cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.linalg.cholesky_ex`: the lower factor, laid out by columns, and whether each matrix failed.

    The first block's update takes out what all channels have in common, and is large. The others can be in bfloat16.
    """
    if matrix.is_cuda or matrix.dim() > 2 or len(matrix) < WIDE:
        return torch.linalg.cholesky_ex(matrix)
    upper, dtype = matrix.clone(), product_dtype(matrix)
    for start in range(0, len(matrix), _BLOCK):
        end = min(start + _BLOCK, len(matrix))
        block, failure = torch.linalg.cholesky_ex(upper[start:end, start:end].mT)
        if failure:
            break
        upper[start:end, :start], upper[start:end, start:end] = 0, block.mT
        upper[start:end, end:] = rows = _inverse(block) @ upper[start:end, end:]
        rows, rest = rows.to(dtype) if start else rows, upper[end:, end:]
        for first in range(0, len(rest), _STRIPE):
            rest[first : first + _STRIPE, first:] -= rows[:, first : first + _STRIPE].mT @ rows[:, first:]
    return upper.mT, failure


def solve_(rows: Tensor, lower: Tensor) -> Tensor:
    """Turns float32 rows [N, K] into rows (L L^T)^-1. The products are in the type of `lower`."""
    blocks = [slice(start, min(start + _BLOCK, len(lower))) for start in range(0, len(lower), _BLOCK)]
    inverses = [_inverse(lower[block, block].float()) for block in blocks]
    solved = torch.empty_like(rows, dtype=lower.dtype)
    for block, inverse in zip(blocks, inverses, strict=True):
        rest = rows[:, block] - solved[:, : block.start] @ lower[block, : block.start].mT
        solved[:, block] = rows[:, block] = rest @ inverse.mT
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        rest = rows[:, block] - solved[:, block.stop :] @ lower[block.stop :, block]
        solved[:, block] = rows[:, block] = rest @ inverse
    return rows


def _inverse(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)
