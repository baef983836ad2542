"""`djl-neo serve`, up to the server's start. Java is a stand-in here; test_real_server.py has the real one."""

import json
import socket
import sys

import pytest

from djl_neo.errors import InputError, NeoError, QualityError
from djl_neo.server.launch import serve
from tests.server.folders import configure
from tests.server.real_server import free_port

STANDIN_JAVA = """
import json, os, pathlib, signal, sys
model = pathlib.Path(os.environ["SERVING_LOAD_MODELS"].partition("=file://")[2])
seen = {"environment": dict(os.environ), "files": sorted(os.listdir(model)), "folder": str(model)}
seen["properties"] = (model / "serving.properties").read_text().splitlines()
pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    for jar in ("serving-0.36.0.jar", "netty-transport-native-epoll.jar"):
        (tmp_path / "lib" / jar).touch()
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    def run(model, ending="", port=None, **overrides):
        (tmp_path / "bin/java").write_text(f"#!{sys.executable}\n{STANDIN_JAVA}{ending}")
        (tmp_path / "bin/java").chmod(0o755)
        return serve(str(model), {"runtime": "embedded", **overrides}, port or free_port(), tmp_path)

    return run


def test_the_server_is_offline_on_loopback_and_in_a_folder_of_its_own(run, tiny_model, tmp_path, monkeypatch):
    for name, value in {"DJL_OFFLINE": "false", "SERVING_INFERENCE_ADDRESS": "other", "HF_MODEL_ID": "a/b"}.items():
        monkeypatch.setenv(name, value)
    configure(tiny_model, quantize="fp8", predict_timeout=7)
    for name in ("requirements.txt", "model.py"):
        (tiny_model / name).touch()
    port = free_port()
    assert run(tiny_model, "os.kill(os.getppid(), signal.SIGTERM); signal.pause()", port, async_mode="false") == 0

    seen = json.loads((tmp_path / "bin/seen.json").read_text())
    environment = seen["environment"]
    assert environment["DJL_OFFLINE"] == environment["OPT_OUT_TRACKING"] == "true" and "HF_MODEL_ID" not in environment
    assert (
        environment["SERVING_INFERENCE_ADDRESS"]
        == environment["SERVING_MANAGEMENT_ADDRESS"]
        == f"http://127.0.0.1:{port}"
    )
    assert seen["files"] == ["config.json", "djl_neo", "model.py", "serving.properties"]
    assert {"option.predict_timeout=7", "option.async_mode=false", "option.entryPoint=djl_neo"} < set(
        seen["properties"]
    )
    assert not (tmp_path / seen["folder"]).exists() and (tiny_model / "model.py").exists()


def test_the_workers_failure_is_the_commands(run, tiny_model):
    ending = (
        "print('INFO PyProcess W-1-stdout: ERROR::djl_neo cannot start (QualityError): too lossy\\nat Java'); exit(1)"
    )
    with pytest.raises(QualityError, match=r"^too lossy$"):
        run(tiny_model, ending)


def test_a_server_that_ends_by_itself_is_a_failure(run, tiny_model):
    with pytest.raises(NeoError, match="DJL Serving exited with 0"):
        run(tiny_model)


def test_a_bad_option_and_a_taken_port_stop_before_java(run, tiny_model, tmp_path):
    with pytest.raises(InputError, match="calib_dataset"):
        run(tiny_model, quantize="fp8", calib_dataset="absent.jsonl")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match=r"--port \d+ cannot be used"):
        run(tiny_model, port=taken.getsockname()[1])
    assert not (tmp_path / "bin/seen.json").exists()
