"""Experts that take their steps together come to what each would alone."""

import pytest
import torch

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.layer_graph import expert_lists
from djl_neo.quantize import moe
from djl_neo.quantize.fake_quant import as_served
from djl_neo.quantize.gptq import factorize
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.walk import layer_module
from tests.architectures import save_architecture
from tests.from_ids import build_checkpoints
from tests.tiny_models import EVERY_RECIPE, make_model, random_sequences

FLOAT32 = ComputeDevice(torch.device("cpu"), torch.float32, fast_int8=False)
RECIPES = {name: recipe for name, recipe in EVERY_RECIPE.items() if not recipe.overrides}


def build(model, parent, recipes):
    for name in recipes:
        (parent / name).mkdir(parents=True)
    targets = [(recipe, parent / name) for name, recipe in recipes.items()]
    build_checkpoints(model, targets, random_sequences(12), random_sequences(0))
    return {name: Checkpoint(parent / name) for name in recipes}


def test_every_recipe_rounds_a_batch_as_it_rounds_each_member(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 5}
    model, sizes, round_experts = (
        make_model(tmp_path / "model", "mixtral", **sizes),
        set(),
        LayerQuantizer.round_experts,
    )

    def record(quantizer, batch, inner):
        sizes.add(len(batch))
        return round_experts(quantizer, batch, inner)

    monkeypatch.setattr("djl_neo.pipeline.quantize.choose_device", lambda: FLOAT32)
    monkeypatch.setattr(LayerQuantizer, "round_experts", record)
    together = build(model, tmp_path / "together", RECIPES)
    monkeypatch.setattr(moe, "_BATCH_ELEMENTS", 1)
    alone = build(model, tmp_path / "alone", RECIPES)

    assert sizes == {1, 5}
    for recipe in RECIPES:
        for name in Checkpoint(model).config.shape.linears():
            expected, found = alone[recipe].linear(name), together[recipe].linear(name)
            assert (expected.weight.float() == found.weight.float()).float().mean() > 0.97, (recipe, name)
            assert (expected.scale - found.scale).norm() < 0.01 * expected.scale.norm(), (recipe, name)
            torch.testing.assert_close(found.input_scale, expected.input_scale)


def test_only_the_member_that_cannot_be_factored_is_damped_further():
    torch.manual_seed(0)
    rows = torch.randn(2, 40, 8)
    hessians = rows.mT @ rows / 40
    hessians[1, 0, 1] = hessians[1, 1, 0] = 2 * (hessians[1, 0, 0] * hessians[1, 1, 1]).sqrt()
    hessian_diag = hessians.diagonal(0, 1, 2).clone()
    together = factorize(hessians.clone(), hessian_diag, torch.tensor([[40], [20]]))
    for member, tokens in enumerate((40, 20)):
        alone = factorize(hessians[member].clone(), hessian_diag[member], tokens)
        torch.testing.assert_close(together.uncompensated[member], alone.uncompensated)
        torch.testing.assert_close(together.feedback[member].tril(-1), alone.feedback.tril(-1))


@pytest.mark.transformers5
@pytest.mark.parametrize("architecture", ["qwen3-moe", "gpt-oss"])
def test_a_layer_gives_the_same_output_in_batches(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(moe, "_ROUTED_ROWS", 100)  # several batches, of unlike sizes
    model = save_architecture(tmp_path / "model", architecture)
    recipes = {name: RECIPES[name] for name in ("fp8", "nvfp4", "smoothquant_int8")}
    for checkpoint in build(model, tmp_path, recipes).values():
        layer, outputs = checkpoint.model.layers[-1], []
        batch = checkpoint.model.runner(FLOAT32.device).start({"input_ids": random_sequences(2, 32)}, torch.float32)
        for batched in (False, True):
            module = as_served(layer_module(layer, checkpoint.layer(layer), checkpoint.scheme, FLOAT32), "float16")
            if batched:
                moe.batch_experts(module)
                assert all(isinstance(experts, moe.BatchedExperts) for experts in expert_lists(module).values())
            outputs.append(batch.fork().run(layer.number, module, FLOAT32.device))
        assert (outputs[0] - outputs[1]).norm() < 1e-3 * outputs[0].norm()
