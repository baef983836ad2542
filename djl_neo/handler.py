"""The door from DJL Serving. The first call loads the model, and every later call is a request.

The worker calls a function in plain mode and awaits one in async mode, so inside an event loop we return a coroutine.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from djl_neo import logs
from djl_neo.errors import NeoError
from djl_neo.host.processes import is_spare_rank
from djl_neo.runtimes import protocol
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.runtime import Runtime
from djl_neo.server import deadlock, worker_log


class Handler:
    def __init__(self) -> None:
        # Only the first call's properties are settings. Later calls carry a client's HTTP headers in their place.
        self.started = False
        self.runtime: Runtime | None = None
        self.smoothed = False

    def handle(self, inputs: Input) -> Any:
        async_mode = _in_event_loop()
        if not self.started:
            self.started = True
            loading = self._load(dict(inputs.get_properties()), async_mode)
            return loading if async_mode else asyncio.run(loading)
        return self._loaded().answer(inputs) if async_mode else self._loaded().answer_plain(inputs)

    def adapter_call(self, name: str, inputs: Input) -> Any:
        if _in_event_loop():
            return self._adapter_call(name, inputs, protocol.error_frame)
        return asyncio.run(self._adapter_call(name, inputs, protocol.error))

    async def _load(self, properties: dict[str, Any], async_mode: bool) -> Output | None:
        worker_log.configure()
        try:
            from djl_neo.server import startup  # here, so that a missing package is explained like any other failure

            if not is_spare_rank():
                started = await startup.start(properties, async_mode)
                self.runtime, self.smoothed = started.runtime, started.marker.smoothed
                if started.for_users_handle:  # only now, since it may pass its first call on to us
                    await self.runtime.offer_users_handle(started.for_users_handle)
        except Exception as error:
            # Of an exception, the server would report only "invoke handler failure".
            failure = logs.explain(error)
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
