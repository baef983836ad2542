import json

import pytest

from tests.architectures import ARCHITECTURES
from tests.standins import trtllm_build

PYTORCH = "runtime=trtllm_pytorch"


@pytest.mark.parametrize(("release", "runtime"), [("0.21.0rc1", "trtllm"), ("1.1.0", "trtllm"), ("1.2.1", PYTORCH[8:])])
def test_auto_takes_it_where_no_engine_can_be_built(host, release, runtime):
    assert host.install("tensorrt_llm", release).plan("quantize=fp8").runtime == runtime


def test_the_gpu_must_run_every_format_of_a_mixture(host):
    host.model("llama-8b")
    mixed = f"{PYTORCH} quantize=fp8 module_formats=mlp:nvfp4"
    assert host.plan(f"{PYTORCH} quantize=fp8 target_gpu=H100").warnings == ()
    assert "runs NVFP4 on compute capability" in host.refusal(f"{mixed} target_gpu=H100")  # FP4 came with Blackwell
    assert host.plan(f"{mixed} target_gpu=B200").warnings == ()


@pytest.mark.parametrize(
    ("shape", "options", "named"),
    [
        ("llama-8b", "quantize=int8", "no kernel for INT8"),
        ("llama-8b", "quantize=mxfp4", "no kernel for MXFP4"),
        ("llama-8b", "quantize=mxfp8", "no kernel for MXFP8"),
        ("llama-8b", "quantize=nvfp4a16", "no kernel for NVFP4"),
        ("llama-8b", "quantize=awq awq_zero_point=true", "zero points"),
        ("llama-8b", "quantize=awq awq_block_size=32", "only 64 or 128"),
        ("llama-8b", "quantize=fp8 kv_cache_quant_algo=int8", "no INT8 KV cache"),
        ("llama-8b", "quantize=fp8 fp8_scheme=FP8_BLOCK dtype=fp16", "bfloat16 alone"),
        ("llama-8b", "quantize=fp8 free_gpu_memory_fraction=most", "free_gpu_memory_fraction='most' is not valid"),
        ("smollm", "quantize=fp8 fp8_scheme=FP8_BLOCK", "do not divide"),
        ("tinyllama", "quantize=fp8 fp8_scheme=FP8_BLOCK tensor_parallel_degree=4", "multiples of 128"),
        ("phi3", "quantize=awq", "cuts the fused linears"),
        ("phi3", "quantize=fp8 fp8_scheme=FP8_DYNAMIC", "cuts the fused linears"),
        ("phi3", "quantize=fp8 fp8_scheme=FP8_BLOCK", "cuts the fused linears"),
        ("gemma", "quantize=none", "does not implement GemmaForCausalLM"),
        ("gemma2", "quantize=fp8", "does not implement Gemma2ForCausalLM"),
        ("llama-8b", "quantize=fp8 fp8_scheme=FP8_BLOCK tensor_parallel_degree=16", "cannot copy their scales"),
        ("llama-8b", "quantize=awq tensor_parallel_degree=16", "cannot copy their scales"),
        ("mixtral", "quantize=awq", "takes our experts as"),
        ("mixtral", "quantize=fp8 exclude_modules=experts.1.w2", "all the experts of a layer"),
    ],
)
def test_what_it_cannot_run_is_refused(host, shape, options, named):
    assert named in host.model(shape).refusal(f"{PYTORCH} {options}")


def test_it_minds_the_installed_version(host):
    assert "set option.runtime=trtllm," in host.install("tensorrt_llm", "0.21.0").refusal(PYTORCH)
    split = f"{PYTORCH} quantize=awq tensor_parallel_degree=2"
    assert "cannot split the scales" in host.install("tensorrt_llm", "1.2.0").refusal(split)
    assert host.install("tensorrt_llm", "1.3.0").plan(split).tensor_parallel == 2


def test_it_takes_models_that_have_no_engine(host):
    assert "trtllm_pytorch" in host.model("qwen3-30b-a3b").refusal("runtime=trtllm quantize=nvfp4")
    assert host.plan(f"{PYTORCH} quantize=nvfp4").method == "nvfp4"


def test_phi3_is_static_by_default_and_needs_a_loader_that_keeps_its_scales(host):
    host.model("phi3")
    assert not host.plan(f"{PYTORCH} quantize=smoothquant dtype=fp8").scheme.per_token
    assert host.plan(f"{PYTORCH} quantize=nvfp4").method == "nvfp4"
    assert "cannot load Phi-3" in host.install("tensorrt_llm", "1.0.0").refusal(f"{PYTORCH} quantize=fp8")


def test_all_gpus_are_used_only_if_the_kv_heads_can_be_copied(host):
    host.gpus(*["H100"] * 8)  # and 4 KV heads
    assert host.plan(f"{PYTORCH} quantize=fp8").tensor_parallel == 8
    assert host.plan(f"{PYTORCH} quantize=fp8 fp8_scheme=FP8_DYNAMIC").tensor_parallel == 4
    assert host.plan(f"{PYTORCH} quantize=fp8 fp8_scheme=FP8_DYNAMIC exclude_modules=k_proj").tensor_parallel == 8
    host.model("qwen3-30b-a3b", moe_intermediate_size=1024, num_hidden_layers=2)
    assert host.plan(f"{PYTORCH} quantize=fp8 fp8_scheme=FP8_BLOCK").tensor_parallel == 8
    host.model("qwen2", num_attention_heads=32).install("tensorrt_llm", "1.2.1")
    assert host.plan(PYTORCH).tensor_parallel == 4  # its biases


def test_the_installed_source_says_which_architectures_it_has(host, tmp_path, monkeypatch):
    models = trtllm_build.activate(monkeypatch, tmp_path / "image", "1.3.0") / "tensorrt_llm/_torch/models"
    models.mkdir(parents=True)
    (models / "modeling_gemma2.py").write_text('@register_auto_model("Gemma2ForCausalLM")\nclass Model: ...\n')
    assert "does not implement LlamaForCausalLM" in host.install("tensorrt_llm", "1.3.0").refusal(PYTORCH)
    assert host.model("gemma2").plan(PYTORCH).runtime == "trtllm_pytorch"


@pytest.mark.transformers5
def test_latent_attention_is_left_out_unless_it_is_in_blocks(host):
    model_type, settings = ARCHITECTURES["deepseek-v3"]
    named = {"model_type": model_type, "architectures": ["DeepseekV3ForCausalLM"], "dtype": "bfloat16"}
    (host.folder / "config.json").write_text(json.dumps(settings | named))
    left_out = {name.rpartition(".")[2] for name in host.plan(f"{PYTORCH} quantize=nvfp4").excluded}
    assert left_out == {"q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
    assert not host.plan(f"{PYTORCH} quantize=fp8 fp8_scheme=FP8_BLOCK").excluded
