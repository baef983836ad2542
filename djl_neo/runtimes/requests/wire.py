"""Reads a request from the worker's `Input`, and frames a reply's lines for async mode."""

import json
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from djl_neo import logs
from djl_neo.runtimes import protocol
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.requests.prompts import make_job
from djl_neo.runtimes.requests.replies import EVENTS, Writer, event, writer_for
from djl_neo.runtimes.requests.schemas import RequestError, bad_input, parse_request
from djl_neo.runtimes.requests.served import ServedModel

FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")
ADAPTER_HEADERS = ("x-amzn-sagemaker-adapter-identifier", "adapter")


@dataclass(frozen=True)
class Envelope:
    """A request's body, and what its headers add."""

    body: bytes
    adapter: str = ""
    wants_events: bool = False

    def accept(self, model: ServedModel) -> Writer:
        request = parse_request(self.body)
        if self.adapter and request.adapters not in ("", self.adapter):
            raise bad_input(f"a header or query names the adapter {self.adapter!r}, and the body {request.adapters!r}")
        request.adapters = self.adapter or request.adapters
        return writer_for(request, make_job(request, model), model, self.wants_events)


def asks_for_models(inputs: Input) -> bool:
    """The server tells a handler no path. An OpenAI client sends no body only when it lists the models."""
    return _is_from_openai(_headers(inputs)) and not inputs.get_as_bytes("data")


@contextmanager
def reading(inputs: Input, model: ServedModel) -> Iterator[Envelope]:
    """Whatever fails inside is that request's failure."""
    headers = _headers(inputs)
    # curl's default type. The server has split such a body into fields, so the JSON is gone.
    if headers.get("content-type", "").lower().startswith(FORMS):
        raise RequestError(protocol.FAILED, "The request came as a form; send Content-Type: application/json")
    try:
        in_query = inputs.get_as_string("adapter") if inputs.contains_key("adapter") else ""
        adapter = next(filter(None, map(headers.get, ADAPTER_HEADERS)), in_query)
        wants_events = EVENTS in headers.get("accept", "") or _is_from_openai(headers)
        body = model.formatters.body(inputs, headers.get("content-type", ""), model.tokenizer)
        yield Envelope(body, adapter, wants_events)
    except RequestError:
        raise
    except Exception as error:  # the worker would log it as it is, with whatever the client put into it
        raise RequestError(protocol.FAILED, str(logs.explain(error))) from None


def failure_line(error: RequestError, content_type: str) -> str:
    """The end of a stream that has begun. OpenAI's clients pass over any line that is not an event."""
    if content_type == EVENTS:
        return event(json.dumps({"error": {"code": error.code, "message": error.message}}))
    return protocol.error_json(error.code, error.message) + "\n"


async def framed(
    chunks: AsyncIterable[str], content_type: str, streaming: bool
) -> Output | AsyncGenerator[Output, None]:
    if streaming:
        return _frames(chunks, content_type)
    return protocol.frame("".join([chunk async for chunk in chunks]), content_type, last=True)


async def _frames(chunks: AsyncIterable[str], content_type: str) -> AsyncGenerator[Output, None]:
    try:
        async for chunk in chunks:
            yield protocol.frame(chunk, content_type, last=False)
        yield protocol.frame("", content_type, last=True)
    except RequestError as error:
        if content_type == EVENTS:
            yield protocol.frame(failure_line(error, content_type), content_type, last=True)
        else:
            yield protocol.error_frame(error.code, error.message)


def _headers(inputs: Input) -> dict[str, str]:
    return {name.lower(): str(value) for name, value in inputs.get_properties().items()}


def _is_from_openai(headers: dict[str, str]) -> bool:
    """Its clients read a stream only as events, and yet ask for JSON."""
    return "x-stainless-lang" in headers or headers.get("user-agent", "").startswith(("OpenAI/", "AsyncOpenAI/"))
