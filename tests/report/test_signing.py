"""What a report needs before someone can put their name to it."""

import json
import shlex
from datetime import date

import pytest
import torch

import djl_neo
from djl_neo.pipeline.text import sequences_for
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.settings.sources import load_settings
from tests.command_line import calibrations, contents, model, run
from tests.tiny_models import scoring_noise

__all__ = ["calibrations", "model", "run"]


def test_the_report_says_what_was_built_and_its_command_builds_the_same(run, model, calibrations, monkeypatch):
    built = run("build", model, quantize="awq", exclude_modules="layers.0.*, *.down_proj", max_seq_len=1000)
    report = built.json["report"]
    made = report["provenance"]
    assert (made["model_id"], made["versions"]["djl_neo"]) == ("model", djl_neo.__version__)
    assert abs((date.fromisoformat(made["date"]) - date.today()).days) <= 1 and str(model) not in json.dumps(report)
    assert any(
        "takes 1,000 tokens" in note and f"first {report['quality']['positions'][-1]['end']}" in note
        for note in report["notes"]
    )
    assert "Loss by position" in (built.deployment / "report.html").read_text()

    (model / "serving.properties").unlink()
    monkeypatch.chdir(model.parent)
    assert run(*shlex.split(made["command"])[1:]).checkpoint.name == built.checkpoint.name


def test_the_loss_by_position(run, model):
    built = run("build", model, quantize="awq")
    samples, models = sequences_for(make_plan(load_settings(str(model)))).held_out.samples, (model, built.checkpoint)
    original, quantized = (
        torch.cat([loaded.logits(sample.ids[None])[0, 32:64].cpu().log_softmax(-1) for sample in samples])
        for loaded in (load_model(folder, torch.float32) for folder in models)
    )
    later = built.json["report"]["quality"]["positions"][1]
    assert (later["start"], later["end"]) == (32, 64)
    kl = float((original.exp() * (original - quantized)).sum(-1).mean())
    assert later["kl"] == pytest.approx(kl, rel=0.03, abs=scoring_noise())


def test_samples_are_shown_when_asked_for_and_never_stored(run, model):
    assert "samples" not in run("build", model).json
    stored = contents(model, but=["djl_neo_cache"]), sorted(model.rglob("*"))
    samples = run("build", model, "--samples", 2).json["samples"]
    assert [sorted(sample) for sample in samples] == [["original", "prompt", "quantized"]] * 2
    assert all(sample["prompt"] and sample["original"] for sample in samples)
    assert (contents(model, but=["djl_neo_cache"]), sorted(model.rglob("*"))) == stored
