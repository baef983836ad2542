"""`make test-gpu` itself, on a CPU: what it says without a GPU, and that its checks can pass and fail."""

import json
import sys
import time
from pathlib import Path

import pytest
import torch

from djl_neo.settings.methods import METHODS
from tests.from_ids import build_checkpoints
from tests.gpu import __main__ as runner
from tests.gpu import commands, formats, runtimes
from tests.gpu.checks import attempt
from tests.server.folders import Image
from tests.tiny_models import edit_weights, random_sequences


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*words):
        status = runner.main([*words, "--output", str(tmp_path / "report.json")])
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


def test_without_a_gpu_it_says_that_nothing_ran(run, capsys):
    status, report = run()
    assert status == 2 and report["totals"] == {"passed": 0, "failed": 0, "not run": 6}
    assert all("no CUDA device" in case["reason"] for (case,) in report["parts"].values())
    assert "Nothing ran on a GPU" in capsys.readouterr().out


def test_every_method_is_built():
    assert {recipe.method for recipe in formats.RECIPES.values()} == set(METHODS)


def test_a_format_passes_on_the_stand_in_and_fails_if_a_scale_is_stored_wrongly(run, monkeypatch):
    monkeypatch.setattr("djl_neo.quantize.gptq._STEPS", 4)  # every operator takes far longer there
    words = "--stand-in", "--only", "llama fp8_dynamic"
    status, report = run(*words)
    assert status == 0 and "stand-in" in report["parts"]["formats"][0]["device"] and not report["gpus"]

    def build_with_a_wrong_scale(model, targets, *text):
        results, scale = build_checkpoints(model, targets, *text), "model.layers.0.mlp.down_proj.weight_scale"
        if torch.cuda.is_available():
            edit_weights(targets[0][1], lambda tensors: tensors[scale].mul_(1.5))
        return results

    monkeypatch.setattr(formats, "build_checkpoints", build_with_a_wrong_scale)
    status, report = run(*words)
    assert status == 1 and "The KL is" in report["parts"]["formats"][0]["reason"]


def test_the_benchmarks_row_is_kept_and_its_time_is_bounded(tmp_path, monkeypatch):
    def bench(program, seconds=60):
        monkeypatch.setattr(commands, "BENCH", [sys.executable, "-u", "-c", program])
        return attempt(lambda: commands.bench(tmp_path, seconds))

    monkeypatch.setattr(commands, "BENCH_DISK_GB", 0)
    table = r"print('| Shape | Seconds |\n|---|--:|\n| Llama 3 8B | 41.0 |')"
    assert bench(table)["figures"] == {"Shape": "Llama 3 8B", "Seconds": "41.0"}
    assert bench("raise SystemExit('the bound is 3 GB')")["reason"] == "It exited with 1: the bound is 3 GB"
    started = time.monotonic()
    assert "stopped after 1 seconds" in bench("import time; time.sleep(60)", 1)["reason"]
    assert time.monotonic() - started < 30
    monkeypatch.setattr(commands, "BENCH_DISK_GB", 10**9)
    assert bench(table)["status"] == "not run"


def test_a_runtime_is_judged_by_its_checkpoint(tmp_path, monkeypatch):
    image = Image(tmp_path / "image", "trtllm", "1.3.0")
    monkeypatch.syspath_prepend(image.folder)
    for name, value in image.environment.items():
        monkeypatch.setenv(name, value)
    cases = runtimes.cases("trtllm_pytorch", tmp_path, [])
    assert "no kernel for INT8" in attempt(cases["llama int8"])["reason"]
    assert attempt(cases["llama fp8"])["status"] == "passed"

    def answer_at_random(command, seconds):
        Path(command[-1]).write_text(json.dumps(random_sequences(runtimes.PROMPTS, runtimes.NEW_TOKENS).tolist()))

    monkeypatch.setattr(runtimes, "output_of", answer_at_random)
    result = attempt(cases["llama fp8"])
    assert result["status"] == "failed" and result["regret"] == pytest.approx(1, abs=0.2)
