import json

import pytest

from djl_neo.checkpoint.schema import FORMAT_VERSION, MANIFEST
from tests.tiny_models import RECIPES

INT4 = RECIPES["awq_w4a16"].scheme


def write_manifest(host, recipe):
    manifest = {"format_version": FORMAT_VERSION, "recipe": recipe.key(), "smoothed": recipe.smoothing is not None}
    (host.folder / MANIFEST).write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("options", ["", "quantize=none", "quantize=auto", "quantize=compressed-tensors dtype=bf16"])
def test_our_checkpoints_are_served_as_they_are(host, name, options):
    recipe = RECIPES[name]
    write_manifest(host.checkpoint(recipe.scheme), recipe)
    plan = host.plan(f"runtime=trtllm {options}", environment_wins=True)
    assert (plan.prequantized, plan.method, plan.scheme) == (True, recipe.method, recipe.scheme)
    assert (plan.recipe, plan.data, plan.limit("max_kl"), plan.warnings) == (None, None, None, ())


def test_the_options_that_made_a_checkpoint_may_stay(host):
    host.checkpoint(RECIPES["smoothquant_fp8"].scheme)
    options = "quantize=smoothquant dtype=fp8 calib_dataset=gone.jsonl"
    assert host.plan(options).recipe is None
    assert "has no effect: the model is already quantized" in host.warning(options)


@pytest.mark.parametrize("option", ["quantize=fp8", "dtype=fp8", "kv_cache_quant_algo=fp8", "awq_block_size=64"])
def test_nothing_is_quantized_twice(host, option):
    message = host.checkpoint(INT4).refusal(option)
    assert message.startswith(f"option.{option}") and "Nothing is quantized twice" in message


def test_a_plain_model_cannot_pass_for_a_checkpoint(host):
    assert "its config.json says that it is not" in host.refusal("quantize=compressed-tensors")


@pytest.mark.parametrize(
    ("change", "named"), [({"strategy": "channel"}, "scaled by channel"), ({"actorder": "group"}, "reordered")]
)
def test_schemes_beyond_an_engine_are_left_to_vllm(host, change, named):
    host.checkpoint(INT4, **change)
    assert named in host.refusal("runtime=trtllm")
    assert named in host.refusal("runtime=embedded")
    for options in ("", "quantize=awq"):
        plan = host.plan(f"runtime=vllm {options}")
        assert (plan.method, plan.scheme, plan.prequantized) == ("compressed-tensors", None, True)


def test_stored_groups_limit_the_degree_and_cannot_be_changed(host):
    message = host.checkpoint(INT4).refusal("runtime=vllm tensor_parallel_degree=8")
    assert message.endswith("valid degrees: 1, 2, 4.")


def test_ignored_linears_are_found_by_name_and_pattern(host):
    host.checkpoint(INT4, ignore=["model.layers.3.self_attn.o_proj", r"re:model\.layers\.1\..*down"])
    assert host.plan().excluded == ("model.layers.1.mlp.down_proj", "model.layers.3.self_attn.o_proj")
    host.checkpoint(INT4, ignore=["re:.*q_proj"])
    assert "treats them as one" in host.refusal("runtime=trtllm")


@pytest.mark.parametrize("entry", [7, "re:("])
def test_a_malformed_ignore_list_is_named(host, entry):
    assert "export it again" in host.checkpoint(INT4, ignore=[entry]).refusal()


def test_quality_limits_still_apply(host):
    assert host.checkpoint(INT4).plan("max_kl=0.2 max_perplexity_increase=5").warnings == ()


def test_adapters_are_refused_on_a_checkpoint_that_was_smoothed(host):
    write_manifest(host.checkpoint(INT4), RECIPES["awq_w4a16"])
    assert "option.quantize=fp8" in host.refusal("runtime=vllm enable_lora=true")
