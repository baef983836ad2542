"""Models that other tools quantized, with the configurations that those tools write."""

import json

import pytest

from djl_neo.planning.summary import as_text, describe
from tests.command_line import contents, run
from tests.tiny_models import edit_config

__all__ = ["run"]

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
# The published Llama 3.1 8B has 6.98 billion weights in its layers' linears, and 2.10 GB beside them.
MODELS = {
    "fp8": (FP8, 9.08, "vllm or trtllm_pytorch"),
    "awq": (AWQ, 5.73, "vllm"),
    "gptq": (GPTQ | {"bits": 8}, 9.24, "vllm"),
    "mxfp4": ({"quant_method": "mxfp4"}, 5.81, "vllm or trtllm_pytorch"),
    "modelopt": (NVFP4, 6.03, "vllm or trtllm_pytorch"),
}


@pytest.mark.parametrize("method", MODELS)
def test_it_goes_to_the_runtimes_that_read_it_with_its_true_size(host, method):
    stored, gigabytes, readers = MODELS[method]
    host.model("llama-8b", quantization_config=stored)
    for runtime in ("vllm", "trtllm_pytorch", "trtllm", "embedded"):
        if runtime not in readers.split():
            assert "option.runtime=" + " or ".join(sorted(readers.split(" or "))) in host.refusal(f"runtime={runtime}")
            continue
        plan = host.plan(f"runtime={runtime}")
        found = describe(plan)
        assert (found["method"], found["already_quantized"], found["warnings"]) == (method, True, [])
        assert found["estimates"]["size_bytes"] / 1e9 == pytest.approx(gigabytes, abs=0.01)
        assert f"in the layout {method}" in as_text(plan)


@pytest.mark.parametrize(
    ("stored", "count"),
    [
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.1.mlp"]}, 3),
        (FP8 | {"ignored_layers": ["mlp.gate"]}, 0),
        (AWQ | {"modules_to_not_convert": ["o_proj"]}, 22),
        (GPTQ | {"dynamic": {r"-:.*\.2\.self_attn": {}, "+:.*mlp": {}}}, 4),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 88),
        (NVFP4 | {"ignore": ["model.layers.0.self_attn*"]}, 4),
    ],
)
def test_what_a_tool_left_out_counts_in_full(host, stored, count):
    found = describe(host.model("tinyllama", quantization_config=stored).plan("runtime=vllm"))
    assert len(found["excluded"]) == count and ("none" in found["formats"]) == bool(count)


def test_modelopts_own_file_is_enough_and_wins(host):
    layers = {f"model.layers.0.mlp.{part}_proj": {"quant_algo": "FP8"} for part in ("gate", "up", "down")}
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "kv_cache_quant_algo": "FP8"}
    (host.folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    for inline in (None, NVFP4):
        found = describe(host.model("tinyllama", quantization_config=inline).plan("runtime=trtllm_pytorch"))
        assert (found["method"], list(found["formats"])) == ("modelopt", ["none", "fp8"])
        assert found["estimates"]["kv_bytes_per_token"] == 22 * 2 * 256


def test_options_may_name_what_it_is_and_nothing_else(host):
    host.model("tinyllama", quantization_config=AWQ)
    assert host.plan("runtime=vllm quantize=awq awq_block_size=128").recipe is None
    for option in ("quantize=fp8", "quantize=nvfp4", "awq_block_size=64"):
        assert "Nothing is quantized twice" in host.refusal(f"runtime=vllm {option}")
    assert host.model("tinyllama", quantization_config=NVFP4).plan("runtime=vllm quantize=nvfp4").recipe is None


def test_its_groups_and_formats_limit_degree_and_gpu(host):
    host.model("tinyllama", quantization_config=GPTQ)
    assert host.refusal("runtime=vllm tensor_parallel_degree=8").endswith("valid degrees: 1, 2, 4.")
    host.model("tinyllama", quantization_config=NVFP4)
    assert "runs NVFP4 on" in host.refusal("runtime=trtllm_pytorch target_compute_capability=9.0")
    host.model("tinyllama", quantization_config=NVFP4 | {"quant_algo": "W4A16_AWQ", "group_size": 128})
    assert "set option.runtime=trtllm_pytorch" in host.refusal("runtime=vllm")


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"load_in_4bit": True}, "only fp8, "),
        ({"quant_method": "awq"}, "malformed"),
        (FP8 | {"weight_block_size": [0, 0], "ignored_layers": "lm_head"}, "malformed"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "malformed pattern"),
    ],
)
def test_any_other_is_named(host, stored, named):
    assert named in host.model("tinyllama", quantization_config=stored).refusal("runtime=vllm")


@pytest.mark.parametrize("runtime", ["vllm", "trtllm_pytorch"])
def test_its_files_are_handed_on_unchanged(run, tiny_model, runtime):
    edit_config(tiny_model, quantization_config=NVFP4)
    (tiny_model / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4}))
    before = contents(tiny_model, but=["calibration.jsonl"])
    size = run("check", tiny_model, runtime=runtime).json["estimates"]["size_bytes"]
    assert size == len(before["model.safetensors"])
    deployment = run("build", tiny_model, runtime=runtime).deployment
    assert contents(deployment).items() >= before.items()
    assert "option.quantize=none" in (deployment / "serving.properties").read_text().lower()
