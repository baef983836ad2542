"""Distances from a few listed tokens, against torch's over the whole vocabulary."""

import pytest
import torch

from djl_neo.evaluate.distance import kl, regret


def listed(logprobs, count):
    values, ids = logprobs.topk(count)
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("spread", [1, 3, 6], ids=["flat", "usual", "sure"])
def test_the_estimate_is_near_the_whole_kl(spread):
    torch.manual_seed(0)
    logits = spread * torch.randn(200, 2000, dtype=torch.float64)
    reference, other = logits.log_softmax(-1), (logits + 0.2 * torch.randn_like(logits)).log_softmax(-1)
    estimate = sum(kl(listed(one, 10), listed(two, 20)) for one, two in zip(reference, other, strict=True))
    assert estimate == pytest.approx(float((reference.exp() * (reference - other)).sum()), rel=0.15)


def test_an_unlikely_token_added_to_the_list_changes_nothing():
    reference, other = torch.randn(2, 100, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    assert kl(listed(reference, 10), listed(other, 20) | {100: -30.0}) == kl(listed(reference, 10), listed(other, 20))


def test_lists_with_nothing_in_common_are_far_apart():
    sure = (-2.0 * torch.arange(100.0)).log_softmax(-1)
    assert kl(listed(sure, 10), listed(sure.flip(0), 20)) > 10


def test_regret_is_the_lead_of_the_first_token_as_far_as_it_is_known():
    assert [regret({1: -0.5, 2: -1.5, 3: -4.0}, token) for token in (1, 2, 9)] == [0, 1, 3.5]
