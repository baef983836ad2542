"""A build's verdict is about its answers."""

import itertools
import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from djl_neo.calibration.held_out import Reserve
from djl_neo.errors import InputError, RuntimeRefusal
from djl_neo.evaluate import scores
from djl_neo.evaluate.quality import Scores
from djl_neo.evaluate.scores import Scorer
from djl_neo.model.sample import ReplySpan, Sample, text_sample
from djl_neo.report import figures, gate
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.store.entry import read_entry
from tests.tuned_model import chats, true_figures, write_chats


@pytest.mark.oracle
def test_the_figures_on_the_answers_are_those_of_transformers(run, tuned, held_out):
    built = run("build", tuned, quantize="awq", eval_dataset="held-out.jsonl")
    quality, (kl, sure, changed) = built.json["report"]["quality"], true_figures(tuned, built.checkpoint, held_out)
    assert quality["replies"] == {"held_out": 60, "sure": sure, "changed": changed} and sure > 50
    assert quality["assistant"]["tokens"] == len(kl)
    assert quality["assistant"]["kl"] == pytest.approx(float(kl.mean()), rel=0.15)
    assert quality["assistant"]["kl_p99"] == pytest.approx(float(kl.quantile(0.99, interpolation="higher")), rel=0.3)
    assert f"Of {sure} held-out replies" in (built.deployment / "report.html").read_text()


@pytest.mark.oracle
def test_changed_replies_fail_a_build_whatever_its_kl(run, tuned, held_out, monkeypatch, spoil, calibrations):
    spoil(monkeypatch.setattr)
    options = {"quantize": "awq", "eval_dataset": "held-out.jsonl", "max_kl": 40}
    failed = run("build", tuned, status=3, **options)
    assert "misses the quality limit option.max_changed_replies=5:" in failed.last_line
    built = run("build", tuned, max_changed_replies=100, **options)
    _, sure, changed = true_figures(tuned, built.checkpoint, held_out)
    assert built.json["report"]["quality"]["replies"]["changed"] == pytest.approx(changed, abs=2)
    assert changed > sure / 20 and len(calibrations) == 1


@pytest.mark.parametrize(("method", "differ"), [("nvfp4", True), ("nvfp4a16", False)])
def test_requests_share_no_draw_of_the_noise_of_4_bit_activations(run, tuned, monkeypatch, method, differ):
    states, token_figures = [], scores.token_figures

    def record(samples, original, quantized, *more):
        states.append([each[:20] for each in quantized[0][1].split(list(map(len, samples)))])
        return token_figures(samples, original, quantized, *more)

    monkeypatch.setattr(scores, "token_figures", record)
    write_chats(tuned / "calibration.jsonl", chats(12, seed=0, system="The same for all requests."))
    run("build", tuned, quantize=method, max_kl=40)
    first, second, *_ = states[0]
    assert ((first - second).norm() > 0.01 * first.norm()) == differ


def test_auto_goes_on_when_the_runtime_refuses_a_candidate(run, tuned, monkeypatch, calibrations):
    def stand_in_preflight(plan, _):
        if plan.method == "fp8":
            raise RuntimeRefusal("No kernel.")

    monkeypatch.setitem(BACKENDS, "embedded", replace(BACKENDS["embedded"], preflight=stand_in_preflight))
    assert "No kernel, so option.quantize=auto tries fp8_dynamic" in run("build", tuned, quantize="auto").log
    assert "No kernel" in run("build", tuned, quantize="fp8", status=2).last_line and calibrations == [["fp8_dynamic"]]


def test_a_third_of_few_requests_is_held_out_and_shown_whole(run, tuned):
    built = run("build", tuned, "--samples", 3, quantize="fp8")
    assert built.json["report"]["quality"]["replies"]["held_out"] == 40
    for sample in built.json["samples"]:
        assert sample["prompt"].startswith("<s>[user] ") and sample["prompt"].endswith("</s>[assistant] ")
        assert sample["original"] == sample["quantized"] in ("red", "green", "blue", "black")


def test_the_limit_is_for_the_answers_and_not_for_the_prompts(run, tuned):
    quality = run("build", tuned, quantize="awq").json["report"]["quality"]
    answers, every = quality["assistant"]["kl"], quality["kl"]
    assert 2 * answers < every
    run("build", tuned, quantize="awq", max_kl=1.5 * answers)
    run("build", tuned, quantize="awq", max_kl=answers / 1.5, status=3)


def test_more_is_scored_until_the_margin_is_a_fifth_of_the_figure(run, tuned, monkeypatch):
    write_chats(tuned / "calibration.jsonl", chats(4000, seed=0))
    options = {"quantize": "awq", "calib_size": 8, "calib_max_seq_length": 64}
    monkeypatch.setattr("djl_neo.evaluate.scores._MARGIN", 0.03)  # this task's requests are too alike for a fifth
    tight = run("build", tuned, **options).json["report"]["quality"]
    quick = run("build", tuned, eval_size=7, **options).json["report"]["quality"]
    assert quick["sequences"] == 56 and quick["assistant"]["kl_margin"] > 0.03 * quick["assistant"]["kl"]
    assert tight["sequences"] > 64 and tight["assistant"]["kl_margin"] < quick["assistant"]["kl_margin"]


