"""Formats a report's numbers as text, the same way in the log, in tables and on the page."""

from collections.abc import Mapping, Sequence
from typing import Any

from djl_neo.host.sizes import size

NOT_FINITE = "not finite"


def number(value: Any, spec: str = ".4g") -> str:
    return format(value, spec) if isinstance(value, int | float) else NOT_FINITE


def limit(value: float | None, unit: str = "") -> str:
    return "none" if value is None else f"{value:g}{unit}"


def _with_margin(quality: Mapping[str, Any], name: str, spec: str, margin_spec: str, unit: str = "") -> str:
    value, margin = quality.get(name), quality.get(f"{name}_margin")
    if value is None:
        return NOT_FINITE
    return f"{value:{spec}}{unit}" + ("" if margin is None else f" +/- {margin:{margin_spec}}{unit}")


def kl(quality: Mapping[str, Any]) -> str:
    return _with_margin(quality, "kl", ".4g", ".2g")


def top1(quality: Mapping[str, Any]) -> str:
    return _with_margin(quality, "top1", ".1%", ".1%")


def perplexity_increase(quality: Mapping[str, Any]) -> str:
    return _with_margin(quality, "perplexity_increase", "+.2f", ".2f", "%")


def perplexities(quality: Mapping[str, Any]) -> str:
    return f"{number(quality.get('perplexity'), '.5g')} against {number(quality.get('reference_perplexity'), '.5g')}"


def summary(quality: Mapping[str, Any]) -> str:
    return (
        f"KL {kl(quality)} nats per token, top-1 agreement {top1(quality)}, perplexity {perplexities(quality)} "
        f"({perplexity_increase(quality)}), on {number(quality.get('tokens'), ',')} held-out tokens"
    )


def position_rows(quality: Mapping[str, Any]) -> list[list[str]]:
    """The KL of each range of token positions."""
    return [[f"{each['start']} to {each['end'] - 1}", kl(each)] for each in quality["positions"]]


def comparison_rows(methods: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A header, and a row for each method."""
    rows = [["method", "KL", "top-1 agreement", "perplexity change", "size", "verdict", "runs on"]]
    for report in methods:
        quality = report["quality"]
        measured = [kl(quality), top1(quality), perplexity_increase(quality)] if quality else ["-"] * 3
        gpus = ", ".join(report["gpus"]) or "no listed GPU"
        rows.append([report["method"], *measured, size(report["size_bytes"]), report["verdict"], gpus])
    return rows


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
