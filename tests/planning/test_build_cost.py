"""The bound on a build's memory. `make bench-scale` checks it against new measurements."""

import pytest

from djl_neo.planning.estimates import estimate


@pytest.fixture
def gigabytes(host):
    def gigabytes(shape, options="", **changes):
        return estimate(host.model(shape, **changes).plan(f"quantize=awq {options}")).build_memory_bytes / 1e9

    return gigabytes


@pytest.mark.parametrize(
    ("shape", "changes", "measured"),
    [
        ("llama-8b", {}, 5.25),
        ("llama-8b", {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}, 14.16),
        ("mixtral", {}, 7.61),
    ],
)
def test_the_bound_is_a_little_above_the_peaks_in_the_manual(gigabytes, shape, changes, measured):
    assert measured < gigabytes(shape, **changes) < 1.3 * measured


def test_depth_adds_nothing(gigabytes):
    assert gigabytes("llama-8b", num_hidden_layers=2) == gigabytes("llama-8b")


def test_more_experts_add_no_more_than_their_weights(gigabytes):
    weights = 8 * 3 * 4096 * 14336 * 2 / 1e9
    added = gigabytes("mixtral", num_local_experts=16) - gigabytes("mixtral")
    assert added == pytest.approx(weights, rel=0.05)


def test_nearest_rounding_needs_no_hessians(gigabytes):
    assert gigabytes("llama-8b", "rounding=nearest") < gigabytes("llama-8b") - 4 * 14336**2 / 1e9


def test_more_and_quicker_gpus_shorten_quantizing_alone(host):
    host.model("llama-8b")
    one, four, quick = (
        estimate(host.plan(f"quantize=awq runtime=vllm target_instance_type=ml.{instance}")).ready_parts
        for instance in ("g5.xlarge", "g5.12xlarge", "p5.4xlarge")
    )
    assert one["quantizing"] > 1.5 * four["quantizing"] > 1.5 * quick["quantizing"]
    assert quick["quantizing"] == pytest.approx(36, rel=0.25)  # the manual's projection from counted operations
    assert one["loading"] == four["loading"] and one["fetching"] == 0


def test_a_start_that_may_not_calibrate_fetches_the_checkpoint_instead(host):
    sizes = estimate(host.model("llama-8b").plan("quantize=awq runtime=vllm require_cached=true"))
    assert sizes.ready_parts["quantizing"] == 0 < sizes.build_seconds
    assert sizes.ready_seconds == sizes.ready_parts["fetching"] + sizes.ready_parts["loading"]
