"""LMI's own handler modules, in its real worker, over stand-ins for vLLM and TensorRT-LLM.

The published jar has no TensorRT-LLM handler of this kind, so those tests take the installation's.
"""

import shutil

import pytest
import torch

from djl_neo.runtimes.embedded.model import load_model
from tests.server.folders import ASYNC, CALIBRATED, SMALL, Image, configure, greedy, stored
from tests.standins import runtimes, trtllm_build

ENGINES = [
    pytest.param(("vllm", "published_engine"), marks=pytest.mark.oracle, id="vllm-published"),
    pytest.param(("vllm", "installed_engine"), marks=pytest.mark.server, id="vllm-installed"),
    pytest.param(("trtllm", "installed_engine"), marks=pytest.mark.server, id="trtllm-installed"),
]


@pytest.fixture(params=ENGINES)
def runtime(request):
    return request.param


@pytest.fixture
def image(runtime, tmp_path):
    return Image(tmp_path / "image", runtime[0])


@pytest.fixture
def start(request, runtime, image, start_worker):
    def start(folder, **environment):
        return start_worker(folder, image.environment | environment, request.getfixturevalue(runtime[1]))

    return start


def gpu_model(folder, **options):
    return configure(folder, **{"quantize": "fp8", "backend": "pytorch", **ASYNC, **SMALL} | options)


def first_token_of(checkpoint, prompt):
    tokenizer = runtimes.load_tokenizer(checkpoint)
    logits = load_model(checkpoint).logits(torch.tensor([tokenizer.encode(prompt).ids]))
    return tokenizer.decode([int(logits[0, -1].argmax())])


def test_one_of_two_replicas_builds_and_both_serve_the_checkpoint(start, image, tiny_model):
    folder = gpu_model(tiny_model, max_rolling_batch_size=7)
    sound, failing = start(folder, OPTION_QUANTIZE="awq"), start(folder, STANDIN_RUNTIME="broken-stream")
    for worker in (sound, failing):
        worker.begin_load()
    for worker in (sound, failing):
        assert worker.end_load().code == 204
        worker.log.wait_for("Self-test passed")
    assert (CALIBRATED in sound.log) + (CALIBRATED in failing.log) == 1
    (checkpoint,) = stored(folder, "checkpoints")
    for load in image.events("load"):
        assert load["model"] == str((folder / "djl_neo_cache/current").resolve())
        assert load.get("max_num_seqs", load.get("max_batch_size")) == 7

    assert sound.ask(greedy(tokens=1)).json() == {"generated_text": first_token_of(checkpoint, "the river")}
    lines = sound.ask(greedy(tokens=3, stream=True)).lines()
    assert len(lines) == 3 and lines[-1]["generated_text"] is not None
    assert sound.ask(b"{").code == 424

    if image.runtime == "vllm":  # the TensorRT-LLM handler loses such an exception in a task of its own
        first, last = failing.ask({"prompt": "a", "temperature": 0, "stream": True}).lines()
        assert first["choices"] and last["code"] == 424 and last["error"].startswith("Generation failed")


def test_a_runtime_that_answers_garbage_fails_the_start_and_is_discarded(start, image, tiny_model):
    answer = start(gpu_model(tiny_model), STANDIN_RUNTIME="garbage").load()
    assert answer.code == 424 and "self-test failed" in answer.message and "discarded" in answer.message
    assert len(image.events("load")) == len(image.events("shutdown")) == 1
    assert not stored(tiny_model, "deployments") and stored(tiny_model, "checkpoints")


@pytest.mark.server
def test_adapter_calls_reach_a_handler_that_has_them(start, image, runtime, request, tiny_model, tmp_path):
    worker = start(gpu_model(tiny_model, **({"enable_lora": "true"} if image.runtime == "vllm" else {})))
    assert worker.load().code == 204
    answer = worker.adapter_call("register_adapter", "french", tmp_path)
    handler = request.getfixturevalue(runtime[1]) / "djl_python/lmi_vllm/vllm_async_service.py"
    if image.runtime == "trtllm" or "register_adapter" not in handler.read_text():
        assert answer.code == 424 and "loads no adapters" in answer.message
        return
    assert answer.chunks == ["Adapter french registered"]
    assert image.events("add_lora") == [{"event": "add_lora", "name": "french", "path": str(tmp_path)}]
    assert worker.adapter_call("update_adapter", "french", tmp_path).chunks == ["Adapter french updated"]
    assert worker.adapter_call("unregister_adapter", "french").chunks == ["Adapter french unregistered"]
    assert len(image.events("remove_lora")) == 1


