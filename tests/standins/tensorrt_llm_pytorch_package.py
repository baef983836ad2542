"""A stand-in for the `tensorrt_llm` package where `LLM` is the PyTorch backend. See `runtimes.py`."""

import asyncio
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.standins import runtimes, unified_reader

runtimes.alias_submodules(__name__, "llmapi")

CapacitySchedulerPolicy = Enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT STATIC_BATCH")
KEYWORDS = """dtype enable_chunked_prefill enable_mixed_sampler kv_cache_config max_batch_size max_input_len
    max_num_tokens max_seq_len pipeline_parallel_size scheduler_config tensor_parallel_size trust_remote_code"""
END_ID = 2


@dataclass
class KvCacheConfig:
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float | None = None


@dataclass
class SchedulerConfig:
    capacity_scheduler_policy: CapacitySchedulerPolicy


@dataclass
class SamplingParams:
    max_tokens: int = 32
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: int | None = None
    ignore_eos: bool = False
    detokenize: bool = True

    def __post_init__(self):
        if (self.top_k or 0) < 0 or (self.seed or 0) < 0 or self.temperature == 0:
            raise ValueError(f"invalid sampling: {self}")


class LLM:
    def __init__(self, model, **keywords):
        if unknown := set(keywords) - set(KEYWORDS.split()):
            raise ValueError(f"LLM got invalid argument: {unknown.pop()}")
        if keywords.get("dtype", "auto") not in ("auto", "float16", "bfloat16"):
            raise ValueError(f"Unknown dtype {keywords['dtype']}")
        self.model, self.max_seq_len = unified_reader.load_model(Path(model)), keywords["max_seq_len"]
        runtimes.record("load", model=model, **keywords)

    def generate_async(self, inputs, sampling_params, streaming=False):
        if len(inputs) + sampling_params.max_tokens > self.max_seq_len:
            raise ValueError("The sum of prompt length and max_tokens should not exceed max_seq_len")
        runtimes.record("generate", **asdict(sampling_params))
        return RequestOutput(self.model, inputs, sampling_params)

    def shutdown(self):
        runtimes.record("shutdown")


class RequestOutput:
    """Like the real one, it yields itself, and its one output grows. Tokens may arrive several at a time."""

    def __init__(self, model, prompt_ids, parameters):
        self.model, self.prompt_ids, self.parameters, self.finished = model, prompt_ids, parameters, False
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[], finish_reason=None)]

    def abort(self):
        runtimes.record("abort", after=len(self.outputs[0].token_ids))

    async def __aiter__(self):
        output, parameters = self.outputs[0], self.parameters
        for token in runtimes.greedy(self._logits, self.prompt_ids, parameters.max_tokens):
            if token == END_ID and not parameters.ignore_eos:
                output.finish_reason = "stop"
                break
            output.token_ids.append(token)
            if parameters.logprobs:
                values, ids = self.latest.log_softmax(-1).topk(parameters.logprobs)
                listed = (SimpleNamespace(logprob=value) for value in values.tolist())
                output.logprobs.append(dict(zip(ids.tolist(), listed, strict=True)))
            if len(output.token_ids) % 3 != 2 and len(output.token_ids) < parameters.max_tokens:
                yield self
                await asyncio.sleep(0)
        self.finished, output.finish_reason = True, output.finish_reason or "length"
        yield self

    def _logits(self, ids):
        self.latest = self.model(torch.tensor([ids])).logits[0, -1]
        return self.latest
