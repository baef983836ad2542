"""Our service for TensorRT-LLM's PyTorch backend, in DJL's real worker, over a stand-in for the library."""

import json
import shutil
from contextlib import closing
from functools import partial

import pytest

from djl_neo.runtimes.embedded.endpoint import Endpoint
from djl_neo.runtimes.serving import ServingOptions
from tests.server.folders import ASYNC, QUESTION, SMALL, Image, configure, greedy, stored

pytestmark = pytest.mark.oracle


@pytest.fixture
def image(tmp_path):
    image = Image(tmp_path / "image", "trtllm", "1.3.0")
    image.environment["OPTION_TARGET_COMPUTE_CAPABILITY"] = "10.0"
    return image


def model(folder, **options):
    return configure(folder, **{"backend": "pytorch", **ASYNC, **SMALL} | options)


def test_nvfp4_is_built_tested_and_served_and_the_folder_can_move(start_worker, image, tiny_model, tmp_path):
    limits = {"max_rolling_batch_size": 7, "max_seq_len": 200, "tensor_parallel_degree": 2}
    library = {"kv_cache_free_gpu_mem_fraction": 0.5, "batch_scheduler_policy": "MAX_UTILIZATION"}
    worker = start_worker(model(tiny_model, quantize="nvfp4", **limits, **library), image.environment)
    assert worker.load().code == 204
    worker.log.wait_for("Self-test passed")
    worker.log.wait_for("Serving nvfp4 on the trtllm_pytorch runtime")
    reply = worker.ask(greedy()).json()

    moved = shutil.copytree(tiny_model / "djl_neo_cache/current", tmp_path / "moved")
    shutil.rmtree(tiny_model)
    worker = start_worker(moved, image.environment | {"STANDIN_RUNTIME": "broken-stream"})
    assert worker.load().code == 204
    assert reply["generated_text"].startswith(worker.ask(greedy(tokens=1)).json()["generated_text"].rstrip("\ufffd"))
    first, last = worker.ask(greedy(stream=True)).lines()
    assert first["token"] and last == {"code": 424, "error": "Generation failed: the device was lost"}

    for load in image.events("load"):
        assert (load["max_batch_size"], load["max_seq_len"], load["tensor_parallel_size"]) == (7, 200, 2)
        assert "fraction=0.5" in load["kv_cache_config"] and "MAX_UTILIZATION" in load["scheduler_config"]
    assert load["model"] == str(moved) and (moved / "hf_quant_config.json").is_file()


def comparable(value, number=float):
    """Without what differs between any two replies."""
    if isinstance(value, dict):
        return {key: comparable(item, number) for key, item in value.items() if key != "created"}
    if isinstance(value, list):
        return [comparable(item, number) for item in value]
    return number(value) if isinstance(value, float) else "id" if "cmpl-" in str(value) else value


def test_it_answers_every_schema_as_the_embedded_runtime_does(start_worker, image, tiny_model):
    worker = start_worker(model(tiny_model), image.environment)
    assert worker.load().code == 204
    with closing(Endpoint(tiny_model, ServingOptions(dtype="fp32"))) as embedded:
        third = worker.ask(greedy(stream=True)).lines()[2]["token"]["id"]
        bodies = [
            {"inputs": "the river", "parameters": {"max_new_tokens": 8, "details": True}},
            {"inputs": "the river", "parameters": {"max_new_tokens": 99, "stop_token_ids": [third]}},
            QUESTION | {"max_tokens": 5, "logprobs": True, "top_logprobs": 2},
            {"prompt": [1, 50, 60], "temperature": 0, "max_tokens": 5, "stream_options": {"include_usage": True}},
        ]
        for body in (*bodies, *(body | {"stream": True} for body in bodies)):
            answer, expected = worker.ask(body), embedded.submit(json.dumps(body).encode())
            assert answer.content_type == expected.content_type
            lines = comparable(list(map(json.loads, expected)), partial(pytest.approx, abs=1e-3))
            assert comparable(answer.lines()) == lines
    assert [event["after"] <= 3 for event in image.events("abort")] == [True, True]

    for _ in range(2):
        assert worker.ask({"prompt": "a", "temperature": 0.7, "top_k": -1, "max_tokens": 1}).code == 200
    one, other = image.events("generate")[-2:]
    assert (one["temperature"], one["top_p"], one["top_k"]) == (0.7, 1.0, None) and one["seed"] != other["seed"]
    assert "does not score a prompt" in worker.ask({"prompt": "a", "echo": True, "logprobs": 1}).message
    assert worker.ask(b"{").code == 424


def test_a_library_that_answers_garbage_fails_the_start(start_worker, image, tiny_model):
    answer = start_worker(model(tiny_model, quantize="fp8"), image.environment | {"STANDIN_RUNTIME": "garbage"}).load()
    assert answer.code == 424 and "self-test failed" in answer.message
    assert len(image.events("shutdown")) == 1 and not stored(tiny_model, "deployments")
