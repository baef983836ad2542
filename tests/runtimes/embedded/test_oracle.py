"""transformers with compressed-tensors reads our checkpoints by itself, and must compute what we compute."""

from dataclasses import replace

import pytest
import torch
import transformers

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.runtimes.embedded.model import Loader, load_model
from tests.tiny_models import FAMILIES, RECIPES, make_checkpoint, make_model, random_sequences

pytestmark = pytest.mark.oracle

IDS = random_sequences(4, 48, seed=9)


def with_kv_cache(recipe, kv_cache):
    return replace(recipe, scheme=replace(recipe.scheme, kv_cache=kv_cache))


def load_oracle(folder, activations):
    # Not with dequantize=True, which drops the scales of activations and KV cache, and rounds weights to 16 bits.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    model.requires_grad_(False)(IDS[:1, :1])  # the first pass decompresses the weights
    for module in model.modules():
        module.quantization_enabled = activations
    return model.requires_grad_(False)


def kl(original, other):
    original, other = original.cpu().log_softmax(-1), other.cpu().log_softmax(-1)
    return float((original.exp() * (original - other)).sum(-1).mean())


def assert_same_weights(folder):
    ours = load_model(folder, torch.float32, quantize_activations=False).logits(IDS).cpu()
    torch.testing.assert_close(ours, load_oracle(folder, activations=False)(IDS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("method", RECIPES)
def test_every_method_agrees(method, tiny_model, tmp_path):
    folder = make_checkpoint(tiny_model, tmp_path / "checkpoint", RECIPES[method])
    assert_same_weights(folder)

    # Rounding flips spread through the layers, so with activations on only single linears can be compared closely.
    oracle, calls, scheme = load_oracle(folder, activations=True), {}, RECIPES[method].scheme
    for name, module in oracle.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(lambda _, inputs, output, name=name: calls.update({name: (inputs[0], output)}))
    theirs = oracle(IDS).logits
    assert len(calls) == 14
    loader = Loader(Checkpoint(folder), torch.float32, quantize_activations=True, kernels=True)
    for name, (inputs, expected) in calls.items():
        stored = loader.checkpoint.linear(name)
        ours = loader.make_linear(stored)(inputs.to(loader.compute.device)).cpu()
        if scheme.activations == "int8" and scheme.per_token:
            # They divide a token's maximum by 127.5 and we by 127, so the errors are alike only in size.
            exact = inputs @ stored.dequantize().T
            assert 0.9 < (ours - exact).norm() / (expected - exact).norm() < 1.1, name
        else:
            assert (ours - expected).norm() < 2e-3 * expected.norm(), name

    original = load_model(tiny_model, torch.float32).logits(IDS)
    assert kl(original, load_model(folder, torch.float32).logits(IDS)) == pytest.approx(kl(original, theirs), rel=0.2)


@pytest.mark.parametrize("method", ["smoothquant_int8", "awq_w4a16"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_every_family_agrees(family, method, tmp_path):
    recipe = RECIPES[method]
    if family == "mixtral":
        # transformers cannot read INT8 experts, and multiplies INT4 ones out in the type of their scales.
        recipe = RECIPES["smoothquant_fp8"] if method == "smoothquant_int8" else replace(recipe, dtype="float32")
    model = make_model(tmp_path / "model", family)
    assert_same_weights(make_checkpoint(model, tmp_path / "checkpoint", replace(recipe, rounding="nearest")))


def test_excluded_linears_agree(tiny_model, tmp_path):
    recipe = replace(RECIPES["smoothquant_int8"], exclude=("*.0.self_attn.q_proj", "*.down_proj"))
    assert_same_weights(make_checkpoint(tiny_model, tmp_path / "checkpoint", recipe))


@pytest.mark.parametrize("kv_cache", ["fp8", "int8"])
def test_a_quantized_kv_cache_agrees(kv_cache, tiny_model, tmp_path):
    folder = make_checkpoint(tiny_model, tmp_path / "checkpoint", with_kv_cache(RECIPES["awq_w4a16"], kv_cache))
    theirs = load_oracle(folder, activations=True)(IDS).logits
    ours = load_model(folder, torch.float32).logits(IDS).cpu()
    unrounded = load_model(folder, torch.float32, quantize_activations=False).logits(IDS).cpu()
    assert (ours - theirs).norm() < 0.1 * (unrounded - theirs).norm()
