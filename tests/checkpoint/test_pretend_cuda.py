"""The CUDA path on a stand-in device: where each tensor is, and how often the host launches and waits."""

from dataclasses import replace

import pytest
import torch

from djl_neo.quantize import gptq, smoothing, walk, yaqa
from djl_neo.quantize.recipe import Budget
from tests.standins.cuda import pretend_cuda
from tests.tiny_models import EVERY_RECIPE, RECIPES, make_model, random_sequences, thorough

SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
TEXT = {"sequences": random_sequences(16, 32), "held_out": random_sequences(4, 32, seed=1)}
INT4 = RECIPES["awq_w4a16"]
KINDS = [EVERY_RECIPE[name] for name in ("awq_zero_point", "smoothquant_int8_static", "fp8_block", "nvfp4", "mxfp4")]
KINDS += [replace(RECIPES["fp8"], scheme=replace(RECIPES["fp8"].scheme, kv_cache="fp8"))]
WITH_GRADIENTS = [
    thorough(INT4),
    thorough(RECIPES["fp8"]),
    replace(INT4, budget=Budget(7, RECIPES["fp8_dynamic"].scheme)),
]


def test_the_stand_in_refuses_and_counts_as_cuda_would():
    with pretend_cuda() as tally:
        ones = torch.ones(4, device="cuda")
        assert (ones * torch.tensor(2.0))[1:].is_cuda and not tally.waits
        with pytest.raises(RuntimeError, match="two devices"):
            ones + torch.ones(4)
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(4)[ones.long()]
        assert ones.sum() == 4 and not ones.cpu().is_cuda and len(ones[ones > 0]) == 4
    assert tally.waits.total() == 3


@pytest.mark.parametrize(
    ("family", "recipes", "on_host"),
    [
        ("llama", KINDS, False),
        ("llama", WITH_GRADIENTS, True),
        ("mixtral", [KINDS[3], WITH_GRADIENTS[0], WITH_GRADIENTS[2]], False),
    ],
    ids=["formats", "gradients", "experts"],
)
def test_it_reaches_the_cpus_quality(family, recipes, on_host, tmp_path, build, monkeypatch):
    for module, name, value in ((gptq, "_STEPS", 8), (yaqa, "_SLABS", 2), (smoothing, "_ITERATIONS", 2)):
        monkeypatch.setattr(module, name, value)  # every operator takes far longer here
    monkeypatch.setattr(smoothing, "_WEIGHT_ITERATIONS", 2)
    if on_host:
        monkeypatch.setattr(walk, "_GPU_SHARE", 0)
    model = make_model(tmp_path / "model", family, **SMALL)
    with pretend_cuda():
        on_gpu = build(model, *recipes, **TEXT)
    for gpu, cpu in zip(on_gpu, build(model, *recipes, **TEXT), strict=True):
        assert "stand-in GPU" in gpu["device"]
        assert gpu["quality"]["kl"] == pytest.approx(cpu["quality"]["kl"], rel=0.3)


def cost_of_a_layer(folder, build, family, recipe=INT4, **sizes):
    """In eight batches and 192 steps a solve, as with the defaults at any greater width."""
    tallies, sizes = [], {"hidden_size": 384, "intermediate_size": 384, "num_attention_heads": 6} | sizes
    for layers in (1, 2):
        model = make_model(folder / f"model-{layers}", family, num_hidden_layers=layers, **sizes)
        with pretend_cuda() as tally:
            build(model, recipe, **TEXT, batch_size=2)
        tallies.append(tally)
    return tallies[1].launches - tallies[0].launches, tallies[1].waits - tallies[0].waits


def test_a_layer_takes_few_launches_and_fewer_waits(tmp_path, build):
    launches, waits = cost_of_a_layer(tmp_path, build, "llama")
    assert 3000 < launches.total() < 6600, launches.most_common(10)
    assert 0 < waits.total() <= 12, waits


def test_thorough_rounding_waits_for_no_tile(tmp_path, build):
    launches, waits = cost_of_a_layer(tmp_path, build, "llama", thorough(INT4))
    assert 10_000 < launches.total() < 40_000, launches.most_common(10)
    assert 0 < waits.total() <= 40, waits


@pytest.mark.transformers5
def test_128_experts_take_few_more(tmp_path, build):
    experts = {"num_local_experts": 128, "num_experts_per_tok": 8, "intermediate_size": 128}
    launches, waits = cost_of_a_layer(tmp_path, build, "mixtral", **experts)
    assert 3000 < launches.total() < 8000, launches.most_common(10)
    assert 0 < waits.total() <= 36, waits
