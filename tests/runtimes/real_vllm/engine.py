"""What runs beside vLLM. It loads one model in a process, so each of these functions is called in a new one."""

import asyncio
import gc
import importlib
import json
import platform
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry
from vllm.model_executor.models import utils as model_utils
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from djl_neo.pipeline.marker import read_marker
from djl_neo.runtimes.vllm.serve import VllmRuntime
from djl_neo.server.selftest import measure
from tests.runtimes.real_vllm import kernels
from tests.runtimes.real_vllm.audit import Audit

# Imported once for all the models, and kept out of the many garbage collections that vLLM asks for.
SLOW_IMPORTS = (
    "v1.engine.core",
    "v1.worker.cpu_worker",
    "v1.worker.cpu_model_runner",
    "model_executor.models.llama",
    "model_executor.models.qwen3_vl",
    "model_executor.models.transformers",
)
for module in SLOW_IMPORTS:
    importlib.import_module(f"vllm.{module}")
if current_platform.is_cpu():
    current_platform.register_triton_kernel_overrides()  # it searches every module, so this too is done once
    type(current_platform).register_triton_kernel_overrides = lambda *_: None
gc.freeze()
_kept = []  # an engine takes longer to shut down than to start, and its process is killed anyway


class _Loaded(Exception):
    pass


class _Batching:
    """`LLM` in the place of LMI's async engine, which would run in a process that lacks our stand-ins."""

    def __init__(self, llm):
        self.llm, self.waiting, self.results = llm, {}, {}

    async def generate(self, prompt, sampling, request_id):
        self.waiting[request_id] = prompt, sampling
        await asyncio.sleep(0)  # for the other requests to arrive
        if request_id not in self.results:
            prompts, samplings = map(list, zip(*self.waiting.values(), strict=True))
            self.results |= zip(self.waiting, self.llm.generate(prompts, samplings, use_tqdm=False), strict=True)
            self.waiting = {}
        yield self.results.pop(request_id)


def score(folder, prompts, new_tokens):
    """The prompts with sampled continuations [B, T], the log-probabilities [B, T - 1, V] there, and the findings."""
    findings = _audit_loading()
    llm = _load(folder, max_logprobs=-1)
    scored = {"prompt_logprobs": -1, "logprobs": -1, "detokenize": False}
    sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, seed=0, **scored)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    ids = [[*one.prompt_token_ids, *one.outputs[0].token_ids] for one in results]
    steps = [[*one.prompt_logprobs[1:], *one.outputs[0].logprobs] for one in results]
    return ids, [[[step[token].logprob for token in sorted(step)] for step in row] for row in steps], findings


def audit(folder):
    """The audit's findings alone, for what this build loads and cannot run."""
    findings = _audit_loading(then_stop=True)
    with suppress(_Loaded):
        _load(folder)
    return findings


def self_test(folder, question=None, dropped=None):
    """What our self-test measures of a deployment, and the reply to a question. Parameters named so are zeroed."""
    llm = _load(folder)
    if dropped:
        llm.apply_model(lambda model: [each.data.zero_() for name, each in model.named_parameters() if dropped in name])

    engine = _Batching(llm)
    runtime = VllmRuntime(SimpleNamespace(service=SimpleNamespace(vllm_engine=engine)), llm.llm_engine.model_config)
    measurement = asyncio.run(measure(runtime, read_marker(folder).probes))
    replies = question and llm.chat([{"role": "user", "content": question}], SamplingParams(temperature=0))
    return measurement, replies and replies[0].outputs[0].text


def schemes(folder, capability, linears):
    """What vLLM's parser picks on such a GPU. A scheme's constructor would look for kernels, so it only takes notes."""

    def note(scheme, *_, **arguments):
        scheme.switches = [name for name, value in arguments.items() if value is True and name != "symmetric"]

    for kind in vars(compressed_tensors).values():
        if isinstance(kind, type) and issubclass(kind, compressed_tensors.CompressedTensorsScheme):
            kind.__init__ = note
    type(current_platform).get_device_capability = lambda *_: DeviceCapability(*capability)
    stored = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = compressed_tensors.CompressedTensorsConfig.from_config(stored)
    config.packed_modules_mapping = Qwen3ForCausalLM.packed_modules_mapping
    picked = [config.get_scheme(torch.nn.Linear(1, 1), name) for name in linears]
    return [one and " ".join([type(one).__name__.removeprefix("CompressedTensors"), *one.switches]) for one in picked]


def _load(folder, **options):
    if not current_platform.is_cuda():
        kernels.stand_in_for_fp8_linears()
        kernels.stand_in_for_quantized_experts()
        kernels.stand_in_for_embedding_lookups()
        kernels.keep_int8_weights()
        kernels.emulate_nvfp4()
        if platform.machine() == "x86_64" and not torch.cpu._is_vnni_supported():
            kernels.stand_in_for_int8_products()
        kernels.stand_in_for_int4_products()
        registry._run_in_subprocess = lambda inspect: inspect()  # which only keeps CUDA out of this process
    # The tiny models have no processor, so they take text alone. Their towers are to be loaded all the same.
    model_utils.no_init_weights = lambda *_, **__: nullcontext()
    limits = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 27}
    _kept.append(LLM(str(folder), dtype="bfloat16", enforce_eager=True, language_model_only=True, **limits, **options))
    return _kept[-1]


def _audit_loading(then_stop=False):
    findings, follower = {}, Audit()
    read, load = DefaultModelLoader.get_all_weights, DefaultModelLoader.load_weights

    def audited_load(loader, model, config):
        with follower:
            load(loader, model, config)
        findings.update(follower.findings(model))
        if then_stop:
            raise _Loaded

    DefaultModelLoader.get_all_weights = lambda *arguments: follower.follow(read(*arguments))
    DefaultModelLoader.load_weights = audited_load
    return findings
