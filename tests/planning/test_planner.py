import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import KNOWN_GPUS
from djl_neo.planning.checks import check_disk, gpus_that_run
from djl_neo.planning.methods import spell_method
from djl_neo.planning.planner import comparable_plans, make_plan
from djl_neo.planning.summary import as_text, describe
from djl_neo.quantize.recipe import Recipe
from djl_neo.settings.methods import METHODS
from djl_neo.settings.sources import settings_from_server
from tests.tiny_models import RECIPES


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ("quantize=fp8", "fp8"),
        ("dtype=fp8", "fp8"),
        ("quantize=fp8 fp8_scheme=FP8_DYNAMIC", "fp8_dynamic"),
        ("quantize=smoothquant dtype=fp8", "smoothquant_fp8"),
        ("quantize=smoothquant dtype=bf16", "smoothquant_int8"),
        ("quantize=smoothquant smoothquant_per_token=false", "smoothquant_int8_static"),
        ("quant_algo=w8a8_sq_per_tensor_plugin", "smoothquant_int8_per_tensor"),
        ("quantize=awq", "awq_w4a16"),
        ("quantize=awq dtype=fp8", "awq_w4a8"),
        ("quantize=awq q_format=w4a8_awq", "awq_w4a8"),
        ("q_format=w4a8_awq", "awq_w4a8"),
    ],
)
def test_quantize_and_dtype_select_the_method(host, options, recipe):
    plan = host.plan(options)
    assert (plan.recipe, plan.method, plan.warnings) == (RECIPES[recipe], RECIPES[recipe].method, ())


def test_the_narrowest_weights_set_the_default_limit(host):
    fp8, int4, mixed = (
        host.plan(f"quantize={each}").limit("max_kl") for each in ("fp8", "awq", "fp8 module_formats=mlp:int4")
    )
    assert fp8 < int4 == mixed


@pytest.mark.parametrize("options", ["", "quantize=none", "dtype=fp16"])
def test_nothing_is_quantized_unasked(host, options):
    plan = host.plan(options)
    assert (plan.method, plan.recipe, plan.scheme, plan.data) == ("none", None, None, None)


@pytest.mark.parametrize(("options", "method"), [("", "awq_w4a16"), ("dtype=fp8", "fp8"), ("quantize=none", "none")])
def test_a_neo_job_defaults_to_awq(host, options, method):
    assert host.plan(options, environment_wins=True).method == method


def test_every_option_of_a_recipe_reaches_it(host):
    options = "quantize=smoothquant smoothquant_alpha=0 dtype=fp16 rounding=nearest kv_cache_quant_algo=int8 max_kl=0"
    plan = host.plan(f"{options} exclude_modules=layers.0.mlp.up_proj")
    scheme = Scheme("int8", "channel", None, "int8", per_token=True, kv_cache="int8")
    assert plan.recipe == Recipe("smoothquant_int8", scheme, "float16", 0.0, "nearest", ("layers.0.mlp.up_proj",))
    assert plan.excluded == ("model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj")
    assert (plan.limit("max_kl"), plan.smoothed) == (0, True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("quantize=none dtype=fp8", "option.quantize=none"),
        ("quantize=awq q_format=int4_awq dtype=fp8", "option.q_format=int4_awq"),
        ("quant_algo=w8a8_sq_per_channel dtype=fp8", "option.quant_algo="),
        ("kv_cache_quant_algo=fp8", "set option.quantize too"),
        ("quantize=fp8 exclude_modules=*.nothing", "option.exclude_modules"),
        ("quantize=fp8 calib_dataset=missing.jsonl", "option.calib_dataset"),
        ("quantize=fp8 eval_dataset=missing.jsonl", "option.eval_dataset"),
    ],
)
def test_requests_that_cannot_work_name_the_option(host, options, named):
    assert named in host.refusal(options)


def test_an_empty_dataset_is_refused(host):
    (host.folder / "calibration.jsonl").write_text("")
    assert "option.calib_dataset" in host.refusal("quantize=awq")


