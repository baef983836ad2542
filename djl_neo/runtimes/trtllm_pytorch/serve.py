"""Answers requests with `tensorrt_llm.LLM`. Neither of LMI's handlers can start its PyTorch backend."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from djl_neo import logs
from djl_neo.errors import InputError
from djl_neo.evaluate.distance import LISTED_TOKENS, Prediction
from djl_neo.host.gpus import dotted
from djl_neo.model.config import read_config
from djl_neo.report.files import REPORT_JSON, read_report
from djl_neo.runtimes import TORCH_DTYPES, protocol
from djl_neo.runtimes.limits import context_length, limits_of, unsimulated_rope
from djl_neo.runtimes.protocol import Input, Output
from djl_neo.runtimes.requests import wire
from djl_neo.runtimes.requests.formatters import Formatters
from djl_neo.runtimes.requests.grammars import can_guide
from djl_neo.runtimes.requests.job import Job, Score, Token
from djl_neo.runtimes.requests.replies import Writer, model_list
from djl_neo.runtimes.requests.schemas import RequestError, bad_input
from djl_neo.runtimes.requests.served import ServedModel
from djl_neo.runtimes.requests.text import Transcript
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.trtllm import version
from djl_neo.runtimes.trtllm.rules import default_length
from djl_neo.runtimes.trtllm_pytorch.rules import DEFAULT_VERSION, library_options, refuse_untrusted_code
from djl_neo.runtimes.trtllm_pytorch.sampling_params import WITH_TOP_LOGPROBS, SamplingTranslator

logger = logging.getLogger(__name__)

_UNSTREAMED_TOKENS = 16  # in one call of a library that cannot stream


async def load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    return PytorchRuntime(Library(deployment, properties, options))


class Library(ServedModel):
    """It is given token ids and returns token ids, so that prompts, text and stops are the embedded runtime's."""

    def __init__(self, folder: Path, properties: dict[str, Any], options: ServingOptions) -> None:
        release = version.installed_release() or dotted(DEFAULT_VERSION)
        refuse_untrusted_code(folder, options, release)  # a finished deployment has had no plan on this host
        degree = _degree(folder, int(properties.get("tensor_parallel_degree", 1)), options)
        self.sampling = SamplingTranslator(release)
        from tensorrt_llm import LLM
        from tensorrt_llm.llmapi import CapacitySchedulerPolicy, KvCacheConfig, SchedulerConfig

        super().__init__(folder, options)
        self.formatters = Formatters.load(options.home)
        config = read_config(folder, options.trust_remote_code)
        limits = limits_of(options, default_length(config), context_length(config))
        self.vocab_size = config.shape.vocab_size
        self.unsimulated = unsimulated_rope(config)
        self.max_input_len, self.max_seq_len = limits.max_input_len, limits.max_seq_len

        given, keywords = library_options(properties), asdict(limits) | self.sampling.llm_keywords
        self.guides = given.pop("guided_decoding_backend", None) != "none" and can_guide(self.tokenizer)
        if self.guides:
            keywords["guided_decoding_backend"] = "llguidance"
        if policy := given.pop("batch_scheduler_policy", None):
            policy = CapacitySchedulerPolicy[policy.upper()]
            keywords["scheduler_config"] = SchedulerConfig(capacity_scheduler_policy=policy)
        self.llm = LLM(
            str(folder),
            dtype=TORCH_DTYPES.get(properties.get("dtype", ""), "auto"),
            trust_remote_code=options.trust_remote_code,
            tensor_parallel_size=degree,
            pipeline_parallel_size=options.pipeline_parallel_degree,
            enable_chunked_prefill=limits.max_input_len > limits.max_num_tokens,
            kv_cache_config=KvCacheConfig(**given),
            **keywords,
        )

    def check(self, job: Job) -> None:
        if job.score_prompt:
            raise bad_input("this runtime does not score a prompt; leave out decoder_input_details, or echo")
        if job.schema and not self.guides:  # the library would pass over the schema
            raise bad_input("option.guided_decoding_backend=none rules out response_format and a forced tool_choice")
        self.sampling.check(job)

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """Calls the library until the reply is done. Each further call reuses the KV cache of the one before."""
        transcript, ids = Transcript(job, self.tokenizer, self.eos_ids), list(job.prompt_ids)
        while True:
            is_guided = transcript.is_guided
            async with aclosing(self._call(job, list(ids), is_guided)) as chosen:
                async for token_id, score in chosen:
                    ids.append(token_id)
                    token = transcript.add(token_id, score)
                    yield token
                    if token.finish_reason:
                        return
                    if transcript.is_guided != is_guided:  # the library's grammar holds from a call's first token
                        break

    async def _call(self, job: Job, ids: list[int], is_guided: bool) -> AsyncGenerator[tuple[int, Score | None], None]:
        """What the library cannot stream is asked for a few tokens at a time, unless that would restart a grammar."""
        from tensorrt_llm import SamplingParams
        from tensorrt_llm.llmapi import GuidedDecodingParams

        streaming, keywords = self.sampling.can_stream(job), self.sampling.keywords(job)
        left = job.max_new_tokens - (len(ids) - len(job.prompt_ids))
        count = left if streaming or is_guided else min(left, _UNSTREAMED_TOKENS)
        if is_guided:  # a grammar takes no token after its EOS, so the library itself has to stop there
            keywords |= {"guided_decoding": GuidedDecodingParams(json=job.schema), "ignore_eos": False}
        result = self.llm.generate_async(ids, SamplingParams(max_tokens=count, **keywords), streaming=streaming)
        given = 0
        try:
            async for step in result:
                output = step.outputs[0]  # all of this call's tokens so far
                while given < len(output.token_ids):
                    token, listed = output.token_ids[given], {} if job.alternatives is None else output.logprobs[given]
                    given += 1
                    yield token, self.sampling.score(job, token, listed)
        finally:  # a stop, or a client who left
            if not result.finished:
                result.abort()
        reason = result.outputs[0].finish_reason
        if is_guided and reason == "stop":  # it has dropped the EOS
            yield self.tokenizer.eos_token_id, None
        elif given < count:
            raise RuntimeError(f"TensorRT-LLM ended it after {given} of {count} tokens, with the reason {reason!r}")


