"""Measures every method on the user's text, from one calibration pass, and recommends one (`djl-neo compare`)."""

import logging
from collections.abc import Callable
from typing import Any

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Gpu, local_gpu
from djl_neo.pipeline.checkpoint import quantized
from djl_neo.planning.checks import gpus_that_run, refusal
from djl_neo.planning.methods import spell_method
from djl_neo.planning.planner import comparable_plans
from djl_neo.planning.target import serving_gpu
from djl_neo.report import Report, figures, gate
from djl_neo.report.files import FORMAT_VERSION, publish_report
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import METHODS
from djl_neo.settings.sources import Settings
from djl_neo.store.cache import open_cache

logger = logging.getLogger(__name__)

ALTERNATIVES: dict[str, Callable[[Scheme], bool]] = {
    "For FP8": lambda scheme: not scheme.is_4_bit and not scheme.weight_format.is_integer,
    "On a GPU without FP8": lambda scheme: scheme.weight_format.is_integer and not scheme.is_4_bit,
    "If memory is short": lambda scheme: scheme.is_4_bit,
    "For 4-bit arithmetic": lambda scheme: scheme.input_format is not None and scheme.input_format.bits == 4,
}


def compare(settings: Settings) -> dict[str, Any]:
    """What passes the gate stays in the cache, so building the chosen method calibrates nothing."""
    if settings.options.eval_size == 0:
        raise InputError(f"{settings.spell('eval_size')} measures nothing to compare; pass -o eval_size=8")
    plans = comparable_plans(settings)
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
        logger.warning("%s", warning)
    cache = open_cache(settings.options.build_cache_dir, settings.home)
    methods = [
        checkpoint.report | {"gpus": gpus_that_run(checkpoint.plan), "cached": checkpoint.cached}
        for checkpoint in quantized(plans, cache)
    ]
    recommended, recommendation = _recommend(plans, methods, settings)
    comparison = {
        "format_version": FORMAT_VERSION,
        "methods": methods,
        "recommended": recommended,
        "recommendation": recommendation,
    }
    return comparison | {"page": str(publish_report(comparison, cache.local, "comparison"))}


def _recommend(plans: list[Plan], methods: list[Report], settings: Settings) -> tuple[str | None, str]:
    """The most accurate method that passes and runs here, then the best for each need that it does not meet."""
    if all(report["quality"] is None for report in methods):
        return None, "There is too little text to measure on; add more, or set option.eval_dataset."
    gpu = serving_gpu(settings, local_gpu())
    where = f" and run on {gpu}" if gpu and gpu.compute_capability else ""
    runs = [report for plan, report in zip(plans, methods, strict=True) if report["gpus"] and _runs_on(plan, gpu)]
    usable = sorted((each for each in runs if each["verdict"] == gate.PASSED), key=gate.loss)
    if not usable:
        return None, f"No methods meet their quality limit{where}; serve the model unquantized, or raise the limit."

    def spelled(report: Report) -> str:
        return f"{report['method']} ({spell_method(report['method'], settings)})"

    best = gate.most_accurate(usable[0], runs, plans[0].quality_limits)
    if best is usable[0]:
        sentences = [f"Take {spelled(best)}: of the methods that meet their limit{where}, it loses least."]
    else:
        limit = usable[0]["quality_limits"]["max_kl"]
        sentences = [f"Take {spelled(best)} with option.max_kl={limit:g}: every method that passes loses more."]
    for need, meets in ALTERNATIVES.items():
        other = next((report for report in usable if meets(METHODS[report["method"]].scheme)), best)
        if other is not best:
            sentences.append(f"{need}, take {spelled(other)}.")
    return best["method"], " ".join(sentences)


def _runs_on(plan: Plan, gpu: Gpu | None) -> bool:
    capability = gpu.compute_capability if gpu else None
    check_gpu = BACKENDS[plan.runtime].check_gpu
    return not capability or not (plan.emulated_on(capability) or refusal(check_gpu, plan, capability))


def summary(comparison: dict[str, Any]) -> str:
    table = figures.table(figures.comparison_rows(comparison["methods"]))
    return f"{table}\n\n{comparison['recommendation']}\nPlots: {comparison['page']}"
