"""The deployment step for TensorRT-LLM, over the stand-in for trtllm-build."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from djl_neo import pipeline
from djl_neo.errors import InputError
from djl_neo.runtimes import Layout
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.sources import load_settings
from tests.command_line import configure
from tests.standins import trtllm_build

ENGINE_ONLY = {"checkpoint": True, "deployment": False}


@pytest.fixture
def builder(model, monkeypatch, tmp_path):
    configure(model, runtime="trtllm", target_compute_capability="8.9")
    trtllm_build.activate(monkeypatch, tmp_path / "tensorrt")
    return tmp_path / "tensorrt"


def test_a_new_shape_gpu_or_version_rebuilds_the_engine_alone(run, model, builder, calibrations, monkeypatch, tmp_path):
    first = run("build", model)
    assert (first.deployment / "rank0.engine").is_file()
    for name, value in {
        "tensor_parallel_degree": 2,
        "max_rolling_batch_size": 3,
        "target_compute_capability": 9,
    }.items():
        assert run("build", model, **{name: value}).json["cached"] == ENGINE_ONLY
    assert run("build", model, model_loading_timeout=99).json["cached"]["deployment"]
    assert len(trtllm_build.calls(builder)) == 4

    trtllm_build.activate(monkeypatch, tmp_path / "newer", "1.0.0")
    upgraded = run("build", model)
    assert upgraded.json["cached"] == ENGINE_ONLY and '"0.21.0rc1" -> "1.0.0"' in upgraded.log
    assert len(calibrations) == 1

    assert run("build", first.deployment).deployment == first.deployment
    assert "an engine for 1" in run("build", first.deployment, status=2, tensor_parallel_degree=2).last_line
    assert "only a GPU" in run("generate", first.deployment, "--prompt", "a", status=2).last_line


def test_an_engine_for_another_version_says_what_it_was_built_for(run, model, builder, monkeypatch, tmp_path):
    output = run("build", model, "--output", tmp_path / "out").deployment
    assert "was built for" not in run("build", output).log
    trtllm_build.activate(monkeypatch, tmp_path / "newer", "1.0.0")
    mismatch = "was built for tensorrt_llm 0.21.0rc1, and is running on tensorrt_llm 1.0.0"
    assert mismatch in run("build", output).log
    with pytest.raises(InputError, match=mismatch):
        pipeline.build(replace(load_settings(str(output)), under_server=True))


@pytest.mark.parametrize("fault", ["fail", "half"])
def test_the_checkpoint_survives_a_failed_engine_build(run, model, builder, monkeypatch, fault):
    monkeypatch.setenv("STANDIN_BUILD", fault)
    run("build", model, status=1)
    assert not [*model.glob("djl_neo_cache/deployments/*"), *model.glob("djl_neo_cache/staging/*")]

    monkeypatch.delenv("STANDIN_BUILD")
    assert run("build", model).json["cached"] == ENGINE_ONLY


def test_no_engine_prints_the_command_that_completes_the_folder(run, model, builder, tmp_path):
    in_cache = run("build", model, "--no-engine")
    assert (Path(in_cache.json["trtllm_checkpoint"]) / "rank0.safetensors").is_file()
    assert not (model / "djl_neo_cache" / "current").exists()

    output = tmp_path / "output"
    exported = run("build", model, "--no-engine", "--output", output).json
    assert exported["cached"]["deployment"] and exported["trtllm_checkpoint"] == str(output / "trtllm_checkpoint")
    assert "--no-engine" in run("build", output, status=2).last_line
    subprocess.run(exported["build_command"], check=True)
    assert run("build", output).deployment == output
    assert run("build", model).json["cached"] == ENGINE_ONLY


def test_an_unquantized_engine_has_probes_and_keeps_no_source_weights(run, model, builder):
    deployment = run("build", model, quantize="none").deployment

    assert len(json.loads((deployment / "djl_neo_deployment.json").read_text())["probes"]) >= 24
    assert not list(deployment.rglob("*.safetensors"))


def test_a_discarded_engine_is_built_again_whatever_its_properties(run, model, builder, tmp_path):
    original = run("build", model).deployment
    variant = run("build", model, "--output", tmp_path / "mine", predict_timeout=5)
    settings = load_settings(str(model))

    pipeline.discard(variant.deployment, settings)
    assert (tmp_path / "mine" / "rank0.engine").exists() and original.exists()
    pipeline.discard(model / "djl_neo_cache" / "current", settings)
    assert not list(model.glob("djl_neo_cache/deployments/*"))
    assert run("build", model).json["cached"] == ENGINE_ONLY


def test_nvidias_quantizer_is_keyed_on_the_data_and_reported_as_unmeasured(run, model, builder, monkeypatch):
    given = []

    def stand_in(plan, checkpoint, folder, engine):
        given.append(checkpoint)
        return Layout({}, {"calibration": {"source": "x", "sha256": plan.data.digest(), "rows": 8, "tokens": 99}})

    monkeypatch.setitem(BACKENDS, "trtllm", replace(BACKENDS["trtllm"], deploy=stand_in))
    native = {"quantizer": "tensorrt_llm", "trust_remote_code": "true"}
    run("build", model, status=2, require_cached="true", **native)
    first = run("build", model, **native).json

    report = first["report"]
    assert first["cached"] == {"checkpoint": False, "deployment": False} and "calibration" not in first
    assert (report["quality"], report["calibration"]["tokens"]) == (None, 99) and "unmeasured" in report["note"]
    assert run("build", model, **native).json["cached"] == {"checkpoint": True, "deployment": True}
    with (model / "calibration.jsonl").open("a") as file:
        file.write('{"text": "one more row"}\n')
    run("build", model, **native)
    assert given == [model, model]
