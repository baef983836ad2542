"""The same requests to vLLM under LMI 27's handler and to the embedded runtime, each behind the real server."""

import json
import shutil
import subprocess
from pathlib import Path

import openai
import pytest
import torch
import transformers
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.runtimes import chats
from tests.runtimes.chats import CITY, HERMES, HERMES_TWICE, NOW, TOOLS, WEATHER
from tests.server.folders import ASYNC, FORMATTERS, configure

pytestmark = pytest.mark.chain

# What the model learns by heart: the reply to each question.
RECITED = {
    "one": "<think>Hm.</think>\n\n" + HERMES,
    "two": "<think>Both.</think>I will look. " + HERMES_TWICE,
    "talk": "<think>Easy.</think>Sunny.",
    "json": '<think>So.</think>{"city": "Oslo"}',
    "list": '<think>Ah.</think>[{"name": "now", "parameters": {}}]',
}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
FOR_VLLM = {"enforce_eager": "true", "structured_outputs_config": '{"reasoning_parser": "qwen3"}'}
OSLO = '{"city": "Oslo"}'
# The question and further fields; the reply's reasoning, content, calls and finish reason.
CHATS = [
    ("one", {}, ("Hm.", None, [WEATHER], "tool_calls")),
    ("two", {}, ("Both.", "I will look. ", [WEATHER, NOW], "tool_calls")),
    ("two", {"parallel_tool_calls": False}, ("Both.", "I will look. ", [WEATHER], "tool_calls")),
    ("talk", {}, ("Easy.", "Sunny.", [], "stop")),
    ("talk", {"include_reasoning": False}, (None, "Sunny.", [], "stop")),
    ("talk", {"max_tokens": 3}, ("Ea", None, [], "length")),
    ("talk", {"stop": "nn", "include_stop_str_in_output": True}, ("Easy.", "Sunn", [], "stop")),
    ("json", {"response_format": AS_CITY}, ("So.", OSLO, [], "stop")),
    ("json", {"response_format": {"type": "json_object"}}, ("So.", OSLO, [], "stop")),
    (
        "json",
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        ("So.", None, [("weather", {"city": "Oslo"})], "stop"),
    ),
    ("list", {"tool_choice": "required"}, ("Ah.", None, [NOW], "tool_calls")),
]
HISTORY = [
    {"role": "assistant", "content": None},
    {
        "role": "assistant",
        "reasoning": "Hm.",
        "tool_calls": [{"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}],
    },
    {"role": "ipython", "content": "noon"},
    {"role": "function", "name": "now", "content": "noon"},
]
# The model's words do not matter here, but the prompt's length does.
OTHERS = [
    {"messages": HISTORY, "documents": [{"text": "map"}], "reasoning_effort": "none", "max_tokens": 1},
    {"prompt": "a" * 300, "truncate_prompt_tokens": -1, "max_tokens": 2, "ignore_eos": True},
    {"prompt": "the river", "echo": True, "logprobs": 0, "max_tokens": 0},
]


def asked(question):
    return {"model": "lmi", "messages": [{"role": "user", "content": question}], "tools": TOOLS, "temperature": 0}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    folder = chats.make_chat_model(tmp_path_factory.mktemp("reciter"), **sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, labels = torch.zeros(len(RECITED), 160, dtype=torch.long), torch.full((len(RECITED), 160), -100)
    for row, (question, reply) in enumerate(RECITED.items()):
        prompt = tokenizer.encode(f"weather;now;[user] {question}>", add_special_tokens=False)
        answer = [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
        ids[row, : len(prompt + answer)] = torch.tensor(prompt + answer)
        labels[row, len(prompt) : len(prompt + answer)] = torch.tensor(answer)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(200):
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def start_both(start_server, lmi, reciter, tmp_path):
    def start(model_py=""):
        options = ASYNC | chats.parser_options("hermes", "qwen3") | {"max_model_len": 256, "max_rolling_batch_size": 4}
        servers = []
        for runtime, own, environment in (("embedded", {}, {}), ("vllm", FOR_VLLM, lmi)):
            folder = configure(shutil.copytree(reciter, tmp_path / runtime), runtime=runtime, **options, **own)
            (folder / "model.py").write_text(model_py)
            servers.append(start_server(folder, environment).ready())
        return servers

    return start


def shape(value):
    """Keys and types. vLLM has many keys that are null here, and an absent key reads as null."""
    if isinstance(value, dict):
        unshared = ("system_fingerprint", "prompt_logprobs", "top_logprobs")
        return {key: shape(each) for key, each in value.items() if each is not None and key not in unshared}
    return list(map(shape, value)) if isinstance(value, list) else type(value).__name__


def from_lines(answer):
    """LMI streams JSON lines, which the client reads only once they are its own chunks."""
    state = ChatCompletionStreamState()
    for line in answer.lines():
        state.handle_chunk(ChatCompletionChunk.model_validate(line))
    reasoning, content, *rest = chats.parts(state.current_completion_snapshot.choices[0])
    return reasoning, content if content and content.strip() else None, *rest  # vLLM streams a blank before a call


def test_replies_have_the_same_shape_and_meaning(start_both):
    servers, found, wanted = start_both(), {}, {}
    for question, fields, expected in CHATS:
        body, case = asked(question) | fields, f"{question} {fields}"
        ours, theirs = (server.ask(body).json() for server in servers)
        found[case, "shape"], wanted[case, "shape"] = (shape(ours), ours["usage"]), (shape(theirs), counts(theirs))
        for name, server in zip(("embedded", "vllm"), servers, strict=True):
            with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0) as client:
                found[case, name] = chats.whole(client, **asked(question), extra_body=fields)
            found[case, name, "stream"] = from_lines(server.ask(body | {"stream": True}))
            wanted[case, name] = wanted[case, name, "stream"] = expected
    leak = ("talk {'include_reasoning': False}", "vllm", "stream")
    wanted[leak] = ("Easy.", *wanted[leak][1:])  # the manual lists this fault of vLLM's
    for place, body in enumerate(OTHERS):
        ours, theirs = (server.ask(body | {"temperature": 0}).json() for server in servers)
        found[place], wanted[place] = (shape(ours), ours["usage"]), (shape(theirs), counts(theirs))
    assert [(case, found[case], wanted[case]) for case in wanted if found[case] != wanted[case]] == []

    chunks = []
    for server in servers:
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="-", max_retries=0) as client:
            chunks.append(len(list(client.chat.completions.create(stream=True, **asked("talk")))))
    assert chunks[0] > 5 and chunks[1] == 0  # LMI sends no server-sent events, as the manual warns


def counts(reply):
    return {name: count for name, count in reply.get("usage", {}).items() if count is not None}


def test_formatters_get_the_same(start_both):
    def answers(server):
        pieces = server.ask({"question": "the river", "stream": True}).lines()
        wholes = [server.ask(body).json() for body in ({"question": "the river"}, asked("talk"))]
        return list(map(shape, (pieces[0], pieces[-1], wholes[0]))), wholes[1], server.ask({"question": 7}).code

    ours, theirs = map(answers, start_both(FORMATTERS))
    assert ours == theirs and ours[1]["answer"] == "Sunny."


def test_vllms_own_parsers_give_what_the_samples_expect(python, tmp_path):
    """The embedded runtime is held to the same samples. vLLM reads gpt-oss only with a vocabulary that it downloads."""
    samples = [sample for sample in chats.REPLIES if sample[0] != "openai" and sample[1] != "mistral"]
    script = Path(__file__).parents[1] / "runtimes/real_vllm/parse_replies.py"
    command = [python, script, chats.make_chat_model(tmp_path), json.dumps([sample[:3] for sample in samples])]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    assert json.loads(found) == json.loads(json.dumps([sample[3:] for sample in samples]))