def test_data_is_not_needed_where_nothing_reads_it(host):
    options = "quantize=fp8 fp8_scheme=FP8_DYNAMIC rounding=nearest"
    assert host.plan(options).data.label == "calibration.jsonl"
    assert host.plan(f"{options} eval_size=0").data is None


def test_the_group_size_follows_the_model_and_never_the_degree(host):
    assert host.model("smollm").plan("quantize=awq").group_size == 64
    assert "set option.awq_block_size=64" in host.refusal("quantize=awq awq_block_size=128")
    assert host.plan("quantize=awq exclude_modules=self_attn,gate_proj").group_size == 128


@pytest.mark.parametrize(
    ("shape", "options", "offered"),
    [
        ("smollm", "runtime=trtllm dtype=fp8", []),
        ("smollm", "runtime=trtllm dtype=fp8 awq_block_size=128", []),
        ("smollm", "runtime=trtllm awq_block_size=32", ["64"]),
        ("tinyllama", "runtime=trtllm dtype=fp8 awq_block_size=64", ["128"]),
        ("tinyllama", "runtime=vllm awq_block_size=256", ["128"]),
    ],
)
def test_a_refusal_offers_only_a_group_size_that_works(host, shape, options, offered):
    message = host.model(shape).refusal(f"quantize=awq {options}")
    assert re.findall(r"set option\.awq_block_size=(\d+)", message) == offered
    assert "option.runtime=vllm" not in message and "Methods that work here" in message


@pytest.mark.parametrize("runtime", ["embedded", "vllm", "trtllm"])
def test_groups_limit_the_degree(host, runtime):
    options = f"quantize=awq runtime={runtime}"
    assert describe(host.plan(options))["valid_tensor_parallel_degrees"] == [1, 2, 4]
    message = host.refusal(f"{options} tensor_parallel_degree=8")
    assert "5632" in message and "1, 2, 4." in message and "option.awq_block_size=64" in message
    assert host.plan(f"{options} tensor_parallel_degree=8 awq_block_size=64").tensor_parallel == 8


def test_heads_limit_the_degree(host):
    assert "32 attention heads do not split 24 ways" in host.refusal("quantize=fp8 tensor_parallel_degree=24")
    assert "4 KV heads" in host.model("qwen2").refusal("tensor_parallel_degree=7")


def test_an_unset_degree_takes_the_gpus_that_the_model_can_use(host):
    host.gpus(*["H100"] * 8)
    assert host.plan("runtime=trtllm quantize=fp8").tensor_parallel == 8
    assert host.plan("runtime=trtllm pipeline_parallel_degree=2").tensor_parallel == 4
    assert host.plan("runtime=embedded").tensor_parallel == 1
    assert "is 4, which leaves some of the 8 GPUs idle" in host.warning("runtime=vllm quantize=awq")
    assert "can be built here, but not served" in host.warning("runtime=vllm tensor_parallel_degree=16")


def test_under_the_server_an_unset_degree_is_the_servers(host):
    host.gpus("H100", "H100").install("vllm")
    received = {"model_dir": str(host.folder), "tensor_parallel_degree": "2"}
    plan = make_plan(settings_from_server(received | {"target_gpu_memory_gb": "80"}))
    assert (plan.tensor_parallel, plan.tensor_parallel_given, plan.serving.passthrough) == (2, False, {})


def test_the_recipe_depends_on_no_degree_gpu_or_limit(host):
    options = "quantize=awq runtime=trtllm tensor_parallel_degree=4 target_compute_capability=8.0 max_seq_len=99"
    assert host.plan(options).recipe == host.plan("quantize=awq").recipe


@pytest.mark.parametrize(
    ("shape", "billions"), [("smollm", 0.1345), ("llama-8b", 8.03), ("mixtral", 46.7), ("qwen3-30b-a3b", 30.53)]
)
def test_parameter_counts_are_the_published_ones(host, shape, billions):
    assert describe(host.model(shape).plan())["estimates"]["parameters"] == pytest.approx(billions * 1e9, rel=1e-3)


