"""Statistics, compensated rounding, smoothing and scales on made-up inputs, with no model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_neo.evaluate.quality import margin
from djl_neo.formats.grids import GRIDS, quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.scheme import Scheme
from djl_neo.model.layer_graph import Fold, InputGroup
from djl_neo.quantize import smoothing
from djl_neo.quantize.gptq import factorize, round_gptq
from djl_neo.quantize.observers import InputObserver, StatsNeeded, first_token_weight
from tests.made_up_inputs import correlated_inputs, summarize
from tests.tiny_models import EVERY_RECIPE

CPU = torch.device("cpu")
seeds = st.integers(0, 2**31)


def output_errors(name, seen, unseen):
    """The squared output error on unseen inputs, of compensated rounding and of nearest."""
    grid, summary = GRIDS[name], summarize(seen)
    weight = torch.randn(48, seen.shape[2])
    scale = grid.covering_scale(weight.abs().amax(1, keepdim=True), torch.float32)
    compensated = round_gptq(weight, scale, summary.hessian_diag.sqrt(), summary.factorization(), grid)
    assert torch.equal(compensated.to(grid.storage).float(), compensated)
    rounded = compensated * scale, grid.fake_quantize(weight, scale)
    return [float((unseen @ (candidate - weight).T).square().mean()) for candidate in rounded]


@settings(max_examples=12)
@given(seeds, st.sampled_from(list(GRIDS)), st.sampled_from([64, 200, 768]))
def test_compensated_rounding_beats_nearest_on_unseen_inputs(seed, name, channels):
    seen, unseen = correlated_inputs(64, channels, seed).split(56)
    compensated, nearest = output_errors(name, seen, unseen)
    assert compensated < 0.7 * nearest


def test_fewer_tokens_than_channels_do_no_harm():
    torch.manual_seed(0)
    compensated, nearest = output_errors("int4", torch.randn(1, 32, 512), torch.randn(8, 64, 512))
    assert compensated < 1.05 * nearest


def test_a_gram_matrix_that_will_not_factor_is_damped_until_it_does():
    hessian = torch.full((64, 64), -0.2).fill_diagonal_(1.0)  # its least eigenvalue is -11.6
    factorization = factorize(hessian, torch.ones(64), tokens=10**6)
    assert factorization.feedback.isfinite().all()
    assert ((factorization.uncompensated > 0) & (factorization.uncompensated <= 1.0001)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_maxima_come_from_every_token_and_keep_nan(dtype):
    inputs = torch.randn(64, 512, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    inputs[3, 77, :3] = torch.tensor([-1e30, -torch.inf, -torch.nan])
    statistics = InputObserver(8, 64, StatsNeeded(hessian=False, maxima=True), CPU)
    for batch in inputs.split(5):
        statistics.add(batch)
    torch.testing.assert_close(statistics.maximum, inputs.abs().amax((0, 1)).float(), rtol=0, atol=0, equal_nan=True)


def test_statistics_do_not_depend_on_the_batch_size():
    inputs = correlated_inputs(24, 448, 0)
    small, large = (summarize(inputs, batch, first_token=0.5) for batch in (1, 7))
    assert torch.equal(small.maximum, inputs.abs().amax((0, 1)))
    assert torch.equal(small.sample, large.sample)
    assert torch.equal(small.first_tokens, large.first_tokens)
    torch.testing.assert_close(small.factorization().feedback, large.factorization().feedback, atol=1e-3, rtol=0)


@given(seeds, st.floats(0, 1))
def test_a_given_alpha_is_smoothquants_formula(seed, alpha):
    torch.manual_seed(seed)
    inputs, weights = torch.rand(2, 16) + 0.01
    expected = inputs**alpha / weights ** (1 - alpha)
    torch.testing.assert_close(smoothing.smoothquant(inputs, weights, alpha), expected)


def test_searched_smoothing_is_as_good_as_the_best_alpha():
    """That alpha is chosen with hindsight, on the unseen rows, so a single draw may go its way."""
    ratios = torch.tensor([searched_against_best_alpha(seed) for seed in (*range(7), 905)])
    assert ratios.mean() < 1 and ratios.max() < 1.1


def searched_against_best_alpha(seed):
    scheme = Scheme("int8", "channel", None, "int8", per_token=True)
    seen, unseen = correlated_inputs(32, 128, seed).split(24)
    summary, weight = summarize(seen), torch.randn(96, 128) * torch.randn(128).exp()

    def error(factors):
        smoothed = weight * factors
        rounded = GRIDS["int8"].fake_quantize(smoothed, smoothed.abs().amax(1, keepdim=True) / 127)
        return (quantize_activations(unseen / factors, scheme, None) @ rounded.T - unseen @ weight.T).square().mean()

    searched = smoothing.search(weight, summary, summary.hessian_diag, scheme, (1, 1, -1))
    by_alpha = [smoothing.smoothquant(summary.maximum, weight.abs().amax(0), tenths / 10) for tenths in range(11)]
    return error(searched) / min(map(error, by_alpha))


@pytest.mark.parametrize("seed", range(3))
def test_fp4_inputs_lose_less_where_the_search_knows_that_a_groups_largest_is_exact(seed, monkeypatch):
    scheme, (seen, unseen) = EVERY_RECIPE["nvfp4"].scheme, correlated_inputs(32, 128, seed).split(24)
    summary, weight = summarize(seen), torch.randn(96, 128) * torch.randn(128).exp()

    def error():
        factors = smoothing.search(weight, summary, summary.hessian_diag, scheme, (1, 1, -1))
        scale = GRIDS["nvfp4"].input_scale(summary.maximum / factors, summary.sample / factors, factors, torch.bfloat16)
        return ((quantize_activations(unseen / factors, scheme, scale) * factors - unseen) @ weight.T).square().mean()

    knowing = error()
    monkeypatch.setattr(smoothing, "_Fp4Steps", smoothing._Steps)
    assert knowing < 0.99 * error()


@settings(max_examples=10)
@given(seeds)
def test_searched_clipping_beats_the_covering_scale(seed):
    torch.manual_seed(seed)
    weight, int4 = torch.randn(16, 256), GRIDS["int4"]
    groups = weight.view(16, 4, 64)
    searched, _ = GRIDS["int4"].weight_scale(weight, torch.ones(256), Scheme("int4", "group", 64), torch.bfloat16)
    covering = groups.abs().amax(2) / 7
    errors = [(int4.fake_quantize(groups, scale[..., None]) - groups).square().sum() for scale in (searched, covering)]
    assert errors[0] < 0.95 * errors[1]


@given(seeds, st.sampled_from([0.0, 1.0]), st.sampled_from([torch.float16, torch.bfloat16]))
def test_a_folded_norm_times_the_applied_factors_is_the_original(seed, offset, dtype):
    torch.manual_seed(seed)
    weight = torch.cat([torch.randn(30), torch.tensor([-offset, 60000.0])]).to(dtype)
    factors = (4 * torch.randn(32)).exp() * torch.randn(32).sign()
    folded, applied = smoothing.fold_into_norm(weight, factors, Fold("norm", norm_offset=offset), dtype)
    assert folded.isfinite().all() and ((applied * factors > 0) | (applied == 1)).all() and (applied < 0).any()
    torch.testing.assert_close((folded.float() + offset) * applied, weight.float() + offset)


def test_the_margin_covers_the_true_mean_95_times_in_100():
    torch.manual_seed(0)
    trials = torch.randn(1000, 8, 1) + torch.randn(1000, 8, 32)  # windows differ, and their tokens go together
    covered = sum(abs(float(values.mean())) <= margin(values) for values in trials)
    assert covered == pytest.approx(950, abs=20)


def test_the_first_token_stays_a_small_share_of_very_many_windows():
    inputs = torch.ones(8192, 64, 4)
    inputs[:, 0] = 0
    assert summarize(inputs, batch=1024).hessian_diag.min() > 0.95


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_openings_weigh_most_before_attention_and_only_behind_a_norm(offset):
    behind_a_norm = InputGroup(64, fold=Fold("norm", norm_offset=offset))
    assert first_token_weight(behind_a_norm, first=True) > first_token_weight(behind_a_norm, first=False) > 0
    for group in (InputGroup(64), InputGroup(64, fold=Fold("up_proj"))):
        assert first_token_weight(group, first=True) == first_token_weight(group, first=False) == 0


@pytest.mark.parametrize("hessian", [True, False])
@pytest.mark.parametrize("sequences", [3, 200])
def test_openings_weigh_the_same_however_many_windows_there_are(sequences, hessian):
    inputs = torch.ones(sequences, 64, 4)
    inputs[:, 0, 0] = 10
    added = (
        summarize(inputs, first_token=0.5, hessian=hessian).hessian_diag
        - summarize(inputs, hessian=hessian).hessian_diag
    )
    torch.testing.assert_close(added, torch.tensor([50, 0.5, 0.5, 0.5]), atol=0.02, rtol=0)


def inputs_with_a_sink(seed):
    """Seen and unseen windows whose first token is as large as others, but mostly in one channel that they spare."""
    torch.manual_seed(seed)
    inputs = torch.randn(32, 512, 128)
    inputs[..., 0] *= 0.05
    inputs[:, 0] = 0.2 * torch.randn(128) + 0.01 * torch.randn(32, 128)
    inputs[:, 0, 0] = 11
    return inputs.split(24)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scheme", [Scheme("int8", "channel", None, "int8", True), Scheme("int4", "group", 64)])
def test_weighing_openings_spares_the_first_token_at_little_cost_to_others(scheme, seed):
    seen, unseen = inputs_with_a_sink(seed)
    weight = torch.randn(96, 128)

    def errors(opening):
        summary = summarize(seen, first_token=opening)
        sensitivity = summary.hessian_diag * summary.factorization().uncompensated
        factors = smoothing.search(weight, summary, sensitivity, scheme, (1, 1, -1))
        smoothed, rms = weight * factors, summary.hessian_diag.sqrt() / factors
        scale, _ = GRIDS[scheme.weights].weight_scale(smoothed, sensitivity / factors.square(), scheme, torch.float32)
        codes = round_gptq(smoothed, scale, rms, summary.factorization(), GRIDS[scheme.weights])
        output = quantize_activations(unseen / factors, scheme, None) @ StoredLinear(codes, scale).dequantize().T
        squared = (output - unseen @ weight.T).square()
        return squared[:, 0].mean(), squared[:, 1:].mean()

    (first, others), (weighed_first, weighed_others) = errors(0.0), errors(1 / 16)
    assert weighed_first < 0.5 * first
    assert weighed_others < 1.15 * others


@pytest.mark.parametrize("seed", range(5))
def test_a_static_fp8_scale_spares_no_range_beside_a_massive_activation(seed):
    sample = torch.randn(256, 512, generator=torch.Generator().manual_seed(seed))
    sample[:, :16] *= 30
    maximum = torch.full((512,), 448.0 * 256)  # under a scale of 256, an input of 1 is two subnormal steps
    assert GRIDS["fp8"].input_scale(maximum, sample, torch.ones(512), torch.bfloat16) == 256
