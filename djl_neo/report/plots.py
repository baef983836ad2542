"""Draws the two plots of report.html as inline SVG, with all text escaped."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

from djl_neo.report import figures

WIDTH, HEIGHT = 760, 300
LEFT, RIGHT, TOP, BOTTOM = 72, 744, 16, 252
LINE_HEIGHT = 14
LABEL_WIDTH = 130

Scale = Callable[[float], float]


def loss_by_layer(quality: Mapping[str, Any]) -> str:
    """A bar for each layer. One whose loss was not finite reaches the top."""
    layers = quality["layers"]
    ticks = _ticks(max((row["loss"] or 0 for row in layers), default=0))
    y = _scale(0, ticks[-1], BOTTOM, TOP)
    slot = (RIGHT - LEFT) / max(len(layers), 1)
    width = min(slot * 0.8, 48)
    parts = [_grid(ticks, y)]
    for index, row in enumerate(layers):
        top = TOP if row["loss"] is None else y(max(row["loss"], 0))
        middle = LEFT + slot * (index + 0.5)
        style = "bad" if row["layer"] in quality["worst_layers"] else "mark"
        parts.append(
            f'<rect class="{style}" x="{middle - width / 2:.1f}" y="{top:.1f}" width="{width:.1f}" '
            f'height="{BOTTOM - top:.1f}"><title>layer {escape(str(row["layer"]))}: {figures.number(row["loss"])}'
            "</title></rect>"
        )
        if index % math.ceil(len(layers) / 20) == 0:
            parts.append(_text(middle, BOTTOM + 16, row["layer"], "middle"))
    return _svg(parts, "layer", "loss")


def quality_against_size(methods: Sequence[Mapping[str, Any]]) -> str:
    """A point for each method. KL spans powers of ten, so its axis is logarithmic."""
    points = [
        (math.log10(max(kl, 1e-9)), report["size_bytes"] / 1e6, report)
        for report in methods
        if report["quality"] and (kl := figures.judged(report["quality"])[1].get("kl")) is not None
    ]
    if not points:
        return ""
    points.sort(key=lambda point: -point[0])
    powers = range(math.floor(points[-1][0]), math.floor(points[0][0]) + 2)
    ticks = _ticks(max(megabytes for _, megabytes, _ in points))
    x, y = _scale(0, ticks[-1], LEFT, RIGHT - LABEL_WIDTH), _scale(powers[0], powers[-1], BOTTOM, TOP)
    parts = [_grid([10.0**power for power in powers], lambda value: y(math.log10(value)))]
    parts += [_text(x(tick), BOTTOM + 16, f"{tick:,g}", "middle") for tick in ticks]
    labels: list[tuple[float, float]] = []
    for power, megabytes, report in points:
        left, top = x(megabytes), y(power)
        # Methods of the same bit width land close together, so their labels are stacked.
        baseline = max([top + 4] + [above + LINE_HEIGHT for start, above in labels if abs(start - left) < LABEL_WIDTH])
        labels.append((left, baseline))
        style = "bad" if report["verdict"] == "failed" else "mark"
        parts += [
            f'<line x1="{left:.1f}" y1="{top:.1f}" x2="{left + 18:.1f}" y2="{baseline - 4:.1f}"/>',
            f'<circle class="{style}" cx="{left:.1f}" cy="{top:.1f}" r="5"/>',
            _text(left + 21, baseline, report["method"], "start"),
        ]
    return _svg(parts, "size (MB)", "KL (nats per token)")


def _ticks(largest: float) -> list[float]:
    """Round values from zero to `largest` or just beyond."""
    if largest <= 0:
        return [0, 1]
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if largest / (unit * factor) <= 5)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _grid(ticks: Sequence[float], y: Scale) -> str:
    return "".join(
        f'<line x1="{LEFT}" y1="{y(tick):.1f}" x2="{RIGHT}" y2="{y(tick):.1f}"/>'
        + _text(LEFT - 8, y(tick) + 4, f"{tick:g}", "end")
        for tick in ticks
    )


def _text(x: float, y: float, content: Any, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(str(content))}</text>'


def _svg(parts: Sequence[str], across: str, up: str) -> str:
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{up} by {across}">{"".join(parts)}'
        f"{_text((LEFT + RIGHT) / 2, HEIGHT - 8, across, 'middle')}"
        f'<g transform="rotate(-90)">{_text(-(TOP + BOTTOM) / 2, 12, up, "middle")}</g></svg>'
    )
