import pytest

from tests.standins.host import host

__all__ = ["host"]

NATIVE = "runtime=trtllm quantizer=tensorrt_llm trust_remote_code=true"


@pytest.mark.parametrize(
    ("options", "runs", "fails", "named"),
    [
        ("quantize=none", "A10G", "T4", "an engine"),
        ("quantize=fp8", "L4", "A100", "FP8"),  # Ampere has no FP8 tensor cores
        ("quantize=awq kv_cache_quant_algo=fp8", "L4", "A100", "an FP8 KV cache"),
        ("quantize=awq", "H100", "B200", "W4A16_AWQ"),
    ],
)
def test_a_refusal_names_the_part_that_the_gpu_lacks(host, options, runs, fails, named):
    assert host.plan(f"runtime=trtllm {options} target_gpu={runs}").warnings == ()
    assert f"runs {named} on compute capability" in host.refusal(f"runtime=trtllm {options} target_gpu={fails}")


def test_fp8_on_a_local_a10g_is_refused_with_what_runs_there(host):
    message = host.gpus("A10G").refusal("runtime=trtllm quantize=fp8")
    offers = "; ".join(f"option.quantize={name}" for name in ("smoothquant", "int8", "awq", "gptq"))
    assert "NVIDIA A10G" in message and message.endswith(f"here: {offers}.")
    assert "the GPU at hand" in host.warning("runtime=trtllm quantize=fp8 target_compute_capability=9.0")


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ("qwen3", "quantize=fp8 fp8_scheme=FP8_DYNAMIC", "norms of Q and K"),
        ("gemma2", "quantize=smoothquant smoothquant_per_token=true", "soft cap"),
        ("mixtral", "quantize=smoothquant", "no INT8 SmoothQuant"),
        ("mixtral", "quantize=fp8 fp8_scheme=FP8_DYNAMIC", "its experts"),
        ("phi3", "quantize=fp8 tensor_parallel_degree=2", "valid degrees: 1."),
        ("phi3", "quantize=fp8 pipeline_parallel_degree=2", "one GPU only"),
        ("tinyllama", "quantize=smoothquant dtype=fp8 smoothquant_per_token=false", "smoothquant_per_channel=false"),
        ("tinyllama", "quantize=smoothquant exclude_modules=down_proj", "smoothquant_per_token=false"),
        ("tinyllama", "quantize=awq awq_block_size=32", "groups of 32"),
        ("smollm", "quantize=awq dtype=fp8", "groups of 64"),
        ("tinyllama", "pipeline_parallel_degree=4", "22 layers; these do: 1, 2."),
        ("tinyllama", "quantize=fp8 dtype=fp32", "option.dtype=bf16"),
        ("tinyllama", "max_input_len=2000 max_num_tokens=1000", "raise it to 2000"),
        ("tinyllama", "batch_scheduler_policy=eager", "guaranteed_no_evict"),
        ("tinyllama", "gemm_plugin=fast", "option.gemm_plugin"),
        ("qwen2", "quantize=smoothquant dtype=fp8 smoothquant_per_token=true", "mrope_params"),
        ("qwen2", "quantize=fp8 fp8_scheme=FP8_DYNAMIC", "mrope_params"),
        ("mixtral", "quantize=awq dtype=fp8", "INT4 with FP8 activations"),
        ("qwen3", "quantize=fp8 tensor_parallel_degree=32", "as many KV heads as query heads"),
        ("tinyllama", "streamingllm=true", "StreamingLLM"),
        ("tinyllama", "pp_reduce_scatter=enable", "Mixtral alone"),
        ("tinyllama", "kv_cache_type=continuous", "a paged KV cache"),
        ("tinyllama", "remove_input_padding=false", "packed input"),
        ("tinyllama", "gpt_attention_plugin=disable", "the attention plugin"),
        ("tinyllama", "multiple_profiles=true opt_num_tokens=8", "option.opt_num_tokens"),
        ("tinyllama", "enable_chunked_prefill=maybe", "true or false"),
        ("tinyllama", "max_seq_len=2049", "the model's 2048"),
    ],
)
def test_what_an_engine_would_get_wrong_is_refused(host, shape, options, reason):
    assert reason in host.model(shape).refusal(f"runtime=trtllm {options}")


