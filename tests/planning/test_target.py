import pytest

from djl_neo.planning.summary import describe


@pytest.mark.parametrize(
    ("option", "capability", "gigabytes", "degree"),
    [
        ("target_instance_type=ml.g6e.12xlarge", "8.9", 48, 4),
        ("target_instance_type=P4DE.24xlarge", "8.0", 80, 8),
        ("target_instance_type=ml.g5.2xlarge target_gpu=A10G", "8.6", 24, 1),
        ("target_instance_type=ml.p4de.24xlarge target_gpu=A100", "8.0", 80, 8),
        ("target_instance_type=ml.g7.12xlarge", "12.0", 32, 2),
        ("target_instance_type=ml.p6-b300.48xlarge", "10.3", 268, 8),
        ("target_instance_type=ml.p6e-gb200.36xlarge", "10.0", 185, 4),
        ("target_gpu=h100", "9.0", 80, 1),
        ("target_gpu=A100 target_gpu_memory_gb=80", "8.0", 80, 1),
    ],
)
def test_a_target_gives_the_gpus_whatever_this_host_has(host, option, capability, gigabytes, degree):
    found = describe(host.gpus("L4", "L4").model("llama-8b").plan(f"runtime=vllm quantize=awq {option}"))
    assert (found["gpu"]["compute_capability"], found["gpu"]["memory_bytes"]) == (capability, gigabytes * 10**9)
    assert found["tensor_parallel_degree"] == degree


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("target_instance_type=ml.m5.large", "set option.target_gpu"),
        ("target_gpu=GTX1080", "one of T4, A10G"),
        ("target_runtime_version=lmi27", "such as 0.23"),
        ("target_runtime_version=0.40.0-lmi31.0.0-cu130", "such as 0.23"),
        ("target_instance_type=ml.g5.xlarge target_gpu=H100", "remove one of them"),
        ("target_instance_type=ml.g6e.xlarge target_gpu=L4", "remove one of them"),
        ("target_gpu=L4 target_compute_capability=9.0", "remove one of them"),
        ("target_instance_type=ml.g6.12xlarge tensor_parallel_degree=8", "has 4"),
    ],
)
def test_a_target_that_cannot_be_is_refused(host, options, named):
    assert named in host.refusal(f"runtime=vllm {options}")


def test_the_embedded_runtime_has_no_version(host):
    assert "has no effect" in host.warning("runtime=embedded target_runtime_version=0.23")


def test_hf_model_id_stands_in_for_a_model_and_is_pointed_out_beside_one(host, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    (host.model("qwen2").folder / "config.json").rename(other / "config.json")
    plan = host.environment(HF_MODEL_ID=str(other)).plan()
    assert plan.config.architecture_name == "Qwen2ForCausalLM" and "option.model_id" in plan.warnings[0]
    assert "a second model" in host.model("tinyllama").warning()
    assert host.environment(HF_MODEL_ID=str(host.folder)).plan().warnings == ()
