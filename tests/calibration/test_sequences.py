"""Windows, seen through a tokenizer with one token a byte, and through a real one."""

import copy
import itertools
import json
import logging
import re
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.calibration.chat import ChatTemplate
from djl_neo.calibration.messages import Conversation
from djl_neo.calibration.sampling import sample_passages
from djl_neo.calibration.sequences import make_sequences
from djl_neo.calibration.source import builtin_data, find_data
from djl_neo.errors import InputError

BOS = 1
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Cannot take ' + m.content) }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)


@pytest.fixture
def data(save):
    def data(rows, name="a.jsonl", **options):
        content = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        return find_data(str(save(name, content)), None, None, **options)

    return data


def with_template(tokenizer, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def words(start, stop):
    """Text in which every word tells where it stands."""
    return " ".join(f"w{number:06}" for number in range(start, stop))


def numbered_rows(count, start=0):
    return [words(first, first + 10) for first in range(start, start + 10 * count, 10)]


def numbers_in(tokenizer, sequences):
    return [int(number) for sequence in sequences for number in re.findall(r"w(\d{6})", tokenizer.decode(sequence))]


def held(sequences):
    return [sample.ids.tolist() for sample in sequences.held_out.samples]


def chat(*contents):
    roles = ("system", "user", "assistant")[-len(contents) :]
    return {"messages": [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]}


def test_rows_are_joined_with_eos_after_one_bos(tokenizer, data):
    sequences = make_sequences(data(["ab", "<s>cd", "ef</s>"]), tokenizer, 1, 10, 0, 0)
    assert tokenizer.decode(sequences.calibration[0]) == "<s>ab</s>cd</s>ef</s>"
    assert not held(sequences) and not sequences.warnings


def test_the_report_counts_what_was_really_used(tokenizer, data, caplog):
    source = data([f"{number:08} SECRET" for number in range(1000)])  # 16 tokens with EOS
    with caplog.at_level(logging.INFO):
        sequences = make_sequences(source, tokenizer, 4, 65, 0, 2)
    assert sequences.calibration.shape == (4, 65) and sum(map(len, held(sequences))) in (130, 131)
    assert sequences.calibration.dtype == torch.int64
    assert sequences.report == {"source": "a.jsonl", "sha256": source.digest(), "rows": 16, "tokens": 260}
    assert f"a.jsonl (sha256 {source.digest()}), 16 of 1,000 rows, 260 tokens" in caplog.text
    assert "SECRET" not in caplog.text


def test_the_seed_decides_and_the_format_does_not(tokenizer, data):
    rows = numbered_rows(500)
    sources = data(rows), data("text\r\n" + "\r\n".join(rows), "a.csv"), data("\n\n".join(rows), "a.txt")
    first, *others = (make_sequences(source, tokenizer, 8, 64, 7, 2) for source in sources)
    assert all(other.calibration.equal(first.calibration) and held(other) == held(first) for other in others)
    assert not make_sequences(sources[0], tokenizer, 8, 64, 8, 2).calibration.equal(first.calibration)


@pytest.mark.parametrize("form", ["rows", "one row", "one conversation", "one line", "no spaces"])
def test_sequences_are_spread_over_the_data_and_never_overlap(tokenizer, data, form):
    text = words(0, 300_000)
    source = {
        "rows": lambda: data(numbered_rows(30_000)),
        "one row": lambda: data([{"text": text}]),
        "one conversation": lambda: data([chat("Count.", text)]),
        "one line": lambda: data(text, "a.txt"),
        "no spaces": lambda: data(text.replace(" ", ""), "a.txt"),
    }[form]()
    sequences = make_sequences(source, tokenizer, 256, 64, 0, 8)
    calibration, held_out = numbers_in(tokenizer, sequences.calibration), numbers_in(tokenizer, held(sequences))
    assert sequences.calibration.shape == (256, 64) and sum(map(len, held(sequences))) in (512, 513)
    assert {number // 50_000 for number in calibration} == set(range(6))
    assert held_out and len({*calibration, *held_out}) == len(calibration) + len(held_out)
    assert (sequences.calibration[:, 0] == BOS).all() and (sequences.calibration[:, 1:] != BOS).all()


def test_little_more_is_tokenized_than_is_needed(real_tokenizer, data, monkeypatch):
    tokens = []
    encode = type(real_tokenizer).__call__

    def counting(self, texts, **options):
        encoded = encode(self, texts, **options)
        tokens.extend(map(len, encoded["input_ids"]) if isinstance(texts, list) else [])
        return encoded

    monkeypatch.setattr(type(real_tokenizer), "__call__", counting)
    make_sequences(data(words(0, 200_000), "a.txt"), real_tokenizer, 64, 512, 0, 0)
    assert 64 * 512 <= sum(tokens) < 1.4 * 64 * 512


def test_sampling_keeps_little_in_memory():
    rows = (f"{number:08}" * 250 for number in range(50_000))  # 100 MB
    tracemalloc.start()
    try:
        passages, count = sample_passages(rows, 8, 512, 0, str)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 50_000 and max(passage.row for passage in passages) > 40_000
    assert peak < 1_000_000


@given(st.lists(st.text("ab \n", min_size=1, max_size=5).map(lambda text: text * 150), min_size=1, max_size=5))
def test_passages_add_up_to_their_rows(rows):
    passages, _ = sample_passages(rows, 1000, 8, 0, str)
    grouped = itertools.groupby(sorted(passages), lambda passage: passage.row)
    assert ["".join(passage.content for passage in group) for _, group in grouped] == rows


@given(rows=st.integers(2, 60), size=st.integers(1, 20), length=st.integers(16, 200), eval_size=st.integers(0, 9))
def test_any_amount_of_text_is_used_well_and_once(tokenizer, tmp_path_factory, rows, size, length, eval_size):
    path = tmp_path_factory.getbasetemp() / "amount.txt"
    path.write_text("\n\n".join(numbered_rows(rows)))
    sequences = make_sequences(find_data(str(path), None, None), tokenizer, size, length, 0, eval_size)
    count, actual_length = sequences.calibration.shape
    assert 1 <= count <= size and actual_length <= length
    scored = sum(map(len, held(sequences)))
    assert min(eval_size, 1) <= scored <= eval_size * length + 1
    numbers = numbers_in(tokenizer, sequences.calibration) + numbers_in(tokenizer, held(sequences))
    assert len(set(numbers)) == len(numbers)
    short = sequences.calibration.numel() < size * length
    assert short == any("Too little calibration text" in warning for warning in sequences.warnings)
    if short:
        assert count * actual_length + scored > 0.85 * rows * 80
        assert count * actual_length > 0.45 * rows * 80


def test_a_few_words_give_one_short_sequence_and_are_scored_on_the_built_in_text(tokenizer, data):
    sequences = make_sequences(data(["Hello there."]), tokenizer, 128, 512, 0, 8)
    assert [tokenizer.decode(sequence) for sequence in sequences.calibration] == ["<s>Hello there.</s>"]
    assert sum(map(len, held(sequences))) in (4096, 4097)
    assert "the built-in text scores quality" in sequences.warnings[0]


def test_a_row_that_occurs_twice_is_not_held_out(tokenizer, data):
    sequences = make_sequences(data(numbered_rows(20) * 3 + numbered_rows(10, start=5000)), tokenizer, 128, 64, 0, 8)
    assert min(numbers_in(tokenizer, held(sequences))) >= 5000


def test_eval_data_replaces_held_out_text_less_what_calibration_saw(tokenizer, data):
    rows = numbered_rows(20)
    source = data(rows)
    sequences = make_sequences(source, tokenizer, 128, 81, 0, 8, data(rows + numbered_rows(3, start=5000), "b.jsonl"))
    assert sorted(numbers_in(tokenizer, sequences.calibration)) == list(range(200))
    assert sorted(numbers_in(tokenizer, held(sequences))) == list(range(5000, 5030))
    assert "b.jsonl gives only 243 tokens" in sequences.warnings[0]
    with pytest.raises(InputError, match=r"eval_dataset: c\.jsonl: it has no text that the calibration data lacks"):
        make_sequences(source, tokenizer, 128, 81, 0, 8, data(rows[:5], "c.jsonl", option="eval_dataset"))
    assert len(held(make_sequences(source, tokenizer, 128, 81, 0, 8, data(rows, "same.jsonl")))) == 2


@pytest.mark.parametrize(("system_words", "warned"), [(60, True), (3, False)])
def test_a_system_prompt_that_dominates_is_pointed_out(real_tokenizer, data, caplog, system_words, warned):
    rows = [chat(f"SECRET {words(0, system_words)}", "Go on.", text) for text in numbered_rows(200, start=1000)]
    make_sequences(data(rows), real_tokenizer, 16, 512, 0, 2)
    assert ("one system prompt makes up most" in caplog.text) == warned
    assert "SECRET" not in caplog.text


def test_conversations_are_tokenized_as_transformers_would(real_tokenizer, data):
    row = chat("Be brief.", "Why?", "Because.")
    expected = real_tokenizer.apply_chat_template(row["messages"], return_dict=True)["input_ids"]
    assert make_sequences(data([row]), real_tokenizer, 1, 512, 0, 0).calibration.tolist() == [expected]


@pytest.mark.parametrize(
    ("template", "expected", "reason"),
    [
        (STRICT_TEMPLATE, "<user>SECRET\n\nWhy?<assistant>So.", None),
        (None, "System: SECRET\n\nUser: Why?\n\nAssistant: So.", "has no chat template"),
        ("{{ raise_exception(messages[0].content) }}", "System: SECRET\n\nUser: Why?\n\nAssistant: So.", "rejects"),
    ],
)
def test_any_template_or_none_will_do(tokenizer, data, caplog, template, expected, reason):
    tokenizer = with_template(tokenizer, template)
    sequences = make_sequences(data([chat("SECRET", "Why?", "So.")]), tokenizer, 1, len(expected) + 2, 0, 0)
    assert tokenizer.decode(sequences.calibration[0]) == f"<s>{expected}</s>"
    assert [reason in warning for warning in sequences.warnings] == ([True] if reason else [])
    assert "SECRET" not in caplog.text
    builtin = make_sequences(builtin_data(), tokenizer, 100, 512, 0, 8)
    assert builtin.calibration.shape == (100, 512) and not builtin.warnings


def test_a_template_sees_a_fixed_date_and_prompts_for_an_unanswered_turn(tokenizer):
    writer = ChatTemplate(with_template(tokenizer, "{{ strftime_now('%d %b %Y') }} {{ add_generation_prompt }}"))
    assert writer.write(Conversation([{"role": "user", "content": "Why?"}])) == "15 Jan 2025 True"


def test_the_date_is_fixed_in_the_llama_4_template_that_transformers_ships(tokenizer):
    from transformers.models.llama4.processing_llama4 import chat_template

    writer = ChatTemplate(with_template(tokenizer, chat_template + "{{ date_string }}"))
    assert writer.write(Conversation(chat("Be brief.", "Why?", "So.")["messages"])).endswith("So.<|eot|>15 Jan 2025")


def test_half_a_surrogate_pair_and_a_tokenizer_without_eos(tokenizer, data):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = None
    sequences = make_sequences(data(["cut \ud83d", "next"]), tokenizer, 1, 64, 0, 0)
    assert tokenizer.decode(sequences.calibration[0]) == "<s>cut ?\n\nnext\n\n"


def test_the_built_in_text_is_long_and_varied(real_tokenizer):
    sequences = make_sequences(builtin_data(), real_tokenizer, 128, 512, 1234, 8)
    assert sequences.report["tokens"] >= 34_000 and sum(map(len, held(sequences))) >= 4000 and not sequences.warnings
    assert len(sequences.calibration.unique()) > 4000
    text = real_tokenizer.decode(sequences.calibration.flatten())
    assert all(re.search(pattern, text) for pattern in ("<.im_start.>assistant", "return ", "[а-я]", "[一-龥]"))
