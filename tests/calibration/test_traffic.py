"""An endpoint's own traffic as calibration text, and the tokens that the server would make of it."""

import base64
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.calibration.messages import Conversation
from djl_neo.calibration.rows import read_rows
from djl_neo.calibration.sequences import make_sequences
from djl_neo.calibration.source import find_data
from djl_neo.model.source import ModelSource
from djl_neo.runtimes.requests.prompts import encode_chat
from djl_neo.runtimes.requests.schemas import ChatRequest
from djl_neo.runtimes.requests.served import ServedModel
from djl_neo.runtimes.serving import ServingOptions

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
)
ASKED = [{"role": "user", "content": " Where is it?\n"}]
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"what": "keys"}'}}
REPLY = {"role": "assistant", "content": "Let me look.", "reasoning_content": "Hmm, keys.", "tool_calls": [CALL]}
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def captured(request, reply=None, encoding="JSON"):
    def side(body):
        text = body if isinstance(body, str) else json.dumps(body)
        return {
            "encoding": encoding,
            "data": base64.b64encode(text.encode()).decode() if encoding == "BASE64" else text,
        }

    sides = {"endpointInput": side(request)} | ({} if reply is None else {"endpointOutput": side(reply)})
    return {"captureData": sides, "eventMetadata": {"eventId": "a"}, "eventVersion": "0"}


