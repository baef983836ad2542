import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from djl_neo.settings.properties import read_properties
from djl_neo.store import digests, local
from tests.command_line import configure, contents, flip_byte
from tests.tiny_models import save_adapter

HIT = {"checkpoint": True, "deployment": True}
MISS = {"checkpoint": False, "deployment": False}
REPORTS = ("report.json", "report.html", "entry.json")


def test_a_second_start_reuses_the_first(run, model, calibrations):
    before = contents(model)
    first, second = run("build", model), run("build", model)

    assert (first.json["cached"], second.json["cached"]) == (MISS, HIT)
    assert calibrations == [["fp8"]]
    assert second.json["report"] == first.json["report"] == json.loads((first.deployment / "report.json").read_text())
    assert (model / "djl_neo_cache" / "current").resolve() == first.deployment == second.deployment
    assert contents(model, but=["djl_neo_cache"]) == before
    assert not list((model / "djl_neo_cache" / "staging").iterdir())

    report = first.json["report"]
    assert (report["method"], report["verdict"]) == ("fp8", "passed")
    assert report["calibration"]["sha256"] == digests.hash_file(model / "calibration.jsonl")
    assert report["calibration"]["tokens"] == 8 * 48
    assert 0 < report["quality"]["kl"] < 0.1
    assert report["seconds"] > 0 and report["peak_memory_bytes"] > 0


def test_a_warm_start_imports_nothing_heavy(run, model):
    run("build", model)
    program = "import sys; from djl_neo.cli import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    for command in ("build", "check"):
        child = subprocess.run(
            [sys.executable, "-c", program, command, model, "--json"], capture_output=True, text=True, check=True
        )
        assert json.loads(child.stdout).get("cached", HIT) == HIT
        assert "error" not in json.loads(child.stdout)
        assert not {"torch", "transformers", "datasets", "boto3", "numpy"} & set(child.stderr.split())


def test_no_file_is_hashed_twice(run, model, monkeypatch):
    hashed, real = [], digests.hash_file

    def recorded(path):
        hashed.append((path.name, path.stat().st_ino))
        return real(path)

    monkeypatch.setattr(digests, "hash_file", recorded)
    monkeypatch.setattr(local, "hash_file", recorded)
    monkeypatch.setattr(digests, "_is_settled", lambda changed: True)  # the model was copied a moment ago
    run("build", model)
    assert len(hashed) == len(set(hashed))
    assert ("model.safetensors", (model / "model.safetensors").stat().st_ino) in hashed
    hashed.clear()
    run("build", model)
    assert hashed == []


def change_row(model):
    rows = (model / "calibration.jsonl").read_text().splitlines()
    rows[30] = json.dumps({"text": "a row that was not there before"})
    (model / "calibration.jsonl").write_text("\n".join(rows) + "\n")


def test_each_changed_input_is_a_miss_that_names_it(run, model):
    run("build", model)
    for change, named in [
        (lambda: flip_byte(model / "model.safetensors"), "differs in model.model.safetensors\n"),
        (lambda: change_row(model), "differs in calibration.sha256\n"),
        (lambda: configure(model, random_seed=7), "differs in windows.random_seed (1234 -> 7)\n"),
    ]:
        change()
        outcome = run("build", model)
        assert outcome.json["cached"]["checkpoint"] is False
        assert named in outcome.log


def test_the_same_inputs_give_the_same_key_and_bytes_anywhere(run, model, tmp_path):
    elsewhere = shutil.copytree(model, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    here, there = run("build", model), run("build", elsewhere)

    assert there.json["cached"] == MISS
    assert (here.checkpoint.name, here.deployment.name) == (there.checkpoint.name, there.deployment.name)
    assert contents(here.checkpoint, but=REPORTS) == contents(there.checkpoint, but=REPORTS)


def test_other_properties_cost_no_rebuild_and_leave_the_first_deployment_alone(run, model, calibrations):
    first = run("build", model)
    second = run("build", model, predict_timeout=77)

    assert second.json["cached"] == HIT
    assert read_properties(second.deployment / "serving.properties")["option.predict_timeout"] == "77"
    assert "option.predict_timeout" not in read_properties(first.deployment / "serving.properties")
    assert run("build", model, predict_timeout=77).deployment == second.deployment
    assert run("build", model, runtime="vllm").json["cached"] == {"checkpoint": True, "deployment": False}
    assert len(calibrations) == 1


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o555)


def test_a_read_only_model_builds_in_scratch_space(run, model, tmp_path):
    make_read_only(model)
    first = run("build", model)

    assert first.deployment.is_relative_to(tmp_path / "scratch")
    assert "cannot be written" in first.log
    assert not (model / "djl_neo_cache").exists()
    assert first.deployment.parents[1].stat().st_mode & 0o077 == 0
    assert run("build", model).json["cached"] == HIT


def test_a_read_only_cache_still_gives_hits(run, model):
    first = run("build", model)
    make_read_only(model)
    before = contents(model)

    second = run("build", model, require_cached="true")
    assert (second.json["cached"], second.deployment) == (HIT, first.deployment)
    assert run("build", model, predict_timeout=5).json["cached"] == HIT
    assert contents(model) == before


def test_require_cached_stops_before_calibrating(run, model, calibrations):
    run("build", model)
    refused = run("build", model, status=2, require_cached="true", calib_size=9)

    assert "option.require_cached" in refused.last_line and "calib_size (8 -> 9)" in refused.last_line
    assert len(calibrations) == 1