@pytest.mark.parametrize("recipe", ["fp8", "awq_w4a16"])
def test_the_size_estimate_is_close_to_a_real_checkpoint(host, tmp_path, recipe):
    from tests.tiny_models import make_checkpoint, make_model

    make_model(host.folder)
    stored = make_checkpoint(host.folder, tmp_path / "checkpoint", RECIPES[recipe])
    size = sum(file.stat().st_size for file in stored.glob("*.safetensors"))
    estimates = describe(host.plan(f"quantize={recipe[:3]}"))["estimates"]
    assert estimates["size_bytes"] == pytest.approx(size, rel=0.02)


def test_a_model_too_large_for_the_gpu_is_refused_with_what_fits(host):
    options = "quantize=fp8 runtime=vllm target_compute_capability=8.9 target_gpu_memory_gb=48"
    message = host.model("llama-70b").refusal(options)
    assert "too large" in message and "tensor_parallel_degree=2" in message and "here: option.quantize=awq;" in message
    assert host.plan(f"{options} tensor_parallel_degree=2").tensor_parallel == 2
    assert host.plan(options, environment_wins=True).warnings == ()


def test_a_long_context_must_fit_only_if_it_was_asked_for(host):
    host.model("llama-8b").gpus("L4")
    assert "set option.max_seq_len" in host.warning("quantize=fp8 runtime=vllm")
    assert "lower option.max_seq_len=131072" in host.refusal("quantize=fp8 runtime=vllm max_seq_len=131072")
    assert host.plan("quantize=fp8 runtime=vllm max_seq_len=131072 kv_cache_quant_algo=fp8").warnings == ()


def test_the_disk_must_hold_checkpoint_rank_files_and_engine(host, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20 * 10**9))
    host.model("llama-8b")
    check_disk(host.plan("quantize=fp8 runtime=vllm"), tmp_path / "not" / "yet")
    with pytest.raises(InputError, match=r"about 27\.2 GB .* 20\.0 GB free; .*option\.build_cache_dir"):
        check_disk(host.plan("quantize=fp8 runtime=trtllm"), tmp_path)


def test_other_architectures_are_pointed_to_nvidias_quantizer(host):
    message = host.model("falcon").refusal("quantize=fp8 runtime=trtllm")
    assert "FalconForCausalLM" in message and "option.quantizer=tensorrt_llm" in message


@pytest.mark.parametrize("options", ["quantize=none", "quantize=fp8"])
def test_an_architecture_without_an_engine_is_pointed_to_the_runtime_that_takes_it(host, options):
    message = host.model("qwen3-30b-a3b", num_hidden_layers=2).refusal(f"{options} runtime=trtllm")
    assert "Qwen3MoeForCausalLM" in message and "option.runtime=vllm" in message
    assert host.plan(f"{options} runtime=vllm").runtime == "vllm"


def test_adapters_need_an_unsmoothed_checkpoint(host):
    message = host.refusal("quantize=awq runtime=vllm enable_lora=true")
    assert all(f"option.quantize={name}" in message for name in ("gptq", "int8", "fp8"))
    assert host.plan("quantize=fp8 runtime=vllm enable_lora=true").warnings == ()
    (host.folder / "adapters" / "french").mkdir(parents=True)
    (host.folder / "adapters" / "french" / "adapter_config.json").write_text("{}")
    assert "adapters/" in host.refusal("quantize=smoothquant runtime=vllm")
    assert not any(plan.smoothed for plan in host.plan("quantize=auto runtime=vllm").fallbacks)


