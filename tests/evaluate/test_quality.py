"""The statistics behind a report."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.evaluate.quality import Scores, margin, shared_prefixes
from djl_neo.evaluate.replies import Generated, count_runaways
from djl_neo.model.sample import ReplySpan, Sample, text_sample


def test_the_margin_covers_the_true_mean_with_samples_of_unequal_length():
    generator, covered = torch.Generator().manual_seed(0), 0
    for _ in range(400):
        lengths = torch.randint(1, 40, (48,), generator=generator).tolist()
        values = [torch.randn(1, generator=generator) + torch.randn(n, generator=generator) for n in lengths]
        covered += abs(float(torch.cat(values).mean())) <= margin(values)
    assert 0.91 < covered / 400 < 0.98


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=6))
def test_positions_share_figures_exactly_where_they_have_seen_and_predict_the_same(rows):
    keys = [
        (tuple(ids[: end + 2]), end == len(ids) - 1 and n + 1) for n, ids in enumerate(rows) for end in range(len(ids))
    ]
    sources = shared_prefixes(list(map(text_sample, rows))).tolist()
    assert [keys[source] for source in sources] == keys and len(set(sources)) == len(set(keys))


def counted(probabilities, agrees, parts=()):
    """Of one reply after a prompt of one token."""
    sample = Sample(text_sample(range(1 + len(agrees))).inputs, (ReplySpan(range(1, 1 + len(agrees)), parts),))
    nll = [-math.log(each) for each in probabilities]
    figures = torch.tensor([[0.0] * len(agrees), agrees, nll, nll])
    replies = Scores([sample], torch.cat([figures, torch.zeros(4, 1)], 1)).quality()["replies"]
    return replies["sure"], replies["changed"]


def test_a_reply_is_sure_by_the_product_of_its_probabilities():
    assert counted([0.8, 0.8, 0.8], [1, 1, 1]) == (1, 0)
    assert counted([0.8, 0.8, 0.8], [1, 1, 0]) == counted([0.8, 0.8, 0.8], [0, 1, 1]) == (1, 1)
    assert counted([0.8, 0.8, 0.7], [0, 0, 0]) == (0, 0)


def test_a_call_after_free_prose_is_judged_by_itself():
    assert counted([0.1, 0.9, 0.9], [0, 1, 1], (range(2, 4),)) == (1, 0)
    assert counted([0.1, 0.9, 0.9], [1, 0, 1], (range(2, 4),)) == (1, 1)


def test_a_prefix_that_all_prompts_share_counts_once():
    samples = [text_sample([7] * 90 + [number] * 10) for number in range(10, 20)]
    kl = torch.cat([torch.zeros(89), torch.ones(11)]).repeat(10)
    quality = Scores(samples, torch.stack([kl] * 4)).quality()
    assert (quality["kl"], quality["plain_text"]["kl"]) == pytest.approx((0.11, 110 / 199))


def test_replies_that_run_away_are_counted_unless_the_originals_do_too():
    short, loop = Generated([1, 2, 3], "", True), Generated([9] + [4, 5, 6] * 20, "", False)
    long = Generated(list(range(61)), "", False)
    assert count_runaways([short] * 3 + [loop], [short, loop, long, loop]) == {"replies": 4, "longer": 2, "looping": 1}
