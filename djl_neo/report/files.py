"""report.json and report.html on disk."""

import json
import math
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.report import Report
from djl_neo.report.page import render

FORMAT_VERSION = 1
REPORT_JSON, REPORT_HTML = "report.json", "report.html"
MAX_REPORT_BYTES = 16 << 20


def plain(value: Any) -> Any:
    """The value as JSON holds it. JSON has no NaN or infinity, so a figure that overflowed becomes null."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_report(folder: Path, report: Report) -> None:
    (folder / REPORT_JSON).write_text(json.dumps(report, indent=2) + "\n", encoding="ascii")
    (folder / REPORT_HTML).write_text(render(report), encoding="ascii", errors="xmlcharrefreplace")


def read_report(folder: Path) -> Report:
    """A report that we wrote, though it may have travelled with a model and been edited since."""
    path = folder / REPORT_JSON
    try:
        with open(path, "rb") as file:
            report = json.loads(file.read(MAX_REPORT_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}); restore it, or build the folder again") from error
    if not isinstance(report, dict) or report.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} is not in format {FORMAT_VERSION}; use the djl_neo that wrote it, or build it again")
    if not _is_sound(report):
        raise InputError(f"{path} is not as djl_neo wrote it; restore it, or build the folder again")
    return plain(report)


def _is_sound(report: Report) -> bool:
    """Whether everything that the gate and the page read is there, and is a number where they compute with it."""
    match report:
        case {
            "method": str(),
            "model": {},
            "settings": {},
            "calibration": None | {},
            "quality_limits": {"max_kl": max_kl, "max_perplexity_increase": max_increase},
            "quality": quality,
            "size_bytes": size,
            "seconds": seconds,
            "peak_memory_bytes": memory,
        }:
            return _are_numbers(max_kl, max_increase, size, seconds, memory) and _is_sound_quality(quality)
    return False


def _is_sound_quality(quality: Any) -> bool:
    match quality:
        case {"kl": kl, "layers": list(layers), "worst_layers": list(worst), **others}:
            rows = (isinstance(row, dict) and _are_numbers(row.get("layer", ""), row.get("loss", "")) for row in layers)
            return all(rows) and _are_numbers(kl, *worst, *others.values())
    return quality is None


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float | None) for value in values)
