"""Awkward numbers: scales stay finite and quality stays measured."""

from dataclasses import replace

import pytest
import torch

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from tests.tiny_models import RECIPES, edit_weights, make_model, random_sequences

FIRST = "model.layers.0."
METHODS = ("fp8", "smoothquant_fp8", "smoothquant_int8", "smoothquant_int8_static", "awq_w4a8")


def zero_weights(tensors):
    tensors[FIRST + "mlp.up_proj.weight"].zero_()
    tensors[FIRST + "self_attn.o_proj.weight"].zero_()
    tensors[FIRST + "self_attn.q_proj.weight"][:7] = 0


def vanishing_weights(tensors):
    tensors[FIRST + "mlp.gate_proj.weight"] *= 1e-30
    tensors[FIRST + "self_attn.v_proj.weight"][:64] *= 1e-7


def dead_channels(tensors):
    tensors[FIRST + "input_layernorm.weight"][:140] = 0
    tensors[FIRST + "mlp.up_proj.weight"][::2] = 0
    tensors[FIRST + "mlp.gate_proj.weight"][:, :5] = 0
    tensors[FIRST + "mlp.up_proj.weight"][:, :5] = 0


def outliers(tensors):
    """Inputs 10,000 times the median, in a model that computes what it did before."""
    tensors[FIRST + "input_layernorm.weight"][3] *= 1e4
    for name in "qkv":
        tensors[f"{FIRST}self_attn.{name}_proj.weight"][:, 3] /= 1e4


def assert_sound(result, limit):
    checkpoint = Checkpoint(result["folder"])
    for name in checkpoint.weights:
        tensor = checkpoint.tensor(name).float()
        assert tensor.isfinite().all(), name
        assert not name.endswith("_scale") or (tensor > 0).all(), name
    assert 0 < result["quality"]["kl"] < limit, checkpoint.scheme


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("edit", [zero_weights, vanishing_weights, dead_channels, outliers])
def test_every_method_copes(edit, dtype, tiny_model, build):
    edit_weights(tiny_model, edit)
    if edit is outliers and dtype == "float16":
        edit_weights(tiny_model, lambda tensors: tensors[FIRST + "input_layernorm.weight"].clamp_(max=1e4))
    recipes = [replace(RECIPES[name], dtype=dtype) for name in METHODS]
    recipes.append(replace(recipes[2], smoothing=0.8))
    for result in build(tiny_model, *recipes):
        assert_sound(result, 0.06)


def test_fewer_tokens_than_channels(tiny_model, build):
    for result in build(tiny_model, *(RECIPES[name] for name in METHODS), sequences=random_sequences(1, 24)):
        assert_sound(result, 0.1)


def test_an_expert_that_is_never_chosen_gets_sound_scales(tmp_path, build):
    model = make_model(tmp_path / "model", "mixtral", num_local_experts=8)
    one_token = torch.full((1, 1), 7)  # reaches two experts of the eight
    (result,) = build(model, RECIPES["fp8"], sequences=one_token)
    assert_sound(result, 1)
    checkpoint = Checkpoint(result["folder"])
    downs = [checkpoint.linear(f"{FIRST}block_sparse_moe.experts.{expert}.w2") for expert in range(8)]
    assert len({float(linear.input_scale) for linear in downs}) == 1
    assert downs[0].input_scale * 448 > 1


def test_activations_that_overflow_float16_are_refused(tiny_model, build):
    edit_weights(tiny_model, lambda tensors: tensors[FIRST + "mlp.down_proj.weight"].mul_(2e5))
    with pytest.raises(InputError, match=r"Layer 0.*overflows float16.*dtype=bf16"):
        build(tiny_model, replace(RECIPES["fp8"], dtype="float16"))
    assert_sound(build(tiny_model, RECIPES["fp8"])[0], 0.06)


def test_a_weight_that_overflows_float16_is_named(tiny_model, build):
    edit_weights(tiny_model, lambda tensors: tensors["model.norm.weight"].fill_(1e6))
    with pytest.raises(InputError, match=r"model.norm.weight overflows.*dtype=bf16"):
        build(tiny_model, replace(RECIPES["fp8"], dtype="float16"))


def test_an_excluded_expert_gets_no_input_scale(tmp_path, build):
    model = make_model(tmp_path / "model", "mixtral")
    (result,) = build(model, replace(RECIPES["fp8"], exclude=("experts.1.w2",)))
    checkpoint = Checkpoint(result["folder"])
    scaled = [f"{FIRST}block_sparse_moe.experts.{expert}.w2.input_scale" in checkpoint for expert in range(4)]
    assert scaled == [True, False, True, True]
