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
