"""The last parts of `make test-gpu`: each method's deployment, decoded by its runtime and judged by its checkpoint.

A runtime loads one model in a process, so this file is also the program that decodes.
"""

import asyncio
import json
import sys
from functools import cache, partial
from pathlib import Path

import torch

from djl_neo import pipeline
from djl_neo.errors import InputError
from djl_neo.host.compute import release_gpu_memory
from djl_neo.host.packages import is_installed
from djl_neo.planning.methods import method_options
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import METHODS
from djl_neo.settings.properties import PROPERTIES_FILE, read_properties
from djl_neo.settings.sources import load_settings
from tests.from_ids import replay
from tests.gpu.checks import Failure, NotRun, chosen, on_one_gpu, output_of
from tests.tiny_models import make_model, random_sequences

OPTIONS = {"none": {"quantize": "none"}} | {name: method_options(name) for name in METHODS}
OPTIONS["fp8_cache"] = {"quantize": "fp8", "kv_cache_quant_algo": "fp8"}
OPTIONS["static_int8"] = {"quantize": "smoothquant", "smoothquant_per_token": "false"}
FOR_EXPERTS = ("fp8", "fp8_block", "awq_w4a16", "nvfp4")
PROMPTS, PROMPT_TOKENS, NEW_TOKENS, LENGTH = 8, 24, 16, 256
GPU_SHARE = 0.3
# A token's regret is how far its log-probability, under the checkpoint, lies below the best one's. The mean is taken as
# a share of a random token's, so a runtime that agrees has about 0, and one that answers garbage about 1.
MAX_REGRET = 0.1
MAX_REGRET_WITH_FP4_INPUTS = 0.25  # their rounding magnifies any difference between two kernels


def cases(runtime, folder, words, model=None):
    if not is_installed(package := BACKENDS[runtime].package):
        return {"all": partial(_not_run, f"{package} is not installed")}
    random_model = cache(lambda family: make_model(folder / family, family, head_dim=128))
    named = {f"{model or 'llama'} {name}": ("llama", name) for name in OPTIONS}
    named |= {} if model else {f"mixtral {name}": ("mixtral", name) for name in FOR_EXPERTS}

    def run(family, name):
        return check(runtime, model or random_model(family), OPTIONS[name], folder)

    return {case: partial(run, *named[case]) for case in chosen(named, words)}


def _not_run(reason):
    raise NotRun(reason)


def check(runtime, model, options, folder):
    options = options | {"runtime": runtime, "build_cache_dir": str(folder / "cache"), "max_seq_len": str(LENGTH)}
    options |= {"tensor_parallel_degree": "1", "calib_size": "16", "calib_max_seq_length": "128", "eval_size": "0"}
    settings = load_settings(str(model), options)
    try:
        plan = make_plan(settings)
    except InputError as refusal:
        raise NotRun(f"refused: {refusal}") from None
    with on_one_gpu():
        built = pipeline.build_plan(plan, settings)
    release_gpu_memory()

    prompts, answers = random_sequences(PROMPTS, PROMPT_TOKENS, seed=3), folder / "answers.json"
    answers.write_text(json.dumps(prompts.tolist()))
    output_of([sys.executable, "-m", __name__, runtime, str(built.deployment), str(answers)], 900)
    ids = torch.cat([prompts, torch.tensor(json.loads(answers.read_text()))], 1)  # [prompts, T]

    logprobs = replay(built.checkpoint, ids).cpu().view(*ids.shape, -1)[:, PROMPT_TOKENS - 1 : -1]  # [prompts, new, V]
    best, taken = logprobs.amax(-1), logprobs.gather(-1, ids[:, PROMPT_TOKENS:, None])[..., 0]
    regret = float((best - taken).mean() / (best - logprobs.mean(-1)).mean())
    figures = {"regret": round(regret, 4), "same_tokens": round(float((best == taken).float().mean()), 3)}
    limit = MAX_REGRET_WITH_FP4_INPUTS if any(each.activations == "nvfp4" for each in plan.schemes) else MAX_REGRET
    if not regret <= limit:
        raise Failure(f"Its tokens are not the checkpoint's: their regret is {regret:.2f}, over {limit}", figures)
    return figures


def _decode_with_vllm(deployment, prompts, properties):
    from dataclasses import fields

    from vllm import LLM, EngineArgs, SamplingParams

    # Whatever the deployment asks of the engine, such as the KV cache's format. LMI spells a dtype its own way.
    known = {field.name for field in fields(EngineArgs)} - {"dtype", "max_model_len"}
    asked = {name: value for name, value in properties.items() if name in known}
    llm = LLM(str(deployment), max_model_len=LENGTH, gpu_memory_utilization=GPU_SHARE, enforce_eager=True, **asked)
    greedy = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, detokenize=False)
    return [
        list(each.outputs[0].token_ids) for each in llm.generate([{"prompt_token_ids": p} for p in prompts], greedy)
    ]


def _decode_with_an_engine(deployment, prompts, properties):
    from tensorrt_llm import SamplingParams
    from tensorrt_llm.llmapi import KvCacheConfig

    if BACKENDS["trtllm"].installed_version() < (1, 0):
        from tensorrt_llm.llmapi import LLM
    else:
        from tensorrt_llm._tensorrt_engine import LLM

    greedy = SamplingParams(max_tokens=NEW_TOKENS, top_k=1, ignore_eos=True, detokenize=False)
    with LLM(str(deployment), kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=GPU_SHARE)) as llm:
        return [list(each.outputs[0].token_ids) for each in llm.generate(prompts, greedy)]


def _decode_without_an_engine(deployment, prompts, properties):
    from djl_neo.runtimes.requests.job import Job
    from djl_neo.runtimes.serving import ServingOptions
    from djl_neo.runtimes.trtllm_pytorch.serve import Library

    library = Library(
        deployment, properties | {"free_gpu_memory_fraction": GPU_SHARE}, ServingOptions(max_seq_len=LENGTH)
    )

    async def decode(prompt):
        return [token.id async for token in library.generate(Job(prompt, NEW_TOKENS))]

    async def together():
        return await asyncio.gather(*map(decode, prompts))

    try:
        return asyncio.run(together())
    finally:
        library.llm.shutdown()


def main(runtime, deployment, answers):
    """Replaces the prompts in the file `answers` by the tokens that follow each."""
    decode = {"vllm": _decode_with_vllm, "trtllm": _decode_with_an_engine, "trtllm_pytorch": _decode_without_an_engine}
    lines = read_properties(deployment / PROPERTIES_FILE)
    properties = {name.removeprefix("option."): value for name, value in lines.items()}
    answers.write_text(json.dumps(decode[runtime](deployment, json.loads(answers.read_text()), properties)))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
