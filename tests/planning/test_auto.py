"""What option.quantize=auto would try, and in which order."""

import pytest

from djl_neo.planning.planner import is_possible
from djl_neo.planning.summary import as_text, describe

FP8 = ["fp8", "fp8_dynamic", "smoothquant_fp8"]
INT8 = ["smoothquant_int8", "smoothquant_int8 with bits_per_weight=10"]
INT4 = ["awq_w4a16", "awq_w4a16 with rounding=thorough"]
NVFP4 = ["nvfp4", "nvfp4 with rounding=thorough", "nvfp4 with bits_per_weight=6"]


@pytest.mark.parametrize(
    ("shape", "options", "candidates"),
    [
        ("tinyllama", "dtype=fp8", [*FP8, *INT8, "awq_w4a16"]),
        ("tinyllama", "max_kl=0.05", [*FP8, *INT8]),
        ("tinyllama", "runtime=trtllm target_compute_capability=8.6", ["smoothquant_int8", "awq_w4a16"]),
        ("tinyllama", "runtime=vllm target_compute_capability=8.0", [*INT8, "awq_w4a16"]),
        ("tinyllama", "runtime=trtllm target_compute_capability=10.0", ["fp8"]),
        (
            "tinyllama",
            "runtime=trtllm_pytorch target_compute_capability=10.0",
            [*NVFP4, "fp8", "fp8 with bits_per_weight=10"],
        ),
        ("tinyllama", "runtime=vllm tensor_parallel_degree=8", [*FP8, *INT8]),
        ("tinyllama", "bits_per_weight=5", [*INT4, "awq_w4a16 with awq_zero_point=true"]),
        ("mixtral", "runtime=trtllm", ["fp8", "smoothquant_fp8", "awq_w4a16"]),
        ("llama-70b", "runtime=trtllm target_compute_capability=8.9 target_gpu_memory_gb=48", INT4),
        (
            "llama-70b",
            "runtime=vllm target_compute_capability=8.9 target_gpu_memory_gb=60",
            [*INT4, "awq_w4a16 with awq_zero_point=true", "awq_w4a16 with bits_per_weight=5"],
        ),
    ],
)
def test_it_tries_what_fits_and_runs(host, shape, options, candidates):
    plan = host.model(shape).plan(f"quantize=auto {options}")
    assert describe(plan)["ladder"] == candidates
    assert all(name in as_text(plan) for name in candidates)
    assert all(each.data and each.method in each.candidate.reason for each in (plan, *plan.fallbacks))
    assert ("Not fp8:" in plan.candidate.reason) == ("fp8" not in candidates)


def test_4_bits_are_taken_before_8_only_if_they_are_as_faithful(host):
    plan = host.plan("quantize=auto runtime=vllm target_compute_capability=10.0")
    limits = {str(each.candidate): each.limit("max_kl") for each in (plan, *plan.fallbacks)}
    assert limits["nvfp4"] == limits["fp8"] < limits["awq_w4a16"]


def test_without_a_candidate_it_gives_every_reason(host):
    message = host.model("llama-70b").gpus("A10G").refusal("quantize=auto runtime=trtllm")
    assert "compute capability 8.9 and up" in message and "as awq_w4a16" in message


def test_an_option_that_a_later_candidate_reads_is_not_called_idle(host):
    plan = host.plan("quantize=auto awq_block_size=64")
    assert (plan.warnings, plan.fallbacks[-1].group_size) == ((), 64)


@pytest.mark.parametrize(
    ("options", "changes", "possible"),
    [
        ("quantize=fp8 runtime=trtllm target_compute_capability=9.0", {"fp8_scheme": "FP8_DYNAMIC"}, True),
        ("quantize=fp8 runtime=trtllm target_compute_capability=10.0", {"fp8_scheme": "FP8_DYNAMIC"}, False),
        ("quantize=awq runtime=vllm", {"bits_per_weight": "5"}, True),
        ("quantize=awq runtime=trtllm", {"bits_per_weight": "5"}, False),
        ("quantize=awq runtime=vllm target_compute_capability=8.0", {"quantize": "fp8"}, False),
        ("quantize=gptq runtime=vllm enable_lora=true", {"quantize": "awq"}, False),
        ("quantize=auto runtime=vllm", {"fp8_scheme": "FP8_DYNAMIC"}, True),
    ],
)
def test_advice_is_held_to_what_the_target_runs(host, options, changes, possible):
    assert is_possible(host.plan(options), host.settings(options), changes) == possible
