"""Every text of a conversation reaches the tokens, or a warning names what did not, in whatever layout it came."""

import copy
import json
from collections import Counter
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from djl_neo.calibration.chat import ChatTemplate
from djl_neo.calibration.input_limits import DataError
from djl_neo.calibration.messages import Conversation
from djl_neo.calibration.omissions import counted_in
from djl_neo.calibration.rows import read_rows
from tests.tiny_models import write_tokenizer

TEMPLATE = (  # like Qwen's, it passes over roles that it does not know
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}{% for m in messages %}"
    "{% if m.role in ['system', 'user', 'assistant', 'tool'] %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endif %}{% endfor %}"
)
RULE, ASK, THINK, FOUND, TELL = "Be brief.", "My keys?", "Look first.", '{"at": "the door"}', "By the door."
ARGUMENTS, SCHEMA = {"what": "the keys"}, {"type": "object"}
TOOL, CALL = {"name": "find", "description": "Finds things."}, {"name": "find", "arguments": json.dumps(ARGUMENTS)}
WRITTEN = (
    '{"name": "find", "description": "Finds things.", "parameters": {"type": "object"}}[system]|Be brief.'
    '[user]|My keys?[assistant]Look first.|{"name": "find", "arguments": {"what": "the keys"}}'
    '[tool]|{"at": "the door"}[assistant]|By the door.'
)


def turn(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def said(role, content):
    return {"role": role, "content": content}


AGENTS = {
    "OpenAI": {
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        "messages": [
            *(said("system", RULE), said("user", ASK)),
            {"role": "assistant", "reasoning_content": THINK, "tool_calls": [{"id": "c", "function": CALL}]},
            *(said("tool", FOUND), said("assistant", TELL)),
        ],
    },
    "Responses": {
        "instructions": RULE,
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
        "input": [
            turn("user", {"type": "input_text", "text": ASK}),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": THINK}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": FOUND},
        ],
        "output": [turn("assistant", {"type": "output_text", "text": TELL}) | {"type": "message", "status": "done"}],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": RULE, "cache_control": {"type": "ephemeral"}}],
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "messages": [
            said("user", ASK),
            turn(
                "assistant",
                {"type": "thinking", "thinking": THINK, "signature": "x9"},
                {"type": "tool_use", "id": "c", "name": "find", "input": ARGUMENTS},
            ),
            turn("user", {"type": "tool_result", "tool_use_id": "c", "content": FOUND}),
            said("assistant", TELL),
        ],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": RULE}],
        "toolConfig": {"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            turn("user", {"text": ASK}),
            turn(
                "assistant",
                {"reasoningContent": {"reasoningText": {"text": THINK}}},
                {"toolUse": {"toolUseId": "c", "name": "find", "input": ARGUMENTS}},
            ),
            turn("user", {"toolResult": {"toolUseId": "c", "content": [{"json": json.loads(FOUND)}]}}),
            turn("assistant", {"text": TELL}),
        ],
    },
    "Gemini": {
        "systemInstruction": turn("system", {"text": RULE}, key="parts"),
        "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}],
        "contents": [
            turn("user", {"text": ASK}, key="parts"),
            turn(
                "model",
                {"text": THINK, "thought": True},
                {"functionCall": {"name": "find", "args": ARGUMENTS}},
                key="parts",
            ),
            turn("user", {"functionResponse": {"name": "find", "response": json.loads(FOUND)}}, key="parts"),
            turn("model", {"text": TELL}, key="parts"),
        ],
    },
    "LLaMA-Factory": {
        "tools": json.dumps([TOOL | {"parameters": SCHEMA}]),
        "messages": [
            turn("system", {"type": "text", "value": RULE}),
            turn("user", {"type": "text", "value": ASK}) | {"loss_weight": 0.0},
            turn("assistant", {"type": "reasoning", "value": THINK}, {"type": "tool_call", "value": json.dumps(CALL)}),
            turn("tool", {"type": "text", "value": FOUND}),
            turn("assistant", {"type": "text", "value": TELL}) | {"loss_weight": 1.0},
        ],
    },
}
TURNS = [said("user", "One?"), said("assistant", "Yes."), said("user", "Two?"), said("assistant", "No.")]
WORSE = said("assistant", "Who knows.")
SPREAD = [
    ({"instruction": "Two?", "input": "", "output": "No.", "history": [["One?", "Yes."]]}, None),
    ({"query": "Two?", "response": "No.", "history": json.dumps(TURNS[:2])}, None),
    ({"conversation": [{"human": "One?", "assistant": "Yes."}, {"input": "Two?", "output": "No."}]}, None),
    ({"request": {"messages": TURNS[:3]}, "response": {"choices": [{"message": TURNS[3]}]}}, None),
    ({"modelInput": {"messages": TURNS[:3]}, "modelOutput": {"output": {"message": TURNS[3]}}}, None),
    ({"conversations": TURNS[:3], "chosen": {"from": "gpt", "value": "No."}, "rejected": WORSE}, "rejected"),
    ({"prompt": TURNS[:3], "chosen": TURNS, "rejected": [*TURNS[:3], WORSE]}, "rejected"),
    ({"chosen": TURNS, "rejected": [WORSE]}, "rejected"),
    ({"input": {"messages": TURNS[:3]}, "preferred_output": TURNS[3:], "other_output": [WORSE]}, "other_output"),
    ({"messages": TURNS, "later": {"rounds": [said("user", "Three?")]}}, "later"),
    ({"messages": [*TURNS[:3], TURNS[3] | {"critique": "Curt."}]}, "field critique"),
]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    original = AutoTokenizer.from_pretrained(folder)

    def write(row, template=TEMPLATE):
        tokenizer = copy.copy(original)
        tokenizer.chat_template = template
        writer = ChatTemplate(tokenizer)
        return writer.write(row), list(writer.left_out)

    return write


