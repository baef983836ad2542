"""A stand-in for the `tensorrt_llm` package, as the handlers of LMI 0.33 and 0.36 use it. See `runtimes.py`.

It loads the stand-in builder's engines, and refuses the keywords and limits that the real `LLM` refuses.
"""

import json
import os
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.standins import runtimes
from tests.standins.trtllm_graph import Graph

if os.environ.get("STANDIN_JOINS_MPI"):  # as the real package does on import
    from mpi4py import MPI

    runtimes.record("mpi", size=MPI.COMM_WORLD.size)

runtimes.alias_submodules(
    __name__,
    """_tensorrt_engine _torch.pyexecutor.config executor.postproc_worker llmapi.llm llmapi.tokenizer
    serve.openai_protocol serve.postprocess_handlers""",
)

CompletionResponse, ErrorResponse = runtimes.CompletionResponse, runtimes.ErrorResponse
UsageInfo = runtimes.Message
KvCacheConfig = PostprocParams = SchedulerConfig = SimpleNamespace
CapacitySchedulerPolicy = Enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT STATIC_BATCH")
# Imported by the handlers, and reached by no test's request.
CalibConfig = ChatCompletionRequest = ChatCompletionResponse = ChatPostprocArgs = CompletionLogProbs = runtimes.Message
CompletionResponseChoice = ModelCard = ModelList = PyTorchConfig = QuantAlgo = QuantConfig = runtimes.Message
TokenizerBase = chat_response_post_processor = chat_stream_post_processor = runtimes.Message

KEYWORDS = """backend batching_type context_parallel_size dtype embedding_parallel_mode enable_attention_dp
    enable_build_cache enable_chunked_prefill gather_generation_logits guided_decoding_backend kv_cache_config
    load_format max_batch_size max_beam_width max_input_len max_num_tokens max_seq_len normalize_log_probs
    pipeline_parallel_size revision scheduler_config skip_tokenizer_init tensor_parallel_size tokenizer tokenizer_mode
    tokenizer_revision trust_remote_code"""


class CppExecutorError(RuntimeError):
    pass


@dataclass
class SamplingParams:
    max_tokens: int = 32
    top_k: int | None = None
    ignore_eos: bool = False
    logprobs: int | None = None


class CompletionRequest(runtimes.CompletionRequest):
    disaggregated_params: None = None

    def to_sampling_params(self):
        return SamplingParams(self.max_tokens)


class LLM:
    def __init__(self, model, **keywords):
        for name in keywords:
            if name not in KEYWORDS.split():
                raise ValueError(f"LLM got invalid argument: {name}")
        if keywords.get("backend") == "pytorch":
            raise ValueError("The PyTorch backend loads no engines")
        if keywords.get("dtype", "auto") not in ("auto", "float16", "bfloat16", "float32"):
            raise ValueError(f"Unknown dtype {keywords['dtype']}")
        config = json.loads((Path(model) / "config.json").read_text())
        self.limits, mapping = config["build_config"], config["pretrained_config"]["mapping"]
        for keyword, built in ("tensor_parallel_size", "tp_size"), ("pipeline_parallel_size", "pp_size"):
            if keywords.get(keyword, 1) != mapping[built]:
                raise ValueError(f"{keyword} is not the engine's {mapping[built]}")
        for limit in ("max_batch_size", "max_num_tokens", "max_seq_len"):
            if keywords.get(limit, 0) > self.limits[limit]:
                raise ValueError(f"{limit} is greater than the engine's {self.limits[limit]}")
        plugins = self.limits["plugin_config"]
        if plugins.get("no_inflight_batching"):
            raise RuntimeError("In-flight batching needs the attention plugin, packed input and a paged KV cache")
        self.graph, self.tokenizer = Graph(Path(model)), runtimes.load_tokenizer(model)
        self.args = SimpleNamespace(num_postprocess_workers=0)
        self.args.gather_generation_logits = keywords.get("gather_generation_logits", False)
        runtimes.record("load", model=model, **keywords)

    def generate_async(self, inputs, sampling_params, streaming=False, **routing):
        ids = self.tokenizer.encode(inputs).ids if isinstance(inputs, str) else inputs
        if len(ids) + sampling_params.max_tokens > self.limits["max_seq_len"]:
            raise ValueError("The sum of prompt length and max_tokens should not exceed max_seq_len")
        if sampling_params.logprobs and not self.args.gather_generation_logits:
            raise ValueError("`sampling_params.logprobs` requires `gather_generation_logits=True`")

        def last_logits(ids):
            logits = self.graph.logits(torch.tensor(ids))[-1]
            if sampling_params.logprobs:
                result.outputs[0].logprobs.append(runtimes.likeliest(logits, sampling_params.logprobs))
            return logits

        tokens = runtimes.greedy(last_logits, ids, sampling_params.max_tokens)
        result = RequestOutput(ids, tokens, sampling_params.max_tokens, streaming)
        return result

    def shutdown(self):
        runtimes.record("shutdown")


class RequestOutput:
    def __init__(self, prompt_token_ids, tokens, count, streaming):
        self.prompt_token_ids, self.tokens, self.count, self.streaming = prompt_token_ids, tokens, count, streaming
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[])]

    async def aresult(self):
        self.outputs[0].token_ids += self.tokens
        return self

    async def __aiter__(self):
        if not self.streaming:
            yield await self.aresult()
        for token in self.tokens:
            yield self.after(token)

    def after(self, token):
        """This request as it stands after one more token. A copy, since the handler queues them."""
        self.outputs[0].token_ids.append(token)
        step = RequestOutput(self.prompt_token_ids, (), self.count, True)
        step.outputs[0].token_ids += self.outputs[0].token_ids
        return step


class CompletionPostprocArgs(SimpleNamespace):
    @classmethod
    def from_request(cls, request):
        return cls()


def to_llm_disaggregated_params(params):
    return params


def completion_response_post_processor(result, arguments):
    new = result.outputs[0].token_ids
    return runtimes.completion(arguments.tokenizer.decode(new), arguments.num_prompt_tokens, len(new), True)


def completion_stream_post_processor(result, arguments):
    new = result.outputs[0].token_ids
    text = arguments.tokenizer.decode(new[-1:])
    chunk = runtimes.completion(text, arguments.num_prompt_tokens, len(new), len(new) == result.count)
    return [f"data: {chunk.model_dump_json()}\n\n"]
