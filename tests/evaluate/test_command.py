"""`djl-neo evaluate`."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import torch

from tests.standins.endpoint import serving
from tests.tiny_models import edit_weights, make_model
from tests.tuned_model import true_figures, write_chats


@pytest.fixture
def evaluate(run, tuned, held_out):
    def evaluate(candidate, *more, **options):
        return run("evaluate", candidate, "--original", tuned, *more, eval_dataset="held-out.jsonl", **options)

    return evaluate


def with_noise(original, folder, name, size):
    def add(tensors):
        noise = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
        tensors[name] += size * tensors[name].std() * noise

    edit_weights(shutil.copytree(original, folder), add)
    return folder


def test_a_checkpoint_gets_the_figures_that_its_build_gave(run, tuned, evaluate):
    built = run("build", tuned, quantize="awq", eval_dataset="held-out.jsonl")
    report = evaluate(built.checkpoint).json
    assert (report["verdict"], report["method"], report["quality_limits"]["max_kl"]) == ("passed", "awq_w4a16", 0.3)
    assert report["quality"]["assistant"] == pytest.approx(built.json["report"]["quality"]["assistant"], rel=1e-3)
    assert "Passed" in Path(report["page"]).read_text()
    assert evaluate(built.checkpoint, max_kl=0, status=3).json["verdict"] == "failed"


def test_a_candidate_is_scored_with_its_own_head(tuned, held_out, evaluate, tmp_path):
    candidate = with_noise(tuned, tmp_path / "candidate", "lm_head.weight", 8)
    outcome, (kl, sure, changed) = evaluate(candidate, status=3), true_figures(tuned, candidate, held_out)
    assert outcome.json["quality"]["assistant"]["kl"] == pytest.approx(float(kl.mean()), rel=0.03)
    assert outcome.json["quality"]["replies"] == pytest.approx(
        {"held_out": 60, "sure": sure, "changed": changed}, abs=2
    )
    assert "option.max_changed_replies=5" in outcome.last_line


def test_bare_prompts_get_the_originals_answers_and_runaways_are_counted(tuned, held_out, evaluate, tmp_path):
    write_chats(tuned / "held-out.jsonl", [row[:-1] for row in held_out[:24]])
    same = evaluate(tuned).json["quality"]
    assert same["replies"]["sure"] >= 20 and same["generated"] == {"replies": 24, "longer": 0, "looping": 0}

    def never_end(tensors):
        tensors["lm_head.weight"][2] = 0

    edit_weights(candidate := shutil.copytree(tuned, tmp_path / "candidate"), never_end)
    quality = evaluate(candidate, status=3).json["quality"]
    assert quality["generated"]["longer"] == 24 and quality["replies"]["changed"] == quality["replies"]["sure"]


@pytest.mark.parametrize("answered", [False, True])
def test_requests_to_the_completion_api_have_replies_too(tuned, held_out, evaluate, answered):
    rows = [
        {"inputs": f"[user] {asked['content']}</s>[assistant] ", "generated_text": reply["content"] * answered}
        for asked, reply in held_out[:24]
    ]
    (tuned / "held-out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    quality = evaluate(tuned).json["quality"]
    assert quality["replies"] == {"held_out": 24, "sure": 24, "changed": 0} and ("generated" in quality) != answered
    assert quality["assistant"]["tokens"] == sum(len(reply["content"]) + (not answered) for _, reply in held_out[:24])


def test_an_endpoint_is_judged_by_its_replies(tuned, held_out, evaluate, tmp_path):
    write_chats(tuned / "held-out.jsonl", held_out := held_out[:24])
    slight, broken = (with_noise(tuned, tmp_path / str(size), "lm_head.weight", size) for size in (0.3, 8))
    with serving(slight) as url:
        quality, (kl, sure, _) = evaluate(url).json["quality"], true_figures(tuned, slight, held_out)
    assert quality["replies"] == {"held_out": 24, "sure": sure, "changed": 0}
    assert 0.5 * kl.mean() < quality["assistant"]["kl"] < 1.1 * kl.mean()
    with serving(broken) as url:
        report = evaluate(f"{url}/v1/chat/completions", status=3).json
    assert report["quality"]["replies"]["changed"] == pytest.approx(true_figures(tuned, broken, held_out)[2], abs=1)
    assert "Failed" in Path(report["page"]).read_text()


def test_an_endpoints_key_is_sent_and_never_shown(tuned, held_out, evaluate, monkeypatch):
    write_chats(tuned / "held-out.jsonl", held_out[:2])
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET")
    with serving(tuned, key="SECRET") as url:
        refused = evaluate(url, status=2)
        assert "set DJL_NEO_API_KEY" in refused.last_line and held_out[0][0]["content"] not in refused.log
        monkeypatch.setenv("DJL_NEO_API_KEY", "SECRET")
        outcome = evaluate(url)
        assert "SECRET" not in outcome.log + json.dumps(outcome.json)
        assert "SECRET" not in evaluate(url.replace("//", "//me:SECRET@"), status=2).log


def test_what_cannot_be_evaluated_is_refused_by_name(tuned, evaluate, tmp_path):
    assert "is no folder" in evaluate(tmp_path / "missing", status=2).last_line
    assert "256 channels, and the original 128" in evaluate(make_model(tmp_path / "other"), status=2).last_line
    with serving(tuned, logprobs=False) as url:
        assert "without log-probabilities" in evaluate(url, status=2).last_line
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "cannot be reached" in evaluate(f"http://127.0.0.1:{unused.getsockname()[1]}", status=2).last_line
