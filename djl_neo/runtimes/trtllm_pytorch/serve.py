"""Answers requests with `tensorrt_llm.LLM`. Neither of LMI's handlers can start its PyTorch backend."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from djl_neo import logs
from djl_neo.model.config import read_config
from djl_neo.runtimes import TORCH_DTYPES, protocol
from djl_neo.runtimes.limits import context_length, limits_of
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.requests import wire
from djl_neo.runtimes.requests.job import Job, Sampling, Score, Token
from djl_neo.runtimes.requests.replies import Writer, model_list
from djl_neo.runtimes.requests.schemas import RequestError, bad_input
from djl_neo.runtimes.requests.served import ServedModel
from djl_neo.runtimes.requests.text import Transcript
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.trtllm.rules import default_length
from djl_neo.runtimes.trtllm.version import installed_version
from djl_neo.runtimes.trtllm_pytorch.rules import DEFAULT_VERSION, library_options, refuse_untrusted_code

logger = logging.getLogger(__name__)

FIRST_WITH_WHOLE_SAMPLER = (1, 3)
LACKING_BEFORE = ("repetition_penalty", "frequency_penalty", "presence_penalty", "min_p", "seed")  # taken, and ignored


async def load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    return PytorchRuntime(Library(deployment, properties, options))


class Library(ServedModel):
    """It is given token ids and returns token ids, so that prompts, text and stops are the embedded runtime's."""

    def __init__(self, folder: Path, properties: dict[str, Any], options: ServingOptions) -> None:
        self.version = installed_version() or DEFAULT_VERSION
        refuse_untrusted_code(folder, options, self.version)  # a finished deployment has had no plan on this host
        from tensorrt_llm import LLM
        from tensorrt_llm.llmapi import CapacitySchedulerPolicy, KvCacheConfig, SchedulerConfig

        super().__init__(folder, options)
        config = read_config(folder, options.trust_remote_code)
        limits = limits_of(options, default_length(config), context_length(config))
        self.vocab_size = config.shape.vocab_size
        self.max_input_len, self.max_seq_len = limits.max_input_len, limits.max_seq_len

        given, keywords = library_options(properties), asdict(limits)
        if policy := given.pop("batch_scheduler_policy", None):
            policy = CapacitySchedulerPolicy[policy.upper()]
            keywords["scheduler_config"] = SchedulerConfig(capacity_scheduler_policy=policy)
        if self.version == (1, 0):
            keywords["enable_mixed_sampler"] = True  # or every request is greedy
        self.llm = LLM(
            str(folder),
            dtype=TORCH_DTYPES.get(properties.get("dtype", ""), "auto"),
            trust_remote_code=options.trust_remote_code,
            tensor_parallel_size=int(properties.get("tensor_parallel_degree", 1)),
            pipeline_parallel_size=options.pipeline_parallel_degree,
            enable_chunked_prefill=limits.max_input_len > limits.max_num_tokens,
            kv_cache_config=KvCacheConfig(**given),
            **keywords,
        )

    def check(self, job: Job) -> None:
        if job.score_prompt:
            raise bad_input("this runtime does not score a prompt; leave out decoder_input_details, or echo")
        for name in LACKING_BEFORE if self.version < FIRST_WITH_WHOLE_SAMPLER else ():
            neutral = getattr(Sampling(), name)
            if getattr(job.sampling, name) != neutral and (job.sampling.temperature or name.endswith("penalty")):
                remedy = "leave it out" if neutral is None else f"send {neutral}, which also overrules the model's own"
                raise bad_input(f"TensorRT-LLM before 1.3 ignores {name}; {remedy}")

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        transcript = Transcript(job, self.tokenizer, self.eos_ids)
        result = self.llm.generate_async(job.prompt_ids, _sampling_params(job), streaming=True)
        try:
            async for step in result:
                output = step.outputs[0]  # all the tokens so far
                for place in range(transcript.count, len(output.token_ids)):
                    chosen, score = output.token_ids[place], None
                    if job.alternatives is not None:
                        score = _score(chosen, output.logprobs[place], job.alternatives)
                    token = transcript.add(chosen, score)
                    yield token
                    if token.finish_reason:
                        return
            reason = result.outputs[0].finish_reason
            raise RuntimeError(f"TensorRT-LLM ended it after {transcript.count} tokens, with the reason {reason!r}")
        finally:  # a stop, or a client who left
            if not result.finished:
                result.abort()


def _sampling_params(job: Job) -> Any:
    from tensorrt_llm import SamplingParams

    sampling = job.sampling
    choice: dict[str, Any] = {"top_k": 1}
    if sampling.temperature:
        # Without top_p it is greedy whatever the temperature, and without a seed every request has the same one.
        choice = {"temperature": sampling.temperature, "top_p": sampling.top_p, "min_p": sampling.min_p or None}
        choice["top_k"] = sampling.top_k if sampling.top_k > 0 else None
        choice["seed"] = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
    return SamplingParams(
        max_tokens=job.max_new_tokens,
        ignore_eos=True,  # or it would drop the token that stopped it
        detokenize=False,
        logprobs=None if job.alternatives is None else max(job.alternatives, 1),
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        **choice,
    )


def _score(chosen: int, listed: dict[int, Any], alternatives: int) -> Score | None:
    """Some versions list only the likeliest tokens, and a sampled one need not be among them."""
    scores = sorted((Score(token, each.logprob) for token, each in listed.items()), key=lambda score: -score.logprob)
    return Score(chosen, listed[chosen].logprob, scores[:alternatives]) if chosen in listed else None


class PytorchRuntime(Runtime):
    def __init__(self, library: Library) -> None:
        self.library, self.longest_prompt = library, library.longest_prompt

    async def next_token(self, prompt_ids: list[int]) -> int:
        (token,) = [token async for token in self.library.generate(Job(prompt_ids, 1))]
        return token.id

    def close(self) -> None:
        self.library.llm.shutdown()

    async def answer(self, inputs: Input) -> Output | AsyncGenerator[Output, None]:
        if wire.asks_for_models(inputs):
            return protocol.frame(model_list(self.library), protocol.JSON, last=True)
        try:
            writer = await asyncio.to_thread(self._accept, inputs)  # tokenizing would hold up other clients' streams
            return await wire.framed(self._lines(writer), writer.content_type, writer.streaming)
        except RequestError as error:
            return protocol.error_frame(error.code, error.message)

    def _accept(self, inputs: Input) -> Writer:
        with wire.reading(inputs) as request:
            writer = request.accept(self.library)
            self.library.check(writer.job)
            return writer

    async def _lines(self, writer: Writer) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(self.library.generate(writer.job)) as tokens:
                async for token in tokens:
                    for line in writer.add(token):
                        yield line
        except Exception as error:
            logger.exception("Generation failed")
            raise RequestError(protocol.FAILED, logs.mask(f"Generation failed: {error}")) from None
