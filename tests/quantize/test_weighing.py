"""Which weights, channels and tokens the searches take to matter."""

from functools import partial

import pytest
import torch

from djl_neo.formats.grids import GRIDS, quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.model.layer_graph import Fold, InputGroup
from djl_neo.quantize import layer, smoothing
from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.rounding import SmoothedWeights, sensitivity_of
from djl_neo.quantize.yaqa import FisherObserver
from tests.made_up_inputs import correlated_inputs, summarize
from tests.tiny_models import EVERY_RECIPE

UNSHARED = 1, 1, -1
INT4, BLOCKS = EVERY_RECIPE["awq_w4a16"], EVERY_RECIPE["fp8_block"]


def rounded(weight, factors, sensitivity, scheme):
    """To the nearest code, and with the factors taken out again."""
    moved = weight * factors
    if scheme.in_blocks:
        scale = GRIDS[scheme.weights].block_scale(moved, scheme.group_size, torch.float32)[None]
    else:
        scale, _ = GRIDS[scheme.weights].weight_scale(moved, sensitivity / factors.square(), scheme, torch.float32)
    return GRIDS[scheme.weights].fake_quantize(moved, scale.repeat_interleave(scheme.group_size, 1)) / factors


def align(blocks, sensitivity, scheme, sharing):
    return GRIDS[scheme.weights].align(blocks, sensitivity, scheme, partial(smoothing.tie, sharing))


def loss(weight, factors, sensitivity, scheme):
    return (rounded(weight, factors, sensitivity, scheme) - weight).square().sum(0) @ sensitivity


def factors_of(weight, inputs, recipe, row_weights=None):
    weights = SmoothedWeights({"linear": StoredLinear(weight)}, {}, torch.ones(weight.shape[1]), {})
    rows = {} if row_weights is None else {"linear": row_weights}
    group = InputGroup(weight.shape[1], ("linear",), fold=Fold("norm"))
    return layer._smoothing_factors(weights, group.linears, rows, recipe.scheme, inputs, group, recipe)


@pytest.mark.parametrize(("name", "share"), [("fp8_block", 0.2), ("mxfp4", 0.85)])
def test_alignment_puts_the_large_weights_on_a_grid_that_scales_cannot_move(name, share):
    torch.manual_seed(0)
    scheme, weight, sensitivity = EVERY_RECIPE[name].scheme, torch.randn(100, 256), torch.randn(256).exp()
    weight[7] *= 60
    factors = align(weight.split(70), sensitivity, scheme, UNSHARED)
    assert 2**-0.51 < factors.min() < factors.max() < 2**0.5
    assert loss(weight, factors, sensitivity, scheme) < share * loss(weight, torch.ones(256), sensitivity, scheme)
    tied = align([weight], sensitivity, scheme, (2, 2, 64)).view(2, 2, 64)
    assert torch.equal(tied[:, 0], tied[:, 1])


def test_signs_put_more_of_the_largest_weights_on_int4s_longer_side():
    torch.manual_seed(0)
    weight, ones = torch.randn(256, 1024), torch.ones(1024)
    signs = smoothing.signs(weight.clone(), INT4.scheme.group_size, UNSHARED)
    assert set(signs.tolist()) == {-1, 1}
    assert loss(weight, signs, ones, INT4.scheme) < 0.97 * loss(weight, ones, ones, INT4.scheme)
    tied = smoothing.signs(weight, INT4.scheme.group_size, (4, 2, 128)).view(4, 2, 128)
    assert torch.equal(tied[:, 0], tied[:, 1])


