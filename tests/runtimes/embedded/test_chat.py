"""Tool calls, reasoning and JSON, as the `openai` client gets them. A stand-in for the logits dictates the words."""

import base64
import itertools
import json
import re
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from djl_neo.errors import InputError
from djl_neo.runtimes.embedded.endpoint import Endpoint, RequestError
from djl_neo.runtimes.protocol import JSON, error_json
from djl_neo.runtimes.requests.wire import Envelope
from djl_neo.runtimes.serving import ServingOptions
from tests.runtimes import chats
from tests.runtimes.chats import ANALYSIS, CITY, HERMES, HERMES_TWICE, NOW, TOOLS, WEATHER, streamed, whole

ASK = {"model": "lmi", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
NAMED = {"type": "function", "function": {"name": "weather"}}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    return chats.make_chat_model(root / "usual"), chats.make_chat_model(root / "harmony", chats.HARMONY_MARKERS)


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            reply = self.server.endpoint.submit(Envelope(body, wants_events=True))
            code, kind, text = 200, reply.content_type, "".join(reply)
        except RequestError as error:
            code, kind, text = error.code, JSON, error_json(error.code, error.message)
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture(scope="module")
def server():
    with HTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with openai.OpenAI(base_url=url, api_key="-", max_retries=0) as server.client:
            yield server
        server.shutdown()


def open_endpoint(folder, options):
    lines = {f"option.{name}": value for name, value in options.items()}
    return Endpoint(folder, ServingOptions(max_seq_len=400, passthrough=lines, home=folder))


@pytest.fixture
def serve(server, folders, request):
    """A client of a model that wants to write `text`. Where a grammar rules a token out, its next choice is random."""

    def start(text, tools="hermes", reasoning=None):
        server.endpoint = open_endpoint(folders[tools == "openai"], chats.parser_options(tools, reasoning))
        request.addfinalizer(server.endpoint.close)
        engine, left = server.endpoint.engine, []
        noise = torch.rand(400, 320, generator=torch.Generator().manual_seed(0))
        noise[:, engine.tokenizer.encode(" \t\r\n")] = -1  # which JSON allows without end

        def decode(token):
            return noise[len(left)] + 50 * torch.eye(320)[left.pop(0)]

        def prefill(ids, *_):
            server.prompt = engine.tokenizer.decode(ids)
            left[:] = (engine.tokenizer.encode(text, add_special_tokens=False) + [2] * 399)[:399]
            return decode(None), []

        engine.prefill, engine.decode = prefill, decode
        return server.client

    return start


@pytest.mark.parametrize(("tools", "thinking", "text", "reasoning", "content", "calls"), chats.REPLIES)
def test_each_layout_whole_and_streamed(serve, tools, thinking, text, reasoning, content, calls):
    client, expected = serve(text, tools, thinking), (reasoning, content, calls, "tool_calls" if calls else "stop")
    assert whole(client, tools=TOOLS, **ASK) == streamed(client, tools=TOOLS, **ASK) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": "none"}, ("Hm.", HERMES_TWICE, [], "stop")),
        ({"parallel_tool_calls": False}, ("Hm.", None, [WEATHER], "tool_calls")),
        ({"extra_body": {"include_reasoning": False}}, (None, None, [WEATHER, NOW], "tool_calls")),
        ({"max_tokens": 9}, ("Hm.", '<tool_call>\n{"n', [], "length")),
        ({"stop": "m.", "extra_body": {"include_stop_str_in_output": True}}, ("Hm.", None, [], "stop")),
    ],
)
def test_a_request_has_its_say(serve, fields, expected):
    client, request = serve("Hm.</think>" + HERMES_TWICE, reasoning="qwen3"), ASK | {"tools": TOOLS} | fields
    assert whole(client, **request) == streamed(client, **request) == expected


def test_thinking_can_be_turned_off(serve, server):
    assert whole(serve("Sunny.", reasoning="qwen3"), reasoning_effort="none", **ASK) == (None, "Sunny.", [], "stop")
    assert server.prompt.endswith("</think>")


def test_a_reply_goes_back_into_the_next_request(serve, server):
    client = serve("[THINK]Hm.[/THINK][TOOL_CALLS]now[ARGS]{}", "mistral", "mistral")
    message = client.chat.completions.create(tools=TOOLS, **ASK).choices[0].message
    assert message.content is None and re.fullmatch("[a-zA-Z0-9]{9}", message.tool_calls[0].id)
    turns = [message, {"role": "ipython", "content": "noon"}, {"role": "assistant", "content": None}]
    whole(client, tools=TOOLS, extra_body={"documents": [{"text": "map"}]}, **ASK | {"messages": turns})
    assert server.prompt == "weather;now;map;[assistant] Hm.now{}[ipython] noon[assistant] >"


def test_special_tokens_show_only_when_asked_for(serve):
    client = serve("a[ARGS]b")
    texts = [whole(client, extra_body={"skip_special_tokens": skip}, **ASK)[1] for skip in (True, False)]
    assert texts == ["ab", "a[ARGS]b"]


