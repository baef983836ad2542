"""Judges a report by the quality limits. Those are no part of a cache key, so each start applies its own."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from djl_neo.evaluate import MAX_CHANGED_REPLIES
from djl_neo.formats.catalog import FORMATS
from djl_neo.report import Report, figures
from djl_neo.settings.methods import family_of
from djl_neo.settings.options import Options

PASSED, FAILED, UNMEASURED, UNQUANTIZED = "passed", "failed", "unmeasured", "unquantized"

LIMITS = ("max_kl", "max_changed_replies", "max_perplexity_increase")
# By the bits of the narrowest weights. Large models lose far less, so the same KL is a worse sign in them.
_MAX_KL, _MAX_KL_OF_LARGE, _LARGE_PARAMETERS = {8: 0.1, 4: 0.3}, {8: 0.05, 4: 0.15}, 7e9
# A layer stands out when it loses this many times what the median layer does.
OUTSTANDING = 4
# With fewer calibration tokens than this, more text is worth suggesting.
AMPLE_TOKENS = 16_384
# Rounding alone loses far less than this.
BROKEN_KL = 5.0


@dataclass(frozen=True)
class QualityLimits:
    """What the user asked of the gate."""

    given: Mapping[str, float]  # by the names of `LIMITS`
    is_measured: bool = True  # false with option.eval_size=0

    @classmethod
    def of(cls, options: Options) -> "QualityLimits":
        return cls(options.model_dump(include=set(LIMITS), exclude_none=True), options.eval_size > 0)


def default_limits(bits: int, parameters: int) -> dict[str, float]:
    max_kl = _MAX_KL_OF_LARGE if parameters >= _LARGE_PARAMETERS else _MAX_KL
    return {"max_kl": max_kl[bits], "max_changed_replies": MAX_CHANGED_REPLIES}


def judge(report: Report, limits: QualityLimits, defaults: Mapping[str, float | None] | None = None) -> Report:
    """The report with the limits that apply now, and the verdict under them. The user's own beat `defaults`."""
    report = {name: value for name, value in report.items() if name != "advice"}  # it was for another start
    report |= {"quality_limits": {name: (defaults or {}).get(name) for name in LIMITS} | dict(limits.given)}
    if report["method"] == "none":
        verdict = UNQUANTIZED
    elif report["quality"] is None:
        # Unmeasured quality fails only under a limit that the user set, and only if the check is on.
        verdict = FAILED if limits.given and limits.is_measured else UNMEASURED
    else:
        verdict = FAILED if exceeded(report) else PASSED
    unmeasured = {"not_measured": figures.not_measured(report)} if report["quality"] else {}
    return report | {"verdict": verdict} | unmeasured


def most_accurate(passed: Report, rejected: Sequence[Report], limits: QualityLimits) -> Report:
    """A default limit is looser for 4 bits than for 8, so a result may pass that loses more than a rejected one.

    Returns whichever loses least of those that meet the limits of `passed`.
    """
    fit = [report for report in rejected if judge(report, limits, passed["quality_limits"])["verdict"] == PASSED]
    return min([passed, *fit], key=loss) if passed["quality"] else passed


def loss(report: Report) -> tuple[float, float]:
    """What results are ranked by. Within its limit, a changed reply more or less is chance, and the KL tells more."""
    if not report["quality"]:
        return math.inf, math.inf
    measured, limit = _measured(report["quality"]), report["quality_limits"].get("max_changed_replies")
    changed = measured["max_changed_replies"]
    return changed if limit is not None and changed > limit else 0.0, measured["max_kl"]


def exceeded(report: Report) -> list[str]:
    measured, limits = _measured(report["quality"]), report["quality_limits"].items()
    return [f"option.{name}={limit:g}" for name, limit in limits if limit is not None and measured.get(name, 0) > limit]


def _measured(quality: Mapping[str, Any]) -> dict[str, float]:
    """The figure for each limit. One that was not finite exceeds any."""
    found = (
        figures.judged(quality)[1].get("kl"),
        figures.changed_percent(quality) or 0,
        quality.get("perplexity_increase"),
    )
    return {name: math.inf if figure is None else figure for name, figure in zip(LIMITS, found, strict=True)}


