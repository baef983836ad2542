from djl_neo.planning.checks import gpus_that_run
from tests.standins.host import host

__all__ = ["host"]


def test_any_method_runs_on_any_hardware(host):
    plan = host.model("llama-70b").gpus("A10G").plan("quantize=awq dtype=fp8 kv_cache_quant_algo=int8")
    assert (plan.runtime, plan.warnings) == ("embedded", ())


def test_a_float32_model_stays_float32(host):
    assert host.model("tinyllama", torch_dtype="float32").plan("quantize=fp8").dtype == "float32"


def test_a_degree_is_kept_for_the_endpoint_and_has_no_effect_here(host):
    assert host.plan("tensor_parallel_degree=2").tensor_parallel == 2
    assert "runs in one process" in host.warning("tensor_parallel_degree=2")


def test_a_named_gpu_is_rehearsed_for(host):
    assert "too large" in host.model("llama-70b").refusal("quantize=fp8 target_gpu_memory_gb=24")


def test_its_plans_run_where_either_gpu_runtime_does(host):
    assert gpus_that_run(host.plan("quantize=awq dtype=fp8")) == ["L4", "L40S", "H100", "H200"]
    assert gpus_that_run(host.plan("quantize=awq"))[-1] == "B200"
