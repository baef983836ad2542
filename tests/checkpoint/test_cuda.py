"""The CUDA path, against the CPU's results."""

import pytest
import torch

from djl_neo.formats.grids import GRIDS
from djl_neo.quantize import walk
from djl_neo.quantize.gptq import factorize, round_gptq
from tests.tiny_models import RECIPES, make_model, random_sequences

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_a_gpu_reaches_the_cpus_quality(family, tmp_path, build, monkeypatch):
    model = make_model(tmp_path / "model", family)
    options = {"sequences": random_sequences(64), "held_out": random_sequences(16, seed=1)}
    on_gpu = build(model, *RECIPES.values(), **options)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for gpu, cpu in zip(on_gpu, build(model, *RECIPES.values(), **options), strict=True):
        assert gpu["peak_gpu_memory_bytes"] > 0
        assert gpu["quality"]["kl"] == pytest.approx(cpu["quality"]["kl"], rel=0.3)


def test_hidden_states_on_the_host_give_the_same_bytes(tiny_model, build, monkeypatch):
    (on_device,) = build(tiny_model, RECIPES["awq_w4a16"])
    monkeypatch.setattr(walk, "_GPU_SHARE", 0)
    (on_host,) = build(tiny_model, RECIPES["awq_w4a16"])
    assert len({(result["folder"] / "model.safetensors").read_bytes() for result in (on_device, on_host)}) == 1


@pytest.mark.parametrize("name", GRIDS)
def test_the_column_loop_never_waits_for_the_host(name):
    inputs, weight = torch.randn(4096, 512, device="cuda"), torch.randn(64, 512, device="cuda")
    diagonal, scale = inputs.square().mean(0), weight.abs().amax(1, keepdim=True) / GRIDS[name].highest
    factorization = factorize(inputs.T @ inputs / len(inputs), diagonal, len(inputs))
    torch.cuda.set_sync_debug_mode("error")
    try:
        codes = round_gptq(weight, scale, diagonal.sqrt(), factorization, GRIDS[name])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (codes * scale - weight).norm() < 0.2 * weight.norm()
