"""Renders report.html from page.html.jinja. The page needs no other file, no network and no script."""

from pathlib import Path

from djl_neo.report import Report, figures, gate, plots

TEMPLATE = Path(__file__).with_name("page.html.jinja")


def render(report: Report) -> str:
    """The page for a build's report, or for a comparison's."""
    import jinja2  # here, because a warm start writes no report

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    return template.render(
        report=report,
        figures=figures,
        gate=gate,
        plots=plots,
        given=_given,
        budget_cells=_budget_cells,
        quality_rows=_quality_rows,
    )


def _given(facts: Report) -> list[list[str]]:
    """A [name, value] row for each fact that has a value."""
    return [
        [name.replace("_", " "), ", ".join(map(str, value)) if isinstance(value, list) else str(value)]
        for name, value in facts.items()
        if value is not None and value != []
    ]


def _quality_rows(quality: Report, limits: Report) -> list[list[str]]:
    """A [figure, measured, limit] row for each figure. A limit stands beside the figure that it judges."""
    rows, judged = [], figures.judged(quality)[1]
    if replies := quality.get("replies"):
        limit = figures.limit(limits.get("max_changed_replies"), "%")
        rows += [
            ["replies held out", f"{replies['held_out']:,}", ""],
            [
                "sure replies that changed",
                figures.changed(quality),
                "not judged" if figures.changed_percent(quality) is None else limit,
            ],
        ]
    kinds = {"the answers": quality.get("assistant"), "plain text": quality.get("plain_text")}
    kinds["requests with images"] = quality.get("images")
    if "perplexity" in quality or judged is quality:  # of an endpoint, only the answers are seen
        kinds["all tokens"] = quality
    for what, each in kinds.items():
        if each:
            rows.append(
                [
                    f"KL on {what}, nats per token",
                    figures.kl(each),
                    figures.limit(limits["max_kl"]) if each is judged else "",
                ]
            )
            rows += [["\u2003its 99th percentile", figures.number(each["kl_p99"]), ""]] if "kl_p99" in each else []
            rows += [
                ["\u2003top-1 agreement", figures.top1(each), ""],
                ["\u2003tokens", figures.number(each.get("tokens"), ","), ""],
            ]
    if "perplexity" in quality:
        rows += [
            ["perplexity, quantized against original", figures.perplexities(quality), ""],
            [
                "perplexity change",
                figures.perplexity_increase(quality),
                figures.limit(limits["max_perplexity_increase"], "%"),
            ],
        ]
    return rows


def _budget_cells(report: Report) -> tuple[list[str], list[list[str]]]:
    """The columns (one for each group of fused linears) and rows (one for each layer) of the bit budget's table."""
    layers: dict[int, dict[str, str]] = {}
    for unit in report["budget"]:
        column = unit["first_linear"].split(f".{unit['layer']}.", 1)[-1]
        setting, loss = ("wider_format", "wider_kl") if unit["widened"] else ("weights", "kl")
        cell = f"{report['settings'].get(setting)}, {figures.number(unit[loss], '.5f')}"
        layers.setdefault(unit["layer"], {})[column] = cell
    columns = list(dict.fromkeys(column for cells in layers.values() for column in cells))
    return columns, [[str(layer), *(cells.get(column, "") for column in columns)] for layer, cells in layers.items()]