@pytest.mark.parametrize("layout", AGENTS)
def test_each_vendors_layout_is_written_alike(read, warnings, write, layout):
    [row] = read("a.jsonl", json.dumps(AGENTS[layout]))
    assert write(row) == (WRITTEN, []) and not warnings


def test_a_sharegpt_call_is_a_tool_call(read, warnings):
    turns = [{"from": "human", "value": ASK}, {"from": "function_call", "value": json.dumps(CALL)}]
    [row] = read("a.jsonl", json.dumps({"conversations": turns}))
    assert row.messages[1]["tool_calls"][0]["function"] == {"name": "find", "arguments": ARGUMENTS} and not warnings


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(("record", "unread"), SPREAD)
def test_turns_in_other_columns_are_read_or_named(read, warnings, tmp_path, name, record, unread):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert read(name) == [Conversation(TURNS)]
    assert [warning.endswith(f" {unread} (1)") for warning in warnings] == [True] * bool(unread)


def test_an_answer_in_json_is_not_taken_for_a_message(read):
    answer = '{"role": "admin", "content": "all"}'
    [row] = read("a.jsonl", json.dumps({"question": ASK, "answer": answer}))
    assert row.messages == [said("user", ASK), said("assistant", answer)]


def test_a_block_that_is_no_text_is_named_and_not_read_as_json(read, warnings):
    blocks = {"text": ASK}, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}, {"cachePoint": {"type": "x"}}
    assert read("a.jsonl", json.dumps({"messages": [turn("user", *blocks)]})) == [Conversation([said("user", ASK)])]
    assert warnings[0].endswith("parts of the type image (1), parts of the type cachePoint (1)")


@pytest.mark.parametrize(
    ("body", "left_out"),
    [
        ("{{ m.content | tojson }}", []),
        ("{% if m.role != 'system' %}{{ m.content }}{% endif %}", ["text of system turns"]),
        ("{% if m.role != 'tool' %}{{ m.content }}{% endif %}", ["text of tool turns"]),
        ("{% if not loop.last %}{{ m.content }}{% endif %}", ["text of assistant turns"]),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}.", []),
    ],
)
def test_turns_that_a_template_drops_are_named(write, body, left_out):
    turns = [said("system", RULE), said("user", 'Say "Yes."\nNow'), TURNS[1], said("tool", FOUND), TURNS[1]]
    assert write(Conversation(turns), "{% for m in messages %}" + body + "{% endfor %}")[1] == left_out


def test_speakers_that_a_template_passes_over_become_user_and_assistant(write):
    turns = [said("system", RULE), said("customer", ASK), said("agent", TELL)]
    assert write(Conversation(turns)) == (f"[system]|{RULE}[user]|{ASK}[assistant]|{TELL}", [])


COLUMNS = ("messages", "contents", "prompt", "input", "output", "chosen", "rejected", "history", "system", "request")
FIELDS = ("role", "content", "value", "text", "parts", "type", "name", "arguments", "tool_calls", "function", "toolUse")
KEYS = st.sampled_from([*COLUMNS, *FIELDS, "tools", "toolResult", "reasoning", "other"])
TEXT = object()  # stands for a sentence, each of which gets its own number
LEAVES = st.just(TEXT) | st.sampled_from([None, 1, "", "user", "assistant", "tool", "text", "thinking", "tool_use"])


def nest(values):
    message = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "tool", "ann"]), "content": values})
    return st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=3) | st.lists(message, max_size=3)


def numbered(value, sentences):
    if value is TEXT:
        sentences.append(f"this is the sentence that has the number {len(sentences)} in it")
        return sentences[-1]
    if isinstance(value, dict):
        return {key: numbered(item, sentences) for key, item in value.items()}
    return [numbered(item, sentences) for item in value] if isinstance(value, list) else value


@settings(max_examples=300, derandomize=True)
@given(st.dictionaries(KEYS, st.recursive(LEAVES, nest, max_leaves=8), min_size=1, max_size=4))
def test_no_layout_loses_a_sentence_in_silence(write, layout):
    sentences, named, text = [], Counter(), ""
    record = numbered(layout, sentences)
    with suppress(DataError):  # a refusal is not silent
        with counted_in(named):
            rows = list(read_rows(record))
        for row in filter(None, rows):
            written, left_out = (row, []) if isinstance(row, str) else write(row)
            text += written
            named.update(left_out)
        assert named or all(sentence in text for sentence in sentences)
        assert "sentence" not in str(named)
