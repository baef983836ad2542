"""Plots KL against time from the JSON of bench.py: `plot_bench.py FIGURES.json PLOT.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "djl_neo": ("#0b6e4f", "o"),
    "llm-compressor": ("#b8541b", "s"),
    "ModelOpt": ("#3b5ba5", "^"),
    "AutoRound": ("#7a3b9c", "D"),
}
COLUMNS = 3


def main(figures: str, plot: str) -> None:
    rows = json.loads(Path(figures).read_text())
    formats = list(dict.fromkeys(row["format"] for row in rows if row["tool"] != "djl_neo"))
    lines = -(-len(formats) // COLUMNS)
    figure = Figure(figsize=(3.4 * COLUMNS, 2.9 * lines + 0.6), layout="constrained")
    for place, number_format in enumerate(formats, 1):
        axes = figure.add_subplot(lines, COLUMNS, place)
        shown = [row for row in rows if row["format"] == number_format]
        right, lowest = 1.1 * max(row["passes"] for row in shown), min(row["kl"] for row in shown)
        for row in shown:
            colour, marker = STYLES[row["tool"]]
            point = row["passes"], row["kl"]
            axes.scatter(*point, color=colour, marker=marker, label=row["tool"], clip_on=False)
            rise = -13 if row["kl"] == lowest else 7  # so that the labels of two close points do not cross
            side = "right" if row["passes"] > 0.8 * right else "left" if row["passes"] < 0.12 * right else "center"
            axes.annotate(row["recipe"], point, (0, rise), textcoords="offset points", ha=side, size=8, color=colour)
        axes.set(title=number_format, xlim=(0, right), ylim=(0, 1.15 * max(row["kl"] for row in shown)))
        axes.spines[["top", "right"]].set_visible(False)
    legend = {points.get_label(): points for axes in figure.axes for points in axes.collections}
    figure.legend(handles=list(legend.values()), loc="outside upper center", ncols=len(legend), frameon=False)
    figure.supxlabel("Time, in forward passes over the calibration text", size=10)
    figure.supylabel("KL to the original, nats a token", size=10)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
