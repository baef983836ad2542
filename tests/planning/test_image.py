import json

import pytest

from djl_neo.errors import InputError
from djl_neo.planning.planner import make_plan
from djl_neo.settings.sources import settings_from_server


def test_the_runtime_is_the_best_one_installed(host):
    assert host.plan().runtime == "embedded"
    assert host.install("vllm").plan().runtime == "vllm"
    assert host.install("tensorrt_llm").plan().runtime == "trtllm"
    assert host.plan("runtime=embedded").runtime == "embedded"


def test_a_gpu_image_never_falls_back_to_the_embedded_runtime(host):
    assert "cannot import vllm" in host.environment(SERVING_FEATURES="vllm").refusal()
    assert host.plan("runtime=embedded").runtime == "embedded"


def test_a_missing_runtime_can_be_planned_for_but_not_served(host):
    assert host.properties("option.runtime=trtllm").plan().runtime == "trtllm"
    with pytest.raises(InputError, match=r"needs the package tensorrt_llm.*option\.runtime=vllm"):
        make_plan(settings_from_server({"model_dir": str(host.install("vllm").folder)}))


@pytest.mark.parametrize(
    "make_old",
    [
        lambda host: host.install("djl_python", "0.32.0"),
        lambda host: host.install("tensorrt_llm_toolkit"),
        lambda host: host.install("tensorrt_llm", "0.12.0"),
        lambda host: host.install("vllm").environment(SERVING_FEATURES="vllm,lmi-dist"),
    ],
)
def test_old_images_are_refused(host, make_old):
    assert "0.32 or older" in make_old(host).refusal()


def test_the_oldest_supported_image_is_accepted(host):
    assert host.install("djl_python", "0.33.0").install("tensorrt_llm", "0.21.0rc1").plan().runtime == "trtllm"


@pytest.fixture
def engine(tmp_path):
    folder = tmp_path / "engine"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"version": "0.21.0", "pretrained_config": {}, "build_config": {}}))
    return folder


def test_an_engine_from_the_servers_own_build_gets_the_lines_that_are_lacking(host, engine):
    host.install("tensorrt_llm").properties("option.quantize=fp8", "option.async_mode=True")
    with pytest.raises(InputError) as caught:
        make_plan(settings_from_server({"model_dir": str(host.folder), "model_id": str(engine)}))
    assert "unquantized engine" in str(caught.value)
    assert str(caught.value).endswith("serving.properties: option.backend=pytorch, option.rolling_batch=disable")


def test_an_engine_is_no_input(host, engine):
    assert "holds a TensorRT-LLM engine" in host.refusal(f"model_id={engine}")


def test_check_names_the_lacking_lines_before_any_server_runs(host):
    host.properties("option.entryPoint=djl_neo", "option.rolling_batch=disable", "option.async_mode=true")
    assert host.warning("runtime=trtllm").endswith(": option.backend=pytorch")
    assert host.plan("runtime=trtllm backend=pytorch").warnings == ()
