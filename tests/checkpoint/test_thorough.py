"""Thorough rounding, through whole builds."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch

from djl_neo.model.branches import replaying
from djl_neo.model.lazy import LazyModel
from djl_neo.quantize import gradients, yaqa
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.second_stream import LayerRefitter
from tests.architectures import save_architecture
from tests.from_ids import samples, score
from tests.tiny_models import (
    EVERY_RECIPE,
    RECIPES,
    edit_weights,
    make_model,
    random_sequences,
    thorough,
    without_bfloat16,
)

HELD_OUT = random_sequences(8, seed=1)
SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """As in a trained model, a few directions of the last hidden state decide most of the answer."""

    def narrow_the_head(tensors):
        rotation = torch.linalg.qr(torch.randn(128, 128, generator=torch.Generator().manual_seed(0))).Q
        head = tensors["lm_head.weight"].float() * torch.logspace(0.7, -2, 128) @ rotation
        tensors["lm_head.weight"] = head.bfloat16()

    folder = make_model(tmp_path_factory.mktemp("model"), **SIZES)
    edit_weights(folder, narrow_the_head)
    return folder


def weights_of(result):
    return (result["folder"] / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", EVERY_RECIPE)
def test_it_loses_less_in_every_format_and_stores_what_it_scored(name, model, build, monkeypatch):
    recipe = EVERY_RECIPE[name]
    # No choice of weights removes the rounding of activations.
    weights_alone = all(not scheme.activations or scheme.widens_weights for scheme in recipe.schemes)
    if not weights_alone:
        without_bfloat16(monkeypatch)  # its noise is more than the margin
    usual, result = build(model, recipe, thorough(recipe), sequences=random_sequences(48), held_out=HELD_OUT)
    assert result["quality"]["kl"] < (0.95 if weights_alone else 1.02) * usual["quality"]["kl"]
    stored = score(result["folder"], model, HELD_OUT)
    assert stored["kl"] == pytest.approx(result["quality"]["kl"], rel=0.02)


@pytest.mark.parametrize(
    ("family", "count", "most"), [("llama", 128, 0.96), ("mixtral", 128, 0.96), ("llama", 2, 1.03)]
)
def test_the_second_stream_takes_up_earlier_errors_and_does_no_harm_on_little_text(
    family, count, most, build, tmp_path, monkeypatch
):
    without_bfloat16(monkeypatch)
    model, recipe = make_model(tmp_path / "model", family, num_hidden_layers=3), thorough(RECIPES["awq_w4a16"])
    text = {"sequences": random_sequences(count), "held_out": random_sequences(32, seed=1)}
    (refitted,) = build(model, recipe, **text)
    monkeypatch.setattr(LayerQuantizer, "refit", lambda *_, **__: None)
    assert refitted["quality"]["kl"] < most * build(model, recipe, **text)[0]["quality"]["kl"]


def test_the_output_that_a_refit_aims_at_restores_the_originals_hidden_state(build, tmp_path, monkeypatch):
    """Granite scales its branches before it adds them."""
    without_bfloat16(monkeypatch)
    wanted, gaps = LayerRefitter._wanted, []

    def compared(refitter, branch, batch):
        step, aim = refitter._step, wanted(refitter, branch, batch)
        if branch is step.graph.branches[-1]:
            original = replace(batch, hidden=refitter._targets.hidden.get(batch.members))
            expected = original.run(step.layer.number, step.module(), aim.device)
            with replaying(module := refitter._module(), {branch: aim.clone}):
                gaps.append(float((refitter._run(module, batch.fork()) - expected).norm() / expected.norm()))
        return aim

    monkeypatch.setattr(LayerRefitter, "_wanted", compared)
    build(save_architecture(tmp_path / "model", "granite"), thorough(RECIPES["awq_w4a16"]))
    assert len(gaps) > 1 and max(gaps) < 1e-5


def test_rows_in_several_bands_still_gain(model, build, monkeypatch):
    monkeypatch.setattr(yaqa, "_BAND_ROWS", 100)
    recipe = RECIPES["awq_w4a16"]
    usual, result = build(model, recipe, thorough(recipe), sequences=random_sequences(48), held_out=HELD_OUT)
    assert result["quality"]["kl"] < 0.9 * usual["quality"]["kl"]


def test_a_recipe_gives_the_same_bytes_in_any_company(model, build):
    recipes = [thorough(EVERY_RECIPE[name]) for name in ("awq_w4a16", "nvfp4", "fp8")]
    recipes[0] = replace(recipes[0], dtype="float16")  # so that it too reads every token's maxima
    assert weights_of(build(model, *recipes)[0]) == weights_of(build(model, recipes[0])[0])


def test_the_rows_that_smoothing_divides_count_for_as_much_more(model, build, tmp_path):
    """The same function, with the sizes of the MLP's channels moved between two linears."""

    def move(tensors):
        sizes = 2.0 ** torch.randint(-3, 4, (384,), generator=torch.Generator().manual_seed(0)).bfloat16()
        for layer in range(2):
            tensors[f"model.layers.{layer}.mlp.up_proj.weight"] *= sizes[:, None]
            tensors[f"model.layers.{layer}.mlp.down_proj.weight"] /= sizes

    moved = shutil.copytree(model, tmp_path / "moved")
    edit_weights(moved, move)
    recipe, options = thorough(RECIPES["awq_w4a16"]), {"sequences": random_sequences(48), "held_out": HELD_OUT}
    before, after = (build(each, recipe, **options)[0]["quality"]["kl"] for each in (model, moved))
    assert after < 1.15 * before


