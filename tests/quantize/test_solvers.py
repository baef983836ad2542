"""Both solvers against the published algorithms, written out plainly in float64 from the Gram matrices themselves."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_neo.formats.grids import GRIDS
from djl_neo.quantize import yaqa
from djl_neo.quantize.gptq import factorize, factorize_in, round_gptq
from djl_neo.quantize.yaqa import Side, round_yaqa, round_yaqa_groups

INT4 = GRIDS["int4"]
TOKENS = 10_000
seeds = st.integers(0, 2**31)


def random_hessian(channels):
    mixing = torch.randn(2 * channels, channels) * torch.logspace(0, -1.5, 2 * channels)[:, None]
    mixing *= torch.randn(channels).exp()
    return mixing.T @ mixing / channels


def damped(hessian, damping=None):
    damping = 0.01 + 0.5 * len(hessian) / TOKENS if damping is None else damping
    return (hessian + damping * hessian.diag().diag()).double()


def columns_of(hessian, group_size=None):
    return Side(factorize(hessian.clone(), hessian.diag(), TOKENS, group_size), hessian.diag().sqrt())


def rows_of(hessian, height):
    return Side(
        factorize_in(torch.randperm(len(hessian)), height, hessian.clone(), hessian.diag(), 0.1), hessian.diag().sqrt()
    )


def plain_gptq(weight, scale, hessian, turns, ours, slack=0.002):
    """Rounds each turn's columns, and moves all the rest to their optimum, by the inverse Hessian.

    It holds our codes to its own and then goes on from ours, so that one tie cannot send the two apart.
    """
    inverse, weight = hessian.inverse(), weight.double()
    for now in turns:
        aims = (weight[:, now] / scale[:, now]).clamp(-8, 7)
        assert (ours[:, now] - aims).abs().max() < 0.5 + slack
        pivot = torch.linalg.solve(inverse[now][:, now], inverse[now])
        weight = weight - (weight[:, now] - ours[:, now] * scale[:, now]) @ pivot
        inverse = inverse - inverse[:, now] @ pivot


@pytest.mark.parametrize("channels", [40, 400, 768])  # each in several panels, and in steps of 1, 2 and 4 columns
def test_compensated_rounding_is_gptq(channels):
    torch.manual_seed(channels)
    hessian, weight, scale = random_hessian(channels), torch.randn(16, channels), 0.3 + 0.2 * torch.rand(16, 4)
    side = columns_of(hessian)
    codes = round_gptq(weight, scale, side.rms, side.factorization, INT4)
    turns = side.factorization.order.split(side.factorization.step)[::-1]
    plain_gptq(weight, scale.repeat_interleave(channels // 4, 1), damped(hessian), turns, codes)
    assert hessian.diag()[turns[0]].min() > hessian.diag().median() > hessian.diag()[turns[-1]].max()


def test_what_stays_uncompensated_is_the_variance_that_later_columns_cannot_explain():
    torch.manual_seed(0)
    hessian = random_hessian(48)
    factorization, hessian = columns_of(hessian).factorization, damped(hessian)
    for count, channel in enumerate(factorization.order, 1):
        later = factorization.order[:count]
        expected = 1 / hessian[later][:, later].inverse()[-1, -1] / hessian[channel, channel]
        assert factorization.uncompensated[channel] == pytest.approx(float(expected), rel=1e-3)


def held_to_gptq_on_the_kronecker_product(weight, scale, codes, hessian, columns, fisher, rows, slack=0.002):
    """All the weights as one row, whose Hessian is H x G."""
    channels = weight.shape[1]
    turns = [
        (slab[:, None] * channels + step).flatten()
        for slab in rows.factorization.order.split(rows.factorization.step)[::-1]
        for step in columns.factorization.order.split(columns.factorization.step)[::-1]
    ]
    scale = scale.repeat_interleave(channels // scale.shape[1], 1)
    hessian = torch.kron(damped(fisher, 0.1), damped(hessian))
    plain_gptq(weight.reshape(1, -1), scale.reshape(1, -1), hessian, turns, codes.reshape(1, -1), slack)


def problem(seed, group_size=None, height=3):
    torch.manual_seed(seed)
    hessian, fisher = random_hessian(48), random_hessian(12)
    return torch.randn(12, 48), hessian, columns_of(hessian, group_size), fisher, rows_of(fisher, height)


def offer(least, most):
    return torch.maximum(most, -least) / 7 * torch.linspace(0.7, 1.1, 9)[:, None, None], None


def loss(error, hessian, fisher):
    return float((fisher @ error @ hessian * error).sum())


@settings(max_examples=4)
@given(seeds, st.sampled_from([1, 3, 12]))
def test_two_sided_rounding_is_gptq_on_the_kronecker_product(seed, height):
    weight, hessian, columns, fisher, rows = problem(seed, height=height)
    scale = 0.3 + 0.2 * torch.rand(12, 3)
    codes = round_yaqa(weight, scale, columns, rows, INT4)
    held_to_gptq_on_the_kronecker_product(weight, scale, codes, hessian, columns, fisher, rows)


@settings(max_examples=3)
@given(seeds)
def test_it_is_still_that_under_the_scales_that_it_chooses(seed):
    weight, hessian, columns, fisher, rows = problem(seed, group_size=16)
    codes, scale, _ = round_yaqa_groups(weight, offer, 16, columns, rows, INT4)
    held_to_gptq_on_the_kronecker_product(weight, scale, codes, hessian, columns, fisher, rows)


@settings(max_examples=4)
@given(seeds, st.sampled_from([1, 3, 12]))
def test_it_is_nearly_that_with_its_long_products_in_bfloat16(seed, height):
    weight, hessian, columns, fisher, rows = problem(seed, group_size=16, height=height)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(yaqa, "product_dtype", lambda _: torch.bfloat16)
        monkeypatch.setattr(yaqa, "_SPAN", 2)
        codes, scale, _ = round_yaqa_groups(weight, offer, 16, columns, rows, INT4)
    held_to_gptq_on_the_kronecker_product(weight, scale, codes, hessian, columns, fisher, rows, slack=0.15)


@settings(max_examples=5)
@given(seeds)
def test_each_row_keeps_the_scale_that_loses_least(seed):
    torch.manual_seed(seed)
    hessian, weight = random_hessian(16), torch.randn(64, 16)
    columns, hessian = columns_of(hessian, 16), damped(hessian).float()

    def by_row(codes, scale):
        return ((codes * scale - weight) @ hessian * (codes * scale - weight)).sum(1)

    candidates = offer(weight.amin(1)[:, None], weight.amax(1)[:, None])[0]
    each = torch.stack([by_row(round_yaqa(weight, scale, columns, None, INT4), scale) for scale in candidates])
    chosen = by_row(*round_yaqa_groups(weight, offer, 16, columns, None, INT4)[:2])
    assert chosen.sum() < 1.05 * each.amin(0).sum() < each.sum(1).min()  # the columns of one step are priced apart


@settings(max_examples=5)
@given(seeds, st.sampled_from(list(GRIDS)))
def test_the_rows_take_up_what_the_columns_cannot(seed, name):
    torch.manual_seed(seed)
    hessian, fisher, weight, grid = random_hessian(96), random_hessian(60), torch.randn(60, 96), GRIDS[name]
    scale, columns = weight.abs().amax(1, keepdim=True) * 1.5 / grid.highest, columns_of(hessian)
    fisher = fisher / fisher.diag().sqrt() / fisher.diag().sqrt()[:, None]
    padded = torch.block_diag(fisher, torch.eye(4))  # the last slab is filled up
    rows = factorize_in(padded.diag().argsort(), 8, padded, padded.diag(), 0.1)
    both, one = (round_yaqa(weight, scale, columns, side, grid) for side in (Side(rows, fisher.diag().sqrt()), None))
    assert torch.equal(grid.round_(both.clone()), both)
    assert loss(both * scale - weight, hessian, fisher) < 0.8 * loss(one * scale - weight, hessian, fisher)