def test_requests_are_scored_up_to_the_served_context_and_again_when_it_grows(run, tuned, calibrations):
    write_chats(tuned / "calibration.jsonl", chats(30, seed=0, system="x" * 100))
    options = {"quantize": "fp8", "calib_max_seq_length": 48, "max_kl": 9}
    short = run("build", tuned, max_seq_len=64, **options).json["report"]
    assert short["quality"]["cut_at"] == 64 and "assistant" not in short["quality"]
    assert any("served context of 64" in line for line in short["not_measured"])
    whole = run("build", tuned, max_seq_len=256, **options).json["report"]["quality"]
    assert whole["replies"]["held_out"] == 15 and whole["positions"][-1]["end"] > 128 and len(calibrations) == 1


def test_an_fp8_cache_that_was_scored_with_exact_queries_is_scored_again(run, tiny_model, monkeypatch, calibrations):
    options = {"quantize": "fp8", "kv_cache_quant_algo": "fp8", "max_kl": 9}
    with monkeypatch.context() as earlier:
        earlier.setattr("djl_neo.formats.scheme.Scheme.rounds_queries", False)
        old = run("build", tiny_model, **options).json["report"]["quality"]
    assert run("build", tiny_model, **options).json["report"]["quality"]["kl"] > old["kl"]
    assert "Scoring the stored" not in run("build", tiny_model, **options).log and len(calibrations) == 1


def test_weights_from_an_earlier_release_are_judged_again_without_calibrating(
    run, tuned, monkeypatch, spoil, calibrations
):
    with monkeypatch.context() as earlier:  # which scored no replies, and passed this
        spoil(earlier.setattr)
        earlier.setattr("djl_neo.store.cache.__version__", "0.1.0")
        earlier.setattr("djl_neo.calibration.sequences.distinct_requests", lambda *_: [])
        earlier.setattr("djl_neo.evaluate.quality.SCORING_VERSION", 1)
        old = run("build", tuned, quantize="awq", max_kl=40)
    assert "as 0.1.0 scored it" in figures.summary(old.json["report"]["quality"])
    assert read_entry(old.checkpoint).release == "0.1.0"

    with monkeypatch.context() as unreadable:
        unreadable.setattr(Scorer, "score", Mock(side_effect=InputError("Too new")))
        kept = run("build", tuned, quantize="awq", max_kl=40)
    assert kept.json["report"]["quality"] == old.json["report"]["quality"] and "Too new" in kept.log

    assert "Scoring the stored" in run("build", tuned, quantize="awq", max_kl=40, status=3).log
    assert "Scoring the stored" not in run("build", tuned, quantize="awq", max_kl=40, status=3).log
    report = run("build", tuned, quantize="awq", max_kl=40, max_changed_replies=100).json["report"]
    assert report["quality"]["replies"]["sure"] >= 20 and "that calibration saw" in figures.summary(report["quality"])
    assert len(calibrations) == 1


@pytest.mark.parametrize(
    ("held_out", "unseen", "seen", "expected"),
    [((60, 1), (0, 0), (120, 60), (60, 1)), ((60, 3), (0, 0), (120, 9), (180, 12)),
     ((60, 3), (0, 0), (120, 0), (60, 3)),
     ((60, 4), (200, 0), (120, 60), (260, 4))],
    ids=["clear", "seen ones fail it", "seen ones never help", "unseen ones do"],
)  # fmt: skip
def test_a_close_count_of_changed_replies_takes_more_requests(held_out, unseen, seen, expected):
    numbers, has_changed = itertools.count(), {}

    def requests(count, changed):
        made = [Sample(text_sample([next(numbers), 0]).inputs, (ReplySpan(range(1, 2)),)) for _ in range(count)]
        has_changed.update({int(sample.ids[0]): place < changed for place, sample in enumerate(made)})
        return made

    class StandInScorer(Scorer):
        def __init__(self):
            pass

        def score(self, samples):
            per_token = torch.zeros(4, 2 * len(samples), dtype=torch.float64)
            per_token[1, ::2] = torch.tensor([not has_changed[int(sample.ids[0])] for sample in samples])
            return [Scores(samples, per_token)]

    scorer = StandInScorer()
    (quality,) = scorer.conclude(scorer.score(requests(*held_out)), Reserve(requests(*unseen), requests(*seen)))
    assert (quality["replies"]["sure"], quality["replies"]["changed"]) == expected


@pytest.mark.parametrize(
    ("figures_", "verdict"),
    [
        ({"replies": {"held_out": 99, "sure": 20, "changed": 1}}, "passed"),
        ({"replies": {"held_out": 99, "sure": 20, "changed": 2}}, "failed"),
        ({"replies": {"held_out": 99, "sure": 19, "changed": 19}}, "passed"),
        ({"kl": 5, "assistant": {"kl": 0.01}}, "passed"),
        ({"assistant": {"kl": 0.01}, "plain_text": {"kl": 0.2}}, "failed"),
        ({"assistant": {"kl": None}}, "failed"),
        ({"assistant": {"kl": 0.2}, "scoring_version": 1}, "passed"),
    ],
)
def test_what_the_default_limits_judge(figures_, verdict):
    report = {"method": "fp8", "quality": {"kl": 0.01, "scoring_version": 2} | figures_}
    assert gate.judge(report, gate.QualityLimits({}), gate.default_limits(8, 1e9))["verdict"] == verdict


@pytest.mark.parametrize(("layers", "method", "limit"), [(2, "fp8", 0.1), (32, "fp8", 0.05), (32, "awq", 0.15)])
def test_large_models_have_tighter_default_limits(run, tmp_path, layers, method, limit):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes | {"num_hidden_layers": layers}))
    plan = run("check", tmp_path, quantize=method, target_gpu="H100").json
    assert (plan["max_kl"], plan["max_changed_replies"]) == (limit, 5)
