"""Replies in the forms that DJL Serving reads. `djl_python` exists only inside a worker, so it is imported late."""

import json
import socket
from collections.abc import Iterator
from typing import Any

from djl_neo.runtimes.stream_end import wait_until_read

Input = Any  # djl_python.Input
Output = Any  # djl_python.Output

FAILED = 424  # LMI's status for a bad request and for a failed one
BUSY = 503
JSON = "application/json"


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
