"""The whole of DJL Serving, from the installation in DJL_SERVING_HOME, over HTTP on loopback."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from djl_neo.template import TEMPLATES, init
from tests.server import folders
from tests.server.folders import ASYNC, CALIBRATED, QUESTION, SMALL, Image, configure, greedy, stored
from tests.server.real_server import ask, free_port, send
from tests.server.worker import PATIENCE, REPOSITORY, Log, assert_gone, descendants
from tests.standins import trtllm_build
from tests.tiny_models import make_model, save_adapter

pytestmark = pytest.mark.server


def test_it_quantizes_answers_and_restarts_without_calibrating(start_server, smollm, tmp_path):
    import openai

    folder = folders.real_model(tmp_path / "model", smollm)
    first = start_server(folder).ready()
    assert CALIBRATED in first.log
    assert "Paris" in first.ask(QUESTION).json()["choices"][0]["message"]["content"]
    assert len(first.ask(greedy(tokens=3, stream=True)).lines()) == 3
    assert first.ask(b"{").json()["code"] == 424
    first.stop()

    second = start_server(folders.real_model(folder, smollm, **ASYNC)).ready()
    assert CALIBRATED not in second.log and len(stored(folder, "checkpoints")) == 1
    with openai.OpenAI(base_url=f"http://127.0.0.1:{second.port}/v1", api_key="unused", max_retries=0) as client:
        completion = client.chat.completions.create(model="model", **QUESTION)
    assert "Paris" in completion.choices[0].message.content and completion.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("mode", [{}, ASYNC], ids=["plain", "async"])
def test_the_openai_client_streams_completes_lists_and_names_an_adapter(start_server, tiny_model, mode):
    import openai

    save_adapter(tiny_model / "adapters/french", tiny_model)
    server = start_server(configure(tiny_model, runtime="embedded", enable_lora="true", **mode)).ready()
    asked = {"max_tokens": 6, "temperature": 0}
    # The server routes no /v1/completions and no /v1/models, but everything below /invocations.
    for base in ("v1", "invocations"):
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/{base}", api_key="-", max_retries=0) as client:
            chat = partial(client.chat.completions.create, messages=QUESTION["messages"], **asked)
            whole = chat(model="lmi").choices[0].message.content
            assert "".join(chunk.choices[0].delta.content for chunk in chat(model="lmi", stream=True)) == whole
            assert chat(model="french").choices[0].message.content != whole
            if base == "invocations":
                complete = partial(client.completions.create, model="lmi", prompt="the river", **asked)
                assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == complete().choices[0].text
                assert [model.id for model in client.models.list()] == ["lmi", "french"]
    assert len(server.ask(QUESTION | asked | {"stream": True}).lines()) == 6


@pytest.mark.parametrize("mode", [{}, ASYNC], ids=["plain", "async"])
def test_a_spoiled_scale_stops_the_server_with_the_figures(start_server, tiny_model, mode):
    folder = folders.spoil_a_scale(configure(tiny_model, quantize="fp8", runtime="embedded", **SMALL, **mode))
    server = start_server(folder)
    folders.assert_stopped_at_the_spoiled_layer(folder, server.log.wait_for("djl_neo cannot start"))
    assert server.process.wait(60) != 0


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name.startswith("trtllm-")])
def test_a_tensorrt_llm_template_gets_past_the_servers_own_build(start_server, tmp_path, template):
    weights = make_model(tmp_path / "weights", max_position_embeddings=4096)
    folder = init(tmp_path / template, template, SMALL | {"model_id": weights}).parent
    image = Image(tmp_path / "image", "trtllm")
    server = start_server(folder, image.environment).ready()
    assert "Converting model to TensorRT-LLM" not in server.log and "Self-test passed" in server.log
    (checkpoint,) = stored(folder, "checkpoints")
    assert json.loads((checkpoint / "report.json").read_text())["calibration"]["source"] == "built-in"
    assert len(trtllm_build.calls(image.folder)) == 1
    assert len(server.ask(greedy(tokens=3, stream=True)).lines()) == 3


def test_without_the_templates_line_the_servers_own_build_comes_first(start_server, tiny_model, tmp_path):
    """The control for the test above. `python` is a stand-in here, as the server's build script lies in its image."""
    image = Image(tmp_path / "image", "trtllm")
    script = image.folder / "bin/python"
    script.write_text("""#!/bin/sh\nmkdir -p "$5" && echo '{"build_config": {}}' > "$5/config.json"\n""")
    script.chmod(0o755)
    server = start_server(configure(tiny_model, quantize="fp8", **ASYNC), image.environment)
    assert "add these lines to serving.properties: option.backend=pytorch" in server.log.wait_for(
        "djl_neo cannot start"
    )
    assert "Converting model to TensorRT-LLM" in server.log