def data_of(folder, records, name="capture/AllTraffic/2026/01/02/03/a.jsonl"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return find_data(name.partition("/")[0], folder, None)


def lines(*values, prefix=""):
    return "".join(f"{prefix}{json.dumps(value)}\n" for value in values)


@pytest.fixture
def tokenizer(tiny_model):
    tokenizer = ModelSource(str(tiny_model)).tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.mark.parametrize("encoding", ["JSON", "BASE64"])
def test_a_capture_gives_each_request_with_its_reply(tmp_path, encoding):
    deltas = [
        {"reasoning_content": "Hmm, keys."},
        {"content": "Let me"},
        {"content": " look.", "tool_calls": [{"index": 0, "id": "c1", "function": {"name": "find"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"what": "keys"}'}}]},
    ]
    events = lines(*({"choices": [{"delta": delta}]} for delta in deltas), prefix="data: ") + "data: [DONE]\n"
    exchanges = [
        ({"inputs": "One, two"}, {"generated_text": ", three"}),
        ({"inputs": "One, two"}, [{"generated_text": "One, two, three"}]),
        (
            {"inputs": "One, two"},
            lines({"token": {"text": ","}}, {"token": {"text": " three"}, "generated_text": ", three"}),
        ),
        ({"prompt": ["One,", "One"]}, {"choices": [{"text": " two, three"}, {"text": ", two, three"}]}),
        ({"messages": ASKED}, {"choices": [{"message": REPLY}]}),
        ({"messages": ASKED}, events),
        ({"inputs": "Alone"}, {"error": "too long", "code": 424}),
        ('{"inputs": "cut sh', None),
    ]
    warnings = []
    rows = list(data_of(tmp_path, [captured(*each, encoding) for each in exchanges]).rows(warnings.append))
    [chat] = data_of(tmp_path, [{"messages": [*ASKED, REPLY]}], "plain.jsonl").rows()
    assert rows == ["One, two, three"] * 5 + [chat, chat, "Alone"]
    assert "replies without generated text (1), requests that are not whole text (1)" in warnings[0]


KEYS = st.sampled_from(["choices", "message", "delta", "token", "text", "tool_calls", "index", "function", "inputs"])
VALUES = st.recursive(st.none() | st.integers() | st.text(max_size=3), lambda x: st.lists(x) | st.dictionaries(KEYS, x))


@given(VALUES)
def test_no_reply_costs_a_request_its_text(reply):
    rows = list(read_rows(captured({"inputs": "Asked"}, json.dumps(reply))))
    assert rows and all(row.startswith("Asked") for row in rows)


def test_several_replies_to_one_request_stay_apart(tmp_path):
    def stream(wrap):
        pieces = [(0, " a"), (1, " b"), (1, "2"), (0, "1")]
        return lines(*({"choices": [{"index": index, **wrap(text)}]} for index, text in pieces), prefix="data: ")

    texts = [" a1", " b2"]
    answers = [{"role": "assistant", "content": text} for text in texts]
    exchanges = [
        ({"prompt": "P", "n": 2}, {"choices": [{"text": text} for text in texts]}),
        ({"prompt": "P", "n": 2}, stream(lambda text: {"text": text})),
        ({"inputs": "P"}, [{"generated_text": text} for text in texts]),
        ({"prompt": ["P", "Q"], "n": 2}, {"choices": [{"text": text} for text in texts * 2]}),
        ({"messages": ASKED, "n": 2}, {"choices": [{"message": answer} for answer in answers]}),
        ({"messages": ASKED, "n": 2}, stream(lambda text: {"delta": {"content": text}})),
    ]
    warnings = []
    rows = list(data_of(tmp_path, [captured(*each) for each in exchanges]).rows(warnings.append))
    chats = [Conversation([*ASKED, answer]) for answer in answers]
    assert rows == ["P a1", "P b2"] * 4 + ["Q a1", "Q b2"] + chats * 2 and not warnings


ODD_REQUESTS = [
    {"prompt": [5, 6, 7]},
    {"input_prompt": "SECRET", "parameters": {"max_new_tokens": 9}},
    {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": "SECRET"}] * 10_001},
    {"question": ["a"] * 1000, "answer": ["b"] * 1000, "system": "SECRET" * 10_000},
    '{"inputs": ' + "[" * 500 + "]" * 500 + "}",
    '{"inputs": ' + "[" * 100_000,
    '{"inputs": ' + "9" * 5000 + "}",
]


def test_odd_requests_in_any_number_of_files_cost_one_warning(tmp_path):
    odd = [captured(request, {"error": "no"}) for request in ODD_REQUESTS]
    data_of(tmp_path, [*odd, captured({"inputs": "Good"})])
    for number in range(100):
        data = data_of(tmp_path, odd[:2] * 50, f"capture/AllTraffic/2026/01/02/04/{number}.jsonl")
    warnings = []
    assert list(data.rows(warnings.append)) == ["Good"]
    [warning] = warnings
    assert "10,008 of 10,009 rows" in warning and "requests of no known shape" in warning and "SECRET" not in warning


def test_a_request_on_which_the_template_or_the_tokenizer_fails_costs_no_other(tokenizer, tmp_path, monkeypatch):
    class PanicException(BaseException):
        """A stand-in for what a Rust tokenizer raises."""

    encode = type(tokenizer).__call__

    def touchy(self, texts, **options):
        if any("SECRET" in text for text in texts):
            raise PanicException("SECRET")
        return encode(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", touchy)
    unwritable = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{(1, 2): 3}"}}, 7]}
    requests = [
        {"inputs": "SECRET"},
        {"messages": [{"role": "user", "content": "First"}, unwritable]},
        {"messages": [{"role": "user", "content": "Second"}], "chat_template_kwargs": {"conversation": 1}},
    ]
    sequences = make_sequences(data_of(tmp_path, map(captured, requests)), tokenizer, 1, 512, 0, 0)
    text, said = tokenizer.decode(sequences.calibration[0]), " ".join(sequences.warnings)
    assert "[user]First" in text and "[user]Second" in text
    assert "skipped 1 passages on which the tokenizer fails" in said and "SECRET" not in said


def test_a_conversation_has_the_servers_tokens_in_every_format(tiny_model, tokenizer, tmp_path):
    import datasets

    request = {"messages": [*ASKED, REPLY, {"role": "tool", "content": "here"}, REPLY], "tools": TOOLS}
    served = ServedModel(tiny_model, ServingOptions())
    served.tokenizer, served.max_input_len = tokenizer, 10_000
    expected = encode_chat(ChatRequest.model_validate(json.loads(json.dumps(request))), served)
    data_of(tmp_path, [request], "rows.jsonl")
    table = datasets.Dataset.from_json(str(tmp_path / "rows.jsonl"), cache_dir=str(tmp_path / "cache"))
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("rows.jsonl", "rows.parquet", "saved"):
        [found] = make_sequences(find_data(name, tmp_path, None), tokenizer, 1, 4096, 0, 0).calibration.tolist()
        assert found[-len(expected) :] == expected and len(found) <= len(expected) + 1, name


def test_what_is_left_out_is_named(tokenizer, tmp_path):
    picture = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": "Hi"}],
    }
    data = data_of(tmp_path, [{"messages": [picture, REPLY | {"audio": {"id": "1"}}], "tools": TOOLS}], "rows.jsonl")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    said = " ".join(make_sequences(data, tokenizer, 1, 512, 0, 0).warnings)
    for name in ("type image_url (1)", "field audio (1)", "reasoning in 1", "tool calls in 1", "tools in 1"):
        assert name in said


def test_fences_are_no_rows(tmp_path):
    (tmp_path / "notes.md").write_text("Intro\n\n```python\nx = 1\n\n```\n\n~~~\n\nEnd\n\n```")
    assert list(find_data("notes.md", tmp_path, None).rows()) == ["Intro", "```python\nx = 1", "End"]
    for name in ("pasted.jsonl", "pasted.txt"):
        (tmp_path / name).write_text('```json\n{"text": "a"}\n{"text": "b"}\n```\n')
        assert list(find_data(name, tmp_path, None).rows()) == ["a", "b"]


@pytest.mark.parametrize("first", [0, 2])
def test_more_held_out_text_for_a_stored_checkpoint_is_text_that_it_never_saw(tokenizer, tmp_path, first):
    data = data_of(tmp_path, [{"text": f"<{row:04}>"} for row in range(900)], "rows.jsonl")
    then, now = (
        make_sequences(data, tokenizer, 8, 64, 0, first),
        make_sequences(data, tokenizer, 8, 64, 0, 6, held_first=first),
    )
    assert torch.equal(then.calibration, now.calibration) and sum(map(len, now.held_out.samples)) >= 6 * 64
    seen, scored = (
        " ".join(tokenizer.batch_decode(ids)) for ids in (now.calibration, [each.ids for each in now.held_out.samples])
    )
    names = [f"<{row:04}>" for row in range(900)]
    assert any(name in scored for name in names) and not any(name in seen and name in scored for name in names)


@pytest.mark.oracle
def test_mistrals_own_tokenizer_formats_the_conversation(tiny_model, tmp_path):
    for file in (*tiny_model.glob("tokenizer*"), *tiny_model.glob("chat_template*")):
        file.unlink()
    config = json.loads((tiny_model / "config.json").read_text()) | {"model_type": "mistral"}
    (tiny_model / "config.json").write_text(json.dumps(config))
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    vocab = [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None} for i in range(256)]
    tekken = {"config": {"pattern": r"\s?\w+|\s?[^\s\w]+|\s+", "version": "v3", **sizes}, "vocab": vocab}
    (tiny_model / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = ModelSource(str(tiny_model)).tokenizer()
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    [found] = make_sequences(data_of(tmp_path, [chat], "rows.jsonl"), tokenizer, 1, 512, 0, 0).calibration.tolist()
    prompt = tokenizer.apply_chat_template(chat[:1], return_dict=False)
    assert found == [*prompt, *tokenizer.encode("Hi", add_special_tokens=False), tokenizer.eos_token_id]
