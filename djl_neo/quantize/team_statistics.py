"""What is remembered of the input of a site inside a team's experts. Each member has its own number of tokens."""

import torch
from torch import Tensor

from djl_neo.quantize.gram import add_rows_, floored, mirror_lower_
from djl_neo.quantize.statistics import CostlyStatistics, InputSummary, factorizations, raise_maximum_

SAMPLE_ROWS = 512


class TeamStatistics:
    def __init__(self, maximum: Tensor, tokens: Tensor, wanted: CostlyStatistics) -> None:
        """`maximum` [..., K] is what the pass found, and `tokens` [..., 1] the number of rows to come."""
        self._maximum, self._tokens, self._wanted = maximum, tokens.clamp(min=1), wanted
        self._squares = torch.zeros_like(maximum)
        self._gram = maximum.new_zeros(*maximum.shape, maximum.shape[-1]) if wanted.gram else None
        self._sample = self._no_rows = maximum[..., None, :][..., :0, :]

    def add(self, rows: Tensor, real: Tensor) -> None:
        """Rows [..., R, K]. Those that are not `real` [..., R] repeat others, and so can be sampled, but not summed."""
        raise_maximum_(self._maximum, rows)
        if not self._sample.numel():
            self._sample = rows[..., :SAMPLE_ROWS, :].to(torch.float32, copy=True)
        rows = rows * real[..., None]
        if self._gram is None:
            self._squares += torch.linalg.vector_norm(rows, dim=-2, dtype=torch.float32).square_()
        else:
            add_rows_(self._gram, rows)

    def summarize(self) -> InputSummary:
        """Ends the collection."""
        gram, self._gram, compensations = self._gram, None, {}
        energy = floored((self._squares if gram is None else gram.diagonal(0, -2, -1)) / self._tokens)
        if gram is not None:
            mirror_lower_(gram.div_(self._tokens[..., None]))
            compensations = factorizations(gram, energy, self._tokens, self._wanted.groups)
        return InputSummary(self._maximum, energy, self._sample, self._no_rows, 0.0, compensations)
