"""The parsers of chat replies, on text that is cut anywhere."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_neo.runtimes.requests import parsers
from tests.runtimes.chats import HARMONY_MARKERS, HERMES, HERMES_TWICE, PLAIN_MARKERS, REPLIES, SPECIAL_MARKERS

LAYOUTS = {
    "hermes": parsers.hermes,
    "llama": parsers.llama,
    "mistral": parsers.mistral,
    "required": parsers.forced(None),
    "qwen3": parsers.reasoning_first("<think>", "</think>", parsers.hermes, True, "<tool_call>"),
    "magistral": parsers.reasoning_first("[THINK]", "[/THINK]", parsers.mistral, False),
    "harmony": parsers.harmony(True),
    "harmony, named": parsers.harmony(False, parsers.forced("now")),
}
MARKERS = [*PLAIN_MARKERS, *SPECIAL_MARKERS, *HARMONY_MARKERS]
PIECES = [*MARKERS, *(row[2] for row in REPLIES), *' \n<[{}]";', '{"name": "f", "arguments": {}}', "<tool", "[TOOL_"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)
VALUES = st.recursive(st.none() | st.integers() | st.text('a"\\{}[];, é\n', max_size=6), st.lists, max_leaves=4)
CALLS = st.lists(st.tuples(st.sampled_from(["f", "get.it-2"]), st.dictionaries(st.text("ab"), VALUES, max_size=2)))
WRITERS = {
    "hermes": lambda name, text: f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>\n',
    "llama": lambda name, text: f'{{"name": "{name}", "parameters": {text}}}; ',
    "mistral": lambda name, text: f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{text}",
    "harmony": lambda name, text: (
        f"<|channel|>commentary to=functions.{name}<|message|>{text}<|end|><|start|>assistant"
    ),
}


def parsed(layout, text, cuts=()):
    parser, ends = parsers.Parser(LAYOUTS[layout]), [0, *sorted(cuts), len(text)]
    parts = [parser.add(text[start:end], place == len(cuts)) for place, (start, end) in enumerate(pairwise(ends))]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@settings(max_examples=200)
@given(TEXTS, st.lists(st.integers(0, 999), max_size=6))
def test_a_stream_equals_the_whole_reply_wherever_it_is_cut(text, cuts):
    for layout in LAYOUTS:
        expected = parsed(layout, text)
        assert parsed(layout, text, [cut % (len(text) + 1) for cut in cuts]) == expected
        assert parsed(layout, text, range(len(text) + 1)) == expected


@given(CALLS)
def test_calls_are_read_back(calls):
    for layout, write in WRITERS.items():
        text = "".join(write(name, json.dumps(arguments)) for name, arguments in calls)
        assert parsed(layout, text, range(0, len(text), 3)) == ("", "", calls)


@given(TEXTS)
def test_a_reply_without_a_call_loses_no_text(text):
    for layout in ("hermes", "mistral", "required"):
        _, content, calls = parsed(layout, text)
        assert calls or content == text


def test_text_is_not_held_longer_than_it_may_begin_a_marker():
    parser = parsers.Parser(LAYOUTS["qwen3"])
    sent = [parser.add(text, False) for text in ("<think>a", "</th", "ink>b<", "i>")]
    assert [(part.reasoning, part.content) for part in sent] == [("a", ""), ("", ""), ("", "b"), ("", "<i>")]


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": "\\ud800"}', "[" * 100_000, "7"], ids=range(4))
def test_arguments_that_no_client_could_read_are_no_call(arguments):
    text = WRITERS["hermes"]("f", arguments)
    assert parsed("hermes", text) == ("", text, [])


@pytest.mark.parametrize("text", [HERMES_TWICE, "<think>Hm.</think>So." + HERMES, "<think>Hm.</think>Sunny."])
def test_transformers_reads_qwens_replies_alike(text):
    serving = pytest.importorskip("transformers.cli.serving.utils")
    templates = getattr(serving, "_RESPONSE_TEMPLATE_FALLBACKS", None) or pytest.skip("it has no such parser yet")
    from transformers.utils.chat_parsing import parse_response

    template = next(template for families, template in templates.items() if "qwen3" in families)
    theirs = parse_response(text, template, prefix="<|im_start|>assistant\n")
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs.get("tool_calls", ())]
    assert parsed("qwen3", text) == (theirs.get("reasoning_content", ""), theirs.get("content", ""), calls)
