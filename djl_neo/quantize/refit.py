"""Refitting a linear to the inputs that it gets in the quantized model, by ridge regression.

With those inputs X and what its outputs miss, D, the change of its weight is D^T X (X^T X + ridge)^-1. The original's
Hessian cannot stand in for X^T X: an error in an attention sink's value is a large direction that it lacks.
"""

import torch
from torch import Tensor

from djl_neo.quantize.cholesky import cholesky, product_dtype, solve_
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.gptq import floored
from djl_neo.quantize.products import add_product_, add_rows_, mirror_lower_

# Most of what is missed is noise, and a fit to noise does harm in proportion to channels / tokens.
_RIDGE_PER_CHANNEL = 2.0
_LEAST_RIDGE = 0.05
# A token's miss counts up to this many times its sequence's median. Massive activations would otherwise decide the fit.
_LARGEST_MISS = 3
# A fit to rare features does less harm on new text, which seldom has them, than on its own. Below 2, it still helps.
_BOLDNESS = 1.5


def ridge(channels: int, tokens: int) -> float:
    """As a share of the Hessian's diagonal."""
    return _LEAST_RIDGE + _RIDGE_PER_CHANNEL * channels / tokens


class Regression:
    """Even and odd sequences are summed apart. What they agree on is signal, and each row's fit is scaled to that."""

    def __init__(self, outputs: int, channels: int, device: torch.device) -> None:
        self._products = torch.zeros(2, outputs, channels, device=device)
        self._hessian = torch.zeros(channels, channels, device=device)
        self._sequences = self._tokens = 0

    def add(self, missed: Tensor, inputs: Tensor) -> None:
        """Sequences [B, T, N] and [B, T, K]. The first is overwritten."""
        sizes = torch.linalg.vector_norm(missed, dim=-1, keepdim=True, dtype=torch.float32)
        missed *= (_LARGEST_MISS * sizes.median(1, keepdim=True).values / sizes).nan_to_num_(1.0).clamp_(max=1)
        for first in range(min(2, len(inputs))):
            left, right = (each[first::2].to(inputs.dtype).flatten(0, 1) for each in (missed, inputs))
            add_product_(self._products[(self._sequences + first) % 2], left.mT, right)
        add_rows_(self._hessian, inputs.flatten(0, 1))
        self._sequences += len(inputs)
        self._tokens += inputs.shape[:2].numel()

    def solve(self, ranks: Ranks) -> Tensor:
        """[N, K]: the map from the inputs to what is missed. It can be asked for once."""
        hessian, tokens = vars(self).pop("_hessian"), max(ranks.total(self._tokens, self._products.device), 1)
        mirror_lower_(ranks.sum_(hessian))
        rms, damping = floored(hessian.diagonal()).sqrt(), ridge(len(hessian), tokens)
        hessian.div_(rms).div_(rms[:, None]).diagonal().fill_(1 + damping)
        lower, failure = cholesky(hessian)
        del hessian
        if ranks.rank * self._sequences % 2:  # as if the ranks before had as many: each may have only one
            self._products = self._products.flip(0)
        lower, (even, odd) = lower.to(product_dtype(lower)), ranks.sum_(self._products).div_(rms)
        both = even.add_(odd)
        difference = odd.mul_(-2).add_(both)  # the signal cancels, and as much noise remains as there is in both
        noise = torch.linalg.vector_norm(solve_(difference, lower, transposed=True), dim=1).square_()
        explained = torch.linalg.vector_norm(solve_(both, lower, transposed=True), dim=1).square_()
        fit = solve_(both, lower)
        # On new text, a x fit removes 2 a (explained - noise) - a^2 |X fit|^2 of the squared error.
        gain = (explained - noise) / (explained - damping * torch.linalg.vecdot(fit, fit))
        fit.mul_(gain.mul_(_BOLDNESS).clamp_(0, 1)[:, None]).div_(rms)
        # Only inputs that overflowed can fail under such a ridge. The quality check reports those.
        return fit.nan_to_num_(0.0, 0.0, 0.0).mul_(failure == 0)
