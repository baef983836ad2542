"""`compare`: every method on the user's text, from one calibration pass, and which of them to take."""

import logging
from typing import Any

from djl_neo.report import figures, gate
from djl_neo.report.files import FORMAT_VERSION, REPORT_HTML, REPORT_JSON, Report, write_report
from djl_neo.settings.plan import comparable_plans, gpus_that_run
from djl_neo.settings.sources import Settings
from djl_neo.steps.checkpoint import quantized
from djl_neo.store.cache import open_cache

logger = logging.getLogger(__name__)

# The options that ask for each method.
OPTIONS = {
    "fp8": "option.quantize=fp8",
    "fp8_dynamic": "option.quantize=fp8 and option.fp8_scheme=FP8_DYNAMIC",
    "smoothquant_fp8": "option.quantize=smoothquant and option.dtype=fp8",
    "smoothquant_int8": "option.quantize=smoothquant",
    "awq_w4a16": "option.quantize=awq",
    "awq_w4a8": "option.quantize=awq and option.dtype=fp8",
}
PREFERENCE = ("fp8", "int8", "int4")  # of weights, as for option.quantize=auto


def compare(settings: Settings) -> dict[str, Any]:
    """What passes the gate stays in the cache, so building the chosen method calibrates nothing."""
    plans = comparable_plans(settings)
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
        logger.warning("%s", warning)
    cache = open_cache(settings.options.build_cache_dir, settings.home)
    methods = [
        checkpoint.report | {"gpus": gpus_that_run(checkpoint.plan), "cached": checkpoint.cached}
        for checkpoint in quantized(plans, cache)
    ]
    recommended, recommendation = recommend(methods)
    comparison = {
        "format_version": FORMAT_VERSION,
        "methods": methods,
        "recommended": recommended,
        "recommendation": recommendation,
    }
    folder = cache.local.folder / "comparison"
    with cache.local.locked("comparison"), cache.local.staged("comparison") as staging:
        write_report(staging, comparison)
        folder.mkdir(exist_ok=True)
        for name in (REPORT_JSON, REPORT_HTML):
            (staging / name).replace(folder / name)
    return comparison | {"page": str(folder / REPORT_HTML)}


def recommend(methods: list[Report]) -> tuple[str | None, str]:
    passing = [report for report in methods if report["verdict"] == gate.PASSED]
    if not passing:
        return None, "No method meets its quality limit; serve the model unquantized, or raise the limit."
    best = min(passing, key=lambda report: (PREFERENCE.index(report["settings"]["weights"]), report["quality"]["kl"]))
    weights = best["settings"]["weights"].upper()
    sentences = [
        f"Take {best['method']} ({OPTIONS[best['method']]}): of the {weights} methods that meet the limit, it loses least."
    ]
    return best["method"], " ".join(sentences)


def summary(comparison: dict[str, Any]) -> str:
    table = figures.table(figures.comparison_rows(comparison["methods"]))
    return f"{table}\n\n{comparison['recommendation']}\nPlots: {comparison['page']}"