@pytest.mark.server
def test_an_option_that_vllm_refuses_fails_the_load_and_not_the_worker(
    start_worker, installed_engine, tiny_model, tmp_path
):
    folder = gpu_model(tiny_model, seed="most")
    worker = start_worker(folder, Image(tmp_path / "image", "vllm").environment, installed_engine)
    assert "vLLM refused one of the options" in worker.load().message
    worker.log.wait_for("invalid int value: 'most'")


@pytest.mark.server
def test_a_moved_engine_serves_split_and_is_never_deleted(start_worker, installed_engine, tiny_model, tmp_path):
    image = Image(tmp_path / "image", "trtllm", "1.0.0")
    folder = gpu_model(
        tiny_model, tensor_parallel_degree=2, pipeline_parallel_degree=2, max_input_len=20, max_seq_len=24
    )
    assert start_worker(folder, image.environment, installed_engine).load().code == 204
    moved = shutil.copytree(folder / "djl_neo_cache/current", tmp_path / "moved")
    shutil.rmtree(folder)

    worker = start_worker(moved, image.environment, installed_engine)
    assert worker.load().code == 204 and worker.ask(greedy()).code == 200
    load = image.events("load")[-1]
    assert (load["model"], load["tensor_parallel_size"], load["pipeline_parallel_size"]) == (str(moved), 2, 2)
    assert len(trtllm_build.calls(image.folder)) == 1

    answer = start_worker(moved, image.environment | {"STANDIN_RUNTIME": "garbage"}, installed_engine).load()
    assert "Build this deployment again" in answer.message and (moved / "rank3.engine").exists()


@pytest.mark.server
def test_the_old_toolkits_runtime_options_reach_the_engine(start_worker, installed_engine, tiny_model, tmp_path):
    image = Image(tmp_path / "image", "trtllm")
    old = {"kv_cache_free_gpu_mem_fraction": 0.5, "enable_kv_cache_reuse": "true"}
    folder = gpu_model(tiny_model, batch_scheduler_policy="max_utilization", **old)
    assert start_worker(folder, image.environment, installed_engine).load().code == 204
    (load,) = image.events("load")
    assert load["kv_cache_config"] == "namespace(enable_block_reuse=True, free_gpu_memory_fraction=0.5)"
    assert "MAX_UTILIZATION" in load["scheduler_config"]


@pytest.mark.oracle
def test_vllms_first_engine_is_tested_and_shut_down_too(start_worker, tiny_model, tmp_path):
    image = Image(tmp_path / "image", "vllm")
    faults = {"STANDIN_VLLM": "0.10", "STANDIN_RUNTIME": "garbage"}
    answer = start_worker(gpu_model(tiny_model, kv_cache_dtype="fp8"), image.environment | faults).load()
    assert "self-test failed" in answer.message and len(image.events("shutdown")) == 1


USERS_HANDLER = """
import djl_neo
from djl_python.async_utils import create_non_stream_output

first_calls = []

async def handle(inputs):
    if inputs.is_empty():
        first_calls.append(inputs.get_property("model_id"))
        return await djl_neo.handle(inputs)
    if inputs.get_property("route") == "mine":
        return create_non_stream_output({"first_calls": first_calls})
    return await djl_neo.handle(inputs) if inputs.get_property("route") == "passed on" else None
"""


@pytest.mark.server
def test_a_handle_in_model_py_comes_first(start_worker, installed_engine, tiny_model, tmp_path):
    (tiny_model / "model.py").write_text(USERS_HANDLER)
    worker = start_worker(gpu_model(tiny_model), Image(tmp_path / "image", "vllm").environment, installed_engine)
    assert worker.load().code == 204
    assert worker.ask(greedy(), route="mine").json() == {
        "first_calls": list(map(str, stored(tiny_model, "deployments")))
    }
    assert worker.ask(greedy(), route="passed on").json() == worker.ask(greedy()).json()
