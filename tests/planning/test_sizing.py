"""`djl-neo plan`: what it lists, in which order, and that `check` agrees with each line."""

import pytest

from djl_neo.formats.scheme import FP8_BLOCKS
from djl_neo.host.gpus import INSTANCES
from djl_neo.planning.estimates import weight_bytes
from djl_neo.planning.roofline import requests_per_second
from djl_neo.settings.properties import format_properties
from tests.command_line import model, run

__all__ = ["model", "run"]

DEMAND = {"max_seq_len": 8192, "max_rolling_batch_size": 16}


@pytest.mark.parametrize(
    "lines",
    [
        [],
        ["option.quant_algo=fp8_block_scales", "option.tensor_parallel_size=2", "option.target_gpu=H100"],
        ["option.quantize=smoothquant", "option.dtype=fp8", "option.max_model_len=512", "option.runtime=embedded"],
        ["option.runtime=trtllm", "option.kv_cache_quant_algo=fp8"],
        ["option.enable_lora=true"],
    ],
)
def test_check_accepts_each_plans_lines_after_the_users_own(host, run, lines):
    plans = run("plan", host.model("llama-8b").properties(*lines).folder, **DEMAND).json["plans"]
    assert len({plan["instance_type"] for plan in plans}) == 5
    for plan in plans:
        checked = run("check", host.properties(*lines, format_properties(plan["properties"])).folder).json
        assert (checked["method"], checked["tensor_parallel_degree"]) == (
            plan["method"],
            plan["tensor_parallel_degree"],
        )
        assert checked["estimates"]["concurrent_requests"] == plan["concurrent_requests"] >= 16
        assert checked["gpu"]["name"] == INSTANCES[plan["instance_type"]].name
        assert checked["limits"]["max_seq_len"] == 8192


def test_the_smallest_machine_comes_first_and_unmeasured_four_bits_last(host, run):
    """Llama 8B's cache takes 1.07 GB a request, so 8 of them fit in 24 GB beside 8-bit weights and not 16-bit ones."""
    plans = run("plan", host.model("llama-8b").folder, max_seq_len=8192, max_rolling_batch_size=8).json["plans"]
    assert [(plan["instance_type"], plan["method"]) for plan in plans[:2]] == [
        ("ml.g5.xlarge", "smoothquant_int8"),
        ("ml.g5.xlarge", "awq_w4a16"),
    ]
    memory = [INSTANCES[plan["instance_type"]].memory_bytes * INSTANCES[plan["instance_type"]].count for plan in plans]
    assert memory == sorted(memory)


def test_where_speeds_are_alike_the_unquantized_model_comes_first(host, run):
    """A small model's steps are all spent on reading the KV cache."""
    plans = run("plan", host.model("smollm").folder, target_gpu="L4", max_rolling_batch_size=64).json["plans"]
    assert plans[0]["method"] == "none" and plans[1]["relative_speed"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("option", "key", "value"),
    [
        ({"quantize": "gptq"}, "method", "gptq_w4a16"),
        ({"target_instance_type": "ml.g6e.4xlarge"}, "instance_type", "ml.g6e.4xlarge"),
        ({"target_gpu": "H200"}, "gpus", "8 x H200"),
        ({"tensor_parallel_degree": 4}, "tensor_parallel_degree", 4),
    ],
)
def test_the_command_line_narrows_the_search(host, run, option, key, value):
    assert {plan[key] for plan in run("plan", host.model("llama-8b").folder, **DEMAND, **option).json["plans"]} == {
        value
    }


def test_an_fp8_model_is_served_as_it_is_or_in_four_bits(host, run):
    stored = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = host.model("llama-8b", quantization_config=stored).folder
    plans = run("plan", folder, **DEMAND, target_instance_type="ml.p5.4xlarge").json["plans"]
    assert [plan["method"] for plan in plans] == ["fp8", "awq_w4a16", "awq_w4a8"]
    folder = host.checkpoint(FP8_BLOCKS, "llama-8b").folder
    assert run("plan", folder, **DEMAND, target_instance_type="ml.p5.4xlarge").json["plans"][0]["method"] == "fp8_block"


def test_other_options_apply_to_every_plan_and_are_among_its_lines(host, run):
    def first(**options):
        return run("plan", host.model("llama-8b").folder, **DEMAND, quantize="awq", **options).json["plans"][0]

    narrow = first(head_format="int4")
    assert narrow["size_bytes"] < first()["size_bytes"] - 0.7e9 and narrow["properties"]["option.head_format"] == "int4"


def test_a_demand_that_nothing_holds_is_explained(host, run):
    refusal = run("plan", host.model("llama-70b").folder, max_seq_len=131072, max_rolling_batch_size=256, status=2)
    assert "lower option.max_rolling_batch_size" in refusal.json["error"]


def test_the_roofline_follows_the_bytes_of_a_lone_answer_and_the_arithmetic_of_long_prompts(host):
    def speed(options):
        plan = host.model("llama-8b").plan(f"runtime=vllm target_gpu=H100 {options}")
        return requests_per_second(plan, weight_bytes(plan))

    # An H100 reads 3.35 TB/s, and multiplies 989 TFLOP/s in 16 bits. The layers have 6.98 billion weights.
    assert speed("max_rolling_batch_size=1 max_seq_len=101 max_output_len=100") == pytest.approx(
        3350 / 16.06 / 100, 0.01
    )
    prompts = "max_rolling_batch_size=32 max_seq_len=8001 max_output_len=1"
    assert speed(prompts) == pytest.approx(989e12 / (2 * 6.98e9 * 8000), 0.01)
    assert speed(f"{prompts} quantize=fp8") / speed(f"{prompts} quantize=awq") == pytest.approx(2, 0.01)


def test_stored_losses_choose_among_methods_and_rule_failures_out(model, run):
    def plans(**options):
        return run("plan", model, target_instance_type="ml.g6.xlarge", **options).json

    assert {plan["kl"] for plan in plans()["plans"]} == {None}
    losses = [run("build", model, fp8_scheme=name).json["report"] for name in ("FP8", "FP8_DYNAMIC")]
    best = min(losses, key=lambda report: report["quality"]["kl"])
    (measured,) = (plan for plan in plans()["plans"] if plan["kl"])
    assert (measured["method"], measured["kl"], measured["verdict"]) == (
        best["method"],
        best["quality"]["kl"],
        "passed",
    )
    assert sorted(plans(max_kl=0)["failed_quality"]) == ["fp8", "fp8_dynamic"]

    with open(model / "calibration.jsonl", "a") as file:
        file.write('{"text": "Those figures were for other text."}\n')
    assert {plan["kl"] for plan in plans()["plans"]} == {None}
