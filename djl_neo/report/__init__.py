"""Judges and presents what a build measured: the quality gate, report.json and report.html."""

from typing import Any

Report = dict[str, Any]
