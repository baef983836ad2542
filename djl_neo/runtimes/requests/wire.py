"""A request's body out of the worker's `Input`, and a reply's lines into the frames of async mode."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager

from djl_neo import logs
from djl_neo.runtimes import protocol
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.requests.schemas import RequestError

FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")


@contextmanager
def reading(inputs: Input) -> Iterator[bytes]:
    """Gives the body. Whatever fails inside is that request's failure."""
    # curl's default type. The server has split such a body into fields, so the JSON is gone.
    if (inputs.get_property("Content-Type") or "").lower().startswith(FORMS):
        raise RequestError(protocol.FAILED, "The request came as a form; send Content-Type: application/json")
    try:
        yield bytes(inputs.get_as_bytes() or b"")
    except RequestError:
        raise
    except Exception as error:  # the worker would log it as it is, with whatever the client put into it
        raise RequestError(protocol.FAILED, str(logs.explain(error))) from None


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
        yield protocol.error_frame(error.code, error.message)
