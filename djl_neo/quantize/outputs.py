"""What the reverse sweep remembers of the gradients at fused linears' outputs: which errors there matter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.quantize.compensation import Compensation, factorize_in, interleave
from djl_neo.quantize.gram import add_rows_, floored, mirror_lower_
from djl_neo.quantize.ranks import Ranks
from djl_neo.quantize.recipe import BAND_ROWS, SLABS
from djl_neo.quantize.sweep import Step

# A few tokens have most of the gradient, and would leave the correlations to chance. A token's weight therefore falls
# with this power of its squared size.
_TAMING = 0.75
_LEAST_SHRINKAGE = 0.2
_SHRINKAGE_PER_ROW = 2.0


@dataclass(frozen=True)
class OutputSummary:
    """Correlations are known within bands of rows. A band has the same part of each fused linear."""

    energy: Tensor  # [N] the mean squared gradient of each of the stacked rows
    bands: list[Compensation]


def band_of(rows: int, number: int, bands: int) -> slice:
    return slice(rows * number // bands, rows * (number + 1) // bands)


def summarize_outputs(step: Step, ranks: Ranks) -> dict[str, OutputSummary]:
    """By the first name of fused linears.

    An expert sees too few tokens to have its own. But all experts' last linears write to one place, and so share one.
    """
    layer_graph, linears = step.layer_graph, step.original.linears
    sharing = [[names] for site in layer_graph.input_groups for names in site.fused_linears]
    for site in layer_graph.expert_groups[-1:]:
        sharing.append([site.of_expert(number).linears for number in range(layer_graph.experts)])
    statistics = [OutputStatistics([linears[name].weight for name in each[0]]) for each in sharing]
    for products in step.products:
        for each, seen in zip(sharing, statistics, strict=True):
            calls = [call for names in each for call in zip(*(products.get(name, ()) for name in names), strict=False)]
            gradients = [[gradient for _, gradient in call] for call in calls]
            if len(each) > 1 and gradients:  # too few at a time for a quick product
                gradients = [[torch.cat([g.flatten(0, -2) for g in parts]) for parts in zip(*gradients, strict=True)]]
            for parts in gradients:
                seen.add(parts)
    summaries = [seen.summarize(ranks) for seen in statistics]
    return {names[0]: summary for each, summary in zip(sharing, summaries, strict=True) for names in each}


class OutputStatistics:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._sizes, self._tokens = [len(weight) for weight in weights], 0
        # A power of two, so that bands hold whole heads.
        self._count = 1 << ((sum(self._sizes) - 1) // BAND_ROWS).bit_length()
        self._norms = torch.cat([torch.linalg.vector_norm(weight, dim=1).float() for weight in weights])
        self._squares = torch.zeros_like(self._norms)
        self._grams = [band.new_zeros(len(band), len(band)) for band in self._bands(self._norms)]

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Of each linear: windows [B, T, N], or rows [tokens, N]."""
        stacked = torch.cat([part.flatten(0, -3) if part.dim() > 2 else part[None] for part in gradients], -1)
        squares = stacked.float().square()
        self._squares += (by_window := squares.sum(1, keepdim=True)).sum((0, 1))
        self._tokens += stacked.shape[0] * stacked.shape[1]
        size = squares @ floored(by_window).reciprocal().mT  # [B, T, 1], with every row counting alike
        size = size / size.mean(1, keepdim=True).clamp(min=1e-20)
        stacked *= (size + 0.1 * size.median(1, keepdim=True).values).clamp(min=1e-6).pow(-_TAMING / 2)
        for gram, rows in zip(self._grams, self._bands(stacked.flatten(0, 1)), strict=True):
            add_rows_(gram, rows)

    def summarize(self, ranks: Ranks) -> OutputSummary:
        tokens = max(ranks.total(self._tokens, self._squares.device), 1)
        energy = torch.cat([floored(part) for part in (ranks.sum_(self._squares) / tokens).split(self._sizes)])
        bands = []
        for stakes in self._bands(energy * self._norms.square()):  # a row's rounding errors go by its weights' size
            gram, height = ranks.sum_(self._grams.pop(0)), -(-len(stakes) // SLABS)
            mirror_lower_(gram)
            spare = -len(gram) % height
            gram, order = F.pad(gram, (0, spare, 0, spare)), F.pad(stakes, (0, spare)).argsort(stable=True)
            shrinkage = _LEAST_SHRINKAGE + _SHRINKAGE_PER_ROW * len(gram) / tokens
            band = factorize_in(interleave(order, height), height, gram, gram.diagonal().clamp(min=1e-30), shrinkage)
            bands.append(replace(band, feedback=band.feedback.half()))  # far finer than the estimate itself
        return OutputSummary(energy, bands)

    def _bands(self, stacked: Tensor) -> list[Tensor]:
        """Along the last axis."""
        if self._count == 1:
            return [stacked]
        parts = stacked.split(self._sizes, -1)
        return [
            torch.cat([part[..., band_of(part.shape[-1], number, self._count)] for part in parts], -1)
            for number in range(self._count)
        ]