def test_nvfp4_holds_a_huge_weight_on_a_loud_channel_exactly():
    torch.manual_seed(0)
    recipe, inputs, weight = EVERY_RECIPE["nvfp4a16"], torch.randn(8, 64, 256), torch.randn(64, 256)
    inputs[..., ::16] *= 100
    weight[5, ::16] = 50 + 50 * torch.rand(16)
    summary, grid = summarize(inputs), GRIDS["nvfp4"]
    factors = factors_of(weight, summary, recipe)
    moved, sensitivity = weight * factors, summary.hessian_diag / factors.square()
    global_scale = grid.global_scale([moved])
    scale, _ = grid.weight_scale(moved, sensitivity, recipe.scheme, torch.float32, global_scale)
    torch.testing.assert_close(grid.fake_quantize(moved[5, ::16], scale[5]), moved[5, ::16], rtol=1e-4, atol=0)


def test_a_smaller_weight_is_not_taken_for_a_more_exact_one():
    torch.manual_seed(0)
    assert abs(align([torch.randn(64, 512)], torch.ones(512), BLOCKS.scheme, UNSHARED).log2().mean()) < 0.08


def test_block_fp8_is_smoothed_to_hold_its_large_weights_and_its_weightiest_inputs_exactly():
    inputs, weight = correlated_inputs(8, 128, seed=0), torch.randn(96, 128)
    weight[3] *= 60
    weight[:, inputs.square().sum((0, 1)).argsort()[100]] *= 300
    summary, ones = summarize(inputs), torch.ones(128)

    def noise(factors):
        return ((quantize_activations(inputs / factors, BLOCKS.scheme, None) * factors - inputs) @ weight.T).norm()

    factors = factors_of(weight, summary, BLOCKS)
    assert noise(factors) < 0.5 * noise(ones)
    assert (rounded(weight, factors, ones, BLOCKS.scheme)[3] / weight[3] - 1).abs().median() < 0.005


def test_each_channels_own_factor_beats_the_exponent_that_the_search_starts_from():
    summary = summarize(correlated_inputs(16, 256, seed=0))
    weight = torch.randn(256, 256) * (torch.randn(256, 256) * torch.rand(256) * 1.5).exp()  # tails of many lengths
    start = (summary.hessian_diag / weight.square().mean(0)).pow(0.25)
    found = smoothing.search(weight, summary, summary.hessian_diag, INT4.scheme, UNSHARED)
    assert loss(weight, found, summary.hessian_diag, INT4.scheme) < 0.95 * loss(
        weight, start, summary.hessian_diag, INT4.scheme
    )


def test_rows_that_do_not_matter_have_no_say_in_the_factors():
    summary, weight = summarize(correlated_inputs(8, 128, seed=0)), torch.randn(64, 128)
    weight[32:] *= torch.randn(128).mul(2).exp()
    weighed = factors_of(weight, summary, INT4, (torch.arange(64) < 32)[:, None] + 1e-6)
    torch.testing.assert_close(weighed, factors_of(weight[:32], summary, INT4), rtol=0.02, atol=0)


def test_an_error_that_a_twin_channel_takes_up_costs_little():
    torch.manual_seed(0)
    inputs = torch.randn(16, 64, 32)
    inputs[..., 0] = 2 * inputs[..., 1]
    summary = summarize(inputs)
    shares = sensitivity_of(summary, INT4.scheme, INT4) / summary.hessian_diag
    assert shares[0] < 0.1 and shares[1:].min() > 0.9


def test_channels_that_are_large_together_in_first_tokens_take_up_each_others_errors():
    torch.manual_seed(0)
    inputs = torch.randn(8, 512, 32)
    inputs[:, 0, :2] = 10
    plain, weighed = (
        summarize(inputs, first_token=each).factorization().uncompensated[:2].min() for each in (0.0, 0.5)
    )
    assert weighed < 0.1 and plain > 0.9


def test_one_tokens_huge_gradient_does_not_pass_for_a_correlation():
    torch.manual_seed(0)
    gradients, seen = torch.randn(1, 1024, 32), FisherObserver([torch.ones(32, 8)])
    gradients[0, 5] = 100
    seen.add([gradients])
    assert seen.finish(ONE_RANK).bands[0].uncompensated.min() > 0.6
