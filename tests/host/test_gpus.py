import pytest

from djl_neo.host.gpus import Gpu, local_gpu

H100 = ("NVIDIA H100 80GB HBM3", (9, 0), 81559 * 2**20)
L4 = ("NVIDIA L4", (8, 9), 23034 * 2**20)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("0,1", Gpu(*H100, 2)),
        ("2", Gpu(*L4, 1)),
        ("1, 2", Gpu(*H100[:2], L4[2], 2)),
        ("GPU-2f", Gpu(*L4, 1)),
        ("0,7,1", Gpu(*H100, 1)),
        ("MIG-1234", Gpu(*H100[:2], None, 1)),
        ("", None),
        ("-1", None),
        ("GPU-", None),
    ],
)
def test_only_the_gpus_that_cuda_would_see_count(host, visible, expected):
    host.gpus("H100", "H100", "L4").environment(CUDA_VISIBLE_DEVICES=visible)
    assert local_gpu() == expected


def test_no_driver_means_no_gpu(host):
    assert local_gpu() is None
    host.nvidia_smi("echo 'NVIDIA-SMI has failed'; exit 9")
    assert local_gpu() is None


def test_fields_that_a_driver_cannot_tell_are_unknown(host):
    host.nvidia_smi("echo '0, GPU-1, NVIDIA GB10, 12.1, [N/A]'")
    assert local_gpu() == Gpu("NVIDIA GB10", (12, 1), None, 1)


@pytest.mark.parametrize(
    ("options", "capability", "memory"),
    [
        ("target_compute_capability=8.6 target_gpu_memory_gb=24", (8, 6), 24 * 10**9),
        ("target_compute_capability=8.6", (8, 6), None),
        ("target_compute_capability=9.0", (9, 0), H100[2]),
        ("target_gpu_memory_gb=141", (9, 0), 141 * 10**9),
    ],
)
def test_the_target_replaces_the_local_gpu(host, options, capability, memory):
    assert host.gpus("H100").plan(options).gpu == Gpu("the target GPU", capability, memory)


@pytest.mark.gpu
def test_nvidia_smi_agrees_with_cuda():
    import torch

    gpu, device = local_gpu(), torch.cuda.get_device_properties(0)
    assert (gpu.compute_capability, gpu.count) == ((device.major, device.minor), torch.cuda.device_count())
    assert gpu.memory_bytes is None or gpu.memory_bytes == pytest.approx(device.total_memory, rel=0.05)
