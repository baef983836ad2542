"""Connects the embedded endpoint to DJL Serving's plain and async protocols."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from pathlib import Path
from typing import Any

from djl_neo.errors import NeoError
from djl_neo.evaluate.distance import LISTED_TOKENS, Prediction
from djl_neo.runtimes import protocol
from djl_neo.runtimes.embedded.endpoint import Endpoint, Reply, RequestError
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.requests import wire
from djl_neo.runtimes.requests.formatters import Formatters
from djl_neo.runtimes.requests.job import Job
from djl_neo.runtimes.requests.replies import model_list
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions


async def load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    formatters = Formatters.load(options.home)
    endpoint = Endpoint(deployment, options)
    endpoint.engine.formatters = formatters
    endpoint.engine.answer_to(*map(properties.get, ("served_model_name", "modelName", "model_dir")))
    return EmbeddedRuntime(endpoint)


class EmbeddedRuntime(Runtime):
    decoding_steps = 8  # one request runs at a time, so more would be a large part of a warm start

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.longest_prompt = endpoint.engine.longest_prompt

    async def decode(self, prompt_ids: list[int], count: int) -> list[Prediction]:
        return [token.prediction for token in self.endpoint.run(Job(prompt_ids, count, alternatives=LISTED_TOKENS))]

    async def prefill(self, ids: list[int], ends: Sequence[int]) -> list[Prediction]:
        (token,) = self.endpoint.run(Job(ids, 1, alternatives=LISTED_TOKENS, score_prompt=True))
        found = [Prediction(score.alternatives[0].id, score.logprobs) for score in token.prompt_scores]
        found.append(token.prediction)
        return [found[end - 1] for end in ends]

    def close(self) -> None:
        self.endpoint.close()

    async def answer(self, inputs: Input) -> Output | AsyncGenerator[Output, None]:
        if wire.asks_for_models(inputs):
            return protocol.frame(model_list(self.endpoint.engine), protocol.JSON, last=True)
        try:
            reply = await asyncio.to_thread(self._submit, inputs)  # tokenizing would hold up other clients' streams
            return await wire.framed(reply, reply.content_type, reply.streaming)
        except RequestError as error:
            return protocol.error_frame(error.code, error.message)

    def answer_plain(self, inputs: Input) -> Output:
        # A client's header named batch_size satisfies `is_batch` too, but its body then has the usual key.
        if inputs.is_batch() and not inputs.contains_key("data"):
            return protocol.batch([self._batched_text(request) for request in inputs.get_batches()])
        if wire.asks_for_models(inputs):
            return protocol.whole(model_list(self.endpoint.engine), protocol.JSON)
        try:
            reply = self._submit(inputs)
            if reply.streaming:
                return protocol.stream(_lines(reply), reply.content_type)
            return protocol.whole("".join(reply), reply.content_type)
        except RequestError as error:
            return protocol.error(error.code, error.message)

    async def adapter_call(self, name: str, inputs: Input) -> Output:
        adapter, known = inputs.get_property("name"), self.endpoint.engine.adapters
        if name != "register_adapter" and adapter not in known:
            raise NeoError(f"The adapter {adapter!r} is not registered")
        if name == "unregister_adapter":
            del known[adapter]
        else:
            await asyncio.to_thread(self.endpoint.register, adapter, Path(inputs.get_property("src")))
        done = {"register_adapter": "registered", "update_adapter": "updated", "unregister_adapter": "unregistered"}
        return protocol.adapter_reply(f"Adapter {inputs.get_property('alias') or adapter} {done[name]}")

    def _batched_text(self, inputs: Input) -> str:
        """A dynamic batch shares one status and cannot stream, so a failure is told in that request's body."""
        try:
            return "".join(_lines(self._submit(inputs)))
        except RequestError as error:
            return protocol.error_json(error.code, error.message)

    def _submit(self, inputs: Input) -> Reply:
        with wire.reading(inputs, self.endpoint.engine) as request:
            return self.endpoint.submit(request)


def _lines(reply: Reply) -> Iterator[str]:
    try:
        yield from reply
    except RequestError as error:
        yield wire.failure_line(error, reply.content_type)
