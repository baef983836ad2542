from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from djl_neo.runtimes.requests.text import BROKEN, Detokenizer, StopFilter

TEXT = st.text("ab .é語🙂\n", min_size=1, max_size=12)


def sentencepiece_like():
    """Llama 2's conventions: a word's mark is dropped at the start, and unknown characters become byte tokens."""
    vocabulary = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({token: number for number, token in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, float_model):
    return AutoTokenizer.from_pretrained(float_model) if request.param == "bytes" else sentencepiece_like()


@given(prompt=TEXT, reply=TEXT)
def test_pieces_are_whole_characters_and_add_up_to_the_reply(tokenizer, prompt, reply):
    prompt = prompt.rstrip(" ") + "語" * prompt.endswith(" ")  # so that no token spans the two
    start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + reply)
    detokenizer = Detokenizer(tokenizer, ids[:start])
    assert "".join(detokenizer.add(token) for token in ids[start:]) == reply
    assert detokenizer.rest() == ""


def test_a_character_cut_short_stays_back_and_spares_what_went_before(tokenizer):
    start, ids = len(tokenizer.encode("b")), tokenizer.encode("b語🙂")[:-1]
    detokenizer = Detokenizer(tokenizer, ids[:start])
    assert "".join(detokenizer.add(token) for token in ids[start:]) == "語"
    assert set(detokenizer.rest()) == {BROKEN}


@given(
    text=st.text("abc", max_size=20),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    cuts=st.lists(st.integers(0, 20)),
)
def test_stop_sequences_cut_at_the_same_place_however_the_text_is_divided(text, stops, cuts):
    endings = (text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    stopped = next(endings, None)
    expected = text if stopped is None else min(map(stopped.removesuffix, stops), key=len)

    stop_filter, sent = StopFilter(stops), ""
    for start, end in pairwise([0, *sorted(cuts), 20]):
        sent += stop_filter.add(text[start:end])
        if stop_filter.matched:
            break
        assert not stop_filter.held or any(stop.startswith(stop_filter.held) for stop in stops)
    assert sent + stop_filter.held == expected
    assert (stop_filter.matched is None) == (stopped is None)
