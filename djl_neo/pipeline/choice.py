"""Holding checkpoints to the quality limit, and `option.quantize=auto`, which takes the first that meets it."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from djl_neo.errors import QualityError
from djl_neo.pipeline.checkpoint import BuiltCheckpoint, from_source, keep_report, quantized, with_advice
from djl_neo.planning.shape_cache import cache_shape
from djl_neo.report import figures, gate
from djl_neo.runtimes.plan import Plan
from djl_neo.store.cache import Cache

logger = logging.getLogger(__name__)


def first_that_passes(plan: Plan, cache: Cache) -> BuiltCheckpoint:
    """The checkpoint of the plan, else of its first fallback that passes the gate."""
    cache_shape(plan.config, cache.local)
    failures: list[BuiltCheckpoint] = []
    ladder = plan, *plan.fallbacks
    for candidate in ladder:
        if failures:
            logger.warning("%s, so option.quantize=auto tries %s", _brief(failures[-1]), candidate.rung)
            for warning in candidate.warnings:
                if warning not in plan.warnings:
                    logger.warning("%s", warning)
        checkpoint = quantized([candidate], cache)[0] if candidate.recipe else from_source(candidate, cache)
        if checkpoint.passed:
            checkpoint = _most_faithful(checkpoint, failures, ladder, cache)
            _announce(checkpoint)
            return checkpoint
        failures.append(checkpoint)

    best = min(failures, key=_loss)
    others = "".join(f"{_brief(failure)}. " for failure in failures if failure is not best)
    best = replace(best, report=with_advice(best.report, best.plan))
    explanation = gate.explain_failure(best.report)
    raise QualityError(f"{others}{explanation}. The report is {keep_report(best, cache)}")


def _most_faithful(
    passed: BuiltCheckpoint, failures: Sequence[BuiltCheckpoint], ladder: Sequence[Plan], cache: Cache
) -> BuiltCheckpoint:
    """A rung that passes a looser limit gives way to a rejected one that loses less."""
    best = gate.most_faithful(passed.report, [failure.report for failure in failures], passed.plan.settings.options)
    if best is passed.report:
        return passed
    plan = next(rung for rung, failure in zip(ladder, failures, strict=False) if failure.report is best)
    reason = f"{passed.plan.rung} passes only the looser limit of {passed.plan.max_kl:g}, and {plan.rung} loses less."
    logger.warning("%s", reason)
    chosen = quantized([replace(plan, usual_max_kl=passed.plan.max_kl, reason=reason)], cache)[0]
    if made := chosen.report.get("provenance"):  # by itself, the method has its own limit
        made = made | {"command": f"{made['command']} -o max_kl={passed.plan.max_kl:g}"}
        chosen = replace(chosen, report=chosen.report | {"provenance": made})
    return chosen if chosen.passed else passed  # where only its report was stored, it has been built again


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
