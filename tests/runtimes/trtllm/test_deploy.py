"""From a model folder to a deployment, with the stand-in for `trtllm-build`."""

import json
import logging
import subprocess
import sys
import time

import psutil
import pytest

from djl_neo import pipeline
from djl_neo.errors import InputError, NeoError
from djl_neo.host.gpus import Gpu
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.trtllm import deploy as deployer
from djl_neo.runtimes.trtllm.version import installed_version
from djl_neo.settings import build_flags
from djl_neo.settings.properties import read_properties
from djl_neo.settings.sources import load_settings
from tests.standins import trtllm_build
from tests.standins.trtllm_graph import Graph

QUICK = {"quantize": "fp8", "calib_size": 4, "calib_max_seq_length": 32, "eval_size": 0, "rounding": "nearest"}


def settings(model, **options):
    return load_settings(model, {"runtime": "trtllm", **options})


def deploy(model, folder, engine=True, **options):
    folder.mkdir()
    return deployer.deploy(make_plan(settings(model, **options)), model, folder, engine)


def flag(command, name):
    return command[command.index(f"--{name}") + 1] if f"--{name}" in command else None


def test_build_leaves_a_flat_engine_folder_for_the_stock_handler(tiny_model, builder, caplog, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    (tiny_model / "serving.properties").write_text("engine=MPI\noption.backend=pytorch\noption.predict_timeout=7\n")
    limits = {"max_input_len": 300, "max_output_len": 200, "max_rolling_batch_size": 5, "tensor_parallel_degree": 2}
    with caplog.at_level(logging.INFO):
        built = pipeline.build(settings(tiny_model, **QUICK, **limits))

    names = {path.name for path in built.deployment.iterdir()}
    assert {"config.json", "rank0.engine", "rank1.engine", "tokenizer.json", "generation_config.json"} <= names
    assert not [name for name in names if name.endswith((".safetensors", ".cache", "trtllm_checkpoint"))]
    assert read_properties(built.deployment / "serving.properties") == {
        "engine": "Python",
        "option.entryPoint": "djl_python.lmi_trtllm.trtllm_async_service",
        "option.rolling_batch": "disable",
        "option.async_mode": "true",
        "option.quantize": "none",
        "option.dtype": "auto",
        "option.tensor_parallel_degree": "2",
        "option.pipeline_parallel_degree": "1",
        "option.pipeline_parallel_size": "1",
        "option.max_rolling_batch_size": "5",
        "option.max_input_len": "300",
        "option.max_output_len": "200",
        "option.max_seq_len": "500",
        "option.max_num_tokens": "2500",
        "option.predict_timeout": "7",
    }
    assert Graph(built.deployment).config["quantization"]["quant_algo"] == "FP8"
    assert "trtllm-build: [TRT-LLM] [I] Total time of building all engines" in caplog.text
    [call] = trtllm_build.calls(builder)
    assert "OMPI_COMM_WORLD_RANK" not in call["environment"]


def test_new_shapes_rebuild_the_engine_and_never_calibrate(tiny_model, builder):
    def cached(**options):
        return pipeline.build(settings(tiny_model, **QUICK, **options)).cached

    assert cached() == {"checkpoint": False, "deployment": False}
    assert cached(num_engine_workers=2, log_level="error") == {"checkpoint": True, "deployment": True}
    assert cached(tensor_parallel_degree=2) == {"checkpoint": True, "deployment": False}
    assert len(trtllm_build.calls(builder)) == 2


def test_key_names_everything_that_an_engine_is_tied_to(stored, builder, monkeypatch):
    def key(**options):
        return json.dumps(deployer.key_inputs(make_plan(settings(stored("llama", "none"), **options))))

    options = ["pipeline_parallel_degree", "max_rolling_batch_size", "max_input_len", "max_beam_width"]
    keys = [key(), key(dtype="bf16"), key(max_seq_len=99), key(max_num_tokens=4000), key(gemm_plugin="auto")]
    keys += [key(**{name: 2}) for name in options]
    keys.append(key(target_compute_capability="8.9"))
    for gpu in (Gpu("NVIDIA L4", (8, 9), None, 1), Gpu("NVIDIA L40S", (8, 9), None, 1)):
        monkeypatch.setattr(deployer, "local_gpu", lambda gpu=gpu: gpu)
        keys.append(key())
    trtllm_build.activate(monkeypatch, builder, "0.21.0")
    keys.append(key())
    (builder / "tensorrt_cu12-10.11.0.dist-info").mkdir()
    (builder / "tensorrt_cu12-10.11.0.dist-info" / "METADATA").write_text("Name: tensorrt_cu12\nVersion: 10.11.0\n")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_no_engine_gives_a_command_that_completes_the_folder(tiny_model, builder, tmp_path):
    built = pipeline.build(settings(tiny_model, **QUICK), tmp_path / "out", engine=False).describe()
    assert not trtllm_build.calls(builder)
    assert not Graph(built["trtllm_checkpoint"]).logits([1, 5]).isnan().any()
    subprocess.run(built["build_command"], check=True, cwd=tmp_path)
    assert (tmp_path / "out" / "rank0.engine").is_file()


@pytest.mark.parametrize(("version", "parsed"), [("1.0.0", (1, 0)), ("1.1.0rc4", (1, 1))])
def test_lmi_036_keeps_our_entry_point(stored, builder, monkeypatch, tmp_path, version, parsed):
    trtllm_build.activate(monkeypatch, builder, version)
    assert installed_version() == parsed
    model = stored("gemma2", "none", sliding_window=8)
    properties = deploy(model, tmp_path / "out", max_seq_len=64, pipeline_parallel_degree=2).properties
    assert (properties["option.entryPoint"], properties["option.backend"]) == ("djl_neo", "pytorch")
    assert properties["option.pipeline_parallel_size"] == "2"
    assert properties["option.max_attention_window"] == "[8, 64]"


def test_users_flags_reach_the_builder_in_its_spelling(stored, builder, tmp_path):
    given = {"use_fused_mlp": "False", "gemm_plugin": " AUTO", "tokens_per_block": "64", "num_engine_workers": "2"}
    given |= {"fast_build": "true", "weight_streaming": "false", "foo": "1", "pass_through": "foo"}
    deploy(stored("llama", "none"), tmp_path / "out", **given)
    [call] = trtllm_build.calls(builder)
    values = [flag(call["arguments"], name) for name in ("use_fused_mlp", "gemm_plugin", "tokens_per_block", "workers")]
    assert values == ["disable", "auto", "64", "2"]
    assert {"--fast_build", "--weight_streaming", "--foo"} & set(call["arguments"]) == {"--fast_build"}


def test_builder_takes_every_flag_that_we_pass_on(stored, builder, tmp_path):
    given = dict.fromkeys((*build_flags.FEATURES, *build_flags.SWITCHES), "true") | dict.fromkeys(
        build_flags.NUMBERS, "1"
    )
    given |= {name: choices[0] for name, choices in build_flags.CHOICES.items()} | {"cluster_key": "H100-SXM"}
    given |= dict.fromkeys(build_flags.PATHS, tmp_path / "timings")
    at_odds = ("streamingllm", "pp_reduce_scatter", "multiple_profiles")  # with the model, or with other flags here
    given |= dict.fromkeys(at_odds, "false") | {"max_draft_len": "0", "kv_cache_type": "paged"}
    deploy(stored("llama", "none"), tmp_path / "out", **given)
    assert {f"--{name}" for name in given} <= set(trtllm_build.calls(builder)[0]["arguments"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gemm_plugin", "--dry_run", "must be one of auto"),
        ("tokens_per_block", "0", "whole number from 1"),
        ("use_fused_mlp", "maybe", "true or false"),
        ("output_dir", "/tmp", "djl_neo chooses"),
        ("dry_run", "true", "no engine that can serve"),
        ("paged_kv_cache", "false", "kv_cache_type"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_the_plan(stored, builder, monkeypatch, name, value, message):
    trtllm_build.activate(monkeypatch, builder, "1.1.0")
    with pytest.raises(InputError, match=f"option.{name}=.*{message}"):
        make_plan(settings(stored("llama", "none"), **{name: value}))


def test_fp8_attention_is_turned_off_where_its_output_has_no_scale(stored, builder, tmp_path):
    spared = deploy(stored("llama", "fp8", "fp8", exclude=("o_proj",)), tmp_path / "spared", engine=False)
    whole = deploy(stored("llama", "fp8", "fp8"), tmp_path / "whole", engine=False)
    for name in ("use_fp8_context_fmha", "use_paged_context_fmha"):
        assert [flag(layout.extras["build_command"], name) for layout in (spared, whole)] == ["disable", None]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fail", "exited with 1: .*out of memory.*Engine building failed.*lower option.max_num_tokens"),
        ("killed", "signal 9.*option.num_engine_workers=1"),
        ("half", "half-written engine: rank1.engine is missing"),
        ("empty", "half-written engine: rank1.engine is missing or empty"),
        ("shrink", "lowered max_input_len from 1023 to 512"),
    ],
)
def test_failed_build_publishes_nothing(tiny_model, builder, monkeypatch, fault, message):
    monkeypatch.setenv("STANDIN_BUILD", fault)
    with pytest.raises(NeoError, match=message) as failure:
        pipeline.build(settings(tiny_model, tensor_parallel_degree=2))
    assert "\n" not in str(failure.value)
    assert not list(tiny_model.rglob("rank*"))


def test_missing_builder_is_noticed_before_any_rank_file(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(NeoError, match=r"trtllm-build is not installed.*--no-engine"):
        deploy(stored("llama", "none"), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_engine_is_not_built_for_another_gpu(stored, builder, tmp_path, monkeypatch):
    monkeypatch.setattr(deployer, "local_gpu", lambda: Gpu("NVIDIA A10G", (8, 6), None, 1))
    with pytest.raises(InputError, match=r"compute capability 9.0.*A10G.*pack --built"):
        deploy(stored("llama", "none"), tmp_path / "out", target_compute_capability="9.0")


def test_builder_dies_with_its_caller(builder, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_BUILD", "hang")
    script = (
        "import logging, sys; from djl_neo.runtimes.trtllm.process import run_tool; logging.basicConfig(level='INFO');"
        "run_tool('builder', ['trtllm-build', '--checkpoint_dir', 'a', '--output_dir', 'b'], sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stderr=subprocess.PIPE, text=True) as caller:
        assert any("hanging" in line for line in caller.stderr)
        child = psutil.Process(int((builder / "pid").read_text()))
        caller.kill()

    def is_alive():
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while is_alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive()
