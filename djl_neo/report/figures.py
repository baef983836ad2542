"""Formats a report's numbers as text, the same way in the log, in tables and on the page."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from djl_neo.evaluate import FEWEST_SURE, SCORING_VERSION
from djl_neo.host.sizes import size

NOT_FINITE = "not finite"
_KINDS = {"assistant": "the answers", "plain_text": "the text", "images": "the requests with images"}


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


def is_current(quality: Mapping[str, Any]) -> bool:
    return (quality.get("scoring_version") or 1) >= SCORING_VERSION


def judged(quality: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The tokens whose KL the limit is for, in words, and their figures. Of the kinds measured, the worst."""
    kinds = _KINDS if is_current(quality) else {}
    found = [(words, quality[key]) for key, words in kinds.items() if quality.get(key)]
    return max(
        found,
        key=lambda each: math.inf if each[1].get("kl") is None else each[1]["kl"],
        default=("all tokens", quality),
    )


def changed_percent(quality: Mapping[str, Any]) -> float | None:
    """Of the sure replies, if they are enough to judge."""
    replies = quality.get("replies")
    return 100 * replies["changed"] / replies["sure"] if replies and replies["sure"] >= FEWEST_SURE else None


def changed(quality: Mapping[str, Any]) -> str:
    replies = quality.get("replies")
    return f"{replies['changed']:,} of {replies['sure']:,}" if replies and replies["sure"] else "-"


def findings(quality: Mapping[str, Any]) -> list[str]:
    """What was measured, in clauses: first what the limits judge."""
    found, (what, counted) = [], judged(quality)
    if (replies := quality.get("replies")) and replies["sure"]:
        seen = quality.get("seen_requests")
        found.append(
            f"of {replies['sure']:,} {'' if seen else 'held-out '}replies or tool calls that the original is sure of, "
            f"{replies['changed']:,} changed ({replies['changed'] / replies['sure']:.1%}"
            + (f", counting {seen:,} requests that calibration saw)" if seen else ")")
        )
    tail = f" (99th percentile {number(counted['kl_p99'], '.3g')})" if "kl_p99" in counted else ""
    found.append(
        f"KL {kl(counted)} nats per token{tail} on {what if is_current(quality) else 'packed text, as 0.1.0 scored it'}"
        f", top-1 agreement {top1(counted)}, over {number(counted.get('tokens'), ',')} tokens"
    )
    if (images := quality.get("images")) and images is not counted:
        same = images["tokens"] == counted.get("tokens")
        found.append(
            f"{images['requests']:,} requests had images" + ("" if same else f", and on those KL {kl(images)}")
        )
    if generated := quality.get("generated"):
        found.append(
            f"of {generated['replies']:,} generated replies, {generated['longer']:,} grew much longer and "
            f"{generated['looping']:,} fell into a loop"
        )
    return found


def summary(quality: Mapping[str, Any]) -> str:
    found = findings(quality)
    if "perplexity" in quality:
        found.append(f"perplexity {perplexities(quality)} ({perplexity_increase(quality)})")
    return "; ".join(found)


def not_measured(report: Mapping[str, Any]) -> list[str]:
    """What the figures do not show."""
    quality, found = report["quality"], []
    if not is_current(quality):
        return ["Whole requests and changed replies: release 0.1.0 scored pieces of text, packed together."]
    replies = quality.get("replies")
    if not replies:
        text = "the built-in text was scored" if report.get("evaluation") == "built-in" else "the scored data has none"
        found.append(f"Answers: {text}. Give requests with their replies to have those judged.")
    elif changed_percent(quality) is None:
        found.append(
            f"Changed replies: the original is sure of {replies['sure']:,} of the {replies['held_out']:,} held out, "
            f"and {FEWEST_SURE} are needed to judge them. The KL alone judges free prose."
        )
    if "images" in (report.get("calibration") or ()) and not quality.get("images"):
        found.append("Requests with images: none was scored. Give some to have those judged.")
    if cut := quality.get("cut"):
        found.append(f"The ends of {cut:,} requests, beyond the served context of {quality['cut_at']:,} tokens.")
    generation = "" if quality.get("generated") else ", and what an early change does to the rest of a reply"
    return [*found, f"Scores on tasks{generation}."]


def position_rows(quality: Mapping[str, Any]) -> list[list[str]]:
    """The KL of each range of token positions."""
    return [[f"{each['start']} to {each['end'] - 1}", kl(each)] for each in quality["positions"]]


def comparison_rows(methods: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A header, and a row for each method."""
    rows = [["method", "changed", "KL", "top-1 agreement", "perplexity change", "size", "verdict", "runs on"]]
    for report in methods:
        quality = report["quality"]
        counted = judged(quality)[1] if quality else {}
        measured = (
            [changed(quality), kl(counted), top1(counted), perplexity_increase(quality)] if quality else ["-"] * 4
        )
        gpus = ", ".join(report["gpus"]) or "no listed GPU"
        rows.append([report["method"], *measured, size(report["size_bytes"]), report["verdict"], gpus])
    return rows


def side_by_side(reports: Mapping[str, Mapping[str, Any] | None]) -> list[list[str]]:
    """A column for each report, under its heading."""
    names = ("", "model", "built", "method", "size", "verdict", "scored on", "KL", "top-1 agreement", "changed replies")

    def column(heading: str, report: Mapping[str, Any] | None) -> list[str]:
        cells: list[Any] = [heading, "no report"]
        if report:
            made, bytes_ = report.get("provenance") or {}, report["size_bytes"]
            cells[1:] = [made.get("model_id"), made.get("date"), report["method"], bytes_ and size(bytes_)]
            cells.append(report.get("verdict", ""))
        if report and (quality := report["quality"]):
            counted = judged(quality)[1]
            cells += [report.get("evaluation", ""), kl(counted), top1(counted), changed(quality)]
        return [str(cell or "-") for cell in cells] + ["-"] * (len(names) - len(cells))

    rows = zip(names, *(column(*each) for each in reports.items()), strict=True)
    return [list(row) for row in rows if set(row[1:]) != {"-"}]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