@pytest.mark.parametrize(
    "options",
    [
        "quantize=smoothquant dtype=fp8 fp8_scheme=FP8_DYNAMIC runtime=trtllm target_compute_capability=8.6",
        "quantize=awq q_format=w4a8_awq runtime=vllm target_compute_capability=8.9",
        "quantize=fp8 fp8_scheme=FP8_DYNAMIC runtime=trtllm target_compute_capability=10.0",
    ],
)
def test_every_method_that_a_refusal_offers_works(host, options):
    offers = host.refusal(options).partition("Methods that work here: ")[2].removesuffix(".").split("; ")
    methods = {host.plan(f"{options} {re.sub(r'option[.]| with', '', offer)}").method for offer in offers}
    assert len(methods) == len(offers) and offers != [""]


@pytest.mark.parametrize("method", METHODS)
def test_a_methods_spelling_selects_it(host, method):
    assert host.plan(re.sub(r"option[.]| with", "", spell_method(method))).method == method


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ("quantize=awq", "smoothquant_alpha=0.5"),
        ("quantize=fp8", "group_size=64"),
        ("quantize=smoothquant dtype=fp8", "fp8_scheme=FP8_DYNAMIC"),
        ("", "calib_size=4"),
        ("runtime=vllm", "bucket_size=64"),
        ("runtime=trtllm", "bucket_internal=false"),
        ("bucket_size=0", "bucket_internal=true"),
        ("", "revision=main"),
        ("", "max_num_tokens=4096"),
    ],
)
def test_options_without_effect_say_so(host, options, idle):
    assert host.warning(f"{options} {idle}").startswith(f"option.{idle} (the command line) has no effect: ")


def test_sequences_stay_within_the_context(host):
    assert host.plan("quantize=fp8 calib_max_seq_length=4096").calib_config.seq_length == 2048
    assert "sequences have 2048 tokens" in host.warning("quantize=fp8 calib_max_seq_length=4096")


def test_compare_plans_every_method_whatever_the_gpu(host):
    plans = comparable_plans(host.gpus("A10G").settings("runtime=trtllm quantize=awq dtype=fp8"))
    assert [plan.method for plan in plans] == list(METHODS)
    assert {plan.data.label for plan in plans} == {"calibration.jsonl"}


@pytest.mark.parametrize("runtime", ["trtllm", "vllm"])
def test_compare_lists_the_gpus_on_which_a_build_would_run_natively(host, runtime):
    def runs(method, gpu):
        options = re.sub(r"option[.]| with", "", spell_method(method))
        try:
            plan = host.plan(f"runtime={runtime} target_gpu={gpu} {options}")
        except InputError:
            return False
        return not any("computes in 16 bits" in warning for warning in plan.warnings)

    for plan in comparable_plans(host.settings(f"runtime={runtime}")):
        assert gpus_that_run(plan) == [gpu.name for gpu in KNOWN_GPUS if runs(plan.method, gpu.name)], plan.method


def test_a_plan_describes_itself(host):
    plan = host.gpus("L4").plan("quantize=awq runtime=trtllm max_perplexity_increase=5")
    described = json.loads(json.dumps(describe(plan)))
    assert [described[key] for key in ("method", "runtime", "group_size", "warnings")] == [
        "awq_w4a16",
        "trtllm",
        128,
        [],
    ]
    assert (described["gpu"]["compute_capability"], described["calibration"]["source"]) == ("8.9", "calibration.jsonl")
    for fact in ("INT4 weights in groups of 128", "calibration.jsonl", "at most 5%", "NVIDIA L4", "valid: 1, 2, 4"):
        assert fact in as_text(plan)


def test_planning_imports_nothing_heavy(host):
    program = (
        "import sys; from djl_neo.planning.planner import make_plan; from djl_neo.planning.summary import as_text\n"
        "from djl_neo.settings.sources import load_settings\n"
        "for runtime in ('trtllm', 'vllm', 'embedded'):\n"
        "    as_text(make_plan(load_settings(sys.argv[1], {'quantize': 'auto', 'runtime': runtime})))\n"
        "print(sorted({'torch', 'transformers', 'datasets', 'boto3'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", program, str(host.folder)]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).strip() == "[]"
