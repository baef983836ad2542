"""What a build for vLLM leaves out, renames and restates. `test_vllm_on_gpus.py` holds the reasons to vLLM itself."""

import json
import re

import pytest
import torch

from djl_neo import pipeline
from djl_neo.errors import InputError
from djl_neo.model.weights import Weights
from djl_neo.runtimes.vllm import unquantized
from djl_neo.settings.properties import read_properties
from djl_neo.settings.sources import load_settings
from tests.architectures import save_architecture
from tests.tiny_models import edit_config, edit_weights

QUICK = {"runtime": "vllm", "rounding": "nearest", "calib_size": "1", "calib_max_seq_length": "16", "eval_size": "0"}


def build(model, output=None, **options):
    return pipeline.build(load_settings(str(model), QUICK | options), output).deployment


def stored(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def is_listed(name, entries):
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


@pytest.mark.transformers5
def test_latent_attention_gets_no_input_scale_and_an_old_build_with_one_is_not_served(tmp_path, monkeypatch):
    model = save_architecture(tmp_path / "model", "deepseek-v3")
    with monkeypatch.context() as earlier:
        earlier.setattr(unquantized, "LATENT", "no_such_linear")
        old = build(model, tmp_path / "old", quantize="fp8")
    scale = "model.layers.0.self_attn.kv_b_proj.input_scale"
    assert scale in Weights(old) and scale not in Weights(build(model, quantize="fp8"))

    with pytest.raises(InputError, match="decodes wrongly"):
        pipeline.build(load_settings(str(old), {}))
    (old / "djl_neo_deployment.json").unlink()  # and so a checkpoint like another tool's
    with pytest.raises(InputError, match="decodes wrongly"):
        build(old)


@pytest.mark.transformers5
def test_gpt_oss_off_marlins_tile_names_the_kernel_that_adds_biases(tmp_path):
    model = save_architecture(tmp_path / "model", "gpt-oss", hidden_size=192)
    folder = build(model, tmp_path / "out", quantize="int8", module_formats="layers.1.*.experts:int4")
    assert read_properties(folder / "serving.properties")["option.moe_backend"] == "humming"
    # Its loader renames `.down_proj` in plain targets.
    targets = stored(folder)["config_groups"]["group_1"]["targets"]
    assert is_listed("model.layers.1.mlp.experts.0.down_proj", [each for each in targets if each.startswith("re:")])
    assert not is_listed("model.layers.0.mlp.experts.0.down_proj", targets)

    pipeline.build(load_settings(str(folder), {}))
    lines = folder / "serving.properties"
    lines.write_text(lines.read_text().replace("option.moe_backend=humming\n", ""))
    with pytest.raises(InputError, match="moe_backend=humming"):
        pipeline.build(load_settings(str(folder), {}))


def test_a_fused_module_is_a_target_under_its_own_name(tiny_model):
    groups = stored(build(tiny_model, quantize="gptq", module_formats="layers.1.*.q_proj:int8"))["config_groups"]
    assert [name for name in groups["group_1"]["targets"] if "qkv" in name] == ["model.layers.1.self_attn.qkv_proj"]


@pytest.mark.transformers5
def test_the_stacked_experts_of_a_prediction_block_are_ignored(tmp_path):
    model = save_architecture(tmp_path / "model", "qwen3-moe")
    edit_weights(model, lambda tensors: tensors.update({"mtp.layers.0.mlp.experts.down_proj": torch.ones(4, 256, 128)}))
    edit_config(model, mtp_num_hidden_layers=1)
    ignore = stored(build(model, quantize="gptq"))["ignore"]
    assert is_listed("mtp.layers.0.mlp.experts.0.gate_proj", ignore)
    assert not is_listed("model.layers.0.mlp.experts.0.gate_proj", ignore)


def test_options_that_name_files_fit_the_deployment(tiny_model, tmp_path):
    (tiny_model / "draft").mkdir()
    (tiny_model / "draft/config.json").write_text("{}")
    options = {"config_format": "mistral", "load_format": "mistral", "speculative_config": '{"model": "./draft/"}'}
    folder = build(tiny_model, tmp_path / "out", quantize="int8", **options)
    lines = read_properties(folder / "serving.properties")
    assert (lines["option.config_format"], lines["option.load_format"]) == ("auto", "auto")
    assert (folder / "draft/config.json").is_file()
