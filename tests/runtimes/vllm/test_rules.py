import json

import pytest

from djl_neo.host import packages
from djl_neo.runtimes.vllm.preflight import engine_options
from tests.runtimes.real_vllm.published import DENSE, QUANTIZED, SPARSE
from tests.standins.host import host

__all__ = ["host"]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ("tinyllama", "quantize=awq dtype=fp8 awq_block_size=64", "no groups of 64"),
        ("tinyllama", "quantize=fp8 kv_cache_quant_algo=int8", "option.kv_cache_quant_algo=fp8"),
        ("tinyllama", "quantize=awq awq_block_size=256", "groups of 256"),
        ("tinyllama", "pipeline_parallel_degree=2", "no pipeline parallelism"),
        ("tinyllama", "quantize=smoothquant target_compute_capability=10.0", "7.5 to 9.0"),
        ("tinyllama", "quantize=awq dtype=fp16 target_compute_capability=7.5", "8.0 and up"),
        ("tinyllama", "quantize=smoothquant target_gpu=T4 target_runtime_version=0.15", "option.dtype=fp16"),
        ("tinyllama", "quantize=smoothquant dtype=fp16 target_instance_type=ml.g4dn.xlarge", "compiled for"),
        ("tinyllama", "gpu_memory_utilization=most", "option.gpu_memory_utilization='most'"),
        ("tinyllama", "hf_overrides=yarn", "a JSON object"),
        ("tinyllama", "quantize=fp8 dtype=fp32 target_compute_capability=9.0", "no float32"),
        ("tinyllama", "load_format=sagemaker_fast_model_loader", "option.load_format"),
        ("gemma2", "quantize=fp8 dtype=fp16", "option.dtype=bf16"),
        ("mixtral", "quantize=smoothquant dtype=fp8 smoothquant_per_token=false", "experts in FP8"),
        ("mixtral", "quantize=smoothquant smoothquant_per_channel=false", "experts in INT8"),
    ],
)
def test_what_vllm_cannot_load_is_refused(host, shape, options, reason):
    assert reason in host.model(shape).refusal(f"runtime=vllm {options}")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("tinyllama", "quantize=smoothquant dtype=fp8 smoothquant_per_token=false"),
        ("tinyllama", "quantize=smoothquant dtype=fp16 target_compute_capability=7.5 target_runtime_version=0.22.1"),
        ("mixtral", "quantize=fp8"),
        ("mixtral", "quantize=smoothquant"),
        ("phi3", "quantize=awq tensor_parallel_degree=2"),
    ],
)
def test_what_it_can_is_accepted(host, shape, options):
    assert host.model(shape).plan(f"runtime=vllm {options}").warnings == ()


def test_fp8_on_an_a10g_runs_on_weights_only(host):
    assert "computes in 16 bits" in host.gpus("A10G").warning("runtime=vllm quantize=fp8")


@pytest.mark.parametrize(
    ("shape", "options", "broken", "sound", "reason"),
    [
        ("phi3", "quantize=fp8 target_gpu=A100", "0.18", "0.19.1", "garbage"),
        ("phi3", "quantize=smoothquant smoothquant_per_channel=false target_gpu=H100", "0.8.4", "0.23", "garbage"),
        ("mixtral", "quantize=fp8 exclude_modules=layers.0.*.experts", "0.10.2", "0.15.1", "leave experts"),
        ("mixtral", "quantize=fp8 module_formats=experts:int4", "0.10.2", "0.15.1", "experts another format"),
        ("mixtral", "quantize=smoothquant", "0.8.4", "0.10.2", "INT8 experts"),
        ("mixtral", "quantize=awq awq_zero_point=true", "0.26", "0.33", "zero points"),
        ("smollm", "quantize=awq", "0.20.1", "0.23", "multiple of 128"),
        ("tinyllama", "quantize=awq awq_block_size=64 tensor_parallel_degree=8", "0.20.1", "0.23", "multiple of 128"),
        ("gemma", "quantize=fp8 kv_cache_quant_algo=fp8", "0.23.1", "0.26", "Gemma's KV cache"),
        ("smollm", "quantize=nvfp4a16 target_gpu=H100", "0.23", "0.33", "for Marlin"),
        ("llama-70b", "quantize=gptq head_format=nvfp4 tensor_parallel_degree=8", "0.23", "0.33", "pad the head"),
        ("phi3", "quantize=int8 head_format=fp8 tensor_parallel_degree=8", "0.23", "0.33", "pad the head"),
        ("tinyllama", "quantize=nvfp4", "0.8.4", "0.10.2", "NVFP4"),
        ("tinyllama", "quantize=mxfp4", "0.10.2", "0.15.1", "MXFP4"),
        ("tinyllama", "quantize=mxfp8", "0.20.1", "0.23.0", "MXFP8"),
        ("tinyllama", "quantize=fp8 fp8_scheme=FP8_BLOCK", "0.10.2", "0.15.1", "block FP8"),
    ],
)
def test_what_needs_a_later_version_is_refused_for_an_earlier(host, shape, options, broken, sound, reason):
    message = host.model(shape).refusal(f"runtime=vllm {options} target_runtime_version={broken}")
    assert reason in message and "or later" in message
    for version in (f"target_runtime_version={sound}", ""):
        assert not any("cannot" in warning for warning in host.plan(f"runtime=vllm {options} {version}").warnings)


