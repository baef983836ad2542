"""Defines `Runtime`, a loaded model that answers requests, and its base class for LMI's own handlers."""

import asyncio
import importlib
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from types import AsyncGeneratorType, ModuleType
from typing import Any

from djl_neo import logs
from djl_neo.errors import NeoError
from djl_neo.evaluate.distance import Prediction
from djl_neo.runtimes import protocol
from djl_neo.runtimes.protocol import Input, Output

logger = logging.getLogger(__name__)


class Runtime(ABC):
    """A model in memory, as a backend's `load` returns it."""

    longest_prompt: int
    decoding_steps = 16  # that the self-test takes from each of its texts
    unsimulated: str | None = None  # a setting by which it rightly computes something else than the checkpoint does

    @abstractmethod
    async def decode(self, prompt_ids: list[int], count: int) -> list[Prediction]:
        """`count` greedy tokens, past any end token. The first comes from the prefill, the others from decoding."""

    async def prefill(self, ids: list[int], ends: Sequence[int]) -> list[Prediction]:
        """The prediction after each prompt `ids[:end]`. A runtime that scores prompts needs only one request for it."""
        longest_first = (self.decode(ids[:end], 1) for end in reversed(ends))  # which fills a prefix cache for the rest
        return [first for (first,) in reversed(await asyncio.gather(*longest_first))]

    @abstractmethod
    async def answer(self, inputs: Input) -> Output | AsyncGenerator[Output, None]:
        """Answer in async mode, with one frame or a stream of them."""

    @abstractmethod
    def close(self) -> None:
        """Free the GPU. The server kills a worker outright, which would leave the runtime's own processes running."""

    def answer_plain(self, inputs: Input) -> Output:
        raise NeoError("This runtime answers in async mode only; set option.async_mode=true")

    async def adapter_call(self, name: str, inputs: Input) -> Output:
        raise NeoError("This runtime loads no adapters; serve them with option.runtime=vllm, in LMI 0.34 or later")


class StockRuntime(Runtime):
    """One of LMI's handler modules, which gets each request as it came.

    We call the module's `service`, not its `handle`: that would look for a handler in model.py, which may be ours.
    """

    def __init__(self, module: ModuleType, longest_prompt: int) -> None:
        self.module = module
        self.service = module.service
        self.longest_prompt = longest_prompt

    async def answer(self, inputs: Input) -> Output | AsyncGenerator[Output, None]:
        reply = await self.service.inference(inputs)
        return _ending_on_error(reply) if isinstance(reply, AsyncGeneratorType) else reply

    async def adapter_call(self, name: str, inputs: Input) -> Output:
        return (
            await getattr(self.module, name)(inputs)
            if hasattr(self.module, name)
            else await super().adapter_call(name, inputs)
        )


async def _ending_on_error(frames: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
    """The worker sends nothing for an exception inside a stream, and the client would wait for its timeout."""
    try:
        async for frame in frames:
            yield frame
    except Exception as error:
        logger.exception("A stream failed")
        yield protocol.error_frame(protocol.FAILED, logs.mask(f"Generation failed: {error}"))


def stock_module(name: str, runtime: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise NeoError(
            f"option.runtime={runtime} needs LMI's handler {name}, which cannot be imported ({error}); "
            "run in the LMI image of that runtime, 0.33 or later, or set option.runtime=embedded"
        ) from error


def predictions(tokens: Sequence[int], listed: Sequence[Mapping[int, Any]] | None) -> list[Prediction]:
    """From vLLM's or TensorRT-LLM's lists of `Logprob` by token id, which may be missing."""
    if not listed or len(listed) != len(tokens):
        listed = [{}] * len(tokens)
    logprobs = ({token: each.logprob for token, each in step.items()} for step in listed)
    return list(map(Prediction, tokens, logprobs))


def shortest_limit(prompt_limits: list[Any], sequence_limit: Any) -> int:
    """The longest prompt that leaves room for one new token. Limits are numbers, their text, or None for none."""
    limits = [int(limit) for limit in prompt_limits if limit] + ([int(sequence_limit) - 1] if sequence_limit else [])
    return min(limits, default=sys.maxsize)
