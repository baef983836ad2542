"""A budget of bits: the prices that it goes by, and the checkpoints that it makes."""

from dataclasses import replace

import pytest
import torch

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize.recipe import Budget
from djl_neo.quantize.sensitivity import measure_sensitivity
from tests.architectures import save_architecture
from tests.from_ids import samples, score
from tests.tiny_models import EVERY_RECIPE, RECIPES, edit_weights, make_model, random_sequences, scoring_noise, thorough

INT4, INT8 = RECIPES["awq_w4a16"], RECIPES["smoothquant_int8"].scheme
TEXT = {"sequences": random_sequences(48), "held_out": random_sequences(16, seed=1)}
LOUD = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One small linear in the middle makes much of the loss."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 3}
    folder = make_model(tmp_path_factory.mktemp("model"), **sizes)
    edit_weights(folder, lambda tensors: tensors[f"{LOUD}.weight"].mul_(12))
    return folder


def stored_bits(folder):
    checkpoint = Checkpoint(folder)
    shapes = checkpoint.config.shape.linears()
    schemes = {name: checkpoint.linear(name).scheme for name in shapes}
    bits = sum(
        each.stored_bits(shapes[n], 16) if each else 16 * shapes[n][0] * shapes[n][1] for n, each in schemes.items()
    )
    return bits / sum(rows * columns for rows, columns in shapes.values())


@pytest.mark.parametrize("name", ["awq_w4a16", "nvfp4"])
def test_the_prices_add_up_to_the_loss(name, model, build):
    recipe = EVERY_RECIPE[name]
    with torch.no_grad():
        prices = measure_sensitivity(
            LazyModel(model), replace(recipe, budget=Budget(5, INT8)), samples(TEXT["sequences"]), None
        )
    for price, result in zip(prices, build(model, recipe, replace(recipe, scheme=INT8), **TEXT), strict=True):
        kl, noise = result["quality"]["kl"], scoring_noise()
        assert 0.6 * kl - noise < sum(price.values()) < 1.25 * kl + noise  # INT4's come to 0.65 to 0.9, by the text


@pytest.mark.parametrize("usual", [INT4, thorough(INT4)], ids=["compensated", "thorough"])
def test_the_bits_go_where_they_remove_most_loss(usual, model, build):
    elsewhere = replace(usual, overrides=(("layers.2.mlp", INT8),))
    spent, other = build(model, replace(usual, budget=Budget(4.75, INT8)), elsewhere, **TEXT)

    widened = {unit["first_linear"] for unit in spent["budget"] if unit["widened"]}
    assert LOUD in widened
    for unit in spent["budget"]:
        scheme = Checkpoint(spent["folder"]).linear(unit["first_linear"]).scheme
        assert scheme.weights == ("int8" if unit["widened"] else "int4")
    assert 4.6 < stored_bits(spent["folder"]) <= 4.75 < stored_bits(other["folder"])
    assert spent["quality"]["kl"] < 0.7 * other["quality"]["kl"]
    stored = score(spent["folder"], model, TEXT["held_out"])
    assert stored["kl"] == pytest.approx(spent["quality"]["kl"], rel=0.02)


def test_8_bits_buy_the_original_weights_and_the_users_choice_stands(model, build):
    recipe = replace(RECIPES["fp8"], overrides=((LOUD, INT8),), budget=Budget(10, None))
    (result,) = build(model, recipe, **TEXT)
    assert Checkpoint(result["folder"]).linear(LOUD).scheme.weights == "int8"
    assert 9.5 < stored_bits(result["folder"]) <= 10


def test_a_layers_experts_are_widened_together(build, tmp_path):
    model = save_architecture(tmp_path / "model", "qwen3-moe")
    (result,) = build(model, replace(INT4, budget=Budget(7.5, INT8)))
    checkpoint = Checkpoint(result["folder"])
    formats = [
        {checkpoint.linear(name).scheme.weights for name in layer.linears() if ".experts." in name}
        for layer in checkpoint.config.shape.layers
    ]
    assert {"int8"} in formats and all(len(each) <= 1 for each in formats)
    assert stored_bits(result["folder"]) <= 7.5
