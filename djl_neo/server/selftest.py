"""Tests that the loaded runtime computes what the checkpoint does, and logs what it loses against the original.

The prefill is held to the probes (see `evaluate/probes.py`). Decoding has kernels, and sometimes weights, of its own.
It is held to the runtime's own prefill of the tokens that it chose, since it cannot be made to follow a stored text.
docs/serving.md has the figures behind the limits.
"""

import asyncio
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from djl_neo.errors import NeoError
from djl_neo.evaluate.distance import REFERENCE_TOKENS, Logprobs, Prediction, kl, regret
from djl_neo.runtimes.runtime import Runtime

logger = logging.getLogger(__name__)

Probe = Mapping[str, Any]
Step = tuple[Prediction, Prediction]  # of one token: by the prefill, and by decoding

_DECODING_PROMPT = 24  # tokens, so that the steps cross into a new block of a paged KV cache
_FEWEST_PROBES = 96  # with fewer, a sound runtime's distance varies too much for the limits
_LARGEST_REGRET = 2.0


class SelfTestError(NeoError):
    """The runtime loaded, and its answers are not the checkpoint's."""


@dataclass(frozen=True)
class Measurement:
    probes: Sequence[Probe]
    prefill: Sequence[Prediction]  # one for each probe
    steps: Sequence[Step]

    @property
    def originals(self) -> list[Probe]:
        """Empty where the original was not at hand."""
        return [probe["original"] for probe in self.probes if "original" in probe]

    @property
    def is_scored(self) -> bool:
        """Whether the runtime gave log-probabilities, and not those of a sampler that has left only one token."""
        predictions = [*self.prefill, *(each for step in self.steps for each in step)]
        return all(sum(map(math.isfinite, each.logprobs.values())) >= REFERENCE_TOKENS for each in predictions)


