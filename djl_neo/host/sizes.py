"""Formats a number of bytes as MB or GB."""

from typing import Any


def size(count: Any) -> str:
    if not isinstance(count, int | float):
        return "unknown"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