@pytest.mark.parametrize(
    ("shape", "swept"), [((4, 64), (4, 64)), ((128, 512), (32, 512)), ((32, 512), (16, 512)), ((2, 16_500), (8, 1024))]
)
def test_a_share_of_the_text_gets_gradients_in_short_sequences(shape, swept):
    sequences = torch.arange(shape[0])[:, None].expand(shape)
    share = torch.stack([each.ids for each in gradients.gradient_samples(samples(sequences))])
    assert share.shape == swept
    assert len(share[:, 0].unique()) == min(shape[0], swept[0])


def test_a_head_in_bfloat16_for_the_gradients_is_not_lent_to_a_scorer(model):
    lazy, cpu, states = LazyModel(model), torch.device("cpu"), torch.randn(3, 128)
    (quick := lazy.runner(cpu, torch.bfloat16)).logits(states)
    exact = LazyModel(model).runner(cpu).logits(states)
    assert torch.equal(lazy.runner(cpu).logits(states), exact) and not torch.equal(quick.logits(states), exact)


def test_a_batch_that_has_run_is_freed_at_once(model):
    """A backward pass makes new ones for every layer."""
    batch = LazyModel(model).runner(torch.device("cpu")).start({"input_ids": HELD_OUT}, torch.float32)
    batch.run(0, lambda hidden, *_, **__: hidden, torch.device("cpu"))
    hidden = weakref.ref(batch.hidden)
    del batch
    assert hidden() is None


@pytest.mark.parametrize("head_dtype", [torch.float32, torch.bfloat16])
def test_the_gradients_have_the_fisher_information_as_their_covariance(model, head_dtype):
    """So half the mean of (gradient . error)^2 is the KL that a small error brings."""
    torch.manual_seed(0)
    runner = (lazy := LazyModel(model)).runner(cpu := torch.device("cpu"))
    with torch.no_grad():
        batch = runner.start({"input_ids": random_sequences(256, 16)}, torch.float32)
        state, error = torch.randn(128), 0.02 * torch.randn(128)
        batch.hidden[:] = state
        before, after = runner.logits(torch.stack([state, state + error])).double().log_softmax(-1)
        at_output = gradients._last_gradient(lazy.runner(cpu, head_dtype), 320, batch)
    kl = (before.exp() * (before - after)).sum()
    assert float((at_output @ error).square().mean() / 2) == pytest.approx(float(kl), rel=0.1)
