import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.runtimes.embedded.sampling import Sampler, probabilities
from djl_neo.runtimes.requests.job import Sampling


@given(
    seed=st.integers(0, 999),
    temperature=st.floats(0.2, 3),
    top_k=st.integers(1, 60),
    top_p=st.floats(0.01, 0.99),
    min_p=st.floats(0, 0.9),
)
def test_the_distribution_equals_transformers(seed, temperature, top_k, top_p, min_p):
    logits = 2 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, logits[None].double())[0].softmax(-1)
    torch.testing.assert_close(probabilities(logits, Sampling(temperature, top_k, top_p, min_p)), expected)


@pytest.mark.parametrize("sampling", [Sampling(5e-324), Sampling(1.0, top_p=5e-324), Sampling(1.0, min_p=1.0)])
def test_extreme_settings_leave_the_best_token(sampling):
    assert probabilities(torch.tensor([1.0, 30.0, -4.0]), sampling).tolist() == [0, 1, 0]


def test_tokens_are_drawn_by_their_probability():
    sampler, logits = Sampler(Sampling(1.0, seed=0), [0]), torch.tensor([0.7, 0.2, 0.1]).log()
    counts = torch.bincount(torch.tensor([sampler.choose(logits) for _ in range(2000)]))
    assert (counts / 2000).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.03)


def test_frequency_and_presence_count_the_reply_only():
    sampler = Sampler(Sampling(frequency_penalty=0.5, presence_penalty=0.25), [2])
    sampler.chosen = [0, 0, 1]
    assert sampler.penalized(torch.zeros(4)).tolist() == [-1.25, -0.75, 0, 0]
