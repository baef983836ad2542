"""Folders as people and training tools edit and save them. Our reference must compute what `from_pretrained` does."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from djl_neo.checkpoint.plain_copy import needs_rewriting, write_plain_copy
from djl_neo.errors import InputError
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.config import read_config, refuse_unrun_code
from djl_neo.model.files import companion_files
from djl_neo.model.lazy import LazyModel
from djl_neo.model.source import ModelSource
from djl_neo.quantize.walk import layer_module, read_layer
from tests.architectures import save_architecture
from tests.from_ids import build_checkpoints, score
from tests.tiny_models import RECIPES, edit_config, edit_weights, make_model, random_sequences, save_adapter

IDS = random_sequences(2, 40)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 32, "long_factor": [2.0] * 32}
HALVED = """
from transformers import LlamaForCausalLM
from .halving import halve


class Custom(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.act_fn = halve()
"""
HALVING = """
import torch


class halve(torch.nn.Module):
    def forward(self, values):
        return values / 2
"""


def ours(folder, trust_remote_code=False):
    """The original's log-probabilities, as a build computes them: a layer at a time."""
    ModelSource(str(folder)).config()
    model, cpu = LazyModel(folder, trust_remote_code), torch.device("cpu")
    runner, compute = model.runner(cpu), ComputeDevice(cpu, torch.float32, fast_int8=False)
    with torch.no_grad():
        batch = runner.start({"input_ids": IDS}, torch.float32)
        for layer in model.layers:
            batch.advance(layer.number, layer_module(layer, read_layer(model, cpu, layer), None, compute), cpu)
        return runner.logits(runner.by_token(batch)).log_softmax(-1)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=torch.float32, attn_implementation="eager", **options
    )


@torch.no_grad()
def computed_by(model):
    return model(input_ids=IDS, use_cache=False).logits.flatten(0, 1).log_softmax(-1)


def kl(original, other):
    return float((original.exp() * (original - other)).sum(-1).mean())


def quantize(source, folder, recipe=RECIPES["fp8_dynamic"], **options):
    folder.mkdir()
    build_checkpoints(source, [(recipe, folder)], random_sequences(4), random_sequences(0), **options)
    return folder


def settings(*dropped, **changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in dropped} | changes))

    return edit


def tensors(change):
    def replace(found):
        changed = dict(change(name, tensor) for name, tensor in found.items())
        found.clear()
        found.update(changed)

    return lambda folder: edit_weights(folder, replace)


def resaved(folder):
    model = load(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="1MB")


def resized(folder):
    model = load(folder)
    model.resize_token_embeddings(384, mean_resizing=False)
    model.save_pretrained(folder)


def fp8(scale_type):
    def edit(folder):
        def convert(found):
            for name in [name for name in found if name.endswith("_proj.weight")]:
                blocks = found[name].float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
                exponents = (blocks.abs().amax((1, 3)) / 448).log2().ceil()
                found[name] = (blocks / 2 ** exponents[:, None, :, None]).view_as(found[name]).to(torch.float8_e4m3fn)
                scales = exponents + 127 if scale_type == "uint8" else 2**exponents
                found[f"{name}_scale_inv"] = scales.to(getattr(torch, scale_type))

        edit_weights(folder, convert)
        edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})

    return edit


def version_5(*values):
    return pytest.param(*values, marks=pytest.mark.transformers5)


