"""The Neo job as a real process, wherever a warm cache lets that process go without importing torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import djl_neo
from djl_neo import cli, pipeline
from djl_neo.settings.properties import read_properties
from djl_neo.settings.sources import load_settings
from djl_neo.store.files import list_files
from tests.standins import trtllm_build, trtllm_quantizer

ROOT = Path(__file__).parents[1]
QUICK = "option.calib_size=4\noption.calib_max_seq_length=64\noption.eval_size=0\n"
DEGREE = "option.tensor_parallel_degree"


@pytest.fixture(scope="module")
def warm_cache(_tiny_model_original, tmp_path_factory):
    cache = tmp_path_factory.mktemp("neo-cache")
    quick = dict(line.split("=") for line in QUICK.split())
    pipeline.build(load_settings(_tiny_model_original, {**quick, "quantize": "awq", "build_cache_dir": cache}))
    return cache


@pytest.fixture
def job(tiny_model, tmp_path, warm_cache, monkeypatch):
    """A job on a host with two GPUs, as far as a stand-in for nvidia-smi says."""
    job = SimpleNamespace(input=tiny_model, output=tmp_path / "compiled", errors=tmp_path / "errors/errors.json")
    job.configure = lambda lines: (tiny_model / "serving.properties").write_text(QUICK + lines)
    job.configure("option.runtime=vllm\n")
    tool = tmp_path / "bin/nvidia-smi"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\nfor i in 0 1; do echo $i, GPU-$i, NVIDIA L40S, 8.9, 46068; done\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TENSOR_PARALLEL_DEGREE", "max")
    monkeypatch.setenv("SM_NEO_INPUT_MODEL_DIR", str(job.input))
    monkeypatch.setenv("SM_NEO_COMPILED_MODEL_DIR", str(job.output))
    monkeypatch.setenv("SM_NEO_COMPILATION_ERROR_FILE", str(job.errors))
    monkeypatch.setenv("SM_NEO_CACHE_DIR", str(warm_cache))
    return job


def run_job(**variables):
    command = [sys.executable, "-m", "djl_neo", "neo"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)


def error_of(job):
    return json.loads(job.errors.read_text(encoding="utf-8"))["error"]


def stand_in_for_pydantic(tmp_path, source):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/pydantic.py").write_text(source)
    return os.pathsep.join([str(tmp_path / "broken"), str(ROOT)])


@pytest.mark.parametrize(
    ("in_file", "in_environment", "expected"), [("2", "", "2"), ("", "2", "2"), ("2", "1", "1"), ("", "", None)]
)
def test_the_degree_is_the_users_and_never_the_jobs(job, in_file, in_environment, expected):
    job.configure("option.runtime=vllm\n" + (f"{DEGREE}={in_file}\n" if in_file else ""))
    before = list_files(job.input)
    result = run_job(OPTION_TENSOR_PARALLEL_DEGREE=in_environment)
    assert result.returncode == 0, result.stderr

    properties = read_properties(job.output / "serving.properties")
    assert (properties.get(DEGREE), properties["option.quantize"]) == (expected, "compressed-tensors")
    report = json.loads((job.output / "report.json").read_text())
    assert (report["method"], report["valid_tensor_parallel_degrees"]) == ("awq_w4a16", [1, 2])
    assert not job.errors.exists()
    assert list_files(job.input) == before


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OPTION_TENSOR_PARALLEL_DEGREE": "3"}, "valid degrees: 1, 2"),
        ({"OPTION_QUANTIZE": "gguf"}, "OPTION_QUANTIZE"),
        ({"OPTION_LOAD_FORMAT": "sagemaker_fast_model_loader"}, "sharding job"),
        ({"SM_NEO_COMPILED_MODEL_DIR": ""}, "SM_NEO_COMPILED_MODEL_DIR is not set"),
        ({"SM_NEO_INPUT_MODEL_DIR": "no/é"}, "no/é is not a folder"),
    ],
)
def test_a_wrong_request_reaches_the_error_file_before_any_calibration(job, tmp_path, variables, cause):
    result = run_job(SM_NEO_CACHE_DIR=str(tmp_path / "cold"), **variables)
    assert result.returncode == 2
    assert cause in error_of(job)
    assert result.stderr.splitlines()[-1].endswith(error_of(job))
    assert not job.output.exists()
    assert not (tmp_path / "cold").exists()


def test_a_failed_import_reaches_the_error_file(job, tmp_path):
    assert run_job(PYTHONPATH=stand_in_for_pydantic(tmp_path, "import its_missing_core")).returncode == 1
    assert "its_missing_core" in error_of(job)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "was killed"), (signal.SIGTERM, "was interrupted")])
def test_a_job_that_dies_leaves_an_error_file(job, tmp_path, number, cause):
    source = f"import signal; signal.raise_signal({int(number)})"
    assert run_job(PYTHONPATH=stand_in_for_pydantic(tmp_path, source)).returncode != 0
    assert cause in error_of(job)


def test_an_output_with_other_files_is_refused_by_its_variable(job, monkeypatch):
    monkeypatch.setenv("SM_NEO_COMPILED_MODEL_DIR", str(job.input))
    assert cli.main(["neo"]) == 2
    assert error_of(job).startswith(f"SM_NEO_COMPILED_MODEL_DIR={job.input} holds")


def test_without_a_build_cache_the_input_stays_as_it_was(job, monkeypatch, tmp_path):
    job.configure("option.runtime=embedded\noption.quantize=fp8\n")
    monkeypatch.delenv("SM_NEO_CACHE_DIR")
    monkeypatch.setenv("SM_NEO_HF_CACHE_DIR", str(tmp_path / "datasets"))
    monkeypatch.setenv("HF_DATASETS_CACHE", "elsewhere")
    monkeypatch.setenv("SM_NEO_COMPILATION_ERROR_FILE", str(job.output / "errors.json"))
    before = list_files(job.input)
    assert cli.main(["neo"]) == 0
    assert os.environ["HF_DATASETS_CACHE"] == str(tmp_path / "datasets")
    assert list_files(job.input) == before
    assert cli.main(["generate", str(job.output), "--prompt", "the", "-o", "require_cached=true"]) == 0


def test_an_engine_ships_as_a_cache_entry_and_another_endpoint_builds_its_own(job, monkeypatch, tmp_path):
    builder = trtllm_build.activate(monkeypatch, tmp_path / "trtllm")
    job.configure(f"option.runtime=trtllm\n{DEGREE}=2\noption.build_cache_dir=/mnt/cache\n")
    # Another timeout first, so that the cache holds the engine under other properties than this job's.
    for timeout in ("600", "900"):
        monkeypatch.setenv("OPTION_MODEL_LOADING_TIMEOUT", timeout)
        assert cli.main(["neo"]) == 0
    shutil.rmtree(job.input)
    mounted = job.output.rename(tmp_path / "mounted")
    assert (mounted / "djl_neo/handler.py").is_file()
    assert len(list(mounted.glob("djl_neo_cache/deployments/*/rank*.engine"))) == 2
    assert len(trtllm_build.calls(builder)) == 1

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (mounted / "djl_neo_cache").chmod(0o555)
    try:
        same = pipeline.build(load_settings(mounted, {"require_cached": "true"}))
        other = pipeline.build(load_settings(mounted, {"require_cached": "true", "tensor_parallel_degree": "1"}))
    finally:
        (mounted / "djl_neo_cache").chmod(0o755)
    assert same.cached == {"checkpoint": True, "deployment": True}
    assert other.cached == {"checkpoint": True, "deployment": False}
    assert len(trtllm_build.calls(builder)) == 2


def test_without_a_degree_no_engine_is_built(job, monkeypatch, tmp_path):
    builder = trtllm_build.activate(monkeypatch, tmp_path / "trtllm")
    job.configure("option.runtime=trtllm\n")
    assert cli.main(["neo"]) == 0
    properties = read_properties(job.output / "serving.properties")
    assert (properties.get(DEGREE), properties["option.backend"]) == (None, "pytorch")
    assert json.loads((job.output / "report.json").read_text())["valid_tensor_parallel_degrees"] == [1, 2]
    assert trtllm_build.calls(builder) == []


def test_nvidias_quantizer_needs_a_degree_and_ships_its_source(job, monkeypatch, tmp_path):
    trtllm_quantizer.install(trtllm_build.activate(monkeypatch, tmp_path / "trtllm"))
    job.configure("option.runtime=trtllm\noption.quantizer=tensorrt_llm\noption.trust_remote_code=true\n")
    assert cli.main(["neo"]) == 2
    assert error_of(job).endswith(f"set {DEGREE}")

    monkeypatch.setenv("OPTION_TENSOR_PARALLEL_DEGREE", "1")
    assert cli.main(["neo"]) == 0
    served = pipeline.build(load_settings(job.output, {"require_cached": "true"}))
    assert (served.report["method"], served.cached["deployment"]) == ("awq_w4a16", True)


def test_a_missing_builder_is_found_before_the_calibration(job, monkeypatch, tmp_path):
    monkeypatch.setattr("djl_neo.runtimes.trtllm.builder.BUILDER", "absent-builder")
    monkeypatch.setenv("SM_NEO_CACHE_DIR", str(tmp_path / "cold"))
    job.configure(f"option.runtime=trtllm\n{DEGREE}=1\n")
    assert cli.main(["neo"]) == 1
    assert "absent-builder is not installed" in error_of(job)
    assert not (tmp_path / "cold").exists()


def test_partition_writes_where_the_stock_command_overwrites_nothing(job, warm_cache, monkeypatch):
    job.configure(f"option.runtime=vllm\noption.build_cache_dir={warm_cache}\n{DEGREE}=1\n")
    monkeypatch.setenv("OPTION_SAVE_MP_CHECKPOINT_PATH", str(job.output))
    flags = {"model_dir": str(job.input), "save_mp_checkpoint_path": str(job.output), "tensor_parallel_degree": "2"}
    inputs = SimpleNamespace(get_properties=lambda: flags)

    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    djl_neo.partition(inputs)
    assert not job.output.exists()

    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    djl_neo.partition(inputs)
    assert os.listdir(job.output) == ["optimized_model"]
    properties = read_properties(job.output / "optimized_model/serving.properties")
    assert (properties[DEGREE], properties["option.quantize"]) == ("2", "compressed-tensors")
    assert "option.save_mp_checkpoint_path" not in properties
