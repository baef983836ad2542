"""Distances between two predictions of one token, of which only the likeliest tokens are known. Imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

Logprobs = Mapping[int, float]  # by token id

REFERENCE_TOKENS = 10  # of the side that a distance is measured from
LISTED_TOKENS = 20  # of the other side, so that it seldom lacks one of those. It is the most that vLLM lists by default
_LOWEST = -50.0  # log-probability, which keeps every sum finite
_SMALLEST_SHARE = 1e-5  # below this, 1 minus a sum of probabilities is only rounding


@dataclass(frozen=True)
class Prediction:
    token: int  # the greedy choice
    logprobs: Logprobs = field(default_factory=dict)  # of the likeliest tokens; empty if a runtime gives none


def kl(reference: Logprobs, other: Logprobs) -> float:
    """An estimate of KL(reference || other) over the whole vocabulary.

    The KL is the reference's mean of r - 1 - log r, where r is the ratio of a token's two probabilities. That is never
    negative, so the likeliest tokens can stand for all. The rest adds what it has gained or lost as a whole.
    """
    head = sorted(reference, key=lambda token: -reference[token])[:REFERENCE_TOKENS]
    # No token that `other` leaves out is likelier than this. A runtime lists the token that it chose too, however rare.
    ceiling = sorted(other.values(), reverse=True)[:LISTED_TOKENS][-1]
    p = [math.exp(max(reference[token], _LOWEST)) for token in head]
    q = [math.exp(max(other.get(token, min(reference[token], ceiling)), _LOWEST)) for token in head]
    rest = _term(max(1 - sum(p), _SMALLEST_SHARE), max(1 - sum(q), _SMALLEST_SHARE))
    return sum(map(_term, p, q)) / sum(p) + rest


def _term(p: float, q: float) -> float:
    return max(0.0, q - p + p * math.log(p / q))


def regret(reference: Logprobs, token: int) -> float:
    """By how many nats the reference prefers its own choice to `token`, at least.

    Like the KL, its mean grows with the square of the noise in the logits. It needs nothing of a runtime but its token.
    """
    return max(reference.values()) - reference.get(token, min(reference.values()))
