"""What one pass remembers of the input that a site's linears share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from djl_neo.model.layer_graph import InputGroup
from djl_neo.quantize.compensation import Compensation, factorize
from djl_neo.quantize.gram import add_rows_, floored, mirror_lower_
from djl_neo.quantize.ranks import Ranks
from djl_neo.quantize.recipe import Recipe

# Correlations cost the most. They have nearly settled by the first of these, and on mixed text gain 5% by the second.
_TOKENS_PER_CHANNEL = 12
_MANY_TOKENS_PER_CHANNEL = 32
_FEWEST_POSITIONS = 32  # of a window, however many there are: the first token must remain a small share
_SAMPLE_ROWS = 1024
_GRAM_ROWS = 2048  # in one product: fewer are slow, and more lose precision where the result is bfloat16
_OPENING_ROWS = 128


def opening_weight(site: InputGroup, first: bool) -> float:
    """What a window's first token counts for at a site, beside one for all its tokens together.

    Every later token attends to its key and value, which come from a layer's `first` site. And the last MLPs cancel
    its massive activations, which magnifies their errors. A norm hides both, by making the token no larger than
    others; elsewhere its size speaks for it.
    """
    if site.fold is None or site.fold.norm_offset is None:
        return 0.0
    return 1 / 2 if first else 1 / 16


def settled_rows(channels: int, wanted: "CostlyStatistics") -> int:
    """How many rows of an input are worth looking at."""
    per_channel = _MANY_TOKENS_PER_CHANNEL if wanted.many_tokens else _TOKENS_PER_CHANNEL
    return max(per_channel * channels if wanted.gram else 0, 4 * _SAMPLE_ROWS)


@dataclass(frozen=True)
class CostlyStatistics:
    """The costly statistics, which are gathered only if a recipe reads them."""

    gram: bool
    maxima: bool  # over every token
    many_tokens: bool = False
    groups: frozenset[int | None] = frozenset({None})  # each `group_size` that the Gram matrix is factorized for

    @classmethod
    def read_by(cls, recipes: Collection[Recipe]) -> "CostlyStatistics":
        groups = frozenset(each.solved_group(scheme) for each in recipes if each.compensates for scheme in each.schemes)
        many_tokens = any(recipe.is_thorough or recipe.short_of_text for recipe in recipes)
        return cls(bool(groups), any(recipe.needs_maxima for recipe in recipes), many_tokens, groups)


@dataclass(frozen=True)
class InputSummary:
    """For a team of experts, every tensor has a further leading axis."""

    maximum: Tensor  # [K] the largest magnitude of each channel: in the sample alone, unless maxima were wanted
    energy: Tensor  # [K] each channel's mean square, openings weighed in; above zero even for a dead channel
    sample: Tensor  # [rows, K]
    openings: Tensor  # [rows, K] the first tokens of windows
    opening_weight: float
    compensations: Mapping[int | None, Compensation]  # by the size of the groups that stay together

    def compensation(self, group_size: int | None = None) -> Compensation:
        return self.compensations[_dividing(group_size, self.energy.shape[-1])]


class _FirstRows:
    """The first rows offered, in float32.

    Their room is allocated ahead: a small piece kept from every batch would split the heap that the next one reuses.
    """

    def __init__(self, limit: int, channels: int, device: torch.device) -> None:
        self._room = torch.empty(limit, channels, device=device)
        self.rows = self._room[:0]

    @property
    def full(self) -> bool:
        return len(self.rows) == len(self._room)

    def offer(self, rows: Tensor) -> Tensor:
        """Returns those of the rows that were kept."""
        free = self._room[len(self.rows) :][: len(rows)]
        free.copy_(rows[: len(free)])
        self.rows = self._room[: len(self.rows) + len(free)]
        return free

    def of_all_ranks(self, ranks: Ranks) -> Tensor:
        return ranks.join(self.rows)[: len(self._room)] if len(self._room) else self.rows


class InputStatistics:
    def __init__(
        self,
        channels: int,
        sequences: tuple[int, int],
        wanted: CostlyStatistics,
        device: torch.device,
        opening_weight: float = 0.0,
    ) -> None:
        """`windows` is the number and length of all the ranks' windows, which sets how many rows of each are used."""
        count, length = sequences
        self.wanted, self.opening_weight = wanted, opening_weight
        self.tokens = 0
        self.maximum = torch.zeros(channels, device=device)
        self.squares = torch.zeros(channels, device=device)
        self.gram = torch.zeros(channels, channels, device=device) if wanted.gram else None
        # The same positions in every window, so that no result depends on how windows are batched or shared out.
        # The first is always among them: its activations are like no other's.
        shuffled = 1 + torch.randperm(length - 1, generator=torch.Generator().manual_seed(0))
        used = max(_FEWEST_POSITIONS, -(-settled_rows(channels, wanted) // count))
        self._positions = torch.cat([shuffled.new_zeros(1), shuffled])[:used].to(device, non_blocking=True)
        self._sampled = -(-_SAMPLE_ROWS // count)
        self._sample = _FirstRows(_SAMPLE_ROWS, channels, device)
        self._openings = _FirstRows(_OPENING_ROWS if opening_weight else 0, channels, device)
        self._waiting: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        """Windows [B, T, K], or rows [tokens, K] of which none can be spared."""
        if self.wanted.maxima:
            raise_maximum_(self.maximum, inputs)
        rows = inputs.index_select(1, self._positions) if inputs.dim() == 3 else inputs[None]
        if not self._sample.full:
            sampled = self._sampled if inputs.dim() == 3 else _SAMPLE_ROWS // 2
            kept = self._sample.offer(rows[:, -sampled:].flatten(0, 1))
            if not self.wanted.maxima:
                raise_maximum_(self.maximum, kept)
        if inputs.dim() == 3 and not self._openings.full:
            self._openings.offer(inputs[:, 0])
        self._waiting.append(rows.flatten(0, 1))
        if self.gram is None or sum(map(len, self._waiting)) >= _GRAM_ROWS:
            self._absorb_waiting_rows()

    def summarize(self, ranks: Ranks) -> InputSummary:
        """Ends the collection."""
        self._absorb_waiting_rows()
        tokens = max(ranks.total(self.tokens, self.maximum.device), 1)
        sample, openings = self._sample.of_all_ranks(ranks), self._openings.of_all_ranks(ranks)
        weighted = openings * (self.opening_weight / max(len(openings), 1))
        gram, self.gram = self.gram, None
        if gram is not None:
            self.squares = gram.diagonal().clone()
            mirror_lower_(ranks.sum_(gram).div_(tokens))
            if len(openings):
                gram.addmm_(weighted.T, openings)
        energy = floored(ranks.sum_(self.squares) / tokens + (weighted * openings).sum(0))
        compensations = {} if gram is None else factorizations(gram, energy, tokens, self.wanted.groups)
        return InputSummary(ranks.max_(self.maximum), energy, sample, openings, self.opening_weight, compensations)

    def _absorb_waiting_rows(self) -> None:
        if not self._waiting:
            return
        rows = torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        self._waiting = []
        self.tokens += len(rows)
        if self.gram is None:
            self.squares += torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square_()
        else:
            add_rows_(self.gram, rows)


def factorizations(
    gram: Tensor, energy: Tensor, tokens: int | Tensor, groups: Collection[int | None]
) -> dict[int | None, Compensation]:
    *sizes, last = {_dividing(size, gram.shape[-1]) for size in groups}
    found = {size: factorize(gram.clone(), energy, tokens, size) for size in sizes}
    return found | {last: factorize(gram, energy, tokens, last)}


def _dividing(group_size: int | None, channels: int) -> int | None:
    """A site that the groups do not divide has a scheme without them."""
    return group_size if group_size and channels % group_size == 0 else None


def raise_maximum_(maximum: Tensor, inputs: Tensor) -> None:
    """Raises `maximum` [K] or [E, K] to the largest magnitudes among inputs [..., K] or [E, ..., K]."""
    # The bits of magnitudes sort as integers do, with NaN last, and a CPU compares integers quicker.
    rows = inputs.flatten(maximum.dim() - 1, -2)
    bits = rows.abs().view(torch.int32 if inputs.dtype == torch.float32 else torch.int16)
    if bits.numel():
        torch.maximum(maximum, bits.amax(-2).view(inputs.dtype), out=maximum)
