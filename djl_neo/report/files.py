"""Writes report.json and report.html, and reads report.json back with validation."""

import json
import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from djl_neo.errors import InputError
from djl_neo.report import Report
from djl_neo.report.page import render
from djl_neo.store.entry import first_fault
from djl_neo.store.local import LocalCache

FORMAT_VERSION = 1
REPORT_JSON, REPORT_HTML = "report.json", "report.html"
MAX_REPORT_BYTES = 16 << 20


class _Limits(BaseModel):
    max_kl: float | None
    max_changed_replies: float | None = None
    max_perplexity_increase: float | None


class _Replies(BaseModel):
    held_out: int
    sure: int
    changed: int


class _LayerLoss(BaseModel):
    layer: int
    loss: float | None


class _Positions(BaseModel):
    start: int
    end: int
    kl: float | None


class _Quality(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float | None]

    kl: float | None
    layers: list[_LayerLoss]
    worst_layers: list[int]
    positions: list[_Positions] = []
    assistant: dict[str, float | None] = {}
    plain_text: dict[str, float | None] = {}
    images: dict[str, float | _Replies | None] = {}
    replies: _Replies | None = None
    scoring_version: int = 1
    seen_requests: int = 0
    cut: int = 0
    cut_at: int = 0


class _Unit(BaseModel):
    layer: int
    first_linear: str
    widened: bool
    kl: float | None
    wider_kl: float | None


class _Provenance(BaseModel):
    versions: dict[str, str | None]


class _Report(BaseModel):
    """The fields that the quality gate and the page rely on."""

    method: str
    model: dict[str, Any]
    settings: dict[str, Any]
    calibration: dict[str, Any] | None
    quality_limits: _Limits
    quality: _Quality | None
    size_bytes: float | None
    seconds: float | None
    peak_memory_bytes: float | None
    provenance: _Provenance | None = None
    notes: list[str] = []
    advice: list[str] = []
    edited: list[str] = []
    budget: list[_Unit] = []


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


def publish_report(report: Report, cache: LocalCache, name: str) -> Path:
    """Replaces the one in the cache's folder of that name, and returns its page."""
    folder = cache.folder / name
    with cache.locked(name), cache.staged(name) as staging:
        write_report(staging, report)
        folder.mkdir(exist_ok=True)
        for file in (REPORT_JSON, REPORT_HTML):
            (staging / file).replace(folder / file)
    return folder / REPORT_HTML


def read_report(folder: Path) -> Report:
    """Validates what it reads, since a report travels with a model and may have been edited."""
    path = folder / REPORT_JSON
    try:
        with open(path, "rb") as file:
            report = json.loads(file.read(MAX_REPORT_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}); restore it, or build the folder again") from error
    if not isinstance(report, dict) or report.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} is not in format {FORMAT_VERSION}; use the djl_neo that wrote it, or build it again")
    try:
        _Report.model_validate(report, strict=True)
    except ValidationError as error:
        raise InputError(f"{path} {first_fault(error)}; restore it, or build the folder again") from None
    return plain(report)
