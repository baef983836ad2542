"""Rows in the common shapes."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from djl_neo.calibration.messages import Conversation

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Why?"}
ASSISTANT = {"role": "assistant", "content": "Because."}
SHAREGPT = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]
EXCHANGE, FULL = Conversation([USER, ASSISTANT]), Conversation([SYSTEM, USER, ASSISTANT])
SUM = Conversation([{**USER, "content": "Add.\n\n1, 2"}, {**ASSISTANT, "content": "3"}])
PARTS = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Why?"}]

SHAPES = [
    *(({name: "Why?", "id": 1}, ["Why?"]) for name in ("TEXT", "Content", "article", "Page Content", "question")),
    ({"blurb": "Why?"}, ["Why?"]),
    ({"text": 7}, ["7"]),
    ({"title": "T", "text": "Why?", "user": "ann"}, ["Why?"]),
    ({"user": "ann", "comment": "Why?"}, ["Why?"]),
    ({"prompt": "Why?", "completion": " Because."}, ["Why? Because."]),
    ({"prompt": "Why?", "completion": "Because."}, ["Why?\nBecause."]),
    ({"prompt": None, "completion": "Because."}, ["Because."]),
    ({"prompt": [USER], "completion": [ASSISTANT]}, [EXCHANGE]),
    ({"prompt": "Why?", "chosen": [USER, ASSISTANT], "rejected": [USER]}, [EXCHANGE]),
    ({"prompt": "Why?", "chosen": [ASSISTANT]}, [EXCHANGE]),
    ({"instruction": "Why?", "input": "", "output": "Because."}, [EXCHANGE]),
    ({"instruction": "Add.", "input": "1, 2", "output": 3}, [SUM]),
    ({"system_prompt": "Be brief.", "question": "Why?", "response": "Because."}, [FULL]),
    ({"User": "Why?", "Assistant": "Because."}, [EXCHANGE]),
    ({"question": ["Why?", "Why?"], "answer": ["Because.", "Because."]}, [EXCHANGE, EXCHANGE]),
    ({"conversations": SHAREGPT, "system": "Be brief."}, [FULL]),
    ({"conversations": {"from": ["human", "gpt"], "value": ["Why?", "Because."]}}, [EXCHANGE]),
    ({"dialog": ["Why?", "Because."]}, [EXCHANGE]),
    ({"dialogue": "[Ann] Why?"}, ["[Ann] Why?"]),
    ({"messages": [{**SYSTEM, "role": "developer"}, USER, ASSISTANT], "max_tokens": 9}, [FULL]),
    ({"Messages": [{"Role": "User", "Content": PARTS}, ASSISTANT]}, [EXCHANGE]),
    ({"messages": json.dumps([USER, ASSISTANT])}, [EXCHANGE]),
    ({"messages": repr([USER, ASSISTANT])}, [EXCHANGE]),
    ({"messages": [USER, ASSISTANT], "text": "ignored"}, [EXCHANGE]),
    ([USER, ASSISTANT], [EXCHANGE]),
    ({"inputs": "Why?", "parameters": {"max_new_tokens": 9}, "stream": True}, ["Why?"]),
    ({"inputs": ["Why?", "How?"], "parameters": {}}, ["Why?", "How?"]),
    ({"model": "m", "prompt": "Why?", "max_tokens": 9}, ["Why?"]),
    ({"custom_id": "1", "method": "POST", "body": {"messages": [USER, ASSISTANT]}}, [EXCHANGE]),
]


@pytest.mark.parametrize(("record", "expected"), SHAPES)
def test_shape(read, warnings, record, expected):
    assert read("a.jsonl", f"{json.dumps(record)}\n" * 2) == expected * 2
    assert bool(warnings) == ("image_url" in json.dumps(record))


def test_shapes_may_mix_in_parquet_where_absent_cells_are_null(read, tmp_path):
    table = pyarrow.table({"text": ["Why?", None], "messages": [None, [{**USER, "name": None}, ASSISTANT]]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read("a.parquet") == ["Why?", EXCHANGE]


def test_tool_calls_reach_the_template_as_objects(read):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    record = {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [call]}], "tools": [{"a": 1}]}
    [row] = read("a.jsonl", json.dumps(record))
    assert row.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}
    assert row.tools == [{"a": 1}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"foo": "SECRET", "bar": "SECRET"}, "which column holds the text (found foo, bar)"),
        ({"content": "SECRET", "article": "SECRET"}, "(found content, article)"),
        ({"tweet": "SECRET", "target": 1}, "(found tweet, target)"),
        ({"id": "SECRET"}, "(found id)"),
        ({"What is my SECRET word?": "a", "And my other SECRET?": "b"}, "(found 2 without a plain name)"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "(found input_ids, labels)"),
        ({"prompt": [1, 2]}, "token ids suit one tokenizer only"),
        ({"messages": [USER, {"said": "SECRET"}]}, "message 2 needs `role` and `content`"),
        ({"messages": '[{"role": "user", "content": "SECRET'}, "not a valid JSON list"),
    ],
)
def test_an_unclear_row_is_refused_with_its_line(refusal, record, expected):
    message = refusal("a.jsonl", '{"text": "a"}\n\n' + json.dumps(record))
    assert "a.jsonl, line 3: " in message and expected in message


def test_calib_column_chooses(read, refusal):
    record = json.dumps({"text": "no", "My Notes": "yes", "log": [USER, ASSISTANT]})
    assert read("a.jsonl", record, column="my notes") == ["yes"]
    assert read("a.jsonl", column="My Notes, text") == ["yes\n\nno"]
    assert read("a.jsonl", column="log") == [EXCHANGE]
    assert read("a.csv", "foo;bar\n1;yes\n", column="BAR") == ["yes"]
    assert "lacks the column baz (found text, My Notes, log)" in refusal("a.jsonl", column="baz")
    assert "no column baz (found foo, bar)" in refusal("a.csv", column="baz")


def test_a_longer_column_that_is_not_read_is_pointed_out(read, warnings):
    assert read("a.csv", "code,description\nE1,The pump has stopped\n") == ["E1"]
    assert warnings == [
        "calib_dataset: a.csv: the column description is not read, yet has the most text; see calib_column"
    ]
