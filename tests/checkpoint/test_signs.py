"""INT4's smoothing factors can be negative."""

from dataclasses import replace

import torch
import transformers
from safetensors.torch import load_file, save_file

from djl_neo.model.lazy import LazyModel
from djl_neo.quantize import smoothing
from tests.tiny_models import RECIPES, make_model


def test_no_sign_is_folded_through_a_relu(tmp_path):
    sizes = {"hidden_size": 256, "ffn_dim": 512, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 320}
    transformers.OPTForCausalLM(transformers.OPTConfig(**sizes)).save_pretrained(tmp_path)
    groups = LazyModel(tmp_path).graph.folded_layer_graphs[0].input_groups
    takes_signs = {group.fold.producer: group.fold.takes_signs for group in groups}
    assert takes_signs == {
        "self_attn_layer_norm": True,
        "self_attn.v_proj": True,
        "final_layer_norm": True,
        "fc1": False,
    }


def test_signs_change_no_scale_of_inputs_or_of_the_kv_cache(tmp_path, build, monkeypatch):
    model = make_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= 32  # so that V, and not K, sets the cache's scale
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    recipe = replace(RECIPES["awq_w4a8"], scheme=replace(RECIPES["awq_w4a8"].scheme, kv_cache="fp8"))

    def scales(sign):
        monkeypatch.setattr(smoothing, "signs", lambda weight, *_: torch.full(weight.shape[-1:], sign))
        (result,) = build(model, recipe)
        stored = {
            name: each for file in result["folder"].glob("*.safetensors") for name, each in load_file(file).items()
        }
        assert (stored["model.layers.0.input_layernorm.weight"].median() * sign > 0).all()
        return {name: float(each) for name, each in stored.items() if name.endswith(("input_scale", "v_scale"))}

    assert len(positive := scales(1.0)) == 16 and scales(-1.0) == positive