def test_the_installed_version_counts_unless_another_is_named(host, monkeypatch):
    monkeypatch.setattr(packages, "release_of", {"vllm": "0.8.4"}.get)
    assert host.refusal("runtime=vllm quantize=nvfp4").startswith("vLLM 0.8 cannot run NVFP4")
    assert host.plan("runtime=vllm quantize=nvfp4 target_runtime_version=0.33").runtime_version == (0, 33)


def test_groups_of_64_are_offered_only_where_they_run(host):
    options = "runtime=vllm quantize=awq tensor_parallel_degree=8"
    assert "awq_block_size=64" in host.refusal(options)
    assert "awq_block_size" not in host.refusal(f"{options} target_runtime_version=0.20.1")
    assert "awq_block_size=64" in host.refusal(f"{options} target_runtime_version=0.20.1 target_gpu=H100")


def test_vllms_own_fp8_cache_is_calibrated_or_pointed_out(host):
    plan = host.plan("runtime=vllm quantize=awq kv_cache_dtype=fp8_e4m3")
    assert (plan.recipe.scheme.kv_cache, plan.warnings) == ("fp8", ())
    for options in ("kv_cache_dtype=fp8", "quantize=awq kv_cache_dtype=fp8_e5m2"):
        assert "neither calibrated nor scored" in host.warning(f"runtime=vllm {options}")
    old_gemma = "runtime=vllm quantize=awq kv_cache_dtype=fp8 target_runtime_version=0.23"
    assert "neither calibrated nor scored" in host.model("gemma").warning(old_gemma)


@pytest.mark.parametrize(
    "option",
    [
        'hf_overrides={"rope_scaling":{"rope_type":"yarn","factor":4,"original_max_position_embeddings":2048}}',
        'hf_overrides={"rope_parameters":{"rope_type":"yarn","factor":4.0}}',
        'hf_overrides={"max_position_embeddings":8192}',
        'rope_scaling={"type":"linear","factor":4}',
    ],
)
def test_a_context_that_an_override_extends_is_taken(host, option):
    assert host.plan(f"runtime=vllm max_model_len=8192 {option}").warnings == ()
    assert "the model's 8192" in host.refusal(f"runtime=vllm max_model_len=8193 {option}")


def test_a_context_beyond_the_models_can_be_allowed(host):
    longer, variable = "runtime=vllm max_model_len=4096", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    assert variable in host.refusal(longer)
    assert "will be poor" in host.warning(f"{longer} env=A=b,{variable}=1")
    assert "will be poor" in host.environment(**{variable: "1"}).warning(longer)


def test_the_share_of_memory_is_the_users(host):
    options = "runtime=vllm quantize=fp8 target_gpu=L4 max_model_len=4096"
    assert host.model("llama-8b").plan(options).warnings == ()
    assert "22.1 GB are usable" in host.refusal(options.replace("4096", "131072"))
    assert "7.2 GB are usable" in host.refusal(f"{options} gpu_memory_utilization=0.3")


def test_the_padded_vocabulary_must_split(host):
    assert host.model("smollm").plan("runtime=vllm").valid_tensor_parallel_degrees == (1, 3)
    assert host.model("smollm", vocab_size=32000).plan("runtime=vllm").valid_tensor_parallel_degrees == (1,)


def test_engine_flags_have_no_effect(host):
    assert host.warning("runtime=vllm use_fused_mlp=true").startswith("option.use_fused_mlp has no effect")


