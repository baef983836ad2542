"""`compare`: every method on the user's text, from one calibration pass, and which of them to take."""

import logging
from typing import Any

from djl_neo.errors import InputError
from djl_neo.report import figures, gate
from djl_neo.report.files import FORMAT_VERSION, REPORT_HTML, REPORT_JSON, Report, write_report
from djl_neo.settings.decisions import FIRST_GPU_WITH_FP8
from djl_neo.settings.hardware import local_gpu, serving_gpu
from djl_neo.settings.methods import spell_method
from djl_neo.settings.plan import comparable_plans, gpus_that_run
from djl_neo.settings.sources import Settings
from djl_neo.steps.checkpoint import quantized
from djl_neo.store.cache import open_cache

logger = logging.getLogger(__name__)

PREFERENCE = ("fp8", "int8", "int4")  # of weights, as for option.quantize=auto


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
    recommended, recommendation = recommend(methods, settings)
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


def recommend(methods: list[Report], settings: Settings) -> tuple[str | None, str]:
    """As option.quantize=auto would choose, but the best of its number format instead of the first."""
    if all(report["quality"] is None for report in methods):
        return None, "There is too little text to measure on; add more, or set option.eval_dataset."
    gpu = serving_gpu(settings.options, local_gpu())
    lacks_fp8 = bool(gpu and gpu.compute_capability and gpu.compute_capability < FIRST_GPU_WITH_FP8)
    passing = sorted(
        (report for report in methods if report["verdict"] == gate.PASSED and report["gpus"]),
        key=lambda report: (PREFERENCE.index(report["settings"]["weights"]), report["quality"]["kl"]),
    )
    without_fp8 = [report for report in passing if report["settings"]["activations"] != "fp8"]
    usable = without_fp8 if lacks_fp8 else passing
    where = f" and runs on {gpu}" if lacks_fp8 else ""
    if not usable:
        return None, f"No method meets its quality limit{where}; serve the model unquantized, or raise the limit."

    def spelled(report: Report) -> str:
        return f"{report['method']} ({spell_method(report['method'], settings)})"

    best = usable[0]
    weights = best["settings"]["weights"].upper()
    sentences = [f"Take {spelled(best)}: of what has {weights} weights and meets the limit{where}, it loses least."]
    if without_fp8 and without_fp8[0] is not best:
        sentences.append(f"On a GPU without FP8, take {spelled(without_fp8[0])}.")
    four_bit = [report for report in usable if report["settings"]["weights"] == "int4"]
    if four_bit and four_bit[0] is not best:
        sentences.append(f"If memory is short, take {spelled(four_bit[0])}.")
    return best["method"], " ".join(sentences)


def summary(comparison: dict[str, Any]) -> str:
    table = figures.table(figures.comparison_rows(comparison["methods"]))
    return f"{table}\n\n{comparison['recommendation']}\nPlots: {comparison['page']}"
