"""Real vLLM serves our checkpoints of a 135M chat model. `scripts/setup_vllm_env.sh` makes the environment."""

import json
import os
import subprocess
import sys

import pytest

from djl_neo import pipeline
from djl_neo.checkpoint.schema import read_manifest
from djl_neo.settings.sources import load_settings

pytestmark = pytest.mark.vllm

# Rounding does not change the format, so most methods take the quick kind.
METHODS = {
    "fp8": {"quantize": "fp8"},
    "fp8_dynamic": {"quantize": "fp8", "fp8_scheme": "FP8_DYNAMIC"},
    "smoothquant_fp8": {"quantize": "smoothquant", "dtype": "fp8"},
    "smoothquant_int8": {"quantize": "smoothquant", "rounding": "compensated"},
    "smoothquant_int8_static": {"quantize": "smoothquant", "smoothquant_per_token": "false"},
    "awq_w4a16": {"quantize": "awq", "rounding": "compensated"},
}
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def stand_in_for_fp8_kernels():
    """The CPU build lacks the kernels that round to FP8, and torch's FP8 product takes a second a token on a CPU.

    Reading the scheme, loading and fusing weights and scales, and applying them all remain vLLM's own work.
    """
    import torch
    from vllm import _custom_ops
    from vllm.model_executor.layers.fusion import fused_act_quant

    def round_to_fp8(values, scale):
        return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def multiply(left, right, scale_a, scale_b, out_dtype, bias=None):
        return ((left.float() @ right.float()) * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)

    _custom_ops.scaled_fp8_quant, torch._scaled_mm = round_to_fp8, multiply
    fused_act_quant._FUSED_ACT_QUANT.clear()  # CUDA kernels too; without them vLLM takes its unfused path


def ask_vllm(folder, answers):
    """Runs in a process of its own, since vLLM loads one model in each."""
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        stand_in_for_fp8_kernels()
    llm = LLM(folder, dtype="bfloat16", enforce_eager=True, max_model_len=128, max_num_seqs=8)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [reply] = llm.chat(question, SamplingParams(temperature=0, max_tokens=16))
    prompts = [{"prompt_token_ids": probe["prompt_ids"]} for probe in json.load(sys.stdin)]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1, ignore_eos=True))
    with open(answers, "w") as file:
        json.dump({"text": reply.outputs[0].text, "tokens": [one.outputs[0].token_ids[0] for one in results]}, file)


@pytest.mark.parametrize("method", METHODS)
def test_vllm_answers_sensibly_and_as_the_checkpoint_predicts(smollm, tmp_path, method):
    options = {"runtime": "vllm", "calib_size": "8", "calib_max_seq_length": "256", "eval_size": "0"}
    options |= {"rounding": "nearest", "build_cache_dir": tmp_path / "cache"}
    built = pipeline.build(load_settings(smollm, options | METHODS[method]))
    probes = read_manifest(built.checkpoint)["probes"]

    command = [sys.executable, "-m", "tests.runtimes.test_real_vllm", built.deployment, tmp_path / "answers.json"]
    subprocess.run(command, input=json.dumps(probes), text=True, env=os.environ | ENVIRONMENT, check=True, timeout=900)

    answers = json.loads((tmp_path / "answers.json").read_text())
    pairs = list(zip(answers["tokens"], (probe["top_ids"] for probe in probes), strict=True))
    same, near = sum(token == top[0] for token, top in pairs), sum(token in top for token, top in pairs)
    print(f"{method}: {answers['text']!r}; of {len(pairs)} probes, {same} the same and {near} among our first five")
    assert "Paris" in answers["text"]
    assert same >= 0.7 * len(pairs)
    assert near >= 0.95 * len(pairs)


if __name__ == "__main__":
    ask_vllm(*sys.argv[1:])
