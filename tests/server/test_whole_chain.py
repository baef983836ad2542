"""DJL Serving, LMI 27's handler and vLLM's CPU build, with no stand-in; and TensorRT-LLM's start under real MPI.

`make test-lmi` makes the environment that LMI_PYTHON names.
"""

import pytest

from tests.server.folders import ASYNC, QUESTION, SMALL, Image, configure, greedy
from tests.server.worker import Worker
from tests.tiny_models import make_model, save_adapter

pytestmark = pytest.mark.chain

SERVED = {
    "enforce_eager": "true",
    "max_model_len": 128,
    "max_rolling_batch_size": 4,
}


def serve(start_server, lmi, folder, **options):
    server = start_server(configure(folder, **ASYNC, **SMALL, **SERVED, **options), lmi).ready()
    assert "Self-test passed" in server.log and "on the vllm runtime" in server.log
    print(*(line for line in server.log.lines if "Self-test" in line or "Served loss" in line))
    return server


def test_a_trained_model_in_int8_answers_whole_and_streamed(start_server, lmi, smollm, tmp_path):
    server = serve(start_server, lmi, tmp_path / "model", model_id=smollm, quantize="smoothquant")
    question = QUESTION | {"max_tokens": 10}
    whole = server.ask(question).json()["choices"][0]["message"]["content"]
    chunks = server.ask(question | {"stream": True}).lines()
    assert "Paris" in whole and "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == whole


def test_awq_is_split_over_two_ranks(start_server, lmi, tiny_model):
    server = serve(start_server, lmi, tiny_model, quantize="awq", tensor_parallel_degree=2)
    assert server.ask(greedy()).code == 200 and "world_size=2" in server.log


def test_a_mixture_of_experts_is_served(start_server, lmi, tiny_model):
    """The CPU build has kernels for quantized experts only on Intel's AMX, so they are left out."""
    make_model(tiny_model, "mixtral", intermediate_size=256)
    assert serve(start_server, lmi, tiny_model, quantize="int8", exclude_modules="experts").ask(greedy()).code == 200


def test_an_adapter_changes_the_answer_of_an_unsmoothed_checkpoint(start_server, lmi, tiny_model):
    """In INT4: the CPU build's INT8 kernel drops a weight, which LoRA then asks for its device."""
    save_adapter(tiny_model / "adapters/french", tiny_model)
    server = serve(start_server, lmi, tiny_model, quantize="gptq", enable_lora="true")
    body = {"prompt": "the river", "temperature": 0, "max_tokens": 4, "logprobs": 0}
    plain, adapted, again = (
        server.ask(body | fields).json()["choices"][0]["logprobs"]["token_logprobs"]
        for fields in ({}, {"adapters": "french"}, {})
    )
    assert plain == pytest.approx(again, abs=0.02) and plain != pytest.approx(adapted, abs=0.1)


def test_rank_0_starts_tensorrt_llm_under_mpirun(python, installed_engine, tiny_model, tmp_path):
    image = Image(tmp_path / "image", "trtllm")
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "^tcp", "-np", "2"]
    environment = image.environment | {"PYTHON_EXECUTABLE": python, "STANDIN_JOINS_MPI": "1"}
    folder = configure(tiny_model, quantize="fp8", backend="pytorch", tensor_parallel_degree=2, **ASYNC, **SMALL)
    worker = Worker(installed_engine, folder, environment, launcher)
    try:
        assert worker.load().code == 204 and worker.ask(greedy()).code == 200
        assert [event["size"] for event in image.events("mpi")] == [1]
    finally:
        worker.process.terminate()  # which, unlike a kill, mpirun passes on to its ranks
        worker.log.wait_for_end()
        worker.kill()
