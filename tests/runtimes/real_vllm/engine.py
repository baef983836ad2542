"""What runs beside vLLM. It loads one model in a process, so each of these functions is called in a new one."""

from contextlib import nullcontext

from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models import registry
from vllm.model_executor.models import utils as model_utils
from vllm.platforms import current_platform

from tests.runtimes.real_vllm import kernels
from tests.runtimes.real_vllm.audit import Audit


def score(folder, prompts):
    """The log-probabilities [prompts, T - 1, V] of each next token, and the audit's findings."""
    findings = _audit_loading()
    llm = _load(folder, max_logprobs=-1, skip_tokenizer_init=False)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    scores = [[[step[token].logprob for token in sorted(step)] for step in one.prompt_logprobs[1:]] for one in results]
    return scores, *findings


def answer(folder, question, prompts):
    """The reply to a question, and the greedy token after each prompt."""
    llm = _load(folder)
    [reply] = llm.chat([{"role": "user", "content": question}], SamplingParams(temperature=0, max_tokens=16))
    greedy = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    return reply.outputs[0].text, [one.outputs[0].token_ids[0] for one in results]


def _load(folder, **options):
    if not current_platform.is_cuda():
        kernels.stand_in_for_fp8_linears()
        kernels.stand_in_for_quantized_experts()
        registry._run_in_subprocess = lambda inspect: inspect()  # which only keeps CUDA out of this process
    # The tiny models have no processor, so they take text alone. Their towers are to be loaded all the same.
    model_utils.no_init_weights = lambda *_, **__: nullcontext()
    limits = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 27}
    return LLM(str(folder), dtype="bfloat16", enforce_eager=True, language_model_only=True, **limits, **options)


def _audit_loading():
    findings, audit = [], Audit()
    read, load = DefaultModelLoader.get_all_weights, DefaultModelLoader.load_weights

    def audited_load(loader, model, config):
        with audit:
            load(loader, model, config)
        findings.extend(audit.findings(model))

    DefaultModelLoader.get_all_weights = lambda *arguments: audit.follow(read(*arguments))
    DefaultModelLoader.load_weights = audited_load
    return findings