def test_sliding_layers_are_charged_their_window(host):
    """Gemma 2 27B's cache takes 12.3 GB at this length, and 7.3 GB once every other layer slides."""
    sizes = {"hidden_size": 4608, "intermediate_size": 36864, "num_hidden_layers": 46, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 16, "head_dim": 128, "max_position_embeddings": 32768}
    host.model("gemma2", model_type="gemma2", sliding_window=4096, **sizes)
    options = "runtime=vllm quantize=fp8 target_gpu=L40S target_gpu_memory_gb=40 max_model_len=32768"
    assert host.plan(f"{options} max_num_batched_tokens=2048").warnings == ()
    assert "too large" in host.refusal(f"{options} max_num_batched_tokens=2048 disable_hybrid_kv_cache_manager=true")


def published(host, name):
    (host.folder / "config.json").write_text(json.dumps((DENSE | SPARSE | QUANTIZED)[name]))
    return host


@pytest.mark.transformers5
@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("gpt-oss-120b-mxfp4", "tensor_parallel_degree=8", None),
        ("qwen3-235b-fp8", "tensor_parallel_degree=8 target_gpu=H100", None),
        ("qwen3-235b-fp8", "tensor_parallel_degree=8 target_runtime_version=0.23", "groups of 128"),
        ("qwen3-235b-a22b", "quantize=gptq tensor_parallel_degree=8 enable_expert_parallel=true", None),
        ("qwen3-32b", "enable_expert_parallel=true", "has no experts"),
        ("gpt-oss-120b", "quantize=gptq enable_lora=true", "takes no adapters"),
        ("gpt-oss-120b", "quantize=gptq moe_backend=triton", "adds the biases"),
        ("gpt-oss-120b", "quantize=gptq target_runtime_version=0.30", "0.31 or later"),
        ("gpt-oss-120b-mxfp4", "kv_cache_dtype=fp8 target_gpu=A100", "attention sinks"),
        ("phi-3-mini", "quantize=gptq kv_cache_quant_algo=fp8 target_gpu=A10G", "heads of 96"),
        ("llama-gptq-reordered", "target_runtime_version=0.30", "0.29 or older"),
        ("llama-reordered", "target_runtime_version=0.30", "0.29 or older"),
        ("llama-2-of-4", "target_runtime_version=0.23", "0.22 or older"),
        ("qwen3-30b-a3b", "quantize=mxfp4 tensor_parallel_degree=4 target_gpu=B200", "multiples of 128"),
        ("qwen3-30b-a3b", "quantize=mxfp4 enable_lora=true target_gpu=B200", "no adapters"),
        ("qwen3-30b-a3b", "quantize=nvfp4 tensor_parallel_degree=8 target_gpu=RTX-PRO-6000", "multiples of 64"),
        ("qwen3-32b", "quantize=mxfp4 dtype=fp16", "bfloat16 alone"),
    ],
)
def test_published_models_at_their_real_widths(host, name, options, reason):
    """`make test-vllm-gpus` puts these and many more to vLLM itself."""
    if reason:
        assert reason in published(host, name).refusal(f"runtime=vllm {options}")
    else:
        assert published(host, name).plan(f"runtime=vllm {options}").tensor_parallel == 8


@pytest.mark.transformers5
@pytest.mark.parametrize(
    ("name", "options", "option", "value"),
    [
        ("llama-4-scout", "quantize=gptq target_gpu=H100", "moe_backend", "marlin"),
        ("llama-4-scout", "quantize=nvfp4 target_gpu=B200", "moe_backend", None),
        ("qwen3-32b", "quantize=mxfp4 target_gpu=H100", "linear_backend", "marlin"),
        ("qwen3-32b", "quantize=mxfp4 target_gpu=H100 linear_backend=humming", "linear_backend", "humming"),
        ("llama-fbgemm", "", "allow_deprecated_quantization", "true"),
    ],
)
def test_vllm_is_told_what_it_would_not_choose(host, name, options, option, value):
    assert engine_options(published(host, name).plan(f"runtime=vllm {options}")).get(option) == value


def test_an_architecture_that_vllm_lacks_is_named(host):
    host.model("tinyllama", architectures=["CodeGenForCausalLM"], model_type="codegen", num_hidden_layers=1)
    assert "cannot run CodeGenForCausalLM" in host.refusal("runtime=vllm")
    assert "Neither vLLM" in host.model("tinyllama", architectures=["UnheardOfForCausalLM"]).warning("runtime=vllm")
    assert host.model("tinyllama", architectures=["InternLM2ForCausalLM"]).plan("runtime=vllm").warnings == ()
