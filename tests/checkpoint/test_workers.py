"""Calibration by two gloo processes."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import NeoError
from djl_neo.quantize import sequential, workers
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.recipe import Budget
from tests.architectures import save_architecture
from tests.tiny_models import EVERY_RECIPE, RECIPES, make_model, random_sequences, thorough, without_bfloat16


@pytest.fixture
def use_two_processes(monkeypatch):
    monkeypatch.setenv("DJL_NEO_THREADS", "1")
    if torch.cuda.device_count() == 1:
        pytest.skip("with a GPU the ranks use NCCL, which needs two")
    return lambda: monkeypatch.setattr(workers, "ranks_for", partial(workers.ranks_for, size=2))


def running_workers():
    return [child for child in psutil.Process().children() if workers.__name__ in child.cmdline()]


def test_two_processes_give_the_statistics_and_quality_of_one(tiny_model, build, use_two_processes, monkeypatch):
    summaries, observe = [], sequential.observe

    def record(step, stream, *arguments, **keywords):
        sequences = len(stream.samples)
        summaries.append((sequences, observe(step, stream, *arguments, **keywords)))
        return summaries[-1][1]

    monkeypatch.setattr(sequential, "observe", record)
    recipes = RECIPES["awq_w4a16"], replace(RECIPES["fp8"], head=RECIPES["awq_w4a16"].scheme)
    options = {"sequences": random_sequences(33), "held_out": random_sequences(8, seed=1), "batch_size": 1}
    alone = build(tiny_model, *recipes, **options)
    use_two_processes()
    together = build(tiny_model, *recipes, **options)

    assert [sequences for sequences, _ in summaries] == [33, 33, 17, 17]
    for (_, one), (_, two) in zip(summaries[:2], summaries[2:], strict=True):
        assert torch.equal(one.key_maximum, two.key_maximum)
        for group, expected in one.inputs.items():
            assert torch.equal(two.inputs[group].maximum, expected.maximum)
            assert torch.equal(two.inputs[group].sample, expected.sample)
            torch.testing.assert_close(two.inputs[group].hessian_diag, expected.hessian_diag, rtol=0.01, atol=0)
    for one, two in zip(alone, together, strict=True):
        assert two["quality"]["kl"] == pytest.approx(one["quality"]["kl"], rel=0.1)
    assert not running_workers()


def test_each_process_solves_its_own_experts_to_the_result_of_one(tmp_path, build, use_two_processes, monkeypatch):
    solved, round_experts = [], LayerQuantizer.round_experts

    def record(quantizer, batch, *arguments):
        solved.extend(batch)
        return round_experts(quantizer, batch, *arguments)

    without_bfloat16(monkeypatch)  # whose sums depend on how the rows are shared out
    model = save_architecture(tmp_path / "model", "qwen3-moe", num_experts=5)  # in batches of two and three
    recipes = [EVERY_RECIPE[name] for name in ("awq_zero_point", "fp8", "fp8_block", "nvfp4")]
    options = {"sequences": random_sequences(33), "held_out": random_sequences(8, seed=1), "batch_size": 1}
    alone = build(model, *recipes, **options)
    use_two_processes()
    monkeypatch.setattr(LayerQuantizer, "round_experts", record)
    together = build(model, *recipes, **options)

    assert len(solved) == 2 * len(recipes) * len(Checkpoint(model).model.layers)
    source = Checkpoint(model)
    for one, two in zip(alone, together, strict=True):
        first, second = Checkpoint(one["folder"]), Checkpoint(two["folder"])
        assert first.weights.shapes == second.weights.shapes
        for name in source.config.shape.linears():
            expected, found = first.linear(name), second.linear(name)
            assert (expected.weight.float() == found.weight.float()).float().mean() > 0.9, name
            assert (expected.dequantize() - found.dequantize()).norm() < 0.1 * expected.dequantize().norm(), name
            torch.testing.assert_close(found.input_scale, expected.input_scale)
        assert two["quality"]["kl"] == pytest.approx(one["quality"]["kl"], rel=0.2)
        assert two.get("starved_experts") == one.get("starved_experts")


def test_two_processes_share_thorough_rounding_and_a_budget(tiny_model, build, use_two_processes):
    usual = RECIPES["awq_w4a16"]
    recipes = thorough(usual), replace(usual, budget=Budget(5, RECIPES["smoothquant_int8"].scheme))
    options = {"sequences": random_sequences(17), "held_out": random_sequences(8, seed=1)}
    alone = build(tiny_model, *recipes, **options)
    use_two_processes()
    for one, two in zip(alone, build(tiny_model, *recipes, **options), strict=True):
        assert two["quality"]["kl"] == pytest.approx(one["quality"]["kl"], rel=0.1)
        assert two["size_bytes"] == one["size_bytes"]


def test_the_build_fails_when_a_process_dies(tiny_model, build, use_two_processes):
    def kill_the_worker(*_):
        (worker,) = running_workers()
        worker.kill()

    use_two_processes()
    with pytest.raises(NeoError, match="died"):
        build(tiny_model, RECIPES["fp8"], on_layer=kill_the_worker)
    assert not running_workers()


@pytest.mark.stress  # the default suite runs it on two nodes
def test_the_command_runs_under_torchrun(tiny_model, use_two_processes, monkeypatch):
    make_model(tiny_model, "mixtral", intermediate_size=128)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    build = ["-m", "djl_neo", "build", str(tiny_model), "-o", "quantize=awq", "-o", "runtime=embedded", "--json"]
    process = subprocess.run([*torchrun, "--nproc-per-node=2", *build], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "on 2 x " in process.stderr
    assert json.loads(process.stdout)["report"]["quality"]["kl"] < 0.05
