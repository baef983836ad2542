"""Holding checkpoints to the quality limit, and `option.quantize=auto`, which takes the first that meets it."""

import logging

from djl_neo.errors import QualityError
from djl_neo.pipeline.checkpoint import BuiltCheckpoint, from_source, keep_report, quantized
from djl_neo.planning.outlines import keep_outline
from djl_neo.report import figures, gate
from djl_neo.runtimes.plan import Plan
from djl_neo.store.cache import Cache

logger = logging.getLogger(__name__)


def first_that_passes(plan: Plan, cache: Cache) -> BuiltCheckpoint:
    """The checkpoint of the plan, else of its first fallback that passes the gate."""
    keep_outline(plan.config, cache.local)
    failures: list[BuiltCheckpoint] = []
    for candidate in (plan, *plan.fallbacks):
        if failures:
            logger.warning("%s, so option.quantize=auto tries %s", _brief(failures[-1]), candidate.method)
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
    explanation = gate.explain_failure(best.report)
    raise QualityError(f"{others}{explanation}. The report is {keep_report(best, cache)}")


def _announce(checkpoint: BuiltCheckpoint) -> None:
    plan, report = checkpoint.plan, checkpoint.report
    if plan.settings.options.quantize == "auto" and plan.recipe:
        within = "it meets the quality limit" if report["quality"] else "its quality is not measured"
        logger.info("option.quantize=auto chose %s, and %s: %s", plan.method, within, plan.reason)
    if report["quality"]:
        logger.info("Quality of %s: %s", plan.method, figures.summary(report["quality"]))
    elif "note" in report:
        logger.warning("%s", report["note"])


def _loss(failure: BuiltCheckpoint) -> float:
    kl = (failure.report["quality"] or {}).get("kl")
    return float("inf") if kl is None else kl


def _brief(failure: BuiltCheckpoint) -> str:
    report = failure.report
    if not report["quality"]:
        return f"{report['method']} has no measured quality"
    quality = report["quality"]
    measured = f"KL {figures.kl(quality)}, perplexity {figures.perplexity_increase(quality)}"
    return f"{report['method']} misses {' and '.join(gate.exceeded(report))} ({measured})"
