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

    Split the vocabulary into the reference's likeliest tokens and the rest. The KL is that of the split, plus the
    weighted mean of the KLs within the two parts. The rest is unknown, and is taken to differ as much as the first part.
    """
    head = sorted(reference, key=lambda token: -reference[token])[:REFERENCE_TOKENS]
    # No token that `other` leaves out is likelier than this. A runtime may list the prompt's own token as well.
    ceiling = sorted(other.values(), reverse=True)[:LISTED_TOKENS][-1]
    pairs = [(reference[token], other.get(token, min(reference[token], ceiling))) for token in head]
    pairs = [(max(own, _LOWEST), max(theirs, _LOWEST)) for own, theirs in pairs]
    p, q = (sum(map(math.exp, side)) for side in zip(*pairs, strict=True))
    within = sum(math.exp(own) * (own - theirs) for own, theirs in pairs) / p - math.log(p / q)
    p_rest, q_rest = max(1 - p, _SMALLEST_SHARE), max(1 - q, _SMALLEST_SHARE)
    return max(0.0, within + p * math.log(p / q) + p_rest * math.log(p_rest / q_rest))


def regret(reference: Logprobs, token: int) -> float:
    """By how many nats the reference prefers its own choice to `token`, at least.

    Like the KL, its mean grows with the square of the noise in the logits. It needs nothing of a runtime but its token.
    """
    return max(reference.values()) - reference.get(token, min(reference.values()))
