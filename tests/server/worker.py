"""Drives DJL Serving's real Python worker over its socket, taking the Java server's part."""

import io
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from djl_neo.settings.properties import read_properties

REPOSITORY = Path(__file__).parents[2]
READY = "Python engine started."
PATIENCE = 600  # seconds; only a hung worker takes this long


@dataclass
class Answer:
    """What an HTTP client would see."""

    code: int
    message: str
    content_type: str | None = None
    chunks: list[str] = field(default_factory=list)

    def json(self):
        return json.loads("".join(self.chunks))

    def lines(self):
        return [json.loads(line) for line in "".join(self.chunks).split("\n") if line]


def _sized(data):
    data = data.encode() if isinstance(data, str) else data
    return struct.pack(">i", len(data)) + data


def _pairs(mapping):
    return struct.pack(">h", len(mapping)) + b"".join(_sized(key) + _sized(value) for key, value in mapping.items())


def _number(stream, layout):
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))[0]


def _bytes(stream):
    return stream.read(max(_number(stream, ">i"), 0))


def _texts(stream):
    return {_bytes(stream).decode(): _bytes(stream).decode() for _ in range(_number(stream, ">h"))}


class Worker:
    """One worker process for a model folder. Its mode follows `option.async_mode`, as under the server."""

    def __init__(self, engine, model, environment=None, launcher=()):
        written = read_properties(model / "serving.properties")
        self.properties = {key.removeprefix("option."): value for key, value in written.items()}
        self.async_mode = self.properties.get("async_mode") == "true"
        self.folder = tempfile.TemporaryDirectory(dir="/tmp")  # a socket's path must be short
        address = os.path.join(self.folder.name, "socket")
        environment = os.environ | (environment or {})
        path = [environment.get("PYTHONPATH"), REPOSITORY, engine, model]
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), "PYTHONUNBUFFERED": "1"}
        python = environment.get("PYTHON_EXECUTABLE", sys.executable) if launcher else sys.executable
        command = [*launcher, python, engine / "djl_python_engine.py", "--model-dir", model, "--entry-point", "djl_neo"]
        command += ["--sock-type", "unix", "--sock-name", address, "--device-id", "-1", "--log-level", "info"]
        command += ["--async-mode" if self.async_mode else "--no-async-mode"]
        self.process = subprocess.Popen(
            command, cwd=model, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        )
        self.log = Log(self.process.stdout)
        self.log.wait_for(READY)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        rank = "0" if launcher else environment.get("OMPI_COMM_WORLD_RANK")
        while launcher and not os.path.exists(f"{address}.0"):  # another rank may have been ready first
            time.sleep(0.1)
        self.socket.connect(f"{address}.{rank}" if rank else address)
        self.replies = self.socket.makefile("rb")

    def send(self, properties, content):
        self.socket.sendall(_pairs({"handler": "handle", **properties}) + _pairs(content))

    def receive(self):
        """One reply: its status, message, properties and items."""
        stream = self.replies
        code, message, properties = _number(stream, ">h"), _bytes(stream).decode(), _texts(stream)
        count = _number(stream, ">h")
        items = [(_bytes(stream).decode(), _bytes(stream)) for _ in range(count)]
        while count < 0 and stream.read(1) == b"\1":
            items.append(("", _bytes(stream)))
        if count < 0:
            assert _bytes(stream) == b"", "the stream ended with an exception"
        return code, message, properties, items

    def begin_load(self, **added):
        self.send(self.properties | added, {})

    def end_load(self):
        return Answer(*self.receive()[:2])

    def load(self, **added):
        """The init call. `added` is what the server adds to the file's properties."""
        self.begin_load(**added)
        return self.end_load()

    def call(self, properties, content, adapter=False):
        self.send(properties | {"request_tracking_id": str(uuid.uuid4())}, content)
        answer = Answer(200, "OK")
        while True:
            code, message, headers, items = self.receive()
            answer.content_type = headers.get("Content-Type")
            if not self.async_mode or code != 200:
                return Answer(code, message, answer.content_type, [item.decode() for _, item in items])
            frame = _texts(io.BytesIO(items[0][1]))
            if "code" in frame:
                error = json.dumps({"code": int(frame["code"]), "error": frame["error"]})
                if not answer.chunks:
                    answer.code, answer.message = int(frame["code"]), frame["error"]
                frame["data"] = error
            answer.chunks += filter(None, [frame["data"]])
            if adapter or frame["last"].lower() == "true":
                return answer

    def ask(self, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.call({"Content-Type": "application/json"} | headers, {"data": body})

    def adapter_call(self, function, name, source=""):
        return self.call({"handler": function, "name": name, "alias": name, "src": str(source)}, {}, adapter=True)

    def kill(self):
        """As the server stops a worker."""
        self.process.kill()
        self.process.wait()
        self.replies.close()
        self.socket.close()
        self.folder.cleanup()


class Log:
    """A process's output, read as it comes."""

    def __init__(self, stream):
        self.lines, self.ended, self.changed = [], False, threading.Condition()
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()

    def _read(self, stream):
        with stream:
            for line in stream:
                print(line, end="")  # pytest shows it with a failure
                with self.changed:
                    self.lines.append(line.rstrip("\n"))
                    self.changed.notify_all()
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    def __contains__(self, text):
        return any(text in line for line in self.lines)

    def wait_for(self, text):
        """The first line that holds `text`."""
        with self.changed:
            self.changed.wait_for(lambda: text in self or self.ended, PATIENCE)
            assert text in self, f"the log lacks {text!r}"
            return next(line for line in self.lines if text in line)

    def wait_for_end(self):
        with self.changed:
            assert self.changed.wait_for(lambda: self.ended, PATIENCE)


def _parents():
    """The parent of each running process, by id."""
    parents = {}
    for folder in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # it ended meanwhile
            state, parent = Path("/proc", folder, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(folder)] = int(parent)
    return parents


def descendants(process):
    parents, family = _parents(), [process.pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]


def assert_gone(process_ids):
    assert process_ids
    deadline = time.monotonic() + 30  # a signal takes a moment to arrive
    while running := set(map(int, process_ids)) & _parents().keys():
        assert time.monotonic() < deadline, f"processes {running} are still running"
        time.sleep(0.05)
