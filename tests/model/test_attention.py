"""Banded attention against the plain formula with a dense mask."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_neo.errors import NeoError
from djl_neo.model.attention import Band, banded_attention, set_kv_hook

CPU = torch.device("cpu")
SIZE = 8


@dataclass(frozen=True)
class Mask:
    kind: str
    reach: int

    def sees(self, query, key):
        """By positions in the whole sequence."""
        if self.kind == "sliding":
            return (key <= query) & (query - key < self.reach)
        if self.kind == "chunked":
            return (key <= query) & (query // self.reach == key // self.reach)
        return key <= query

    def band(self, queries, cached):
        return Band(lambda query, key: self.sees(query + cached, key), queries, cached, CPU)

    def dense(self, queries, cached, keys):
        return self.sees(torch.arange(queries)[:, None] + cached, torch.arange(keys))


def dense_attention(query, key, value, seen, scaling=None, softcap=None, sinks=None):
    sharing = query.shape[1] // key.shape[1]
    key, value = (states.double().repeat_interleave(sharing, 1) for states in (key, value))
    scores = query.double() @ key.mT * (scaling or query.shape[3] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    return (scores.softmax(3)[..., : key.shape[2]] @ value).transpose(1, 2).float()


def random_states(seed, queries, keys, kv_heads=2, sharing=2, value_size=SIZE):
    torch.manual_seed(seed)
    query = 2 * torch.randn(2, queries, kv_heads * sharing, SIZE).transpose(1, 2)  # as a layer passes it
    return query, torch.randn(2, kv_heads, keys, SIZE), torch.randn(2, kv_heads, keys, value_size)


seeds = st.integers(0, 2**31)
lengths = st.sampled_from([1, 2, 63, 64, 65, 128, 129]) | st.integers(1, 200)  # the edges of the blocks of queries


@pytest.mark.parametrize("kind", ["causal", "sliding", "chunked"])
@settings(max_examples=100)
@given(
    seed=seeds,
    reach=lengths,
    queries=lengths,
    cached=st.just(0) | lengths,
    unfilled=st.sampled_from([0, 1, 70]),
    heads=st.sampled_from([(1, 1), (1, 3), (2, 1), (2, 2)]),
    value_size=st.sampled_from([SIZE, 4]),
    scaling=st.sampled_from([None, 0.9]),
    softcap=st.sampled_from([None, 1.5]),
    with_sinks=st.booleans(),
)
def test_it_equals_dense_attention(
    kind, seed, reach, queries, cached, unfilled, heads, value_size, scaling, softcap, with_sinks
):
    mask, keys = Mask(kind, reach), cached + queries + unfilled
    states = random_states(seed, queries, keys, *heads, value_size)
    sinks = 2 * torch.randn(states[0].shape[1]) if with_sinks else None
    expected = dense_attention(*states, mask.dense(queries, cached, keys), scaling, softcap, sinks)
    band = mask.band(queries, cached)
    found, _ = banded_attention(torch.nn.Module(), *states, band, scaling=scaling, softcap=softcap, s_aux=sinks)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@given(seeds, st.none() | lengths, lengths, st.just(0) | lengths)
def test_without_a_mask_it_takes_the_window_from_its_arguments(seed, window, queries, cached):
    states = random_states(seed, queries, cached + queries)
    seen = Mask("sliding" if window else "causal", window).dense(queries, cached, cached + queries)
    found, _ = banded_attention(torch.nn.Module(), *states, None, sliding_window=window)
    torch.testing.assert_close(found, dense_attention(*states, seen), atol=2e-5, rtol=0)


def test_no_tensor_is_as_large_as_a_mask():
    class Largest(torch.overrides.TorchFunctionMode):
        elements = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    def largest(length):
        states = random_states(0, length, length, 1, 1)
        with Largest() as seen:
            banded_attention(torch.nn.Module(), *states, Mask("sliding", length - 1).band(length, 0), softcap=50.0)
        return seen.elements

    assert largest(2048) <= 2 * largest(1024) < 1024**2


def test_a_hook_replaces_the_keys_and_values():
    module, (query, key, value) = torch.nn.Module(), random_states(0, 9, 9)
    set_kv_hook(module, lambda key, value: (key.round(), 2 * value))
    expected = dense_attention(query, key.round(), 2 * value, Mask("causal", 0).dense(9, 0, 9))
    torch.testing.assert_close(banded_attention(module, query, key, value)[0], expected)


@pytest.mark.parametrize(
    "allows",
    [
        lambda query, key: (key <= query) & ((query - key) % 2 == 0),
        lambda query, key: (key <= query) & ((key == 0) | (query - key < 3)),
    ],
    ids=["dilated", "a window and the first token"],
)
def test_a_mask_that_is_no_band_is_refused(allows):
    with pytest.raises(NeoError, match="not causal, sliding or chunked"):
        banded_attention(torch.nn.Module(), *random_states(0, 9, 9), Band(allows, 9, 0, CPU))


def test_a_mask_that_looks_ahead_is_applied_whole():
    def allows(query, key):
        return (key <= query) | ((query >= 2) & (key < 6))

    states, places = random_states(0, 9, 9), torch.arange(9)
    found = banded_attention(torch.nn.Module(), *states, Band(allows, 9, 0, CPU))[0]
    torch.testing.assert_close(found, dense_attention(*states, allows(places[:, None], places)))


def test_a_further_tensor_is_refused_by_name():
    with pytest.raises(NeoError, match="position_bias"):
        banded_attention(torch.nn.Module(), *random_states(0, 9, 9), position_bias=torch.zeros(9, 9))
