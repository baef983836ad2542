"""Observers, which sum up the input that a group of linears shares: its Hessian, its maxima and a sample of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from djl_neo.model.layer_graph import InputGroup
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.gptq import Factorization, factorize, floored
from djl_neo.quantize.products import add_rows_, mirror_lower_, raise_maximum_
from djl_neo.quantize.recipe import Recipe

# Hessians cost the most. They have nearly converged at the first number, and on mixed text gain 5% by the second.
_TOKENS_PER_CHANNEL = 12
_MANY_TOKENS_PER_CHANNEL = 32
_FEWEST_POSITIONS = 32  # of a sequence, however many there are: the first token must remain a small share
_SAMPLE_ROWS = 1024
EXPERT_SAMPLE_ROWS = 512
_HESSIAN_ROWS = 2048  # in one product: fewer are slow, and more lose precision where the result is bfloat16
_FIRST_TOKEN_ROWS = 128


def first_token_weight(group: InputGroup, first: bool) -> float:
    """The extra weight of a sequence's first token in the Hessian, where all its tokens together have a weight of one.

    That token is an attention sink: all later ones attend to its key and value, which a layer's `first` group makes.
    And the last MLPs cancel its massive activations, which magnifies their errors. After a norm it is no larger than
    other tokens, so the Hessian would miss both. Elsewhere its size gives it weight enough.
    """
    if group.fold is None or group.fold.norm_offset is None:
        return 0.0
    return 1 / 2 if first else 1 / 16


def enough_rows(channels: int, needed: "StatsNeeded") -> int:
    """How many rows of an input are worth looking at."""
    per_channel = _MANY_TOKENS_PER_CHANNEL if needed.many_tokens else _TOKENS_PER_CHANNEL
    return max(per_channel * channels if needed.hessian else 0, 4 * _SAMPLE_ROWS)


@dataclass(frozen=True)
class StatsNeeded:
    """The costly statistics, which are gathered only if a recipe reads them."""

    hessian: bool
    maxima: bool  # over every token
    many_tokens: bool = False
    groups: frozenset[int | None] = frozenset({None})  # each `group_size` that the Hessian is factorized for

    @classmethod
    def of(cls, recipes: Collection[Recipe]) -> "StatsNeeded":
        groups = frozenset(each.solved_group(scheme) for each in recipes if each.compensates for scheme in each.schemes)
        many_tokens = any(recipe.is_thorough or recipe.short_of_text for recipe in recipes)
        return cls(bool(groups), any(recipe.needs_maxima for recipe in recipes), many_tokens, groups)


@dataclass(frozen=True)
class InputStats:
    """For a batch of experts, every tensor has a further leading axis."""

    maximum: Tensor  # [K] the largest magnitude of each channel: in the sample alone, unless maxima were needed
    hessian_diag: Tensor  # [K] each channel's mean square, with first tokens weighted; never zero
    sample: Tensor  # [rows, K]
    first_tokens: Tensor  # [rows, K] the first tokens of sequences
    first_token_weight: float
    factorizations: Mapping[int | None, Factorization]  # by the size of the groups that stay together

    def factorization(self, group_size: int | None = None) -> Factorization:
        return self.factorizations[_dividing(group_size, self.hessian_diag.shape[-1])]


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


class InputObserver:
    def __init__(
        self,
        channels: int,
        sequences: int,
        needed: StatsNeeded,
        device: torch.device,
        first_token_weight: float = 0.0,
    ) -> None:
        """`sequences` is their number on all ranks, which sets how many tokens of each are used."""
        self.needed, self.first_token_weight = needed, first_token_weight
        self.tokens = 0
        self.maximum = torch.zeros(channels, device=device)
        self.squares = torch.zeros(channels, device=device)
        self.hessian = torch.zeros(channels, channels, device=device) if needed.hessian else None
        self._used = max(_FEWEST_POSITIONS, -(-enough_rows(channels, needed) // max(sequences, 1)))
        self._sampled = -(-_SAMPLE_ROWS // max(sequences, 1))
        self._sample = _FirstRows(_SAMPLE_ROWS, channels, device)
        self._first_tokens = _FirstRows(_FIRST_TOKEN_ROWS if first_token_weight else 0, channels, device)
        self._waiting: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        """Sequences [B, T, K], of which some positions are used, or rows [tokens, K], of which all are."""
        if self.needed.maxima:
            raise_maximum_(self.maximum, inputs)
        rows = inputs[None]
        if inputs.dim() == 3:
            rows = inputs.index_select(1, _positions(inputs.shape[1], inputs.device)[: self._used])
        if not self._sample.full:
            sampled = self._sampled if inputs.dim() == 3 else _SAMPLE_ROWS // 2
            kept = self._sample.offer(rows[:, -sampled:].flatten(0, 1))
            if not self.needed.maxima:
                raise_maximum_(self.maximum, kept)
        if inputs.dim() == 3 and not self._first_tokens.full:
            self._first_tokens.offer(inputs[:, 0])
        self._waiting.append(rows.flatten(0, 1))
        if self.hessian is None or sum(map(len, self._waiting)) >= _HESSIAN_ROWS:
            self._absorb_waiting_rows()

    def finish(self, ranks: Ranks) -> InputStats:
        self._absorb_waiting_rows()
        tokens = max(ranks.total(self.tokens, self.maximum.device), 1)
        sample, first_tokens = self._sample.of_all_ranks(ranks), self._first_tokens.of_all_ranks(ranks)
        weighted = first_tokens * (self.first_token_weight / max(len(first_tokens), 1))
        hessian, self.hessian = self.hessian, None
        if hessian is not None:
            self.squares = hessian.diagonal().clone()
            mirror_lower_(ranks.sum_(hessian).div_(tokens))
            if len(first_tokens):
                hessian.addmm_(weighted.T, first_tokens)
        hessian_diag = floored(ranks.sum_(self.squares) / tokens + (weighted * first_tokens).sum(0))
        factorizations = {} if hessian is None else _factorize(hessian, hessian_diag, tokens, self.needed.groups)
        return InputStats(
            ranks.max_(self.maximum), hessian_diag, sample, first_tokens, self.first_token_weight, factorizations
        )

    def _absorb_waiting_rows(self) -> None:
        if not self._waiting:
            return
        rows = torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        self._waiting = []
        self.tokens += len(rows)
        if self.hessian is None:
            self.squares += torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32).square_()
        else:
            add_rows_(self.hessian, rows)


@lru_cache(maxsize=64)
def _positions(length: int, device: torch.device) -> Tensor:
    """The first token, then the others shuffled. All sequences use one order, so batching and ranks change nothing."""
    shuffled = 1 + torch.randperm(length - 1, generator=torch.Generator().manual_seed(0))
    return torch.cat([shuffled.new_zeros(1), shuffled]).to(device, non_blocking=True)


def _factorize(
    hessian: Tensor, hessian_diag: Tensor, tokens: int | Tensor, groups: Collection[int | None]
) -> dict[int | None, Factorization]:
    *sizes, last = {_dividing(size, hessian.shape[-1]) for size in groups}
    found = {size: factorize(hessian.clone(), hessian_diag, tokens, size) for size in sizes}
    return found | {last: factorize(hessian, hessian_diag, tokens, last)}


def _dividing(group_size: int | None, channels: int) -> int | None:
    """Linears whose width the size does not divide have a scheme without groups."""
    return group_size if group_size and channels % group_size == 0 else None


class ExpertObserver:
    """For an input inside a batch of experts, each of which has its own number of tokens."""

    def __init__(self, maximum: Tensor, tokens: Tensor, needed: StatsNeeded) -> None:
        """`maximum` [..., K] is what calibration found, and `tokens` [..., 1] the number of rows to come."""
        self._maximum, self._tokens, self._needed = maximum, tokens.clamp(min=1), needed
        self._squares = torch.zeros_like(maximum)
        self._hessian = maximum.new_zeros(*maximum.shape, maximum.shape[-1]) if needed.hessian else None
        self._sample = self._no_rows = maximum[..., None, :][..., :0, :]

    def add(self, rows: Tensor, real: Tensor) -> None:
        """Rows [..., R, K]. Those that are not `real` [..., R] repeat others, and so can be sampled, but not summed."""
        raise_maximum_(self._maximum, rows)
        if not self._sample.numel():
            self._sample = rows[..., :EXPERT_SAMPLE_ROWS, :].to(torch.float32, copy=True)
        rows = rows * real[..., None]
        if self._hessian is None:
            self._squares += torch.linalg.vector_norm(rows, dim=-2, dtype=torch.float32).square_()
        else:
            add_rows_(self._hessian, rows)

    def finish(self) -> InputStats:
        hessian, self._hessian, factorizations = self._hessian, None, {}
        hessian_diag = floored((self._squares if hessian is None else hessian.diagonal(0, -2, -1)) / self._tokens)
        if hessian is not None:
            mirror_lower_(hessian.div_(self._tokens[..., None]))
            factorizations = _factorize(hessian, hessian_diag, self._tokens, self._needed.groups)
        return InputStats(self._maximum, hessian_diag, self._sample, self._no_rows, 0.0, factorizations)
