"""Replies that were generated greedily, and how a candidate's differ from the original's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_LOOP_TOKENS = 32  # at least so many, in at least so many rounds, make a loop
_LOOP_ROUNDS = 4


@dataclass(frozen=True)
class Generated:
    ids: list[int]
    text: str
    has_ended: bool  # by itself, and not at the limit on its length
    top: list[dict[int, float]] = field(default_factory=list)  # at each step: the likeliest tokens' log-probabilities


def much_longer(tokens: int) -> int:
    """The length from which a reply is much longer than one of so many tokens."""
    return 2 * tokens + _LOOP_TOKENS


def is_looping(reply: Generated) -> bool:
    """Whether it ran to its limit while repeating one run of tokens."""
    ids = reply.ids
    for period in range(1, 1 + len(ids) // _LOOP_ROUNDS):
        tail = ids[-max(_LOOP_ROUNDS * period, _LOOP_TOKENS) :]
        if not reply.has_ended and len(tail) >= _LOOP_TOKENS and tail[period:] == tail[:-period]:
            return True
    return False


def count_runaways(expected: Sequence[Generated], found: Sequence[Generated]) -> dict[str, int]:
    """A report's `quality.generated`. What the original does too is not held against the candidate."""
    pairs = list(zip(expected, found, strict=True))
    return {
        "replies": len(pairs),
        "longer": sum(theirs.has_ended and len(own.ids) >= much_longer(len(theirs.ids)) for theirs, own in pairs),
        "looping": sum(is_looping(own) and not is_looping(theirs) for theirs, own in pairs),
    }