def test_only_the_model_reaches_the_deployment(run, model, monkeypatch):
    secret = "hf_" + "s3cr3t" * 6
    monkeypatch.setenv("HF_TOKEN", secret)
    monkeypatch.setenv("OPTION_HF_ACCESS_TOKEN", secret)
    (model / "pytorch_model.bin").write_bytes(b"old weights")
    (model / ".env").write_text(secret)
    (model / "LICENSE").write_bytes(b"Do as you like.\r\n")
    row = json.loads((model / "calibration.jsonl").read_text().splitlines()[0])["text"]

    for quantize in ("fp8", "none"):
        outcome = run("build", model, quantize=quantize)
        files = contents(outcome.deployment)
        assert not {"pytorch_model.bin", ".env", "calibration.jsonl"} & set(files)
        assert files["LICENSE"] == b"Do as you like.\r\n"
        assert files["tokenizer.json"] == (model / "tokenizer.json").read_bytes()
        for text in (*files.values(), outcome.log.encode()):
            assert secret.encode() not in text and row[:30].encode() not in text
        assert str(model).encode() not in b"".join(files.values())


def test_the_users_files_are_copied_and_never_linked(run, model):
    outcome = run("build", model, quantize="none")
    quantized = run("build", model)

    theirs = {path.stat().st_ino for path in model.iterdir()}
    for folder in (outcome.deployment, quantized.deployment):
        assert not theirs & {path.stat().st_ino for path in folder.iterdir()}
    assert (outcome.deployment / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()
    assert (outcome.checkpoint, outcome.json["report"]["verdict"]) == (model, "unquantized")
    weights = next(quantized.checkpoint.glob("*.safetensors"))
    assert os.path.samefile(weights, quantized.deployment / weights.name)


def test_weights_that_change_during_the_build_are_not_published(run, model, monkeypatch):
    from djl_neo.pipeline import quantize

    real = quantize.build_checkpoints

    def then_changed(*arguments):
        results = real(*arguments)
        flip_byte(model / "model.safetensors")
        return results

    monkeypatch.setattr(quantize, "build_checkpoints", then_changed)
    assert "changed during the build" in run("build", model, status=2).last_line
    assert not list(model.glob("djl_neo_cache/checkpoints/*"))


def test_a_recipe_without_data_does_not_depend_on_it(run, model):
    configure(model, fp8_scheme="FP8_DYNAMIC", rounding="nearest", eval_size=0)
    report = run("build", model).json["report"]
    change_row(model)

    assert (report["calibration"], report["quality"], report["verdict"]) == (None, None, "unmeasured")
    assert run("build", model).json["cached"] == HIT


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"option.quantize": "compressed-tensors", "option.dtype": "bf16", "option.tensor_parallel_degree": None}),
        ({"max_input_len": 100, "max_output_len": 28}, {"option.max_model_len": "128", "option.max_input_len": None}),
        ({"max_num_seqs": 4}, {"option.max_rolling_batch_size": "4", "option.max_num_seqs": None}),
        ({"tensor_parallel_size": 2}, {"option.tensor_parallel_degree": "2", "option.tensor_parallel_size": None}),
        ({"kv_cache_quant_algo": "fp8"}, {"option.kv_cache_dtype": "fp8", "option.kv_cache_quant_algo": None}),
        ({"quantize": "none"}, {"option.quantize": "None"}),
    ],
)
def test_vllm_gets_properties_in_its_own_words(model, options, expected):
    from djl_neo.planning.planner import make_plan
    from djl_neo.runtimes.vllm.backend import deploy
    from djl_neo.settings.sources import load_settings

    settings = load_settings(str(model), {"runtime": "vllm", **options})
    properties = {**settings.passthrough, **deploy(make_plan(settings), model, Path(), True).properties}

    assert {name: properties.get(name) for name in expected} == expected
    assert properties["option.entryPoint"] == "djl_python.lmi_vllm.vllm_async_service"


def test_a_kv_cache_that_vllms_own_option_asks_for_is_not_answered_by_a_plain_build(run, model):
    run("build", model, runtime="vllm")
    report = run("build", model, runtime="vllm", kv_cache_dtype="fp8").json["report"]
    assert report["settings"]["kv_cache"] == "fp8"


def test_an_adapter_beside_the_weights_is_in_the_key_and_travels_only_with_them(run, model, tmp_path):
    base = run("build", model)
    added = save_adapter(tmp_path / "adapter", model)
    shutil.copytree(tmp_path / "adapter", model, dirs_exist_ok=True)
    tuned, merged = run("build", model), run("build", model, quantize="none")
    run("pack", model, "--output", tmp_path / "source")
    run("pack", model, "--built", "--output", tmp_path / "built", quantize="none")

    assert tuned.json["cached"] == MISS and tuned.checkpoint != base.checkpoint
    assert run("build", model, quantize="none").json["cached"] == HIT
    assert len(list((tmp_path / "source").glob("adapter_*"))) == 2
    assert not list(tuned.deployment.glob("adapter_*"))
    original = load_file(model / "model.safetensors")
    for folder in (merged.deployment, tmp_path / "built"):
        assert not list(folder.glob("adapter_*")) and (folder / "tokenizer.json").exists()
        served = load_file(folder / "model.safetensors")
        for name, change in added.items():
            torch.testing.assert_close(served[name].float(), original[name].float() + change, atol=2e-3, rtol=1e-2)

    output = run("build", model, "--output", tmp_path / "output").deployment
    shutil.copytree(tmp_path / "adapter", output, dirs_exist_ok=True)
    assert "adapter_config.json is added" in run("build", output, status=2).last_line
