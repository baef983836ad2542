"""The unified layout holds the very weights of the checkpoint."""

import json
from dataclasses import replace

import pytest
import torch

from djl_neo.checkpoint import writer
from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.checkpoint.unified import write_unified
from djl_neo.model.config import read_config
from tests.architectures import save_architecture
from tests.standins.unified_reader import load_model, read_tensors, read_weights
from tests.tiny_models import EVERY_RECIPE, make_checkpoint, make_model

NAMES = ("fp8", "fp8_dynamic", "fp8_block", "nvfp4", "awq_w4a16", "awq_w4a8", "mixed_float")


def lay_out(root, recipe, family="qwen2"):
    model = root / "model" if (root / "model").exists() else make_model(root / "model", family)
    checkpoint = make_checkpoint(model, root / "checkpoint", recipe)
    (root / "unified").mkdir()
    write_unified(checkpoint, root / "unified")
    return Checkpoint(checkpoint), root / "unified"


def stated(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"]


@pytest.mark.parametrize(
    ("family", "name"),
    [*(("qwen2", name) for name in NAMES), ("mixtral", "nvfp4"), ("mixtral", "fp8_block"), ("phi3", "nvfp4")],
)
def test_every_weight_is_the_checkpoints(tmp_path, family, name):
    checkpoint, folder = lay_out(tmp_path, replace(EVERY_RECIPE[name], rounding="nearest"), family)
    weights, tensors, linears = read_weights(folder), read_tensors(folder), checkpoint.config.shape.linears()
    for full, weight in weights.items():
        module = full.removesuffix(".weight")
        own = checkpoint.linear(module) if module in linears else None
        assert torch.equal(weight, own.dequantize() if own else checkpoint.tensor(full).float()), full
        if own and own.input_scale is not None:
            assert tensors[f"{module}.input_scale"] == own.input_scale
    assert load_model(folder) and (folder / "tokenizer.json").is_file()
    assert read_config(folder).quantization["quant_method"] == "modelopt"


def test_exclusions_the_kv_cache_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_BYTES", 1 << 20)
    recipe = EVERY_RECIPE["fp8"]
    recipe = replace(recipe, scheme=replace(recipe.scheme, kv_cache="fp8"), exclude=("layers.0.*.experts",))
    checkpoint, folder = lay_out(tmp_path, recipe, "mixtral")
    assert stated(folder)["kv_cache_quant_algo"] == "FP8"
    assert stated(folder)["exclude_modules"] == [
        *("lm_head", "model.embed_tokens", "model.layers.0.block_sparse_moe.experts*"),
        *(f"model.layers.{number}.block_sparse_moe.gate" for number in (0, 1)),
    ]
    tensors, attention = read_tensors(folder), "model.layers.1.self_attn"
    assert [tensors[f"{attention}.{part}_proj.{part}_scale"] for part in "kv"] == list(checkpoint.kv_scales(attention))
    assert json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys() == tensors.keys()
    assert load_model(folder)


def test_mixed_precision_is_stated_where_each_version_looks(tmp_path):
    _, folder = lay_out(tmp_path, EVERY_RECIPE["mixed_float"])
    main, other = stated(folder), json.loads((folder / "quant_cfg.json").read_text())
    assert main["quant_algo"] == "MIXED_PRECISION" and main["quantized_layers"] == other["quantized_layers"]
    assert other["quantized_layers"]["model.layers.0.self_attn.q_proj"] == {"quant_algo": "FP8"}
    assert other["quantized_layers"]["model.layers.1.mlp.up_proj"] == {"quant_algo": "NVFP4", "group_size": 16}


@pytest.mark.transformers5
@pytest.mark.parametrize(
    ("name", "value_size", "stays_quantized"),
    [("fp8_block", 128, True), ("fp8_block", 64, False), ("fp8", 128, False), ("nvfp4", 128, False)],
)
def test_latent_attention_is_quantized_only_as_deepseek_does_it(tmp_path, name, value_size, stays_quantized):
    save_architecture(tmp_path / "model", "deepseek-v3", v_head_dim=value_size)
    checkpoint, folder = lay_out(tmp_path, replace(EVERY_RECIPE[name], rounding="nearest", smoothing=None))
    weights, tensors = read_weights(folder), read_tensors(folder)
    for linear in ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"):
        module = f"model.layers.1.self_attn.{linear}"
        assert (tensors[f"{module}.weight"].element_size() == 1) == stays_quantized
        assert torch.allclose(weights[f"{module}.weight"], checkpoint.linear(module).dequantize().float(), rtol=2**-8)
    assert tensors["model.layers.1.self_attn.q_b_proj.weight"].element_size() == 1


@pytest.mark.transformers5
def test_int4_has_factors_for_every_linear_that_is_loaded_alone(tmp_path):
    save_architecture(tmp_path / "model", "qwen3.5")
    _, folder = lay_out(tmp_path, replace(EVERY_RECIPE["gptq"], rounding="nearest"))
    smoothed = {name.split(".")[-2] for name in read_tensors(folder) if name.endswith("pre_quant_scale")}
    assert read_weights(folder) and {"in_proj_qkv", "out_proj", "o_proj"} <= smoothed and "q_proj" not in smoothed


@pytest.mark.parametrize(("family", "ranks", "complaint"), [("phi3", 1, "cut wrongly"), ("llama", 4, "not be copied")])
def test_the_stand_in_refuses_what_the_planner_does(tmp_path, family, ranks, complaint):
    _, folder = lay_out(tmp_path, replace(EVERY_RECIPE["fp8_dynamic"], rounding="nearest"), family)
    with pytest.raises(AssertionError, match=complaint):
        read_weights(folder, ranks)
