import json
import math
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.report import gate
from djl_neo.report.files import plain, read_report, write_report
from djl_neo.report.page import render
from djl_neo.report.plots import BOTTOM, TOP, loss_by_layer
from djl_neo.settings.options import Options
from djl_neo.settings.properties import loading_timeout

MARKUP = '</td></svg><img src=x onerror="alert(1)"> & 数据'


def make_report(losses=(0.01, 0.02, 0.01), name="calibration.jsonl", options=None, settings=None, **figures):
    quality = {"kl": 0.05, "kl_margin": 0.004, "top1": 0.9, "top1_margin": 0.01, "tokens": 4096}
    quality |= {"perplexity": 10.3, "reference_perplexity": 10.0, "perplexity_increase": 3.0, **figures}
    quality["layers"] = [{"layer": layer, "loss": loss} for layer, loss in enumerate(losses)]
    quality["worst_layers"] = sorted(range(len(losses)), key=lambda layer: -losses[layer])[:2]
    report = {
        "format_version": 1,
        "method": "awq_w4a16",
        "model": {"architecture": name},
        "settings": {"weights": "int4", "rounding": "compensated", "smoothing": "search", "exclude_modules": [name]}
        | (settings or {}),
        "calibration": {"source": name, "sha256": "0" * 64, "rows": 10, "tokens": 65536},
        "evaluation": name,
        "quality": quality,
        "size_bytes": 10**8,
        "seconds": 1.0,
        "peak_memory_bytes": 10**9,
    }
    return gate.judge(plain(report), gate.QualityLimits.of(Options(**(options or {}))), {"max_kl": 0.1})


@pytest.mark.parametrize(
    ("figures", "options", "exceeded"),
    [
        ({"kl": 0.1}, {}, []),
        ({"kl": 0.11}, {}, ["option.max_kl=0.1"]),
        ({"kl": 0.11}, {"max_kl": 0.2}, []),
        ({"kl": math.nan}, {"max_kl": 100}, ["option.max_kl=100"]),
        ({}, {"max_perplexity_increase": 2.5}, ["option.max_perplexity_increase=2.5"]),
        ({"perplexity_increase": math.inf}, {"max_perplexity_increase": 5}, ["option.max_perplexity_increase=5"]),
        ({"perplexity_increase": -0.5}, {"max_perplexity_increase": 0}, []),
    ],
)
def test_the_verdict(figures, options, exceeded):
    report = make_report(options=options, **figures)
    assert (report["verdict"], gate.exceeded(report)) == ("failed" if exceeded else "passed", exceeded)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"losses": (0.01, 0.01, 0.9)}, "option.exclude_modules=calibration.jsonl,*.layers.2.*"),
        ({"settings": {"rounding": "nearest"}}, "option.rounding=compensated"),
        ({"settings": {"kv_cache": "int8"}}, "option.kv_cache_quant_algo=none"),
        ({}, "option.rounding=thorough"),
    ],
)
def test_the_next_thing_to_try_fits_the_failure(changes, advice):
    assert f"Try {advice}" in gate.explain_failure(make_report(kl=0.5, **changes))


def test_figures_that_overflowed_leave_valid_json(tmp_path):
    report = make_report(losses=(0.1, math.inf), kl=math.nan, perplexity=math.inf)
    write_report(tmp_path, report)

    assert json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail) == read_report(tmp_path)
    assert "KL not finite" in (tmp_path / "report.html").read_text()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("compared", [False, True])
def test_names_stay_text_and_the_page_loads_nothing(compared):
    report = make_report(name=MARKUP) | {"method": MARKUP, "gpus": [MARKUP]}
    page = Page(render({"methods": [report], "recommended": None, "recommendation": MARKUP} if compared else report))

    assert page.text.count(MARKUP) >= 5
    assert "svg" in page.tags and not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href", "onerror"}


@given(st.lists(st.just(0.0) | st.floats(1e-12, 1e12), min_size=1, max_size=130))
def test_bars_are_to_scale_and_inside_the_plot(losses):
    svg = loss_by_layer(make_report(losses)["quality"])
    heights = [float(height) for height in re.findall(r'height="([\d.]+)"', svg)]

    assert max(heights) <= BOTTOM - TOP
    assert heights == pytest.approx([max(heights) * loss / (max(losses) or 1) for loss in losses], abs=0.11)


def test_the_loading_timeout_is_the_servers(monkeypatch):
    for name in ("MODEL_LOADING_TIMEOUT", "SAGEMAKER_STARTUP_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    assert loading_timeout({}) == 1200
    monkeypatch.setenv("MODEL_LOADING_TIMEOUT", "240")
    assert loading_timeout({}) == 240
    assert loading_timeout({"option.model_loading_timeout": "900 "}) == 900
    monkeypatch.setenv("SAGEMAKER_STARTUP_TIMEOUT", "600")
    assert loading_timeout({"option.model_loading_timeout": "900"}) == 600
