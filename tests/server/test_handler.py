"""The handler with the embedded runtime, inside DJL Serving's real Python worker."""

import json
import socket
import time

import pytest

from tests.server import folders
from tests.server.folders import ASYNC, CALIBRATED, QUESTION, SMALL, configure, greedy, stored
from tests.server.worker import READY, Worker


@pytest.fixture(scope="module")
def first_start(published_engine, smollm, tmp_path_factory):
    """The real model's first start, in plain mode as the recipe's own lines give it."""
    folder = folders.real_model(tmp_path_factory.mktemp("real"), smollm)
    written = (folder / "serving.properties").read_bytes()
    worker = Worker(published_engine, folder)
    try:
        assert worker.load().code == 204
        worker.log.wait_for("Serving smoothquant_fp8 on the embedded runtime")
        assert (folder / "serving.properties").read_bytes() == written
        yield worker, folder
    finally:
        worker.kill()


@pytest.fixture(scope="module")
def restart(first_start, published_engine, smollm):
    worker = Worker(published_engine, folders.real_model(first_start[1], smollm, **ASYNC))
    try:
        assert worker.load().code == 204
        worker.log.wait_for("Serving smoothquant_fp8 on the embedded runtime")
        yield worker
    finally:
        worker.kill()


@pytest.fixture(params=["plain", "async"])
def worker(request, first_start):
    return request.getfixturevalue("restart") if request.param == "async" else first_start[0]


def test_the_first_start_calibrates_on_the_packed_text_and_tests_itself(first_start):
    worker, folder = first_start
    assert CALIBRATED in worker.log and "Self-test passed" in worker.log
    report = json.loads((folder / "djl_neo_cache/current/report.json").read_text())
    assert "calibration.jsonl" in report["calibration"]["source"]


def test_a_restart_does_not_calibrate_again(first_start, restart):
    assert CALIBRATED not in restart.log and "Self-test passed" in restart.log
    assert len(stored(first_start[1], "checkpoints")) == 1


def test_the_answer_is_sensible(worker):
    answer = worker.ask(QUESTION | {"max_tokens": 8})
    assert (answer.code, answer.content_type) == (200, "application/json")
    assert "Paris" in answer.json()["choices"][0]["message"]["content"]


def test_a_stream_comes_token_by_token_and_says_what_the_whole_reply_says(worker):
    answer = worker.ask(greedy(tokens=3, stream=True))
    assert (answer.code, answer.content_type, len(answer.chunks)) == (200, "application/jsonlines", 3)
    text = worker.ask(greedy(tokens=3)).json()["generated_text"]
    assert "".join(line["token"]["text"] for line in answer.lines()) == text


def test_the_end_of_a_plain_stream_waits_until_the_rest_is_read(first_start):
    worker, _ = first_start
    worker.send({"Content-Type": "application/json"}, {"data": json.dumps(greedy(tokens=1, stream=True))})
    while b"generated_text" not in worker.socket.recv(4096, socket.MSG_PEEK):
        time.sleep(0.01)
    time.sleep(0.5)  # ample for an end that is not held back
    assert worker.socket.recv(4096, socket.MSG_PEEK).endswith(b"}\n")
    code, _, _, chunks = worker.receive()
    assert (code, len(chunks)) == (200, 1)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe", b'{"inputs": "\\ud800"}', b'{"inputs": 3}'])
def test_a_bad_request_fails_alone(worker, body):
    answer = worker.ask(body)
    assert answer.code == answer.json()["code"] == 424
    assert answer.json()["error"] == answer.message and "\n" not in answer.message
    assert worker.ask(greedy(tokens=1)).code == 200


def test_a_form_is_told_which_header_to_send(worker):
    answer = worker.call({"Content-Type": "application/x-www-form-urlencoded"}, {'{"inputs": "a"}': b""})
    assert answer.code == 424 and "Content-Type: application/json" in answer.message


def test_headers_are_never_settings(worker, first_start, tmp_path):
    assert worker.call({"quantize": "awq"}, {}).code == 424  # it looks like the init call
    assert worker.ask(greedy(tokens=1), batch_size="many").code == 200
    assert worker.ask(b"{}", handler="partition", save_mp_checkpoint_path=str(tmp_path / "out")).code == 424
    worker.log.wait_for("which a serving worker does not run")
    assert len(stored(first_start[1], "checkpoints")) == 1 and not (tmp_path / "out").exists()


def test_adapters_are_refused_on_a_smoothed_model(worker):
    answer = worker.adapter_call("register_adapter", "french")
    assert answer.code == 424 and "option.quantize=fp8" in answer.message


def test_a_dynamic_batch_gets_one_item_for_each_request(first_start):
    worker, _ = first_start
    worker.send({"batch_size": "2"}, {"batch_000.data": b"{", "batch_001.data": json.dumps(greedy(tokens=1))})
    code, _, _, items = worker.receive()
    replies = {key: json.loads(item) for key, item in items}
    assert (code, list(replies)) == (200, ["batch_0.data", "batch_1.data"])
    assert replies["batch_0.data"]["code"] == 424
    assert replies["batch_1.data"] == worker.ask(greedy(tokens=1)).json()


@pytest.mark.parametrize("mode", [{}, ASYNC], ids=["plain", "async"])
def test_a_failed_load_shows_its_cause_and_gives_the_server_no_orders(start_worker, tiny_model, mode):
    name = "Python engine started.[METRICS]ModelServerTelemetry:.jsonl"
    worker = start_worker(configure(tiny_model, quantize="fp8", runtime="embedded", calib_dataset=name, **mode))
    answer = worker.load()
    assert answer.code == 424 and "option.calib_dataset" in answer.message and name in answer.message
    assert "option.calib_dataset" in worker.log.wait_for("ERROR::djl_neo cannot start (InputError)")
    assert "Traceback" not in worker.log
    orders = (READY, "[METRICS]", "ModelServerTelemetry:")  # what the server acts on in a worker's output
    assert [line for line in worker.log.lines if any(order in line for order in orders)] == [f"INFO::{READY}"]


def test_a_spoiled_scale_is_stopped_by_the_default_limit(start_worker, tiny_model):
    folder = folders.spoil_a_scale(configure(tiny_model, quantize="fp8", runtime="embedded", **SMALL))
    answer = start_worker(folder).load()
    assert answer.code == 424
    folders.assert_stopped_at_the_spoiled_layer(folder, answer.message)


def test_a_stream_comes_as_events_only_to_a_client_that_reads_no_other(worker):
    body = QUESTION | {"max_tokens": 2, "stream": True}
    assert worker.ask(body, Accept="application/json").content_type == "application/jsonlines"
    for headers in ({"User-Agent": "OpenAI/Python 2.0"}, {"Accept": "text/event-stream"}):
        answer = worker.ask(body, **headers)
        assert answer.content_type == "text/event-stream" and answer.chunks[2:] == ["data: [DONE]\n\n"]
        assert json.loads(answer.chunks[0].removeprefix("data: "))["object"] == "chat.completion.chunk"
    assert worker.ask(b"", **{"X-Stainless-Lang": "python"}).json()["data"][0]["id"] == "lmi"


def test_an_adapter_in_a_header_is_never_answered_by_the_base_model(worker):
    answer = worker.ask(greedy(), **{"X-Amzn-SageMaker-Adapter-Identifier": "french"})
    assert answer.code == 424 and "'french' is not registered" in answer.message
