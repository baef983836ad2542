"""A LoRA adapter trained on the original, added to a checkpoint's linears at run time as vLLM adds it."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.tiny_models import EVERY_RECIPE, edit_weights, random_sequences

IDS = random_sequences(2, 24, seed=3)
TARGETS = ("q_proj", "v_proj", "o_proj", "up_proj", "down_proj")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32).requires_grad_(False)


def log_probabilities(model, adapter):
    def adding(down, up):
        return lambda module, args, output: output + args[0] @ down @ up

    hooks = [model.get_submodule(name).register_forward_hook(adding(*pair)) for name, pair in adapter.items()]
    result = model(IDS).logits.log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return result


def trained_adapter(model):
    """Of rank 4. It teaches the model these very windows."""
    torch.manual_seed(0)
    linears = {name: module for name, module in model.named_modules() if name.endswith(TARGETS)}
    adapter = {
        name: [torch.randn(linear.in_features, 4) / 16, torch.zeros(4, linear.out_features)]
        for name, linear in linears.items()
    }
    optimizer = torch.optim.Adam([part.requires_grad_() for pair in adapter.values() for part in pair], lr=3e-3)
    for _ in range(15):
        optimizer.zero_grad()
        surprise(log_probabilities(model, adapter)).backward()
        optimizer.step()
    return adapter


def surprise(log_probabilities):
    return -log_probabilities[:, :-1].gather(2, IDS[:, 1:, None]).mean()


def spread_the_norms(tensors):
    """Channels of very different sizes, as trained models have them, so that smoothing has something to move."""
    for name, tensor in tensors.items():
        if "layernorm" in name:
            tensor[::8] *= 6
            tensor /= 2


@pytest.mark.oracle
def test_an_adapter_has_its_effect_on_unsmoothed_checkpoints_alone(tiny_model, build):
    edit_weights(tiny_model, spread_the_norms)
    original = load(tiny_model)
    adapter = trained_adapter(original)
    recipes = [EVERY_RECIPE["gptq"], EVERY_RECIPE["int8"], replace(EVERY_RECIPE["smoothquant_int8"], smoothing=0.8)]

    @torch.no_grad()
    def gain(model):
        return float(surprise(log_probabilities(model, {})) - surprise(log_probabilities(model, adapter)))

    wanted = gain(original)
    gptq, int8, smoothed = (gain(load(result["folder"])) for result in build(tiny_model, *recipes))
    assert wanted > 2
    assert gptq == pytest.approx(wanted, rel=0.1) and int8 == pytest.approx(wanted, rel=0.02)
    assert abs(smoothed - wanted) > 3 * max(abs(int8 - wanted), 0.01 * wanted)
