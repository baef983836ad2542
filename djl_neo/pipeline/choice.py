"""Holding checkpoints to the quality limit, and `option.quantize=auto`, which takes the first that meets it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from djl_neo.errors import QualityError
from djl_neo.pipeline.checkpoint import BuiltCheckpoint, from_source, keep_report, quantized, stored, with_advice
from djl_neo.planning.outlines import keep_outline
from djl_neo.report import figures, gate
from djl_neo.runtimes.plan import Plan
from djl_neo.store.cache import Cache

logger = logging.getLogger(__name__)


def first_that_passes(plan: Plan, cache: Cache) -> BuiltCheckpoint:
    """The checkpoint of the plan, else of its first fallback that passes the gate."""
    keep_outline(plan.config, cache.local)
    failures: list[BuiltCheckpoint] = []
    for candidate in _ladder(plan, cache):
        if failures:
            logger.warning("%s, so option.quantize=auto tries %s", _brief(failures[-1]), candidate.rung)
            for warning in candidate.warnings:
                if warning not in plan.warnings:
                    logger.warning("%s", warning)
        checkpoint = quantized([candidate], cache)[0] if candidate.recipe else from_source(candidate, cache)
        if checkpoint.passed:
            _announce(checkpoint)
            return checkpoint
        failures.append(checkpoint)

    best = min(failures, key=_loss)
    others = "".join(f"{_brief(failure)}. " for failure in failures if failure is not best)
    best = replace(best, report=with_advice(best.report, best.plan))
    explanation = gate.explain_failure(best.report)
    raise QualityError(f"{others}{explanation}. The report is {keep_report(best, cache)}")


def _ladder(plan: Plan, cache: Cache) -> Sequence[Plan]:
    ladder = plan, *plan.fallbacks
    may_be_older = plan.recipe and plan.released_ladder and not _cached_choice(ladder, cache)
    if may_be_older and (earlier := _cached_choice(plan.released_ladder, cache)):
        logger.info("The cache has what an earlier release chose; remove it to have quicker methods tried")
        return [earlier]
    return ladder


def _cached_choice(ladder: Sequence[Plan], cache: Cache) -> Plan | None:
    """The first plan that passes, if every step of the way to it is stored."""
    for candidate in ladder:
        if (checkpoint := stored(candidate, cache)) is None:
            break
        if checkpoint.passed:
            return candidate
    return None


def _announce(checkpoint: BuiltCheckpoint) -> None:
    plan, report = checkpoint.plan, checkpoint.report
    if plan.settings.options.quantize == "auto" and plan.recipe:
        within = "it meets the quality limit" if report["quality"] else "its quality is not measured"
        logger.info("option.quantize=auto chose %s, and %s: %s", plan.rung, within, plan.reason)
    if report["quality"]:
        logger.info("Quality of %s: %s", plan.method, figures.summary(report["quality"]))
    elif "note" in report:
        logger.warning("%s", report["note"])


def _loss(failure: BuiltCheckpoint) -> float:
    kl = (failure.report["quality"] or {}).get("kl")
    return float("inf") if kl is None else kl


def _brief(failure: BuiltCheckpoint) -> str:
    report = failure.report
    name = failure.plan.rung or report["method"]
    if not report["quality"]:
        return f"{name} has no measured quality"
    quality = report["quality"]
    measured = f"KL {figures.kl(quality)}, perplexity {figures.perplexity_increase(quality)}"
    return f"{name} misses {' and '.join(gate.exceeded(report))} ({measured})"