@pytest.mark.parametrize(
    ("tools", "thinking", "text", "reasoning"),
    [
        (None, None, "Gladly!", None),
        ("hermes", "qwen3", "<think>Hm.</think>Gladly!", "Hm."),
        ("openai", None, ANALYSIS + "<|channel|>final<|message|>Gladly!", "Hm."),
    ],
)
@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_schema_holds_from_the_end_of_reasoning(serve, ask, tools, thinking, text, reasoning):
    client = serve(text, tools, thinking)
    found, content, calls, end = ask(client, response_format=AS_CITY, **ASK)
    assert (found, calls, end) == (reasoning, [], "stop")
    jsonschema.validate(json.loads(content), CITY)

    found, content, [(name, arguments)], end = ask(client, tools=TOOLS, tool_choice=NAMED, **ASK)
    assert (found, content, name, end) == (reasoning, None, "weather", "stop")
    jsonschema.validate(arguments, CITY)

    found, content, [call], end = ask(client, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, **ASK)
    assert (found, content, call, end) == (reasoning, None, NOW, "tool_calls")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_json_that_the_model_wants_to_write_is_left_alone(serve):
    client = serve('{"any": [1, "é"]} and so on')
    assert whole(client, response_format={"type": "json_object"}, **ASK)[1] == '{"any": [1, "é"]}'
    asked = {
        "model": "lmi",
        "prompt": "Hi",
        "max_tokens": 99,
        "extra_body": {"response_format": {"type": "json_object"}},
    }
    assert client.completions.create(**asked).choices[0].text == '{"any": [1, "é"]}'


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        ({"properties": {"a": {}}}, ["a"]),
        ({"properties": {"a": {}}, "additionalProperties": True}, ["a", "b"]),
        ({"properties": {"a": {}}, "required": ["a", "b"]}, ["a", "b"]),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, ["a", "b"]),
    ],
)
def test_an_object_has_only_the_properties_that_it_lists(serve, schema, keys):
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "object"} | schema}}
    assert list(json.loads(whole(serve('{"a":"","b":2}'), response_format=wanted, **ASK)[1])) == keys


def test_the_clients_own_schemas_are_followed_though_their_definitions_share_a_name(serve):
    def model(name, city):
        return pydantic.create_model(name, to=(pydantic.create_model("Place", city=(Literal[city], ...)), ...))

    fly, sail = model("fly", "Oslo"), model("sail", "Bergen")
    client = serve('[{"name":"sail","parameters":{"to":{"city":"Oslo')
    assert client.chat.completions.parse(response_format=fly, **ASK).choices[0].message.parsed.to.city == "Oslo"
    tools = list(map(openai.pydantic_function_tool, (fly, sail)))
    reply = client.chat.completions.parse(tools=tools, tool_choice="required", parallel_tool_calls=False, **ASK)
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == sail(to={"city": "Bergen"})


def test_what_cannot_be_enforced_is_refused(serve, monkeypatch):
    client, chain = serve(HERMES), {link: {"$ref": f"#/$defs/{link + 1}"} for link in range(9000)}

    def refusal(**fields):
        with pytest.raises(openai.APIStatusError) as caught:
            whole(client, extra_body=fields, **ASK)
        return caught.value.body

    for fields, message in [
        ({"response_format": {"type": "json_schema"}}, "json_schema must be"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
        ({"response_format": AS_CITY | {"json_schema": {"schema": {"type": "city"}}}}, "cannot be enforced"),
        ({"response_format": AS_CITY | {"json_schema": {"schema": {"$ref": "#/none"}}}}, "cannot be enforced"),
        ({"response_format": AS_CITY | {"json_schema": {"schema": {"$ref": "#/$defs/0", "$defs": chain}}}}, "simplify"),
        ({"response_format": AS_CITY, "ignore_eos": True}, "ignore_eos"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "one of these names: now"),
        ({"tools": [{"function": {"parameters": 3}}], "tool_choice": "required"}, "each of tools"),
    ]:
        assert message in refusal(**fields)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert "pip install llguidance" in refusal(response_format=AS_CITY)


def test_a_prompt_can_be_scored_alone_and_cut_to_fit(folders):
    with closing(open_endpoint(folders[0], {})) as endpoint:

        def ask(**body):
            return json.loads("".join(endpoint.submit(json.dumps(body).encode())))

        (choice,) = ask(prompt=[50, 60, 70], echo=True, logprobs=0, max_tokens=0)["choices"]
        assert choice["text"] == endpoint.engine.tokenizer.decode([50, 60, 70])
        assert [each is None for each in choice["logprobs"]["token_logprobs"]] == [True, False, False]
        assert ask(prompt="a" * 999, truncate_prompt_tokens=-1, max_tokens=2)["usage"]["prompt_tokens"] == 398


@pytest.mark.oracle
def test_a_call_as_mistrals_own_tokenizer_writes_it(server, tmp_path):
    folder = chats.make_chat_model(tmp_path, vocab_size=356)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mistral"}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["MistralForCausalLM"]}))
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    vocab = [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None} for i in range(256)]
    tekken = {"config": {"pattern": r"\s?\w+|\s?[^\s\w]+|\s+", "version": "v3", **sizes}, "vocab": vocab}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    options = {"tool_call_parser": "mistral", "enable_auto_tool_choice": "true"}
    with closing(open_endpoint(folder, options)) as server.endpoint:
        engine = server.endpoint.engine
        call = {"id": "a1b2c3d4e", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
        result = {"role": "tool", "content": "Sunny.", "tool_call_id": "a1b2c3d4e"}
        turns = [*ASK["messages"], {"role": "assistant", "tool_calls": [call]}, result]
        prompt, ids = (engine.tokenizer.apply_chat_template(each, return_dict=False) for each in (turns[:1], turns))
        written = itertools.cycle(ids[len(prompt) : ids.index(2) + 1])
        engine.decode = lambda token: torch.eye(356)[next(written)]
        engine.prefill = lambda *_: (engine.decode(None), [])
        tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
        message = server.client.chat.completions.create(tools=tools, **ASK).choices[0].message
        again = [turns[0], message, result | {"tool_call_id": message.tool_calls[0].id}]
        assert whole(server.client, tools=tools, **ASK | {"messages": again})[2] == [WEATHER]


def test_gpt_oss_parsers_need_its_tokens(folders):
    with pytest.raises(InputError, match="no tokens for them"):
        open_endpoint(folders[0], chats.parser_options("openai"))