ROPE = {"rope_type": "default", "rope_theta": 1e6}
EDITS = {
    "saved in shards of float32": ("llama", resaved),
    "a larger vocabulary": ("llama", resized),
    "yarn added": ("qwen3", settings(rope_scaling=YARN)),
    "rope scaling under its oldest key": ("llama", settings(rope_scaling={"type": "linear", "factor": 2.0})),
    "a sliding window turned on": ("qwen2", settings(use_sliding_window=True, sliding_window=8, max_window_layers=1)),
    "another family's class": ("mistral", settings(architectures=["LlamaForCausalLM"], sliding_window=8)),
    "a training tool's class": ("llama", settings(architectures=["FSDPLlamaForCausalLM"])),
    "no class": ("gemma2", settings("architectures")),
    "no dtype": ("llama", settings("torch_dtype")),
    "norms in float32": ("llama", tensors(lambda name, value: (name, value.float() if "norm" in name else value))),
    "saved without its head": ("gemma", tensors(lambda name, value: (name.removeprefix("model."), value))),
}
EDITS_IN_VERSION_5 = {
    "layer types for mistral": (
        "mistral",
        settings(sliding_window=8, head_dim=64, layer_types=["full_attention", "sliding_attention"]),
    ),
    "yarn that repeats the base": (
        "qwen3",
        settings("rope_theta", rope_parameters=ROPE, rope_scaling=YARN | {"rope_theta": 1e6}),
    ),
    "longrope with its own factor": (
        "phi3",
        settings("rope_theta", rope_parameters=LONG_ROPE | {"attention_factor": 1.5}),
    ),
    "FP8 under float32 scales": ("llama", fp8("float32")),
    "FP8 under exponent bytes": ("llama", fp8("uint8")),
    "FP8 under E8M0 scales": ("llama", fp8("float8_e8m0fnu")),
}


@pytest.mark.oracle
@pytest.mark.parametrize("name", [*EDITS, *map(version_5, EDITS_IN_VERSION_5)])
def test_the_reference_and_the_checkpoint_are_the_model_that_transformers_loads(name, tmp_path):
    family, edit = (EDITS | EDITS_IN_VERSION_5)[name]
    source = make_model(tmp_path / "source", family)
    edit(source)
    expected = computed_by(load(source))
    torch.testing.assert_close(ours(source), expected, atol=5e-4, rtol=0)

    recipe = RECIPES["awq_w4a16" if "FP8" in name else "fp8_dynamic"]
    checkpoint = quantize(source, tmp_path / "checkpoint", recipe)
    reported = score(checkpoint, source, IDS)["kl"]
    assert kl(expected, computed_by(load(checkpoint))) == pytest.approx(reported, rel=0.25)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (settings("rope_theta", rope_parameters=ROPE, rope_scaling=YARN), "rope_theta=1000000.0, which rope_scaling"),
        (settings(rope_parameters=ROPE), "which the rope_theta beside it"),
        (settings(configuration_files=["config.4.0.0.json"]), "configuration_files"),
        (fp8("int32"), "under scales of torch.int32"),
        (tensors(lambda name, value: (f"policy.{name}", value)), "and hold policy."),
        (
            tensors(lambda name, value: (name.replace("q_proj.", "q_proj.base_layer."), value)),
            "q_proj.base_layer.weight",
        ),
    ],
)
def test_what_is_ambiguous_or_unreadable_is_refused_by_its_cause(edit, message, tiny_model):
    edit(tiny_model)
    with pytest.raises(InputError, match=re.escape(message)):
        ours(tiny_model)