def explain_failure(report: Report, with_figures: bool = True) -> str:
    """The figures, where the loss arises, and the next thing to try."""
    method, quality = report["method"], report["quality"]
    rebuildable = not report.get("prequantized")
    if report.get("edited"):
        return (
            f"This {method} model was edited after its build ({', '.join(report['edited'])}), so it cannot be shown to "
            "meet a quality limit; make the edit in the original and build again, or remove the limit"
        )
    if quality is None:
        measurable = rebuildable and "rounding" in report["settings"]  # only our own quantizer measures
        remedy = "give it more text, or option.eval_dataset" if measurable else "let djl_neo quantize the original"
        return (
            f"The quality of this {method} model was never measured, so it cannot be shown to meet a quality "
            f"limit; {remedy}, or remove the limit"
        )
    layers = ", ".join(map(str, quality["worst_layers"]))
    measured = f": {figures.summary(quality)}" if with_figures else ""
    where = f"The layers that lose most: {layers}. " if layers else ""
    advice = (report.get("advice") or remedies(report)) if rebuildable else ["another build from the original weights"]
    return (
        f"{method} misses the quality limit {' and '.join(exceeded(report))}{measured}. "
        f"{where}Try {', or '.join(advice)}; if this loss is acceptable, raise the limit"
    )


def remedies(
    report: Report, is_possible: Callable[[Mapping[str, str]], bool] = lambda _: True, layers: str = "layers"
) -> list[str]:
    """At most two changes, the likeliest to help first.

    `is_possible` says which options the target would take, and `layers` what the model calls its list of layers.
    """
    advised = (
        " with ".join(f"option.{name}={value}" for name, value in changes.items()) + reason
        for changes, reason in _changes(report, layers)
        if is_possible(changes)
    )
    calibration = report["calibration"]
    more_text = ["more calibration text"] if calibration and calibration["tokens"] < AMPLE_TOKENS else []
    return [*islice(advised, 2), *more_text, "djl-neo compare, which measures every method"][:2]


def _changes(report: Report, layers: str) -> Iterator[tuple[dict[str, str], str]]:
    recipe = report["settings"]
    weights, activations = FORMATS.get(recipe.get("weights")), FORMATS.get(recipe.get("activations"))
    narrow, static = weights is not None and weights.bits == 4, activations is not None and not recipe.get("per_token")
    integer = weights is not None and weights.is_integer
    smoothquant, head = family_of(report["method"]) == "smoothquant", FORMATS.get(recipe.get("head_format"))
    if recipe.get("dtype") == "float16" and (report["quality"]["kl"] or BROKEN_KL) >= BROKEN_KL:
        yield {"dtype": "bf16"}, ", since float16 may have overflowed"
    layer, bits = _outstanding_layer(report), report.get("bits_per_weight") or 0
    excluded = ",".join([*recipe.get("exclude_modules", ()), f"*.{layers}.{layer}.*"])
    # A change of method must also undo the options that chose the present one.
    plain = {"dtype": "auto"} if activations and weights and activations.bits > weights.bits else {}
    # Changed replies need a far smaller loss, which only wider activations or weights give.
    changed = narrow and loss(report)[0] > 0
    candidates: list[tuple[object, dict[str, str]]] = [
        (head and head.bits == 4, {"head_format": "none"}),
        (changed and activations and not plain, {"quantize": "nvfp4a16"}),
        (changed, {"quantize": "fp8"}),
        (changed, {"quantize": "smoothquant"} | plain),
        (layer is not None, {"exclude_modules": excluded}),
        (recipe.get("rounding") == "nearest", {"rounding": "compensated"}),
        (recipe.get("kv_cache"), {"kv_cache_quant_algo": "none"}),
        (head and head.bits > 4, {"head_format": "none"}),
        (recipe.get("embedding_format"), {"embedding_format": "none"}),
        (isinstance(recipe.get("smoothing"), int | float), {"smoothquant_alpha": "auto"}),
        (smoothquant and not recipe.get("per_token"), {"smoothquant_per_token": "true"}),
        (smoothquant and recipe.get("granularity") == "tensor", {"smoothquant_per_channel": "true"}),
        (static and not narrow and not smoothquant, {"fp8_scheme": "FP8_DYNAMIC"}),
        (plain, plain | {"q_format": "int4_awq"}),
        (narrow and activations and not plain, {"quantize": "nvfp4a16"}),
        (integer and recipe.get("smoothing") is None, {"quantize": "awq" if narrow else "smoothquant"}),
        (narrow and recipe.get("rounding") == "compensated", {"rounding": "thorough"}),
        (narrow and bits, {"bits_per_weight": f"{bits + 0.75:.1f}"}),
        (narrow or (not integer and not smoothquant), {"quantize": "smoothquant"} | plain),
        (narrow, {"quantize": "fp8"}),
        (not narrow and recipe.get("rounding") == "compensated", {"rounding": "thorough"}),
    ]
    yield from ((changes, "") for applies, changes in candidates if applies)


def _outstanding_layer(report: Report) -> int | None:
    quality = report["quality"]
    if not quality["worst_layers"] or len(quality["layers"]) < 2:
        return None
    losses = {row["layer"]: float("inf") if row["loss"] is None else row["loss"] for row in quality["layers"]}
    worst = quality["worst_layers"][0]
    median = sorted(losses.values())[(len(losses) - 1) // 2]
    return worst if losses.get(worst, 0) > OUTSTANDING * median else None
