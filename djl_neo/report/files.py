"""report.json and report.html on disk."""

import json
import math
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.report.page import render

FORMAT_VERSION = 1
REPORT_JSON, REPORT_HTML = "report.json", "report.html"
MAX_REPORT_BYTES = 16 << 20

Report = dict[str, Any]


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
    match report:
        case {"method": str(), "calibration": None | {}, "quality": None}:
            return True
        case {
            "method": str(),
            "calibration": None | {},
            "quality": {"kl": _, "layers": list(layers), "worst_layers": list(), **figures} as quality,
        }:
            losses = [layer.get("loss", "") if isinstance(layer, dict) and "layer" in layer else "" for layer in layers]
            return all(isinstance(n, int | float | None) for n in (quality["kl"], *figures.values(), *losses))
    return False