def _degree(folder: Path, offered: int, options: ServingOptions) -> int:
    """The server offers all of its GPUs unless the user names a number, and the library may load that split wrongly."""
    report = read_report(folder) if (folder / REPORT_JSON).is_file() else {}
    valid = report.get("valid_tensor_parallel_degrees") or [offered]
    if offered in valid:
        return offered
    if options.tensor_parallel_degree:
        raise InputError(
            f"option.tensor_parallel_degree={offered} cannot work for this deployment; "
            f"valid degrees: {', '.join(map(str, valid))}."
        )
    degree = max((each for each in valid if each < offered), default=1)
    logger.warning("Using %d of the %d GPUs, the most that this deployment splits among", degree, offered)
    return degree


class PytorchRuntime(Runtime):
    def __init__(self, library: Library) -> None:
        self.library, self.longest_prompt = library, library.longest_prompt
        self.unsimulated = library.unsimulated

    async def decode(self, prompt_ids: list[int], count: int) -> list[Prediction]:
        listed = LISTED_TOKENS if self.library.sampling.has(WITH_TOP_LOGPROBS) else None
        return [token.prediction async for token in self.library.generate(Job(prompt_ids, count, alternatives=listed))]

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
        with wire.reading(inputs, self.library) as request:
            writer = request.accept(self.library)
            self.library.check(writer.job)
            return writer

    async def _lines(self, writer: Writer) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(self.library.generate(writer.job)) as tokens:
                async for token in tokens:
                    for line in writer.add(token):
                        yield line
        except RequestError:
            raise
        except Exception as error:
            logger.exception("Generation failed")
            raise RequestError(protocol.FAILED, logs.mask(f"Generation failed: {error}")) from None
