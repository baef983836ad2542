"""A stand-in for the `vllm` package, as the handlers of LMI 0.33 to 0.36 use it. See `runtimes.py`."""

import argparse
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from djl_neo.runtimes.embedded.model import load_model
from tests.standins import runtimes

runtimes.alias_submodules(
    __name__,
    """entrypoints.chat_utils entrypoints.openai.chat_completion.protocol entrypoints.openai.chat_completion.serving
    entrypoints.openai.completion.protocol entrypoints.openai.completion.serving entrypoints.openai.engine.protocol
    entrypoints.openai.models.protocol entrypoints.openai.models.serving entrypoints.openai.protocol
    entrypoints.openai.serving_chat entrypoints.openai.serving_completion entrypoints.openai.serving_models
    entrypoints.pooling.embed.protocol entrypoints.pooling.embed.serving entrypoints.serve.render.serving logprobs
    lora.request outputs sequence tokenizers transformers_utils.tokenizer utils.argparse_utils utils.counter
    utils.system_utils""",
)

CompletionRequest, CompletionResponse = runtimes.CompletionRequest, runtimes.CompletionResponse
ErrorResponse = runtimes.ErrorResponse
LoRARequest = SimpleNamespace


class Unused:
    """Something that the handlers import or construct, and that no test's request reaches."""

    def __init__(self, *arguments, **keywords):
        pass


AnyTokenizer = BaseModelPath = ChatCompletionRequest = ChatCompletionResponse = ChatTemplateConfig = Unused
CompletionLogProbs = CompletionOutput = EmbeddingCompletionRequest = Logprob = OpenAIServingChat = Unused
OpenAIServingRender = RequestOutput = ServingEmbedding = StoreBoolean = TextPrompt = TokenizerLike = Unused
TokensPrompt = kill_process_tree = load_chat_template = Unused


class FlexibleArgumentParser(argparse.ArgumentParser):
    pass


@dataclass
class EngineArgs:
    model: str = ""
    tokenizer: str | None = None
    served_model_name: str | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    revision: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_model_len: int = 1024
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    max_loras: int = 1
    max_logprobs: int = 20
    seed: int = 0
    gpu_memory_utilization: float = 0.9
    cpu_offload_gb: float = 0.0
    enable_lora: bool = False
    trust_remote_code: bool = False
    task: str = "auto"
    runner: str = "auto"
    convert: str = "auto"
    device: str = "auto"
    use_v2_block_manager: bool = True

    @classmethod
    def add_cli_args(cls, parser):
        for name, default in vars(cls()).items():
            if isinstance(default, bool):
                parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=default)
            else:
                parser.add_argument(f"--{name}", type=str if default is None else type(default), default=default)
        return parser

    @classmethod
    def from_cli_args(cls, arguments):
        return cls(**vars(arguments))


AsyncEngineArgs = EngineArgs


@dataclass
class SamplingParams:
    max_tokens: int = 16
    temperature: float = 1.0
    ignore_eos: bool = False
    detokenize: bool = True
    logprobs: int | None = None


class AtomicCounter:
    def __init__(self, start):
        self.values = itertools.count(start + 1)

    def inc(self, step):
        return next(self.values)


class Ready(SimpleNamespace):
    """A value that older handlers await and newer ones do not."""

    def __await__(self):
        yield from ()
        return self


class AsyncLLMEngine:
    renderer = add_request = None

    def __init__(self, arguments):
        config = json.loads((Path(arguments.model) / "config.json").read_text())
        stored = config.get("quantization_config", {}).get("quant_method")
        if arguments.quantization not in (None, "None", stored):  # the real parser reads "None" as None
            raise ValueError(f"Quantization method {stored} of the model does not match {arguments.quantization}")
        self.model, self.tokenizer = load_model(Path(arguments.model)), runtimes.load_tokenizer(arguments.model)
        self.last_logits = runtimes.with_prefix_cache(self._logits)
        self.model_config = Ready(max_model_len=arguments.max_model_len, max_logprobs=arguments.max_logprobs)
        runtimes.record("load", **vars(arguments))

    @classmethod
    def from_engine_args(cls, arguments):
        falls_back = os.environ.get("STANDIN_VLLM") == "0.10" and arguments.kv_cache_dtype != "auto"
        return FirstEngine(cls(arguments)) if falls_back else cls(arguments)

    def get_tokenizer(self):
        return Ready(decode=lambda token: self.tokenizer.decode([token]))

    def get_model_config(self):
        return self.model_config

    async def check_health(self):
        pass

    async def generate(self, prompt, sampling_params, request_id):
        ids, new = prompt["prompt_token_ids"], []
        if sampling_params.temperature or len(ids) + sampling_params.max_tokens > self.model_config.max_model_len:
            raise ValueError("The stand-in takes only greedy requests within max_model_len")
        most, listed = sampling_params.logprobs, []
        if (most or 0) > self.model_config.max_logprobs:
            raise ValueError("Requested logprobs, which is greater than max allowed")

        def last_logits(ids):
            logits = self.last_logits(ids)
            listed.append(runtimes.likeliest(logits, most or 0))
            return logits

        for token in runtimes.greedy(last_logits, ids, sampling_params.max_tokens):
            new.append(token)
            output = SimpleNamespace(token_ids=list(new), logprobs=most and list(listed))
            yield SimpleNamespace(outputs=[output])

    @torch.inference_mode()
    def _logits(self, ids):
        return self.model.logits(torch.tensor([ids]))[0]

    async def add_lora(self, request):
        runtimes.record("add_lora", name=request.lora_name, path=request.lora_path)
        return True

    async def remove_lora(self, number):
        runtimes.record("remove_lora")
        return True

    def shutdown(self):
        runtimes.record("shutdown")


class FirstEngine:
    """vLLM's V0 engine, which lacks two of the other's names."""

    def __init__(self, engine):
        self.engine, self.shutdown_background_loop = engine, engine.shutdown

    def __getattr__(self, name):
        if name in ("model_config", "shutdown"):
            raise AttributeError(name)
        return getattr(self.engine, name)


class OpenAIServingModels:
    def __init__(self, *arguments):
        self.registry, self.lora_requests = None, {}


class OpenAIServingCompletion:
    def __init__(self, engine, *arguments, **keywords):
        self.engine = engine

    async def create_completion(self, request):
        ids = self.engine.tokenizer.encode(request.prompt).ids
        steps = self.engine.generate({"prompt_token_ids": ids}, SamplingParams(request.max_tokens, 0.0), "request")
        if request.stream:
            return self._events(steps, len(ids), request.max_tokens)
        new = [step async for step in steps][-1].outputs[0].token_ids
        return runtimes.completion(self.engine.tokenizer.decode(new), len(ids), len(new), True)

    async def _events(self, steps, prompt_tokens, count):
        async for step in steps:
            new = step.outputs[0].token_ids
            chunk = runtimes.completion(
                self.engine.tokenizer.decode(new[-1:]), prompt_tokens, len(new), len(new) == count
            )
            chunk.choices[0].logprobs = {"tokens": [f"token_id:{new[-1]}"], "token_logprobs": [0.0]}
            yield f"data: {chunk.model_dump_json()}\n\n"
        yield "data: [DONE]\n\n"
