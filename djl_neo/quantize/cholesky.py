"""Cholesky factorization and solving in blocks, so that a CPU spends its time in its quickest matrix products."""

import torch
from torch import Tensor

from djl_neo.host.compute import choose_device
from djl_neo.quantize.products import add_product_, runs

_WIDE = 2048  # channels. Narrower matrices cost little beside the forward pass
_BLOCK = 256
_STRIPE = 512


def product_dtype(matrix: Tensor) -> torch.dtype:
    """For products with that matrix [..., K, K] whose result is only a correction. A GPU has TF32 for them."""
    return choose_device().dtype if matrix.shape[-1] >= _WIDE and not matrix.is_cuda else torch.float32


def cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.linalg.cholesky_ex`: the lower factor, laid out by columns, and whether each matrix failed.

    The first block's update takes out what all channels have in common, and is large. The others can be in bfloat16.
    """
    if matrix.is_cuda or matrix.dim() > 2 or len(matrix) < _WIDE:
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
            stripe = slice(first, first + _STRIPE)
            add_product_(rest[stripe, first:], -rows[:, stripe].mT, rows[:, first:])
    return upper.mT, failure


def solve_(rows: Tensor, lower: Tensor, transposed: bool = False) -> Tensor:
    """Turns float32 rows [N, K] into rows L^-1, or into rows L^-T. The products are in the type of `lower`."""
    blocks = runs(len(lower), _BLOCK)
    solved, factor = torch.empty_like(rows, dtype=lower.dtype), lower.mT if transposed else lower
    for block in blocks if transposed else reversed(blocks):
        done = slice(block.start) if transposed else slice(block.stop, None)
        inverse = _inverse(lower[block, block].float())
        rest = rows[:, block] - solved[:, done] @ factor[done, block]
        solved[:, block] = rows[:, block] = rest @ (inverse.mT if transposed else inverse)
    return rows


def _inverse(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)
