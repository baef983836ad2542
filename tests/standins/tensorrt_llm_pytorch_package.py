"""A stand-in for the `tensorrt_llm` package where `LLM` is the PyTorch backend. See `runtimes.py`.

It goes by the version in its package metadata. Where that release would ignore a field in silence, it raises.
"""

import asyncio
import json
from dataclasses import asdict, dataclass
from enum import Enum
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch
from packaging.version import Version

from tests.standins import runtimes, unified_reader

runtimes.alias_submodules(__name__, "llmapi")

CapacitySchedulerPolicy = Enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT STATIC_BATCH")
KEYWORDS = """dtype enable_chunked_prefill guided_decoding_backend kv_cache_config max_batch_size max_input_len
    max_num_tokens max_seq_len pipeline_parallel_size scheduler_config tensor_parallel_size trust_remote_code"""
END_ID = 2


def before(release):
    return Version(metadata.version("tensorrt_llm")) < Version(release)


@dataclass
class KvCacheConfig:
    enable_block_reuse: bool = True
    free_gpu_memory_fraction: float | None = None


@dataclass
class SchedulerConfig:
    capacity_scheduler_policy: CapacitySchedulerPolicy


@dataclass(kw_only=True)
class GuidedDecodingParams:
    json: str


@dataclass
class SamplingParams:
    guided_decoding: GuidedDecodingParams | None = None
    max_tokens: int = 32
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logprobs: int | None = None
    ignore_eos: bool = False
    detokenize: bool = True

    def __post_init__(self):
        if (self.top_k or 0) < 0 or (self.seed or 0) < 0 or self.temperature == 0:
            raise ValueError(f"invalid sampling: {self}")
        if before("1.2") and self.prompt_ignore_length is not None:
            raise TypeError("unexpected keyword argument 'prompt_ignore_length'")
        if before("1.2") and (self.logprobs or 0) > 1:
            raise ValueError("only logprobs=1 is supported")
        penalized = self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1)
        assert not (before("1.3.0rc24") and (penalized or self.min_p)), f"it would ignore some of {self}"
        if before("1.1"):
            assert self.temperature in (None, 1), "it would ignore the temperature"
            assert self.top_k is None or self.top_p is None, "it would ignore top_k"


class LLM:
    def __init__(self, model, **keywords):
        self.samples = not before("1.1") or keywords.pop("enable_mixed_sampler", False)
        if unknown := set(keywords) - set(KEYWORDS.split()):
            raise ValueError(f"LLM got invalid argument: {unknown.pop()}")
        if keywords.get("dtype", "auto") not in ("auto", "float16", "bfloat16"):
            raise ValueError(f"Unknown dtype {keywords['dtype']}")
        config = json.loads(Path(model, "config.json").read_text())
        if config["architectures"][0] in ("GemmaForCausalLM", "Gemma2ForCausalLM"):
            raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {config['architectures'][0]}")
        loaded_as = config.get("torch_dtype") or config.get("dtype")
        assert keywords.get("dtype", "auto") in ("auto", loaded_as), f"it would run in {loaded_as}"
        self.model = unified_reader.load_model(Path(model), keywords["tensor_parallel_size"])
        self.last_logits = runtimes.with_prefix_cache(lambda ids: self.model(torch.tensor([ids])).logits[0])
        self.max_seq_len = keywords["max_seq_len"]
        self.folder, self.guided_backend = model, keywords.get("guided_decoding_backend")
        runtimes.record("load", model=model, **keywords)

    def generate_async(self, inputs, sampling_params, streaming=False):
        if len(inputs) + sampling_params.max_tokens > self.max_seq_len:
            raise ValueError("The sum of prompt length and max_tokens should not exceed max_seq_len")
        assert self.samples or sampling_params.temperature is None, "it would be greedy"
        assert not (before("1.1") and streaming and sampling_params.logprobs), "logprobs would outrun the tokens"
        if sampling_params.presence_penalty or sampling_params.frequency_penalty:
            assert sampling_params.prompt_ignore_length == len(inputs), "it would penalize the prompt's tokens"
        runtimes.record("generate", **asdict(sampling_params))
        guide = sampling_params.guided_decoding
        assert not guide or self.guided_backend == "llguidance", "it would ignore the schema"
        assert not (guide and sampling_params.ignore_eos), "its matcher would fail on the token after the EOS"
        logits = self.guided(guide.json, len(inputs)) if guide else self.last_logits
        return RequestOutput(logits, inputs, sampling_params, streaming)

    def guided(self, schema, start):
        """The real library's matcher, from the first token of this call."""
        import llguidance

        def logits(ids):
            found = self.last_logits(ids)
            vocabulary = llguidance.LLTokenizer(str(Path(self.folder, "tokenizer.json")), len(found), END_ID)
            matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_json_schema(schema))
            assert matcher.consume_tokens(list(ids[start:]))
            return found.masked_fill(torch.tensor(list(matcher.compute_logit_bias())) == 0, -torch.inf)

        return logits

    def shutdown(self):
        runtimes.record("shutdown")


class RequestOutput:
    """Like the real one, it yields itself, and its one output grows. Tokens may arrive several at a time."""

    def __init__(self, model, prompt_ids, parameters, streaming):
        self.streaming = streaming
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
                if before("1.1") and parameters.top_k:  # scored after the filter
                    values = values - self.latest.log_softmax(-1).topk(parameters.top_k).values.logsumexp(0)
                listed = (SimpleNamespace(logprob=value) for value in values.tolist())
                output.logprobs.append(dict(zip(ids.tolist(), listed, strict=True)))
            if self.streaming and len(output.token_ids) % 3 != 2 and len(output.token_ids) < parameters.max_tokens:
                yield self
                await asyncio.sleep(0)
        self.finished, output.finish_reason = True, output.finish_reason or "length"
        yield self

    def _logits(self, ids):
        self.latest = self.model(ids)
        return self.latest
