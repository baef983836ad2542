"""LMI's schemas and the queue. Where the words matter, a stand-in for the model's logits dictates them."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from djl_neo.runtimes.embedded.endpoint import Endpoint, RequestError
from djl_neo.runtimes.requests.prompts import encode, make_job
from djl_neo.runtimes.requests.schemas import MAX_NESTING, MAX_REQUEST_BYTES, Parameters, parse_request
from djl_neo.runtimes.requests.served import GenerationConfig
from djl_neo.runtimes.serving import ServingOptions

CHAT = [{"role": "user", "content": "Hi"}]
CHAT_TOKENS = len("[user] Hi[assistant] ") + 2
WORDS = "Né 語\u2028🙂 END more"
WORDS_TOKENS = len(WORDS.encode()) + 1


@pytest.fixture(scope="module")
def endpoint(float_model):
    with closing(
        Endpoint(float_model, ServingOptions(max_seq_len=128, max_input_len=100, max_rolling_batch_size=4))
    ) as made:
        yield made


@pytest.fixture
def dictated(endpoint, monkeypatch):
    """The endpoint, answering every prompt with WORDS and an EOS, again and again."""
    engine = endpoint.engine
    ids, prefill, start = [*engine.tokenizer.encode(WORDS, add_special_tokens=False), 2], engine.prefill, []

    def stand_in(logits):
        return 50.0 * torch.eye(320)[ids[(engine.sequence.kv.length - start[-1]) % len(ids)]]

    monkeypatch.setattr(engine, "prefill", lambda ids, *more: start.append(len(ids)) or prefill(ids, *more))
    monkeypatch.setattr(engine, "_checked", stand_in)
    return endpoint


@pytest.fixture
def gate(endpoint, monkeypatch):
    """Holds every decoding step until it is set, and counts them."""
    event, decode = threading.Event(), endpoint.engine.decode
    event.steps = 0

    def held(token):
        event.steps += 1
        assert event.wait(60)
        return decode(token)

    monkeypatch.setattr(endpoint.engine, "decode", held)
    yield event
    event.set()


def submit(endpoint, **body):
    return endpoint.submit(json.dumps(body).encode())


def ask(endpoint, **body):
    reply = submit(endpoint, **body)
    assert reply.content_type == ("application/jsonlines" if body.get("stream") else "application/json")
    objects = [json.loads(line) for line in "".join(reply).splitlines()]
    return objects if body.get("stream") else objects.pop()


def test_inputs_whole(dictated):
    assert ask(dictated, inputs="Hi") == {"generated_text": WORDS}
    parameters = {"details": True, "decoder_input_details": True, "return_full_text": True, "seed": 5}
    reply = ask(dictated, inputs="Hi", parameters=parameters | {"max_new_tokens": 1})
    prefill = reply["details"].pop("prefill")
    assert [token["text"] for token in prefill] == ["H", "i"] and all(token["logprob"] < 0 for token in prefill)
    token = {"id": dictated.engine.tokenizer.encode("N")[-1], "text": "N", "logprob": 0.0}
    details = {"finish_reason": "length", "generated_tokens": 1, "seed": 5, "tokens": [token]}
    assert reply == {"generated_text": "HiN", "details": details}


def test_inputs_streamed(dictated):
    *lines, last = ask(dictated, inputs="Hi", stream=True, parameters={"details": True, "return_full_text": True})
    assert [line["token"]["text"] for line in lines[:7]] == ["N", "", "é", " ", "", "", "語"]
    assert all(line["generated_text"] is None and line["details"] is None for line in lines)
    assert last == {
        "index": 0,
        "token": {"id": 2, "text": "", "logprob": 0.0},
        "generated_text": "Hi" + WORDS,
        "details": {"finish_reason": "stop", "generated_tokens": WORDS_TOKENS, "seed": None, "input_length": 3},
    }
    assert len(lines) + 1 == WORDS_TOKENS


def outcome(endpoint, schema, stream, **parameters):
    """Text, finish reason and token count, from any schema."""
    if schema == "inputs":
        reply = ask(endpoint, inputs="Hi", stream=stream, parameters=parameters | {"details": True})
        last = reply[-1] if stream else reply
        assert not stream or "".join(line["token"]["text"] for line in reply) == last["generated_text"]
        return last["generated_text"], last["details"]["finish_reason"], last["details"]["generated_tokens"]
    body = {schema: CHAT if schema == "messages" else "Hi", "stream_options": {"include_usage": True}}
    reply = ask(endpoint, stream=stream, **body, **parameters)
    objects = reply if stream else [reply]
    choices = [choice for each in objects for choice in each["choices"]]
    assert all(choice["finish_reason"] is None for choice in choices[:-1])
    parts = [choice.get("delta") or choice.get("message") or {"content": choice["text"]} for choice in choices]
    usage, prompt_tokens = objects[-1]["usage"], CHAT_TOKENS if schema == "messages" else 3
    assert usage["prompt_tokens"] == prompt_tokens == usage["total_tokens"] - usage["completion_tokens"]
    return "".join(part["content"] for part in parts), choices[-1]["finish_reason"], usage["completion_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("schema", ["inputs", "messages", "prompt"])
@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"max_tokens": 40}, (WORDS, "stop", WORDS_TOKENS)),
        ({"max_new_tokens": 3}, ("Né", "length", 3)),
        ({"max_tokens": 40, "stop_sequences": ["never", "END"]}, ("Né 語\u2028🙂 ", "stop", 18)),
        ({"max_tokens": 17, "stop": "END"}, ("Né 語\u2028🙂 EN", "length", 17)),
        ({"max_tokens": 40, "stop": "more!"}, (WORDS, "stop", WORDS_TOKENS)),
        ({"max_tokens": WORDS_TOKENS + 1, "ignore_eos": True}, (WORDS + "N", "length", WORDS_TOKENS + 1)),
    ],
)
def test_every_schema_ends_alike(dictated, schema, stream, parameters, expected):
    assert outcome(dictated, schema, stream, **parameters) == expected


def test_default_lengths(dictated):
    counts = [outcome(dictated, schema, False, ignore_eos=True)[2] for schema in ("inputs", "prompt", "messages")]
    assert counts == [30, 16, 128 - CHAT_TOKENS]


@pytest.mark.oracle
def test_replies_fit_the_openai_clients_types(dictated):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    chat = {"messages": CHAT, "model": "mine", "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(ask(dictated, **chat))
    assert (whole.model, whole.choices[0].message.content) == ("mine", WORDS)
    assert [len(token.top_logprobs) for token in whole.choices[0].logprobs.content] == [2] * WORDS_TOKENS
    chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in ask(dictated, stream=True, **chat)]
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert len({chunk.id for chunk in chunks}) == 1
    completion = Completion.model_validate(ask(dictated, prompt=["Hi"], logprobs=1, max_tokens=1))
    assert (completion.choices[0].text, completion.choices[0].logprobs.tokens) == ("N", ["N"])


def test_a_token_does_not_hide_a_likelier_one_with_the_same_text(endpoint):
    """lm-eval takes a token for the greedy choice if no listed one is likelier."""
    prompt = endpoint.engine.tokenizer.encode("北京 😀 naïve 東京 ☃")
    listed = ask(endpoint, prompt=prompt, echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]["top_logprobs"]
    expected = endpoint.engine.model.logits(torch.tensor([prompt]))[0].float().log_softmax(-1).amax(1)
    assert [max(each.values()) for each in listed[1:]] == pytest.approx(expected.tolist(), abs=0.05)


def test_echo_scores_the_prompt(dictated):
    choice = ask(dictated, prompt=dictated.engine.tokenizer.encode("Hi")[1:], echo=True, logprobs=0, max_tokens=1)
    choice = choice["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("HiN", [0, 1, 2])
    first, second, third = choice["logprobs"]["token_logprobs"]
    assert first is None and second < third == 0


def test_a_seed_repeats_a_sample(endpoint):
    def ids(**parameters):
        reply = ask(endpoint, inputs="Hi", parameters={"details": True, "max_new_tokens": 10} | parameters)
        return [token["id"] for token in reply["details"]["tokens"]]

    assert ids(do_sample=True, seed=1) == ids(temperature=1, seed=1) != ids(do_sample=True, seed=2)
    assert ids(do_sample=True, ignore_eos=True) != ids(do_sample=True, ignore_eos=True)
    assert ids() == ids(do_sample=False, temperature=2) == ids(top_k=1) == ids(temperature=0, seed=None)
    assert ids(stop_token_ids=ids()[:1]) == ids()[:1]


def test_the_models_sampling_defaults_fill_in(endpoint, monkeypatch):
    monkeypatch.setattr(endpoint.engine, "defaults", GenerationConfig(temperature=0.6, top_p=0.9))
    sampling = make_job(parse_request(b'{"prompt": "Hi", "top_p": 0.5}'), endpoint.engine).sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.6, 0.5, 0)


def test_other_forms_of_a_prompt(endpoint):
    def prompt(**body):
        job = make_job(parse_request(b"\xef\xbb\xbf" + json.dumps(body).encode()), endpoint.engine)
        return endpoint.engine.tokenizer.decode(job.prompt_ids)

    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert prompt(messages=parts, tools=[], n=1, user="me") == "<s>[user] a\nb</s>[assistant] "
    assert prompt(messages=CHAT, continue_final_message=True) == "<s>[user] Hi"
    assert prompt(inputs="a" * 100_000 + "bcd", parameters={"truncate": 4}) == "abcd"


def test_a_conversation_with_tools_reaches_the_template(endpoint, monkeypatch):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"what": "é"}'}}
    messages = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "4"}]

    def prompt(**body):
        job = make_job(parse_request(json.dumps({"messages": messages, **body}).encode()), endpoint.engine)
        return endpoint.engine.tokenizer.decode(job.prompt_ids)

    monkeypatch.setattr(endpoint.engine, "max_input_len", 120)
    assert '[assistant] {"name": "find", "arguments": {"what": "é"}}</s>[tool] 4' in prompt()
    template = (
        "{{ tools | map(attribute='type') | join if tools }}{% for m in messages %}|{{ m.content }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.what }}{% endif %}{% endfor %}"
    )
    monkeypatch.setattr(endpoint.engine.tokenizer, "chat_template", template)
    assert prompt(tools=[{"type": "function"}]) == "function|Hi|é|4"
    assert prompt(tools=[{"type": "function"}], tool_choice="none") == "|Hi|é|4"


def nested(depth):
    return b'{"inputs": "Hi", "extra": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b'{"inputs": "caf\xe9"}', "not JSON"),
        (b'{"inputs": "\\ud800"}', "not JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        pytest.param(nested(MAX_NESTING + 1), "64 levels", id="deep"),
        pytest.param(nested(100_000), "64 levels", id="deeper"),
        pytest.param(b" " * (MAX_REQUEST_BYTES + 1), "limit is 4,194,304", id="large"),
        (["inputs"], "JSON object with inputs, messages or prompt"),
        ({"text": "a"}, "JSON object with inputs, messages or prompt"),
        ({"inputs": ""}, "inputs: String should have at least 1"),
        ({"inputs": ["a"]}, "inputs: Input should be a valid string"),
        ({"inputs": "a", "parameters": {"max_new_tokens": -1}}, "parameters.max_new_tokens"),
        ({"inputs": "a", "parameters": {"stop_sequences": [""]}}, "stop_sequences"),
        ({"inputs": "a", "adapters": "french"}, "adapter 'french' is not registered"),
        ({"inputs": "a" * 100}, "101 tokens, and the limit is 100.*max_input_len"),
        ({"prompt": "a", "max_tokens": 127}, "at most 126.*max_seq_len"),
        ({"prompt": []}, "no tokens"),
        ({"prompt": [320]}, "outside the vocabulary"),
        ({"prompt": [-1]}, "outside the vocabulary"),
        ({"prompt": ["a", "b"]}, "one prompt"),
        ({"prompt": "a", "seed": 2**64}, "seed"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text only"),
        ({"messages": CHAT, "tools": [{"type": "function"}]}, "no place for tools"),
        ({"messages": CHAT, "tool_choice": "required"}, "there are no tools"),
        ({"messages": CHAT, "n": 2}, "does not support n;"),
        ({"inputs": "Hi", "max_tokens": 0}, "1 or more"),
    ],
)
def test_a_bad_request_is_refused_at_once(endpoint, body, message):
    with pytest.raises(RequestError, match=message) as caught:
        endpoint.submit(body if isinstance(body, bytes) else json.dumps(body).encode())
    assert caught.value.code == 424


def test_the_limits_themselves_are_accepted():
    assert parse_request(nested(MAX_NESTING).ljust(MAX_REQUEST_BYTES)).inputs == "Hi"


def test_a_huge_prompt_is_not_tokenized_whole(endpoint):
    assert 100 < len(encode("a" * MAX_REQUEST_BYTES, endpoint.engine, True, None)) < 5000


@pytest.mark.parametrize(("template", "message"), [(None, "no chat template"), ("{{raise_exception('A\nB')}}", "A B")])
def test_a_chat_template_that_is_missing_or_objects(endpoint, monkeypatch, template, message):
    monkeypatch.setattr(endpoint.engine.tokenizer, "chat_template", template)
    with pytest.raises(RequestError, match=message):
        submit(endpoint, messages=CHAT)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner),
    max_leaves=4,
)
FIELDS = st.sampled_from([*Parameters.model_fields, "inputs", "messages", "prompt", "logprobs", "stream", "echo"])


@given(
    base=st.sampled_from([{"inputs": "a"}, {"prompt": "a"}, {"messages": CHAT}]),
    fields=st.dictionaries(FIELDS, VALUES, max_size=2),
)
def test_what_is_accepted_is_answered(endpoint, base, fields):
    fields = {"max_tokens": 2} | fields
    reply = None
    with suppress(RequestError):
        reply = submit(endpoint, parameters=fields, **base | fields)
    assert reply is None or [json.loads(chunk) for chunk in reply]


def test_concurrent_requests_get_their_own_answers(endpoint):
    def answer(seed):
        return ask(endpoint, prompt="ab" * (seed + 1), seed=seed, max_tokens=6, logprobs=0)["choices"]

    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(answer, range(12))) == [answer(seed) for seed in range(12)]


def test_a_full_queue_refuses_and_recovers(endpoint, gate):
    replies = [submit(endpoint, prompt="a", max_tokens=2, ignore_eos=True) for _ in range(4)]
    with pytest.raises(RequestError, match="max_rolling_batch_size") as caught:
        submit(endpoint, prompt="a")
    assert caught.value.code == 503
    gate.set()
    assert [len(list(reply)) for reply in replies] == [1] * 4
    assert ask(endpoint, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_the_event_loop_runs_on_and_a_reader_who_leaves_ends_the_work(endpoint, gate):
    async def leave():
        first_chunk = asyncio.Event()

        async def read(reply):
            async for _ in reply:
                first_chunk.set()

        running, waiting = (submit(endpoint, prompt="a", max_tokens=99, stream=True, ignore_eos=True) for _ in "12")
        readers = [asyncio.create_task(read(reply)) for reply in (waiting, running)]
        await first_chunk.wait()  # and the model is now held at the gate
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
        gate.set()
        return [chunk async for chunk in submit(endpoint, prompt="a", max_tokens=1)]

    assert len(asyncio.run(leave())) == 1
    assert gate.steps <= 1


def test_a_failure_mid_stream_fails_that_request_only(endpoint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(endpoint.engine, "decode", lambda token: 1 / 0)
        chunks = iter(submit(endpoint, inputs="a", stream=True))
        assert "token" in json.loads(next(chunks))
        with pytest.raises(RequestError, match="Generation failed: division by zero"):
            next(chunks)
    assert len(ask(endpoint, inputs="a", stream=True, parameters={"max_new_tokens": 3})) == 3


def test_closing_fails_what_is_left(float_model):
    endpoint = Endpoint(float_model, ServingOptions())
    replies = [submit(endpoint, prompt="a", max_tokens=1000, ignore_eos=True) for _ in range(8)]
    endpoint.close()
    for action in (lambda: list(replies[-1]), lambda: submit(endpoint, prompt="a")):
        with pytest.raises(RequestError, match="unloaded"):
            action()
