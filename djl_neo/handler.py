"""Answers DJL Serving's calls. The first loads the model, and every later one is a request.

The worker calls a function in plain mode and awaits one in async mode, so inside an event loop we return a coroutine.
"""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from djl_neo import logs
from djl_neo.errors import NeoError
from djl_neo.host.processes import is_spare_rank
from djl_neo.runtimes import protocol
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.runtime import Runtime
from djl_neo.server import deadlock, worker_log
from djl_neo.server.users_handle import RUNNING, UsersHandle


class Handler:
    def __init__(self) -> None:
        # Only the first call's properties are settings. Later calls carry a client's HTTP headers in their place.
        self.started = False
        self.runtime: Runtime | None = None
        self.smoothed = False
        self.async_mode = False
        self.users_handle: UsersHandle | None = None

    def handle(self, inputs: Input) -> Any:
        if not self.started:
            self.started, self.async_mode = True, _in_event_loop()
            loading = self._load(inputs, self.async_mode)
            return loading if self.async_mode else asyncio.run(loading)
        if RUNNING.get() and inputs.is_empty():  # the user's handle passes its first call on, and we have had ours
            return asyncio.sleep(0) if self.async_mode else None
        runtime, first = self._loaded(), None if RUNNING.get() else self.users_handle
        if _in_event_loop():
            return first.answer(inputs, runtime.answer) if first else runtime.answer(inputs)
        return first.answer_plain(inputs, runtime.answer_plain) if first else runtime.answer_plain(inputs)

    def adapter_call(self, name: str, inputs: Input) -> Any:
        if _in_event_loop():
            return self._adapter_call(name, inputs, protocol.error_frame)
        return asyncio.run(self._adapter_call(name, inputs, protocol.error))

    async def _load(self, inputs: Input, async_mode: bool) -> Output | None:
        worker_log.configure()
        try:
            from djl_neo.server import startup  # here, so that a missing package is explained like any other failure

            if not is_spare_rank():
                started = await startup.start(dict(inputs.get_properties()), async_mode)
                self.runtime, self.smoothed = started.runtime, started.marker.smoothed
                self.users_handle = started.users_handle
                if self.users_handle:  # only now, since it may pass its first call on to us
                    first_call = copy.copy(inputs)
                    first_call.properties = started.properties
                    await self.users_handle.first_call(first_call, async_mode)
        except Exception as error:
            # Of an exception, the server would report only "invoke handler failure".
            failure = logs.explain(error)
            if self.runtime:
                self.runtime.close()
                self.runtime = None
            worker_log.log_failed_start(failure)
            if async_mode:
                deadlock.stop_starting_server()
            return protocol.error(protocol.FAILED, str(failure))
        return None

    async def _adapter_call(self, name: str, inputs: Input, refusal: Callable[[int, str], Output]) -> Output:
        try:
            if self.smoothed:
                raise NeoError(
                    "Smoothing rescaled this model's channels, so adapters trained on the original do not fit it; "
                    "use option.quantize=fp8, int8 or gptq"
                )
            return await self._loaded().adapter_call(name, inputs)
        except NeoError as error:
            return refusal(protocol.FAILED, str(error))

    def _loaded(self) -> Runtime:
        if self.runtime is None:
            raise NeoError("This worker holds no model; the server's log has the cause")
        return self.runtime


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


HANDLER = Handler()
