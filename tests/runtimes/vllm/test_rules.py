import pytest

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
        ("tinyllama", "quantize=smoothquant target_compute_capability=7.5", "option.dtype=fp16"),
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
        ("tinyllama", "quantize=smoothquant dtype=fp16 target_compute_capability=7.5"),
        ("mixtral", "quantize=fp8"),
        ("mixtral", "quantize=smoothquant"),
        ("phi3", "quantize=awq tensor_parallel_degree=2"),
    ],
)
def test_what_it_can_is_accepted(host, shape, options):
    assert host.model(shape).plan(f"runtime=vllm {options}").warnings == ()


def test_fp8_on_an_a10g_runs_on_weights_only(host):
    assert "computes in 16 bits" in host.gpus("A10G").warning("runtime=vllm quantize=fp8")


def test_narrow_ranks_are_pointed_out(host):
    assert "width of 576 is no multiple of 128" in host.model("smollm").warning("runtime=vllm quantize=awq")


def test_the_padded_vocabulary_must_split(host):
    assert host.model("smollm").plan("runtime=vllm").valid_tensor_parallel_degrees == (1, 3)
    assert host.model("smollm", vocab_size=32000).plan("runtime=vllm").valid_tensor_parallel_degrees == (1,)


def test_engine_flags_have_no_effect(host):
    assert host.warning("runtime=vllm use_fused_mlp=true").startswith("option.use_fused_mlp has no effect")
