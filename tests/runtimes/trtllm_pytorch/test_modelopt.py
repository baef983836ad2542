"""Our unified checkpoints beside those that NVIDIA's own exporter writes of the same model."""

import copy
import json
from dataclasses import replace

import pytest
import torch

from djl_neo.checkpoint.unified import write_unified
from djl_neo.planning.estimates import bits_per_weight
from djl_neo.planning.planner import make_plan
from djl_neo.settings.sources import load_settings
from tests.runtimes.trtllm.rank_files import distance
from tests.standins.unified_reader import load_model, read_tensors
from tests.tiny_models import EVERY_RECIPE, make_checkpoint, make_model, random_sequences

pytestmark = pytest.mark.modelopt

THEIRS = {
    "fp8": "FP8_DEFAULT_CFG",
    "fp8_dynamic": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8_block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "nvfp4": "NVFP4_DEFAULT_CFG",
    "awq_w4a16": "INT4_AWQ_CFG",
    "awq_w4a8": "W4A8_AWQ_BETA_CFG",
    "mixed_float": "NVFP4_DEFAULT_CFG",
}
IDS = random_sequences(1, 48, seed=7)


@torch.no_grad()
def export(source, folder, name, kv_cache):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    settings = copy.deepcopy(getattr(mtq, THEIRS[name]))
    if name == "mixed_float":
        for role in ("weight", "input"):
            fp8 = {"num_bits": (4, 3), "axis": None}
            settings["quant_cfg"].append({"quantizer_name": f"*self_attn*{role}_quantizer", "cfg": fp8})
    if kv_cache:
        settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, settings, lambda model: model(random_sequences(2)))
    export_hf_checkpoint(model, export_dir=folder)
    return folder


def manifest(folder):
    stated = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in read_tensors(folder).items()}
    return stated | {"quant_algo": stated["quant_algo"].upper()}, tensors


@pytest.mark.parametrize(("name", "kv_cache"), [*((name, None) for name in THEIRS), ("nvfp4", "fp8")])
def test_ours_has_their_names_types_and_shapes_and_one_decoder_reads_both(tmp_path, name, kv_cache):
    source, recipe = make_model(tmp_path / "model", intermediate_size=512), EVERY_RECIPE[name]
    theirs, ours = export(source, tmp_path / "theirs", name, kv_cache), tmp_path / "ours"
    recipe = replace(recipe, scheme=replace(recipe.scheme, kv_cache=kv_cache))
    ours.mkdir()
    write_unified(make_checkpoint(source, tmp_path / "checkpoint", recipe), ours)
    assert manifest(ours) == manifest(theirs)

    original = load_model(source)(IDS).logits
    our_loss, their_loss = (distance(load_model(folder)(IDS).logits, original) for folder in (ours, theirs))
    assert 0 < their_loss < (0.45 if recipe.scheme.is_4_bit else 0.12)  # misread weights give 1 or more
    assert 0.3 * their_loss < our_loss < 1.3 * their_loss

    plan = make_plan(load_settings(theirs, {"runtime": "trtllm_pytorch"}))
    assert (plan.method, plan.excluded, bits_per_weight(plan) < 6) == ("modelopt", (), recipe.scheme.is_4_bit)
