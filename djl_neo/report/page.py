"""report.html: one page that needs no other file, no network and no script. Every value passes through `_tag`."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from djl_neo.report import figures, gate, plots

STYLE = """
:root { color-scheme: light dark; --mark: #3b78c4; --bad: #d1493f; --good: #2e8b57; --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
h1, p, td { overflow-wrap: break-word }
.verdict { border-left: 5px solid #999; padding: .6rem 1rem; background: #8881 }
.passed { border-color: var(--good) } .failed { border-color: var(--bad) }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid var(--rule) }
th, td:not(:last-child) { white-space: nowrap }
svg { max-width: 760px; font-size: 12px; overflow: visible } text { fill: currentColor } line { stroke: var(--rule) }
.mark { fill: var(--mark) } .bad { fill: var(--bad) }
"""
VERDICTS = {
    gate.PASSED: "Passed: the loss is within the quality limits.",
    gate.FAILED: "Failed: this build does not meet the quality limits, and is not served.",
    gate.UNMEASURED: "Not measured: nothing is known about this build's loss.",
    gate.UNQUANTIZED: "Not quantized: these are the original weights.",
}


def render(report: dict[str, Any]) -> str:
    """The page for a build's report, or for a comparison's."""
    title, body = (
        ("Methods compared", _comparison(report)) if "methods" in report else (report["method"], _build(report))
    )
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"{_tag('title', f'djl_neo: {title}')}\n<style>{STYLE}</style>\n"
        + "\n".join([_tag("h1", f"djl_neo: {title}"), *filter(None, body), "</html>\n"])
    )


def _build(report: dict[str, Any]) -> list[str]:
    verdict, quality = report["verdict"], report["quality"]
    parts = [_tag("p", " ".join([VERDICTS[verdict], str(report.get("note", ""))]).strip(), f"verdict {verdict}")]
    if verdict == gate.FAILED:
        parts.append(_tag("p", f"{gate.explain_failure(report)}."))
    if isinstance(notes := report.get("notes"), list):
        parts += [_tag("p", str(note)) for note in notes]
    if quality:
        parts += [_tag("h2", "Quality"), _quality(report), *_positions(quality), *_layers("Loss by layer", quality)]
    build = {
        "runtime": report.get("runtime"),
        "tensor parallel degrees that work": report.get("valid_tensor_parallel_degrees"),
        "size": figures.size(report["size_bytes"]),
        "time": None if report["seconds"] is None else f"{figures.number(report['seconds'], ',.1f')} s",
        "peak memory": report["peak_memory_bytes"] and figures.size(report["peak_memory_bytes"]),
        "device": report.get("device"),
    }
    return [
        *parts,
        *_budget(report),
        *_section("Settings", report["settings"]),
        *_section("Calibration", report["calibration"]),
        *_section("Model", report["model"]),
        *_section("Build", build),
        *_section("Provenance", _flat(report.get("provenance") or {})),
    ]


def _comparison(comparison: Mapping[str, Any]) -> list[str]:
    methods = comparison["methods"]
    header, *rows = figures.comparison_rows(methods)
    parts = [
        _tag("p", comparison["recommendation"], f"verdict {'passed' if comparison['recommended'] else 'failed'}"),
        _table(rows, header),
        _tag("h2", "Quality against size"),
        _tag("p", "Lower and further left is better. Red methods miss their quality limit."),
        plots.quality_against_size(methods),
        *_section("Calibration", next((report["calibration"] for report in methods if report["calibration"]), None)),
        *_section("Model", methods[0]["model"]),
    ]
    for report in methods:
        if report["quality"]:
            parts += _layers(f"Loss by layer: {report['method']}", report["quality"])
            parts.append(_tag("p", "; ".join(f"{name}: {value}" for name, value in _given(report["settings"]))))
    return parts


def _quality(report: Mapping[str, Any]) -> str:
    quality, limits = report["quality"], report["quality_limits"]

    def limit(name: str, unit: str = "") -> str:
        return "none" if limits[name] is None else f"{limits[name]:g}{unit}"

    rows = [
        ["KL from the original, nats per token", figures.kl(quality), limit("max_kl")],
        ["top-1 agreement", figures.top1(quality), ""],
        ["perplexity, quantized against original", figures.perplexities(quality), ""],
        ["perplexity change", figures.perplexity_increase(quality), limit("max_perplexity_increase", "%")],
        ["tokens", figures.number(quality.get("tokens"), ","), ""],
    ]
    if spoken := quality.get("assistant"):
        rows += [
            ["KL on the assistant's tokens alone", figures.kl(spoken), ""],
            ["top-1 agreement on them", figures.top1(spoken), ""],
            ["their number", figures.number(spoken.get("tokens"), ","), ""],
        ]
    return _table(rows, ["figure", "measured", "limit"]) + _tag("p", f"Text: {report.get('evaluation', 'held out')}.")


def _positions(quality: Mapping[str, Any]) -> list[str]:
    rows = [[f"{each['start']} to {each['end'] - 1}", figures.kl(each)] for each in quality.get("positions", ())]
    return [_tag("h2", "Loss by position"), _table(rows, ["tokens", "KL"])] if rows else []


def _budget(report: Mapping[str, Any]) -> list[str]:
    """A row for each layer, and a column for each kind of fused linears."""
    formats = {False: report["settings"].get("weights"), True: report["settings"].get("wider_format")}
    layers: dict[int, dict[str, str]] = {}
    for unit in report.get("budget", ()):
        kind = unit["first_linear"].split(f".{unit['layer']}.", 1)[-1]
        loss = unit["wider_kl" if unit["widened"] else "kl"]
        layers.setdefault(unit["layer"], {})[kind] = f"{formats[unit['widened']]}, {figures.number(loss, '.5f')}"
    kinds = list(dict.fromkeys(kind for cells in layers.values() for kind in cells))
    rows = [[str(layer), *(cells.get(kind, "") for kind in kinds)] for layer, cells in layers.items()]
    caption = "The format of each linear and those fused with it, and the KL that they were estimated to add."
    return [_tag("h2", "Where the bits went"), _tag("p", caption), _table(rows, ["layer", *kinds])] if rows else []


def _flat(provenance: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in provenance.items() if name != "versions"} | provenance.get("versions", {})


def _layers(heading: str, quality: Mapping[str, Any]) -> list[str]:
    worst = ", ".join(map(str, quality["worst_layers"]))
    return [
        _tag("h2", heading),
        _tag("p", f"The layers that lose most, in red: {worst}."),
        plots.loss_by_layer(quality),
    ]


def _section(heading: str, facts: Any) -> list[str]:
    return [_tag("h2", heading), _table(_given(facts))] if facts else []


def _given(facts: Mapping[str, Any]) -> list[list[str]]:
    return [
        [name.replace("_", " "), ", ".join(map(str, value)) if isinstance(value, list) else str(value)]
        for name, value in facts.items()
        if value is not None and value != []
    ]


def _table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)] if header else []
    lines += ["".join(_tag("td", cell.replace(" +/- ", " ± ")) for cell in row) for row in rows]
    return '<div class="table"><table>' + "".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{escape(style)}"' if style else ""
    return f"<{name}{attribute}>{escape(text)}</{name}>"
