"""Which requests are held out, and which of their tokens are replies."""

import copy
import json

import pytest

from djl_neo.calibration.chat import ChatTemplate
from djl_neo.calibration.messages import Conversation, read_messages
from djl_neo.calibration.sequences import make_sequences
from djl_neo.calibration.source import find_data
from djl_neo.calibration.turns import TurnFinder, reply_in_text

TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nSTART{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
PLAIN = "{% for m in messages %}{{ 'Q: %s A:' % m.content if m.role == 'user' else ' %s\n' % m.content }}{% endfor %}"
THINKS_LAST = "{% if loop.last and m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"


def template(body="{{ m.content }}", start=""):
    return TURN.replace("BODY", body) + PROMPT.replace("START", start)


def turns(*contents):
    roles = ("user", "assistant") * len(contents)
    return [
        {"role": role} | (each if isinstance(each, dict) else {"content": each})
        for role, each in zip(roles, contents, strict=False)
    ]


def replies_in(tokenizer, chat_template, messages):
    """Each reply's text, followed by those of its parts."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = chat_template
    ids, replies = TurnFinder(tokenizer, ChatTemplate(tokenizer), []).tokenize(Conversation(read_messages(messages)))
    return [[tokenizer.decode(ids[s.start : s.stop]) for s in (reply.tokens, *reply.parts)] for reply in replies]


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (template(), ["Yes<|im_end|>", "No<|im_end|>"]),
        (template(start="<think>\n"), ["Yes<|im_end|>", "No<|im_end|>"]),
        (template() + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}", ["Yes<|im_end|>", "No<|im_end|>"]),
        (template("{{ 'Tools. ' * (m.role == 'user' and loop.revindex < 3) }}{{ m.content }}"), ["No<|im_end|>"]),
        (PLAIN, [" Yes", " No"]),
        (None, [" Yes", " No"]),
    ],
    ids=["usual", "starts to think", "adds EOS", "moves the tools", "no special tokens", "no template"],
)  # fmt: skip
def test_a_reply_runs_from_its_prompt_to_the_end_of_its_turn(real_tokenizer, chat_template, expected):
    found = replies_in(real_tokenizer, chat_template, turns("Say Yes", "Yes", "Say No", "No"))
    assert found == [[each] for each in expected]


def test_calls_and_answers_after_reasoning_are_parts(real_tokenizer):
    calls = [{"type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    chat_template = template(THINKS_LAST + "{{ m.content }} " + CALLS)
    ((whole, first, second),) = replies_in(
        real_tokenizer, chat_template, turns("Hi", {"content": "One moment", "tool_calls": calls})
    )
    assert whole.startswith("One moment") and whole.endswith(first + second)
    assert '"f"' in first and "moment" not in first and '"g"' in second and second.endswith("<|im_end|>")

    thought = {"content": "Four", "reasoning": "Two and two"}
    earlier, last = replies_in(real_tokenizer, chat_template, turns("Sum", thought, "Again", thought))
    assert earlier[0] == "Four <|im_end|>" and last[1:] == ["Four <|im_end|>"] and "Two" in last[0]


def test_a_call_in_raw_text_is_a_part(real_tokenizer):
    text = "Let me see\n<tool_call>{}</tool_call>"
    assert replies_in(real_tokenizer, template(), turns("Hi", text))[0][1:] == ["<tool_call>{}</tool_call><|im_end|>"]
    ids = real_tokenizer.encode(text)
    (part,) = reply_in_text(real_tokenizer, 5, ids).parts
    assert real_tokenizer.decode(ids[part.start - 5 : part.stop - 5]) == "<tool_call>{}</tool_call>"


@pytest.mark.parametrize("system", ["", "Obey. " * 200], ids=["short", "longer than a sequence"])
@pytest.mark.parametrize(("rows", "held"), [(10, 5), (90, 30), (900, 64)])
def test_a_request_is_held_out_whole_and_never_calibrated_on(tokenizer, tmp_path, system, rows, held):
    opening = [{"role": "system", "content": system}] if system else []
    chats = [opening + turns(f"<{row:03}>", f"reply {again} to <{row:03}>") for again in "12" for row in range(rows)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    sequences = make_sequences(find_data("chats.jsonl", tmp_path, None), tokenizer, 64, 1024 if system else 64, 0, 8)
    seen, whole = (
        "".join(tokenizer.batch_decode(sequences.calibration)),
        {tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats},
    )
    assert held <= len(sequences.held_out.samples) <= (64 if system else held)
    for sample in (*sequences.held_out.samples, *sequences.held_out.reserve.unseen):
        reply = tokenizer.decode(sample.ids[sample.answer])
        assert tokenizer.decode(sample.ids) in whole and reply.startswith("reply") and reply[-9:-4] not in seen