@pytest.mark.parametrize(
    ("shape", "dtype", "granularity"),
    [("qwen3", "bf16", "channel"), *((shape, "fp8", "tensor") for shape in ("gemma2", "mixtral", "qwen2"))],
)
def test_unset_granularity_becomes_static_where_it_must(host, shape, dtype, granularity):
    options = f"quantize=smoothquant dtype={dtype}"
    plan = host.model(shape).plan(f"{options} runtime=trtllm")
    assert (plan.scheme.per_token, plan.scheme.granularity) == (False, granularity)
    assert "activation scales are static" in plan.warnings[0]
    assert host.plan(f"{options} runtime=vllm").scheme.per_token


def test_four_bit_layers_must_not_need_padding(host):
    host.model("llama-8b", intermediate_size=18944)
    assert host.plan("runtime=trtllm quantize=awq").valid_tensor_parallel_degrees == (1, 2, 4)
    assert "Groups of 64" not in host.refusal("runtime=trtllm quantize=awq dtype=fp8 tensor_parallel_degree=8")
    # Only the output axis is at fault here, which does not trouble vLLM.
    host.model("tinyllama", num_key_value_heads=2, intermediate_size=4096, head_dim=48)
    assert host.plan("runtime=vllm quantize=awq").valid_tensor_parallel_degrees == (1, 2, 4)
    message = host.refusal("runtime=trtllm quantize=awq")
    assert "a width of 1728" in message and "option.awq_block_size=64" in message


def test_a_float32_model_becomes_bfloat16_and_says_so(host):
    plan = host.model("tinyllama", torch_dtype="float32").plan("runtime=trtllm quantize=fp8")
    assert plan.recipe.dtype == "bfloat16" and "becomes bfloat16" in plan.warnings[0]


def test_versions(host):
    for release in ("1.2.1", "1.3.0rc1"):
        assert "option.runtime=trtllm_pytorch" in host.install("tensorrt_llm", release).refusal("runtime=trtllm")
    assert "cannot build Qwen3" in host.model("qwen3").install("tensorrt_llm", "0.21.0rc1").refusal()
    assert host.plan("target_runtime_version=1.0.0").warnings == ()
    host.model("tinyllama", rope_scaling={"type": "dynamic", "factor": 2.0})
    assert "dynamic RoPE" in host.install("tensorrt_llm", "1.1.0").refusal()
    assert host.install("tensorrt_llm", "1.0.0").plan().runtime == "trtllm"


def test_what_the_default_image_lacks_is_only_pointed_out(host):
    assert "option.target_runtime_version" in host.model("qwen3").warning("runtime=trtllm")


def test_the_builders_words_reach_the_handler_as_its_own(host):
    passed = host.plan("runtime=trtllm fast_build=enable enable_kv_cache_reuse=Disable").serving.passthrough
    assert (passed["option.fast_build"], passed["option.enable_block_reuse"]) == ("true", "false")


def test_passing_the_sliding_window_is_pointed_out(host):
    assert "sliding window of 4096" in host.model("mistral").warning("runtime=trtllm")
    assert host.plan("runtime=trtllm max_seq_len=4096").warnings == ()


def test_nvidias_quantizer_takes_other_architectures(host):
    plan = host.model("falcon").plan(f"{NATIVE} quantize=fp8")
    assert (plan.recipe, plan.runtime_recipe.method, plan.data.label) == (None, "fp8", "calibration.jsonl")
    assert plan.limit("max_kl") is None and "quality goes unmeasured" in plan.warnings[0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("quantize=fp8 trust_remote_code=false", "option.trust_remote_code=true"),
        ("quantize=fp8 runtime=vllm", "option.runtime=trtllm"),
        ("quantize=auto", "name a method"),
        ("quantize=smoothquant dtype=fp8", "no SmoothQuant with FP8"),
        ("quantize=smoothquant smoothquant_alpha=0.8", "option.smoothquant_alpha=0.8"),
        ("quantize=fp8 exclude_modules=dense", "option.exclude_modules=dense"),
        ("quantize=fp8 rounding=nearest", "option.rounding=nearest"),
        ("quantize=fp8 max_kl=0.1", "option.max_kl=0.1"),
    ],
)
def test_what_nvidias_quantizer_would_ignore_is_refused(host, options, named):
    assert named in host.model("falcon").refusal(f"{NATIVE} {options}")