class Check(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def fails(self) -> bool:
        return self.value > self.limit

    def __str__(self) -> str:
        return f"{self.name} {self.value:.4f} (limit {self.limit:.4f})"


class Loss(NamedTuple):
    """The distance from the original on the probes' text."""

    name: str  # of the measure
    served: float
    simulated: float | None  # the checkpoint's; None where the runtime quantized the weights itself


async def self_test(runtime: Runtime, probes: Sequence[Probe], reported_kl: float | None = None) -> None:
    found = await measure(runtime, probes)
    if not (checks := judge(found, exactly=runtime.unsimulated is None)):
        reason = "no probe fits its limits and has a clear answer" if probes else "its deployment holds no probes"
        logger.warning("The model was not self-tested, because %s; check its replies yourself", reason)
        return
    if loss := served_loss(found):
        simulated = "" if loss.simulated is None else f", where the checkpoint has {loss.simulated:.4f}"
        reported = "" if reported_kl is None else f"; the report has KL {reported_kl:.4f} on held-out text"
        logger.info("Served loss: %s %.4f on the self-test's text%s%s", loss.name, loss.served, simulated, reported)
    if failed := [str(check) for check in checks if check.fails]:
        raise SelfTestError(f"The self-test failed, as the runtime departs from the checkpoint: {', '.join(failed)}")
    caveat = f"; only a gross fault would show, because of {runtime.unsimulated}" if runtime.unsimulated else ""
    logger.info("Self-test passed on %d probes: %s%s", len(found.probes), ", ".join(map(str, checks)), caveat)


async def measure(runtime: Runtime, probes: Sequence[Probe]) -> Measurement:
    """Asks the runtime those probes that fit its limits."""
    texts: list[list[Probe]] = []  # in each, a prompt continues the one before it
    for probe in probes:
        if len(ids := probe["prompt_ids"]) <= runtime.longest_prompt:
            if not texts or ids[: len(before := texts[-1][-1]["prompt_ids"])] != before:
                texts.append([])
            texts[-1].append(probe)
    prefill, steps = [], []
    for predictions, decoded in await asyncio.gather(*(_measure_text(runtime, text) for text in texts)):
        prefill += predictions
        steps += decoded
    return Measurement([probe for text in texts for probe in text], prefill, steps)


async def _measure_text(runtime: Runtime, probes: Sequence[Probe]) -> tuple[list[Prediction], list[Step]]:
    ids = list(probes[-1]["prompt_ids"])
    prefill = await runtime.prefill(ids, [len(probe["prompt_ids"]) for probe in probes])
    prompt = ids[: min(_DECODING_PROMPT, runtime.longest_prompt // 2)]
    if not prompt or "noise" not in probes[0]:
        return prefill, []
    count = min(runtime.decoding_steps, runtime.longest_prompt - len(prompt))
    decoded = await runtime.decode(prompt, 1 + count)
    whole = prompt + [each.token for each in decoded[:-1]]
    again = await runtime.prefill(whole, range(len(prompt) + 1, len(whole) + 1))
    return prefill, list(zip(again, decoded[1:], strict=True))


def judge(found: Measurement, exactly: bool = True) -> list[Check]:
    """Each limit is a floor, for kernels that differ in more than rounding, plus a multiple of the probes' noise."""
    probes, steps = found.probes, found.steps
    if not (exactly and len(probes) >= _FEWEST_PROBES and "noise" in probes[0]):
        return _gross_checks(found)
    noise_kl, noise_regret = ([probe["noise"][name] for probe in probes] for name in ("kl", "regret"))
    checks = []
    if found.is_scored:
        noise = _trimmed_mean(noise_kl)
        prefill = Check("prefill KL", _trimmed_mean(_kls(probes, found.prefill)), 0.015 + 1.5 * noise)
        distance = _trimmed_mean(kl(one.logprobs, other.logprobs) for one, other in steps)
        checks += [_unless_nearer(prefill, _served_kl(found)), Check("decoding KL", distance, 0.03 + 3 * noise)]
    # The two measures of noise are about equal, but the regret rests on the few tokens that changed.
    noise = max(_capped_mean(noise_regret), _capped_mean(noise_kl))
    prefill = Check("prefill regret", _mean_regret(probes, found.prefill), 0.03 + 2 * noise)
    changed = fmean(one.token != other.token for one, other in steps)
    decoding = Check("share of decoded tokens changed", changed, 0.25 + 1.5 * fmean(map(bool, noise_regret)))
    return [*checks, _unless_nearer(prefill, _served_regret(found)), decoding]


def _unless_nearer(check: Check, loss: Loss | None) -> Check:
    """A GPU without kernels for a format's activations leaves them unrounded, and is then nearer to the original."""
    if check.fails and loss and loss.simulated and loss.served < loss.simulated:
        return Check(f"served {loss.name}", loss.served, loss.simulated)
    return check


def _gross_checks(found: Measurement) -> list[Check]:
    """A token is plausible if it is among the checkpoint's first five, and at least a fifth as likely as the first."""
    implausible = []
    for probe, prediction in zip(found.probes, found.prefill, strict=True):
        ids, shares = probe["top_ids"][:5], probe["top_probs"][:5]
        if shares[-1] < 0.95 * shares[0]:  # or further tokens may tie with these
            implausible.append(prediction.token not in ids or shares[ids.index(prediction.token)] < shares[0] / 5)
    if not (count := len(implausible)):
        return []
    return [Check("share of implausible tokens", sum(implausible) / count, round(count / 5) / count)]


def served_loss(found: Measurement) -> Loss | None:
    return _served_kl(found) if found.is_scored else _served_regret(found)


def _served_kl(found: Measurement) -> Loss | None:
    if not (originals := found.originals):
        return None
    simulated = fmean(each["kl"] for each in originals) if "kl" in originals[0] else None
    return Loss("KL", fmean(_kls(originals, found.prefill)), simulated)


def _served_regret(found: Measurement) -> Loss | None:
    if not (originals := found.originals):
        return None
    choices = [Prediction(probe["top_ids"][0]) for probe in found.probes]
    simulated = _mean_regret(originals, choices) if "kl" in originals[0] else None
    return Loss("regret", _mean_regret(originals, found.prefill), simulated)


def _logprobs(stored: Probe) -> Logprobs:
    return dict(zip(stored["top_ids"], map(math.log, stored["top_probs"]), strict=True))


def _kls(stored: Sequence[Probe], predictions: Sequence[Prediction]) -> list[float]:
    return [kl(_logprobs(one), other.logprobs) for one, other in zip(stored, predictions, strict=True)]


def _mean_regret(stored: Sequence[Probe], predictions: Sequence[Prediction]) -> float:
    return _capped_mean(regret(_logprobs(one), other.token) for one, other in zip(stored, predictions, strict=True))


def _trimmed_mean(values: Iterable[float]) -> float:
    """Without the largest twentieth: the tokens whose experts a near-tie decides, which differ in a sound runtime."""
    ordered = sorted(values)
    return fmean(ordered[: len(ordered) - len(ordered) // 20])


def _capped_mean(regrets: Iterable[float]) -> float:
    """Trimming would leave nothing of regrets, which are mostly zero."""
    return fmean(min(each, _LARGEST_REGRET) for each in regrets)
