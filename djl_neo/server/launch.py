"""Runs the real DJL Serving for `djl-neo serve`, on loopback and without Docker."""

import json
import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from djl_neo import logs
from djl_neo.errors import InputError, NeoError
from djl_neo.host.gpus import local_gpu
from djl_neo.host.processes import describe_exit, tethered
from djl_neo.model.files import read_json
from djl_neo.pipeline.finished import finished_deployment
from djl_neo.planning.image import image_lines
from djl_neo.planning.planner import make_plan
from djl_neo.server import startup, worker_log
from djl_neo.server.installation import find_installation, find_java
from djl_neo.settings.properties import PROPERTIES_FILE, write_properties
from djl_neo.settings.sources import Settings, load_settings

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
READY = " API bind to: "
COLOURS = re.compile(r"\x1b\[[\d;]*m")
UNPACKING = re.compile(r"PyEnv Extracting \S+ to cache")  # logged for each file of the Python engine, at every start
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_SECONDS = 10  # from the first signal to SIGKILL
LONGEST_TEMPORARY_FOLDER = 50  # workers' sockets lie below it, and a socket's whole path must fit into 104 bytes

DEFAULTS = {
    "option.model_loading_timeout": "86400",  # whoever watches the build can stop it
    "maxWorkers": "1",  # otherwise the server, under load, starts a copy of the model for each core
}
FORCED = {"engine": "Python", "option.entryPoint": "djl_neo"}
# What the server itself reads beside serving.properties. Not requirements.txt: pip would change the user's environment.
LINKED = ("model.py", "adapters")


def serve(model: str, overrides: Mapping[str, str], port: int, djl_home: Path | None = None) -> int:
    """Run the server until a signal stops it. A failed load is raised, as the failure that the worker met."""
    settings = load_settings(model, overrides)
    finished = finished_deployment(settings)
    # Plan now, so that bad settings are refused before Java starts.
    config = read_json(finished / "config.json") if finished else make_plan(settings).config.raw
    check_port(port)
    java, installation = find_java(), find_installation(djl_home)
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="djl_neo-", dir=parent) as scratch:
        work = Path(scratch)
        stage(settings, config, work / "model")
        command, environment = server_command(java, installation, work / "model", port, work)
        environment[startup.SERVE_VARIABLE] = json.dumps([os.getcwd(), model, dict(overrides)])
        with tethered(command, environment, work) as server, _passing_signals(server) as stopping:
            failure = _relay_log(server, port)
            status = server.wait()
    if failure:
        raise failure
    if not stopping.is_set():
        raise NeoError(f"DJL Serving {describe_exit(status)}; the cause is in its log above")
    return 0


def check_port(port: int) -> None:
    """The server binds its port only after the build, which would be a late time to find it taken."""
    if not 0 < port < 65536:
        raise InputError(f"--port {port} is not a port; give a number from 1 to 65535")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise InputError(f"--port {port} cannot be used ({error.strerror}); choose another") from None


def stage(settings: Settings, config: Mapping[str, Any], folder: Path) -> None:
    """Makes the folder that the server loads, so that the user's own stays unchanged."""
    folder.mkdir()
    write_properties(folder / PROPERTIES_FILE, image_lines() | DEFAULTS | dict(settings.passthrough) | FORCED)
    # Without a model's configuration the server counts no GPUs, and a TensorRT-LLM image turns to MPI.
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "djl_neo").symlink_to(Path(__file__).resolve().parents[1])
    for name in LINKED:
        if settings.home and (settings.home / name).exists():
            (folder / name).symlink_to(settings.home / name)


def server_command(
    java: str, installation: Path, model: Path, port: int, work: Path
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that serve one model folder, offline, with all of the server's files in `work`."""
    command = [
        java,
        *shlex.split(os.environ.get("JAVA_OPTS", "")),
        "-Dfile.encoding=UTF-8",
        f"-Djava.io.tmpdir={work}",  # servers that share one kill each other's workers
        "-cp",
        str(installation / "lib" / "*"),
        "ai.djl.serving.ModelServer",
    ]
    environment = {
        name: value for name, value in os.environ.items() if name != "HF_MODEL_ID"
    }  # it would load a second model
    environment |= {
        "DJL_OFFLINE": "true",  # without these two, the server asks the EC2 metadata address and reports usage
        "OPT_OUT_TRACKING": "true",
        "VLLM_NO_USAGE_STATS": "1",
        "DJL_DEFAULT_ENGINE": "Python",
        "DJL_CACHE_DIR": str(work / "cache"),
        "MODEL_SERVER_HOME": str(work),
        "PYTHON_EXECUTABLE": sys.executable,
        "PYTHONUNBUFFERED": "1",
        "SERVING_INFERENCE_ADDRESS": f"http://{HOST}:{port}",
        "SERVING_MANAGEMENT_ADDRESS": f"http://{HOST}:{port}",
        # NAME:VERSION:ENGINE:DEVICES. With option.enable_lora, the server otherwise insists on GPU 0.
        "SERVING_LOAD_MODELS": f"model{'' if local_gpu() else ':::-1'}={model.as_uri()}",
    }
    return command, environment


def _relay_log(server: "subprocess.Popen[str]", port: int) -> NeoError | None:
    """Copy the server's output until it ends. Returns why the model did not load, if it did not."""
    assert server.stdout
    failure = None
    starting = True
    for line in server.stdout:
        line = logs.mask(COLOURS.sub("", line)).rstrip()
        if not UNPACKING.search(line):
            print(line, file=sys.stderr, flush=True)
        if starting and (failure := worker_log.read_failed_start(line)):
            starting = False
            server.terminate()  # it would only print stack traces, or hang
        elif starting and READY in line:
            starting = False
            logger.info("Serving on http://%s:%d/invocations; stop with Ctrl-C", HOST, port)
    return failure


@contextmanager
def _passing_signals(server: "subprocess.Popen[str]") -> Iterator[threading.Event]:
    """Forwards stop signals to the server, and kills it if it lingers. Yields an event that a signal sets."""
    stopping = threading.Event()
    deadline = threading.Timer(STOP_SECONDS, server.kill)

    def pass_on(number: int, frame: object) -> None:
        server.send_signal(number)
        if not stopping.is_set():
            stopping.set()
            deadline.start()

    # Under nohup SIGHUP is ignored, and must stay so.
    numbers = [
        number for number in STOP_SIGNALS if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
    ]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield stopping
    finally:
        deadline.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
