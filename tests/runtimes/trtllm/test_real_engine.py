"""Real engines of a 135M chat model, built and queried inside LMI's TensorRT-LLM image. Needs a GPU."""

import pytest

from djl_neo import pipeline
from djl_neo.host.gpus import local_gpu
from djl_neo.pipeline.marker import read_marker
from djl_neo.runtimes.trtllm.version import installed_version
from djl_neo.settings.sources import load_settings

pytestmark = pytest.mark.lmi

# Each with the compute capabilities that run it. W4A8 needs groups of 128, which this model's widths do not allow.
METHODS = {
    "none": ({}, (8, 0), (99, 0)),
    "fp8": ({"quantize": "fp8"}, (8, 9), (99, 0)),
    "fp8_with_fp8_cache": ({"quantize": "fp8", "kv_cache_quant_algo": "fp8"}, (8, 9), (99, 0)),
    "smoothquant_fp8": ({"quantize": "smoothquant", "dtype": "fp8"}, (8, 9), (9, 0)),
    "smoothquant_int8": ({"quantize": "smoothquant"}, (8, 0), (9, 0)),
    "smoothquant_int8_static": ({"quantize": "smoothquant", "smoothquant_per_token": "false"}, (8, 0), (9, 0)),
    "awq_w4a16": ({"quantize": "awq"}, (8, 0), (9, 0)),
}


@pytest.mark.parametrize("method", METHODS)
def test_engine_answers_sensibly_and_as_the_checkpoint_predicts(smollm, tmp_path, method):
    version, gpu = installed_version(), local_gpu()
    assert version and gpu, "run this inside LMI's TensorRT-LLM image, on a GPU"
    options, oldest, newest = METHODS[method]
    if not oldest <= gpu.compute_capability <= newest:
        pytest.skip(f"the {gpu} cannot run {method}")
    common = {"runtime": "trtllm", "tensor_parallel_degree": 1, "max_seq_len": 256, "calib_size": 32}
    built = pipeline.build(load_settings(smollm, common | options | {"build_cache_dir": tmp_path}))
    probes = read_marker(built.deployment).probes

    from tensorrt_llm import SamplingParams
    from tensorrt_llm.llmapi import KvCacheConfig

    if version < (1, 0):
        from tensorrt_llm.llmapi import LLM
    else:
        from tensorrt_llm._tensorrt_engine import LLM

    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(str(built.deployment), kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=0.2)) as llm:
        prompt = llm.tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        reply = llm.generate(prompt, SamplingParams(max_tokens=16, top_k=1))
        one_token = SamplingParams(max_tokens=1, top_k=1, ignore_eos=True)
        tokens = [llm.generate(probe["prompt_ids"], one_token).outputs[0].token_ids[0] for probe in probes]

    assert "Paris" in reply.outputs[0].text
    assert sum(token in probe["top_ids"] for token, probe in zip(tokens, probes, strict=True)) >= 0.9 * len(probes) > 0