def mixed_request(port, number, expected):
    """Two in ten are malformed, and two in ten hang up."""
    kind = number % 10
    if kind in (0, 1):
        assert ask(port, (b'{"inputs": ', {"messages": "x"})[kind]).code == 424
    elif kind in (2, 3):
        connection = send(port, greedy(tokens=32, stream=kind == 3))
        if kind == 3:
            assert connection.getresponse().readline()
        connection.close()
    elif kind in (4, 5):
        assert ask(port, greedy(tokens=8)).json()["generated_text"] == expected
    elif kind in (6, 7):
        assert ask(port, greedy(tokens=8, stream=True)).lines()[-1]["generated_text"] == expected
    else:
        body = QUESTION if kind == 8 else {"prompt": "glass " * (1 + number % 40)}
        assert ask(port, body | {"max_tokens": 8, "ignore_eos": True}).json()["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize("mode", [{}, ASYNC], ids=["plain", "async"])
def test_200_mixed_requests_from_16_clients_leave_it_healthy(start_server, tiny_model, mode):
    import psutil

    folder = configure(
        tiny_model, quantize="smoothquant", runtime="embedded", max_rolling_batch_size=64, **SMALL, **mode
    )
    server = start_server(folder).ready()
    (worker,) = psutil.Process(server.process.pid).children()
    expected = server.ask(greedy(tokens=8)).json()["generated_text"]

    def memory_after(count):
        with ThreadPoolExecutor(16) as clients:
            list(clients.map(lambda number: mixed_request(server.port, number, expected), range(count)))
        assert server.ask(greedy(tokens=8)).json()["generated_text"] == expected  # and so the queue is empty
        return worker.memory_info().rss

    warm = memory_after(40)
    assert memory_after(200) - warm < 16 * 2**20
    assert server.ask(None, path="/ping", method="GET").code == 200
    assert "Failure count" not in server.log


def test_plain_mode_finds_the_end_of_streams_of_every_length(start_server, tiny_model):
    """With varied lengths, some stream's end soon falls on the edge of the server's read buffer."""
    server = start_server(configure(tiny_model, quantize="smoothquant", runtime="embedded", **SMALL)).ready()

    def lines(number):
        parameters = {"max_new_tokens": 1 + number % 12, "ignore_eos": True, "seed": number, "temperature": 1}
        return len(server.ask({"inputs": "glass", "parameters": parameters, "stream": True}).lines())

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(lines, range(1200))) == [*range(1, 13)] * 100


@pytest.fixture
def start_serve(installation, request, tiny_model, tmp_path):
    def start(*overrides):
        port = free_port()
        options = [f"-o{option}" for option in ("runtime=embedded", "calib_size=4", "eval_size=1", *overrides)]
        command = [sys.executable, "-m", "djl_neo", "serve", tiny_model.name, "--port", str(port), *options]
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
        process = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)
        request.addfinalizer(process.kill)
        return process, Log(process.stderr), port

    return start


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_serve_obeys_its_overrides_and_leaves_no_process(start_serve, tiny_model, number, status):
    import psutil

    configure(tiny_model, quantize="awq")
    process, log, port = start_serve("quantize=fp8")
    log.wait_for(f"Serving on http://127.0.0.1:{port}")
    assert "Serving fp8 on" in log and len(stored(tiny_model, "checkpoints")) == 1
    assert ask(port, greedy()).code == 200
    started = descendants(process)
    sockets = [connection for child in started for connection in psutil.Process(child).net_connections()]
    listening = [connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN]
    assert [(address.ip.removeprefix("::ffff:"), address.port) for address in listening] == [("127.0.0.1", port)]
    process.send_signal(number)
    assert process.wait(PATIENCE) == status
    assert_gone(started)


def test_serve_stops_in_the_middle_of_a_build(start_serve):
    process, log, _ = start_serve("quantize=fp8")
    log.wait_for("No cached fp8 checkpoint")
    started = descendants(process)
    process.terminate()
    assert process.wait(PATIENCE) == 0
    assert_gone(started)


def test_serve_ends_with_the_cause_and_the_status_of_a_failed_load(start_serve):
    process, log, _ = start_serve("quantize=fp8", "max_kl=0.0000001")
    assert process.wait(PATIENCE) == 3
    log.wait_for_end()
    assert "option.max_kl" in log.lines[-1]
