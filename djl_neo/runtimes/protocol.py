"""Builds the replies that DJL Serving reads. `djl_python` exists only inside a worker, so it is imported late."""

import fcntl
import json
import socket
import termios
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Input = Any  # djl_python.Input
Output = Any  # djl_python.Output

FAILED = 424  # LMI's status for a bad request and for a failed one
BUSY = 503
JSON = "application/json"

PAUSE_SECONDS = 0.001


def _output(content_type: str, code: int = 200, message: str = "OK") -> Output:
    import djl_python

    return djl_python.Output(code, message).add_property("Content-Type", content_type)


def _encodable(text: str) -> str:
    """A lone surrogate, which a request's JSON or a file's name can hold, would end the worker as it sends."""
    return text.encode(errors="backslashreplace").decode()


def _reason(message: str) -> str:
    """The server puts this into the HTTP status line."""
    return " ".join(_encodable(message).split())


def error_json(code: int, message: str) -> str:
    return json.dumps({"code": code, "error": _reason(message)})


def whole(text: str, content_type: str) -> Output:
    return _output(content_type).add(_encodable(text))


def batch(texts: list[str]) -> Output:
    output = _output(JSON)
    for index, text in enumerate(texts):
        output.add(_encodable(text), key="data", batch_index=index)
    return output


def stream(chunks: Iterator[str], content_type: str) -> Output:
    """A reply in plain mode that goes out chunk by chunk."""

    def paced(connection: socket.socket) -> Iterator[str]:
        yield from map(_encodable, chunks)
        wait_until_read(connection)

    def send(connection: socket.socket) -> None:
        _output(content_type).add_stream_content(paced(connection), None).send(connection)

    output = _output(content_type)
    output.send = send  # the only place where the worker shows a handler its socket
    return output


def error(code: int, message: str) -> Output:
    """A failure in plain mode, or of the load in either mode. Of a failed load, the server quotes only the message."""
    body = {"code": code, "message": _reason(message), "error": _reason(message)}
    return _output(JSON, code, _reason(message)).add(json.dumps(body))


def frame(text: str, content_type: str, last: bool) -> Output:
    """A piece of a reply in async mode."""
    output = _output(content_type)
    return output.add(output.binary_encode({"data": _encodable(text), "last": last}))


def adapter_reply(text: str) -> Output:
    output = _output(JSON)
    return output.add(output.binary_encode({"data": _encodable(text), "last": True}), key="data")


def error_frame(code: int, message: str) -> Output:
    """A failure in async mode. The status travels inside the frame: with any other than 200 the body is dropped."""
    output = _output(JSON)
    return output.add(output.binary_encode({"data": "", "last": True, "code": code, "error": _reason(message)}))


def wait_until_read(connection: socket.socket) -> None:
    """Returns once the other end of a Unix socket has read all that was sent, or has closed.

    This avoids a bug of DJL Serving. The worker ends a stream with a marker of five bytes. If one of the server's reads
    stops inside it, the server takes it for the start of a new reply, and never answers again. A read can stop there
    only if earlier bytes have filled its buffer, so the marker is held back until those have been read.
    """
    with suppress(OSError):  # a system that cannot tell is left with the pause below
        while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))):
            time.sleep(PAUSE_SECONDS)
    time.sleep(PAUSE_SECONDS)  # the read that took the last byte may still be looking for more
