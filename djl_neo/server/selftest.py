"""Tests that the loaded runtime predicts what the checkpoint predicts.

A probe holds a prompt and the checkpoint's five likeliest next tokens. A sound runtime rounds differently, so it may
choose a runner-up. A wrong layout or scale makes it choose tokens that the checkpoint finds unlikely.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from djl_neo.errors import NeoError

logger = logging.getLogger(__name__)

Probe = Mapping[str, Any]  # prompt_ids, top_ids and top_probs, likeliest first

PLAUSIBLE = 0.2  # a token at least this likely, relative to the likeliest, is a sound answer
TIED = 0.95  # where the last stored token is this close to the first, those that were not stored may tie with it too
REQUIRED_SHARE = 0.8


class SelfTestError(NeoError):
    """The runtime loaded, and its answers are not the checkpoint's."""


def is_plausible(probe: Probe, token: int) -> bool:
    probability = dict(zip(probe["top_ids"], probe["top_probs"], strict=True)).get(token, 0.0)
    return probability >= PLAUSIBLE * probe["top_probs"][0]


def is_decisive(probe: Probe) -> bool:
    return probe["top_probs"][-1] < TIED * probe["top_probs"][0]


async def self_test(probes: Sequence[Probe], next_token: Callable[[list[int]], Awaitable[int]], longest: int) -> None:
    """Raise SelfTestError on gross disagreement. `longest` is the longest prompt that the runtime accepts."""
    usable = [probe for probe in probes if len(probe["prompt_ids"]) <= longest and is_decisive(probe)]
    if not usable:
        reason = "no probe fits its limits and has a clear answer" if probes else "its deployment holds no probes"
        logger.warning("The model was not self-tested, because %s; check its replies yourself", reason)
        return
    agreed = sum([is_plausible(probe, await next_token(list(probe["prompt_ids"]))) for probe in usable])
    if agreed < (required := round(REQUIRED_SHARE * len(usable))):
        raise SelfTestError(
            f"The self-test failed: the runtime agrees with the checkpoint on {agreed} of {len(usable)} prompts, "
            f"and at least {required} must agree"
        )
    logger.info("Self-test passed: the runtime agrees with the checkpoint on %d of %d prompts", agreed, len(usable))
