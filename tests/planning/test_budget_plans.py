"""What a plan makes of option.bits_per_weight and option.rounding=thorough, before anything is measured."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from djl_neo.planning.budget import as_built
from djl_neo.planning.estimates import bits_per_weight
from djl_neo.planning.summary import as_text, describe
from djl_neo.quantize.allocation import BitAllocator


@pytest.mark.parametrize(
    ("options", "wider"),
    [
        ("quantize=awq", "int8"),
        ("quantize=nvfp4a16 runtime=vllm target_compute_capability=9.0", "int8"),
        ("quantize=nvfp4a16 runtime=vllm target_compute_capability=10.0", "fp8"),
        ("quantize=nvfp4 runtime=vllm target_compute_capability=10.0", "fp8"),
        ("quantize=nvfp4 runtime=trtllm_pytorch target_compute_capability=10.0", "fp8"),
    ],
)
def test_a_budget_buys_a_format_that_the_target_runs(host, options, wider):
    plan = host.plan(f"{options} bits_per_weight=5.25")
    assert plan.recipe.budget.wider.weights == wider
    assert describe(plan)["estimates"]["size_bytes"] > describe(host.plan(options))["estimates"]["size_bytes"]
    assert 5.24 < bits_per_weight(plan) <= 5.25
    assert "up to 5.25 bits a weight" in as_text(plan)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("quantize=awq bits_per_weight=4.1", "less than the 4.125"),
        ("quantize=fp8 bits_per_weight=6", "less than the 8.000"),
        ("quantize=awq bits_per_weight=9", "pay for INT8 everywhere"),
        ("quantize=awq bits_per_weight=5 runtime=trtllm", "option.runtime=vllm"),
        ("quantize=awq bits_per_weight=4,75", "such as 4.75"),
        ("quantize=awq bits_per_weight=nan", "such as 4.75"),
    ],
)
def test_a_budget_that_cannot_be_spent_is_refused(host, options, cause):
    assert cause in host.refusal(options)


def test_a_budget_without_effect_says_so(host):
    assert "too little" in host.plan("quantize=awq bits_per_weight=4.126").warnings[0]
    assert "has no effect" in host.warning("bits_per_weight=5")


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(4.2, 7.9), st.randoms(use_true_random=False))
def test_a_choice_keeps_to_the_budget_and_leaves_nothing_that_fits(host, bits, chance):
    plan = host.model("qwen3", num_hidden_layers=3).plan(f"quantize=awq bits_per_weight={bits}")
    allocator = BitAllocator(plan.config.shape, plan.recipe)
    gains = {name: chance.uniform(0.1, 1) for name in allocator.units}
    chosen = allocator.choose(gains)

    def spent(names):
        return bits_per_weight(as_built(plan, [{"first_linear": name, "widened": True} for name in names]))

    assert spent(chosen) <= bits + 1e-3
    assert all(spent([*chosen, name]) > bits - 1e-3 for name in gains if name not in chosen)
    worth = [gains[name] / allocator.units[name].extra_bits for name in chosen]
    assert worth == sorted(worth, reverse=True)


def test_a_slow_rounding_is_weighed_against_the_startup_limit(host):
    host.model("llama-8b").environment(DJL_NEO_THREADS="8")
    usual, slow = (describe(host.plan(f"quantize=awq {more}"))["estimates"] for more in ("", "rounding=thorough"))
    assert slow["build_seconds"] > 1.5 * usual["build_seconds"]
    assert slow["disk_bytes"] > usual["disk_bytes"]

    def warnings(timeout):
        plan = host.plan(f"quantize=awq rounding=thorough model_loading_timeout={timeout}")
        return [text for text in plan.warnings if "pack --built" in text]

    assert warnings(slow["build_seconds"] - 60) and not warnings(slow["build_seconds"] + 60)


def test_check_lists_the_users_exclusions_and_not_those_of_a_budgets_example(host):
    plan = host.plan("quantize=fp8 runtime=vllm bits_per_weight=10 exclude_modules=layers.0.mlp.down_proj")
    assert len(plan.excluded) > 1
    assert describe(plan)["excluded"] == ["model.layers.0.mlp.down_proj"]
    assert "such as model.layers.0.mlp.down_proj" in as_text(plan)
