"""Returns the first of a plan's candidates that passes the quality gate, or explains why none does."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from djl_neo.errors import QualityError, RuntimeRefusal
from djl_neo.pipeline.checkpoint import BuiltCheckpoint, from_entry, from_source, keep_report, quantized
from djl_neo.pipeline.reports import layer_names
from djl_neo.planning.estimates import estimated_seconds, ready_parts
from djl_neo.planning.planner import is_possible
from djl_neo.planning.shape_cache import cache_shape
from djl_neo.report import figures, gate
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.sources import Settings
from djl_neo.store.cache import Cache
from djl_neo.store.entry import CHECKPOINTS

logger = logging.getLogger(__name__)


def first_that_passes(plan: Plan, settings: Settings, cache: Cache) -> BuiltCheckpoint:
    """The checkpoint of the plan, else of its first fallback that passes the gate."""
    cache_shape(plan.config, cache.local)
    failures: list[BuiltCheckpoint] = []
    attempts, reason, started = (plan, *plan.fallbacks), None, time.monotonic()
    for number, attempt in enumerate(attempts, 1):
        seconds_left = math.inf if settings.neo_job else plan.build.timeout_seconds - (time.monotonic() - started)
        is_optional = number > 1 and attempt.candidate and attempt.candidate.is_optional
        stored = quantized([attempt], cache, only_stored=True) if is_optional else []
        if is_optional and not stored and (why := _why_skip(attempt, attempts[number:], seconds_left, cache)):
            logger.info("option.quantize=auto does not try %s, since %s.", attempt.candidate, why)
            continue
        if reason:
            logger.warning("%s, so option.quantize=auto tries %s", reason, attempt.candidate)
            for warning in attempt.warnings:
                if warning not in plan.warnings:
                    logger.warning("%s", warning)
        try:
            checkpoint = (stored or quantized([attempt], cache))[0] if attempt.recipe else from_source(attempt, cache)
        except RuntimeRefusal as refusal:
            if not failures and all(each.candidate and each.candidate.is_optional for each in attempts[number:]):
                raise
            reason = str(refusal).rstrip(".")
            continue
        if checkpoint.passed:
            checkpoint = _most_accurate(checkpoint, failures, cache)
            _announce(checkpoint)
            return checkpoint
        failures.append(checkpoint)
        reason = _brief(checkpoint)

    best = min(failures, key=lambda failure: gate.loss(failure.report))
    others = "".join(f"{_brief(failure)}. " for failure in failures if failure is not best)
    if best.report["quality"] and best.plan.recipe:  # advise only what this runtime and GPU would take
        advice = gate.remedies(best.report, partial(is_possible, best.plan, settings), layer_names(best.plan)[0][0])
        best = replace(best, report=best.report | {"advice": advice})
    raise QualityError(f"{others}{gate.explain_failure(best.report)}. The report is {keep_report(best, cache)}")


def _why_skip(attempt: Plan, later: Sequence[Plan], seconds_left: float, cache: Cache) -> str | None:
    """A slow candidate must leave time for the next, and never stands between a start and a stored result."""
    if attempt.build.require_cached:
        return "it is not in the cache"
    if any(stored.passed for each in later for stored in quantized([each], cache, only_stored=True)):
        return "a later candidate is stored and passes"
    needed = sum(map(estimated_seconds, (attempt, *later[:1]))) + ready_parts(attempt)["loading"]
    if needed > seconds_left:
        return f"that needs roughly {needed:,.0f} s, and option.model_loading_timeout leaves {seconds_left:,.0f}"
    return None


def _most_accurate(passed: BuiltCheckpoint, failures: Sequence[BuiltCheckpoint], cache: Cache) -> BuiltCheckpoint:
    """Prefers a rejected candidate that loses less than one that passed only because its limit is looser."""
    report = gate.most_accurate(passed.report, [failure.report for failure in failures], passed.plan.quality_limits)
    best = next((failure for failure in failures if failure.report is report), None)
    if not best or not best.plan.candidate:
        return passed
    limit, candidate = passed.plan.limit("max_kl"), best.plan.candidate
    reason = f"{passed.plan.candidate} passes only the looser limit of {limit:g}, and {candidate} loses less."
    logger.warning("%s", reason)
    plan = replace(best.plan, default_max_kl=limit, candidate=replace(candidate, reason=reason))
    if best.entry and best.entry.kind == CHECKPOINTS:  # an earlier start accepted it
        chosen = from_entry(plan, best.entry, cached=True)
    else:  # this stores the rejection as a checkpoint, and builds it again if only its report was kept
        chosen = quantized([plan], cache)[0]
    if made := chosen.report.get("provenance"):  # without `auto`, the method would be held to its own limit
        made = made | {"command": f"{made['command']} -o max_kl={limit:g}"}
        chosen = replace(chosen, report=chosen.report | {"provenance": made})
    return chosen if chosen.passed else passed


def _announce(checkpoint: BuiltCheckpoint) -> None:
    plan, report = checkpoint.plan, checkpoint.report
    if plan.candidate:
        within = "it meets the quality limit" if report["quality"] else "its quality is not measured"
        logger.info("option.quantize=auto chose %s, and %s: %s", plan.candidate, within, plan.candidate.reason)
    if report["quality"]:
        logger.info("Quality of %s: %s", plan.method, figures.summary(report["quality"]))
        if "max_changed_replies" in plan.quality_limits.given and figures.changed_percent(report["quality"]) is None:
            logger.warning("%s was not judged. %s", plan.spell("max_changed_replies"), report["not_measured"][0])
    elif "note" in report:
        logger.warning("%s", report["note"])


def _brief(failure: BuiltCheckpoint) -> str:
    report = failure.report
    name = failure.plan.candidate or report["method"]
    if not report["quality"]:
        return f"{name} has no measured quality"
    measured = figures.findings(report["quality"])[0]
    return f"{name} misses {' and '.join(gate.exceeded(report))} ({measured})"