@pytest.mark.parametrize(
    ("place", "wrapper"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        (r"layers\.\d+\.", "_checkpoint_wrapped_module."),
        (r"layers\.\d+\.", "_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_a_wrapper_in_the_names_is_passed_over(place, wrapper, tiny_model, tmp_path):
    expected = computed_by(load(tiny_model))
    assert not needs_rewriting(tiny_model)
    tensors(lambda name, value: (re.sub(place, rf"\g<0>{wrapper}", name), value))(tiny_model)
    torch.testing.assert_close(ours(tiny_model), expected, atol=5e-4, rtol=0)
    assert not any("_mod" in name for name in load_file(quantize(tiny_model, tmp_path / "q") / "model.safetensors"))
    assert needs_rewriting(tiny_model)
    write_plain_copy(tiny_model, tmp_path)
    assert torch.equal(computed_by(load(tmp_path)), expected)


@pytest.mark.transformers5
def test_what_transformers_keeps_in_float32_is_not_narrowed(tmp_path):
    source = save_architecture(tmp_path / "source", "glm-4.5", "float32")
    stored = load_file(quantize(source, tmp_path / "checkpoint") / "model.safetensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).state_dict()
    wide = {name for name, tensor in loaded.items() if tensor.dtype == torch.float32}
    assert wide and wide == {name for name, tensor in stored.items() if tensor.dtype == torch.float32}


@pytest.fixture
def with_own_code(tiny_model):
    (tiny_model / "custom.py").write_text(HALVED)
    (tiny_model / "halving.py").write_text(HALVING)
    edit_config(tiny_model, auto_map={"AutoModelForCausalLM": "custom.Custom"})
    return tiny_model


def test_trusted_code_is_run_and_travels_with_the_weights(with_own_code, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.models.auto.auto_factory._BaseAutoModelClass.register", lambda *_, **__: None)
    built_in = computed_by(load(with_own_code, trust_remote_code=False))
    found, expected = ours(with_own_code, True), computed_by(load(with_own_code, trust_remote_code=True))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
    assert kl(expected, built_in) > 0.01
    assert {"custom.py", "halving.py"} <= {file.name for file in companion_files(with_own_code)}


def test_code_that_would_not_run_is_refused_unless_the_owner_turns_it_off(with_own_code):
    with pytest.raises(InputError, match=r"custom\.Custom"):
        refuse_unrun_code(read_config(with_own_code), stated=False)
    refuse_unrun_code(read_config(with_own_code), stated=True)
    edit_config(with_own_code, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    refuse_unrun_code(read_config(with_own_code), stated=False)


@pytest.mark.parametrize("step", ["decoder_layers", "find_layer_graph", "saved_tensors"])
def test_a_trace_that_fails_is_an_obstacle_with_the_models_name(step, tmp_path, monkeypatch):
    monkeypatch.setattr(f"djl_neo.model.graph.{step}", lambda *_: [][0])
    model_shape = read_config(save_architecture(tmp_path, "olmo-2")).shape
    assert model_shape.known and "Olmo2ForCausalLM" in model_shape.obstacle


LORA = {
    "every linear": ("llama", {"target_modules": "all-linear"}),
    "ranks and alphas of their own": (
        "qwen2",
        {"use_rslora": True, "rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}, "bias": "all"},
    ),
    "DoRA": ("phi3", {"use_dora": True, "target_modules": ["qkv_proj", "down_proj"]}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "the embedding of a tied model": ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}),
    "the head of a tied model": ("gemma", {"target_modules": ["lm_head", "q_proj"]}),
    "a new head for a tied model": ("gemma", {"modules_to_save": ["lm_head"]}),
    "Conv1D": ("conv1d", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", LORA)
def test_an_adapter_beside_its_base_gives_what_peft_computes(name, tmp_path):
    import peft

    family, options = LORA[name]
    source = (save_architecture if family == "conv1d" else make_model)(tmp_path / "source", family, "float32")
    base = computed_by(model := load(source))
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for parameter in tuned.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 16
    tuned.save_pretrained(source)
    expected = computed_by(tuned)
    assert kl(expected, base) > 0.005
    torch.testing.assert_close(ours(source), expected, atol=2e-3, rtol=0)

    (copy := tmp_path / "copy").mkdir()
    write_plain_copy(source, copy)
    torch.testing.assert_close(computed_by(load(copy)), expected, atol=2e-3, rtol=0)
    if family != "conv1d":  # which transformers cannot load quantized
        assert kl(expected, computed_by(load(quantize(source, tmp_path / "checkpoint")))) < kl(expected, base) / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"use_dora": True}, "cannot be merged into model.layers.0."),
        ({"lora_alpha": "16"}, "no number"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(changes, message, tiny_model, tmp_path):
    save_adapter(tmp_path / "adapter", tiny_model, **changes)
    shutil.copytree(tmp_path / "adapter", tiny_model, dirs_exist_ok=True)
    with pytest.raises(InputError, match=re.escape(message)):
        ours(tiny_model)
