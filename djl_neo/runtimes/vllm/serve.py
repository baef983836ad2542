"""Hand the checkpoint to LMI's vLLM handler."""

import logging
import uuid
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.runtime import Runtime, StockRuntime, shortest_limit, stock_module
from djl_neo.runtimes.vllm import STOCK_HANDLER
from djl_neo.settings.options import Options

logger = logging.getLogger(__name__)

_IN_USERS_HANDLE = ContextVar("in the user's handle", default=False)  # which may pass a request on to ours


async def load(deployment: Path, properties: dict[str, Any], options: Options) -> Runtime:
    module = stock_module(STOCK_HANDLER, "vllm")
    try:
        await module.service.initialize(properties)
    except SystemExit as error:  # the handler gives the options to argparse, and an exit would end the event loop
        raise InputError("vLLM refused one of the options passed through to it; the line above names it") from error
    engine = module.service.vllm_engine
    # Up to 0.10, an option such as an FP8 KV cache makes vLLM fall back to its first engine, which has other names.
    model = getattr(engine, "model_config", None) or await engine.get_model_config()
    return VllmRuntime(module, shortest_limit([], model.max_model_len))


class VllmRuntime(StockRuntime):
    users_handle: Any = None

    async def offer_users_handle(self, properties: dict[str, Any]) -> None:
        """As LMI's handler does, this gives it the server's first call too."""
        if not hasattr(self.module, "CustomHandlerService"):
            logger.warning("The `handle` in model.py is not called: this image's vLLM handler has no place for one")
            return
        self.users_handle = self.module.CustomHandlerService(properties)
        if not self.users_handle.initialized:
            raise InputError("model.py has a `handle`, but cannot be imported; run it with Python to see why")
        first_call = self.module.Input()
        first_call.properties = dict(properties)
        await self._ask_users_handle(first_call)

    async def answer(self, inputs: Input) -> Output | AsyncGenerator[Output, None]:
        if self.users_handle and not _IN_USERS_HANDLE.get():
            reply = await self._ask_users_handle(inputs)
            if reply is not None:
                return reply
        return None if _IN_USERS_HANDLE.get() and inputs.is_empty() else await super().answer(inputs)

    async def _ask_users_handle(self, inputs: Input) -> Any:
        before = _IN_USERS_HANDLE.set(True)
        try:
            return await self.users_handle.handle(inputs)
        finally:
            _IN_USERS_HANDLE.reset(before)

    async def next_token(self, prompt_ids: list[int]) -> int:
        from vllm import SamplingParams

        greedy = SamplingParams(max_tokens=1, temperature=0.0, ignore_eos=True)
        steps = self.service.vllm_engine.generate({"prompt_token_ids": prompt_ids}, greedy, f"probe-{uuid.uuid4()}")
        return [step async for step in steps][-1].outputs[0].token_ids[0]

    def close(self) -> None:
        engine = self.service.vllm_engine
        (getattr(engine, "shutdown", None) or engine.shutdown_background_loop)()
