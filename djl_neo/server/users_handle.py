"""Calls the `handle` in a user's model.py. As in LMI's vLLM handler, it gets each call first; None passes it on."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from djl_neo import logs
from djl_neo.errors import InputError
from djl_neo.runtimes import protocol
from djl_neo.runtimes.protocol import Input
from djl_neo.settings.model_py import HANDLE, MODEL_PY, import_model_py

logger = logging.getLogger(__name__)

RUNNING = ContextVar("in the user's handle", default=False)  # it may call our `handle` in turn


class UsersHandle:
    def __init__(self, function: Callable[[Input], Any]) -> None:
        self.function = function

    async def first_call(self, inputs: Input, async_mode: bool) -> None:
        """Passes on the server's init call. A failure here fails the start."""
        with _running():
            reply = self.function(inputs)
            if inspect.isawaitable(reply):
                reply = await reply
            elif async_mode:  # its replies would be in the plain protocol, which the server cannot read then
                raise InputError(f"The `handle` in {MODEL_PY} is not `async def`, which option.async_mode=true needs")
        if getattr(reply, "code", 200) >= 300:
            raise InputError(f"The `handle` in {MODEL_PY} failed its first call: {reply.message}")

    async def answer(self, inputs: Input, otherwise: Callable[[Input], Awaitable[Any]]) -> Any:
        try:
            with _running():
                reply = await self.function(inputs)
        except Exception as error:
            logger.exception("The `handle` in %s failed", MODEL_PY)
            return protocol.error_frame(protocol.FAILED, logs.mask(f"Custom handler failed: {error}"))
        return await otherwise(inputs) if reply is None else reply

    def answer_plain(self, inputs: Input, otherwise: Callable[[Input], Any]) -> Any:
        with _running():
            reply = self.function(inputs)
        return otherwise(inputs) if reply is None else reply


def load_users_handle(home: Path | None, async_mode: bool) -> UsersHandle | None:
    """Imports model.py and returns its `handle`, if any. The worker has already run the file, to find formatters."""
    function = getattr(import_model_py(home), HANDLE, None)
    if not callable(function):
        return None
    if inspect.iscoroutinefunction(function) and not async_mode:
        raise InputError(f"The `handle` in {MODEL_PY} is `async def`; set option.async_mode=true")
    return UsersHandle(function)


@contextmanager
def _running() -> Iterator[None]:
    before = RUNNING.set(True)
    try:
        yield
    finally:
        RUNNING.reset(before)
