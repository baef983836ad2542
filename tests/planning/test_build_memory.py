"""The estimate of a build's memory. `make bench-scale` holds it against real peaks."""

import pytest

from djl_neo.planning import build_memory
from djl_neo.planning.estimates import estimate
from djl_neo.quantize import simulation, statistics


@pytest.fixture
def gigabytes(host):
    def gigabytes(shape, options="", **changes):
        return estimate(host.model(shape, **changes).plan(f"quantize=awq {options}")).build_memory_bytes / 1e9

    return gigabytes


def test_it_assumes_the_block_sizes_that_the_quantizer_uses():
    assert build_memory._GRAM_ROWS == statistics._GRAM_ROWS
    assert build_memory._SAMPLE_ROWS == statistics._SAMPLE_ROWS + statistics._OPENING_ROWS
    assert build_memory._WIDENED_ONCE == simulation._WIDENED_ONCE


def test_depth_adds_nothing(gigabytes):
    assert gigabytes("llama-8b", num_hidden_layers=2) == gigabytes("llama-8b")


def test_more_experts_add_no_more_than_their_weights(gigabytes):
    weights = 8 * 3 * 4096 * 14336 * 2 / 1e9
    added = gigabytes("mixtral", num_local_experts=16) - gigabytes("mixtral")
    assert added == pytest.approx(weights, rel=0.05)


def test_nearest_rounding_needs_no_gram_matrices(gigabytes):
    assert gigabytes("llama-8b", "rounding=nearest") < gigabytes("llama-8b") - 4 * 14336**2 / 1e9
