import json
from itertools import product

import pytest

from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.sources import load_settings
from djl_neo.template import TEMPLATES, init
from tests.command_line import run

__all__ = ["run"]

RUNTIMES = {"trtllm": "trtllm", "vllm": "vllm", "cpu": "embedded"}
METHODS = {
    "fp8": "fp8",
    "smoothquant-int8": "smoothquant_int8",
    "smoothquant-fp8": "smoothquant_fp8",
    "awq": "awq_w4a16",
}
# By name: the runtime, the method, and the compute capability that it is for.
FURTHER = {
    "vllm-nvfp4": ("vllm", "nvfp4", "10.0"),
    "vllm-fp8-block": ("vllm", "fp8_block", "9.0"),
    "vllm-gptq": ("vllm", "gptq_w4a16", "8.6"),
    "trtllm_pytorch-nvfp4": ("trtllm_pytorch", "nvfp4", "10.0"),
}
EVERY = {f"{place}-{name}": (RUNTIMES[place], METHODS[name], "8.9") for place, name in product(RUNTIMES, METHODS)}
EVERY |= FURTHER
FIELDS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "max_position_embeddings"),
)
# Stand-ins for the models' config.json.
SHAPES = {
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 3584, 18944, 28, 28, 4, 152064, 32768),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 576, 1536, 30, 9, 3, 49152, 8192),
}


@pytest.mark.parametrize("name", EVERY)
def test_a_template_plans_what_its_name_says_and_warns_only_of_the_built_in_text(name, tmp_path):
    folder, (runtime, method, capability) = init(tmp_path / name, name, {}).parent, EVERY[name]
    config = dict(zip(FIELDS, SHAPES[load_settings(folder).location], strict=True))
    config |= {"architectures": [f"{config['model_type'].title()}ForCausalLM"], "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    gpu = {} if runtime == "embedded" else {"target_compute_capability": capability, "target_gpu_memory_gb": "24"}

    settings = load_settings(folder, {"model_id": tmp_path, **gpu})
    plan = make_plan(settings)
    assert (plan.runtime, plan.method, plan.data.kind) == (runtime, method, "builtin")
    assert plan.warnings == tuple(plan.data.warnings[:1])
    lines = {"engine": "Python", "option.entryPoint": "djl_neo", **BACKENDS["trtllm"].required_lines}
    if not runtime.startswith("trtllm"):
        del lines["option.backend"]
    assert settings.properties.items() >= lines.items()


def test_every_template_is_tested():
    assert TEMPLATES.keys() == EVERY.keys()


def test_options_take_the_place_of_the_templates_lines_under_any_name(run, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"max_seq_len": 1024, "quantization": "awq", "model_id": "model", "max_rolling_batch_size": ""}
    run("init", "bot", **options, served_model_name="caf\xe9\nengine=MPI")
    settings = load_settings("bot")
    assert (settings.options.max_seq_len, settings.options.quantize) == (1024, "awq")
    assert settings.source.local == tiny_model and settings.options.max_rolling_batch_size is None
    assert (settings.properties["engine"], settings.properties["option.served_model_name"][:5]) == (
        "Python",
        "caf\xe9\n",
    )
    assert "FP8" not in (tmp_path / "bot/serving.properties").read_text()


def test_beside_weights_it_names_no_other_model_and_overwrites_nothing(run, tiny_model):
    run("init", tiny_model, "--template", "cpu-fp8")
    assert run("check", tiny_model).json["method"] == "fp8" and load_settings(tiny_model).source.local == tiny_model
    assert "exists already" in run("init", tiny_model, status=2).json["error"]


@pytest.mark.parametrize("flags", [["-o", "quantise=fp8"], ["-o", "quantize=fp9"], ["--template", "vllm"]])
def test_a_mistake_leaves_nothing_behind(run, tmp_path, flags):
    run("init", tmp_path / "bot", *flags, status=2)
    assert not (tmp_path / "bot").exists()
