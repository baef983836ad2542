"""The quality gate. Limits are no part of a cache key, so every start judges the stored figures by its own."""

from djl_neo.formats.catalog import FORMATS
from djl_neo.report import Report, figures
from djl_neo.settings.methods import family_of
from djl_neo.settings.options import Options

PASSED, FAILED, UNMEASURED, UNQUANTIZED = "passed", "failed", "unmeasured", "unquantized"

# Each limit's figure in the report.
LIMITS = {"max_kl": "kl", "max_perplexity_increase": "perplexity_increase"}
# A layer stands out when it loses this many times what the median layer does.
OUTSTANDING = 4
# With fewer calibration tokens than this, more text is worth suggesting.
AMPLE_TOKENS = 16_384
# Rounding alone loses far less than this.
BROKEN_KL = 5.0


def judge(report: Report, options: Options, default_max_kl: float | None = None) -> Report:
    """The report with the limits that apply now, and the verdict under them."""
    given = {name: limit for name in LIMITS if (limit := getattr(options, name)) is not None}
    report = report | {"quality_limits": dict.fromkeys(LIMITS) | {"max_kl": default_max_kl} | given}
    if report["method"] == "none":
        verdict = UNQUANTIZED
    elif report["quality"] is None:
        # A default limit yields where nothing was measured. The user's own does not, unless they turned the check off.
        verdict = FAILED if given and options.eval_size else UNMEASURED
    else:
        verdict = FAILED if exceeded(report) else PASSED
    return report | {"verdict": verdict}


def exceeded(report: Report) -> list[str]:
    """The limits that the figures pass. A figure that was not finite passes every limit."""
    return [
        f"option.{name}={limit:g}"
        for name, limit in report["quality_limits"].items()
        if limit is not None and ((figure := report["quality"].get(LIMITS[name])) is None or figure > limit)
    ]


def explain_failure(report: Report) -> str:
    """The figures, where the loss arises, and the next thing to try."""
    method, quality = report["method"], report["quality"]
    rebuildable = not report.get("prequantized")
    if quality is None:
        measurable = rebuildable and "rounding" in report["settings"]  # only our own quantizer measures
        remedy = "give it more text, or option.eval_dataset" if measurable else "let djl_neo quantize the original"
        return (
            f"The quality of this {method} model was never measured, so it cannot be shown to meet option.max_kl or "
            f"option.max_perplexity_increase; {remedy}, or remove the limit"
        )
    layers = ", ".join(map(str, quality["worst_layers"]))
    remedies = _remedies(report) if rebuildable else ["another build from the original weights"]
    return (
        f"{method} misses the quality limit {' and '.join(exceeded(report))}: {figures.summary(quality)}. "
        f"The layers that lose most: {layers}. Try {', or '.join(remedies)}; "
        "if this loss is acceptable, raise the limit"
    )


def _remedies(report: Report) -> list[str]:
    """At most two changes, the likeliest to help first."""
    recipe, calibration = report["settings"], report["calibration"]
    weights, activations = FORMATS.get(recipe.get("weights")), FORMATS.get(recipe.get("activations"))
    narrow, static = weights is not None and weights.bits == 4, activations is not None and not recipe.get("per_token")
    integer = weights is not None and weights.is_integer
    smoothquant = family_of(report["method"]) == "smoothquant"
    overflowed = recipe.get("dtype") == "float16" and (report["quality"]["kl"] or BROKEN_KL) >= BROKEN_KL
    candidates = [
        (overflowed, "option.dtype=bf16, since float16 may have overflowed"),
        (_outstanding_layer(report) is not None, f"option.exclude_modules=*.layers.{_outstanding_layer(report)}.*"),
        (recipe.get("rounding") == "nearest", "option.rounding=compensated"),
        (recipe.get("kv_cache"), "option.kv_cache_quant_algo=none"),
        (isinstance(recipe.get("smoothing"), int | float), "option.smoothquant_alpha=auto"),
        (smoothquant and not recipe.get("per_token"), "option.smoothquant_per_token=true"),
        (smoothquant and recipe.get("granularity") == "tensor", "option.smoothquant_per_channel=true"),
        (static and not narrow and not smoothquant, "option.fp8_scheme=FP8_DYNAMIC"),
        (narrow and activations, "awq without FP8 activations" if integer else "option.quantize=nvfp4a16"),
        (integer and recipe.get("smoothing") is None, f"option.quantize={'awq' if narrow else 'smoothquant'}"),
        (calibration and calibration["tokens"] < AMPLE_TOKENS, "more calibration text"),
        (narrow, "8-bit weights (option.quantize=fp8 or smoothquant)"),
        (True, "djl-neo compare, which measures every method"),
    ]
    return [remedy for applies, remedy in candidates if applies][:2]


def _outstanding_layer(report: Report) -> int | None:
    quality = report["quality"]
    if not quality["worst_layers"] or len(quality["layers"]) < 2:
        return None
    losses = {row["layer"]: float("inf") if row["loss"] is None else row["loss"] for row in quality["layers"]}
    worst = quality["worst_layers"][0]
    median = sorted(losses.values())[(len(losses) - 1) // 2]
    return worst if losses.get(worst, 0) > OUTSTANDING * median else None
