import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.server.selftest import SelfTestError, self_test

SURE = [0.9, 0.04, 0.02, 0.01, 0.005]
CLOSE = [0.2, 0.19, 0.18, 0.1, 0.05]
FLAT = [0.01] * 5
TOP_IDS = [10, 11, 12, 13, 14]


def run(distributions, answers, longest=100):
    """Probe number n has a prompt of n + 1 tokens. Returns the lengths of the prompts that were asked."""
    probes = [
        {"prompt_ids": [1] * (number + 1), "top_ids": TOP_IDS, "top_probs": probabilities}
        for number, probabilities in enumerate(distributions)
    ]
    asked = []

    async def next_token(prompt_ids):
        asked.append(len(prompt_ids))
        return answers[len(prompt_ids) - 1]

    asyncio.run(self_test(probes, next_token, longest))
    return asked


@given(st.lists(st.sampled_from(TOP_IDS), min_size=1, max_size=40))
def test_any_choice_among_near_ties_passes(answers):
    assert len(run([CLOSE] * len(answers), answers)) == len(answers)


@pytest.mark.parametrize("answer", [99, 11], ids=["garbage", "a distant runner-up"])
def test_unlikely_answers_fail(answer):
    with pytest.raises(SelfTestError, match="on 0 of 30 prompts"):
        run([SURE] * 30, [answer] * 30)


def test_a_fifth_may_disagree_and_no_more():
    run([SURE] * 30, [10] * 24 + [99] * 6)
    with pytest.raises(SelfTestError, match="on 23 of 30 prompts, and at least 24"):
        run([SURE] * 30, [10] * 23 + [99] * 7)


def test_ties_beyond_the_stored_tokens_count_for_neither_side():
    assert run([SURE] + [FLAT] * 9, [10] + [99] * 9) == [1]
    with pytest.raises(SelfTestError):
        run([SURE] + [FLAT] * 9, [99] + [10] * 9)


def test_prompts_over_the_runtimes_limit_are_not_sent():
    assert run([SURE] * 6, [10] * 6, longest=3) == [1, 2, 3]


@pytest.mark.parametrize("distributions", [[], [FLAT]])
def test_a_test_that_cannot_run_says_so(distributions, caplog):
    assert run(distributions, []) == []
    assert "not self-tested" in caplog.text
