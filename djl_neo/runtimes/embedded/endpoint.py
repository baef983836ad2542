"""Queues requests for the one thread that runs the model, and streams each reply to its reader."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from djl_neo.errors import InputError, NeoError
from djl_neo.runtimes.embedded.adapters import read_adapter
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.limits import DEFAULT_BATCH_SIZE
from djl_neo.runtimes.protocol import BUSY, FAILED
from djl_neo.runtimes.requests.job import Job, Token
from djl_neo.runtimes.requests.replies import Writer
from djl_neo.runtimes.requests.schemas import RequestError
from djl_neo.runtimes.requests.wire import Envelope
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.settings.model_py import hooks

__all__ = ["Endpoint", "Reply", "RequestError"]

logger = logging.getLogger(__name__)

# A chunk and the promise of the next, or None at the end. Futures can be waited for by a thread and by an event loop.
Link = Future["tuple[str, Link] | None"]


def promise() -> Link:
    link: Link = Future()
    link.set_running_or_notify_cancel()  # so that a reader's cancellation cannot take it from under the writer
    return link


class Reply:
    """The chunks of one reply, each a line of JSON, for one reader. A reader who leaves early ends the generation."""

    def __init__(self, writer: Writer) -> None:
        self.streaming, self.content_type = writer.streaming, writer.content_type
        self.cancelled = False
        self._unread = self._unwritten = promise()

    def cancel(self) -> None:
        self.cancelled = True

    def write(self, chunk: str) -> None:
        link, self._unwritten = self._unwritten, promise()
        link.set_result((chunk, self._unwritten))

    def end(self, error: RequestError | None) -> None:
        if error:
            self._unwritten.set_exception(error)
        else:
            self._unwritten.set_result(None)

    def __iter__(self) -> Iterator[str]:
        try:
            while link := self._unread.result():
                chunk, self._unread = link
                yield chunk
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[str]:
        try:
            while link := await asyncio.wrap_future(self._unread):
                chunk, self._unread = link
                yield chunk
        finally:
            self.cancel()


class Endpoint:
    def __init__(self, folder: Path, options: ServingOptions) -> None:
        self.worker = ThreadPoolExecutor(1, thread_name_prefix="embedded")
        # Loaded where it will run: every thread that computes gets its own OpenMP pool, and two pools compete.
        self.engine = self.worker.submit(Engine, folder, options).result()
        self.capacity = options.max_rolling_batch_size or DEFAULT_BATCH_SIZE
        self.free_slots = threading.BoundedSemaphore(self.capacity)
        self.closed = False

    def submit(self, request: bytes | Envelope) -> Reply:
        """Checks a request and queues it, without waiting for the model."""
        writer = (request if isinstance(request, Envelope) else Envelope(request)).accept(self.engine)
        if not self.free_slots.acquire(blocking=False):
            raise RequestError(
                BUSY, f"The queue is full with {self.capacity} requests; retry, or raise option.max_rolling_batch_size"
            )
        reply = Reply(writer)
        try:
            self.worker.submit(self._answer, writer, reply)
        except RuntimeError:  # how an executor says that it was shut down
            self.free_slots.release()
            raise closing() from None
        return reply

    def run(self, job: Job) -> list[Token]:
        """All of a job's tokens, made as a request's would be."""
        return self.worker.submit(lambda: list(self.engine.generate(job))).result()

    def register(self, name: str, folder: Path) -> None:
        if unused := hooks(folder):
            raise InputError(
                f"An adapter's own {min(unused)} is called only with option.runtime=vllm; remove its model.py"
            )
        self.engine.adapters[name] = read_adapter(folder, self.engine.model)
        self.engine.takes_adapters = True

    def close(self) -> None:
        """Fails the requests that are running or waiting, and ends the thread."""
        self.closed = True
        self.worker.shutdown()

    def _answer(self, writer: Writer, reply: Reply) -> None:
        failure = None
        try:
            for token in self._tokens(writer.job, reply):
                for line in writer.add(token):
                    reply.write(line)
        except RequestError as error:
            failure = RequestError(error.code, error.message)  # without the traceback, which holds tensors
        except Exception as error:
            logger.error("Generation failed: %s", error, exc_info=not isinstance(error, NeoError))
            failure = RequestError(FAILED, f"Generation failed: {error}")
        self.free_slots.release()  # first, so that a client who sends again at once finds the slot free
        reply.end(failure)

    def _tokens(self, job: Job, reply: Reply) -> Iterator[Token]:
        with contextlib.closing(self.engine.generate(job)) as tokens:  # which takes its adapter off again
            while not (self.closed or reply.cancelled):
                token = next(tokens)
                yield token
                if token.finish_reason:
                    return
        raise closing() if self.closed else RequestError(FAILED, "The request was cancelled")


def closing() -> RequestError:
    return RequestError(BUSY, "The model is being unloaded")
