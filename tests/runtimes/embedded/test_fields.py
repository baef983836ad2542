"""A request's field is obeyed or refused by name, wherever it stands."""

import json
from contextlib import closing

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from djl_neo.runtimes.embedded.endpoint import Endpoint, RequestError
from djl_neo.runtimes.requests.wire import Envelope
from djl_neo.runtimes.serving import ServingOptions
from tests.tiny_models import save_adapter

CHAT = [{"role": "user", "content": "Hi"}]
BODIES = [{"inputs": "Hi"}, {"prompt": "Hi"}, {"messages": CHAT}]
OPENAI = {
    *completion_create_params.CompletionCreateParamsStreaming.__annotations__,
    *chat_create_params.CompletionCreateParamsStreaming.__annotations__,
}
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# From LMI's guide to its schema, and TGI's GenerateParameters.
LMI_AND_TGI = """adapter_id adapters bad_sequences best_of decoder_input_details details do_sample early_stopping
    grammar
    ignore_eos_token include_stop_str_in_output length_penalty max_new_tokens min_length min_p num_beams prompt_logprobs
    repetition_penalty return_full_text skip_special_tokens spaces_between_special_tokens stop_sequences stop_token_ids
    top_k top_n_tokens truncate typical_p watermark"""


@pytest.fixture(scope="module")
def engine(float_model, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapters") / "legal"
    save_adapter(adapter, float_model)
    with closing(Endpoint(float_model, ServingOptions(max_seq_len=64, model_id="Org/Tiny"))) as endpoint:
        endpoint.register("legal", adapter)
        endpoint.register("medical", adapter)
        yield endpoint.engine


def job(engine, body, header=""):
    return Envelope(json.dumps(body).encode(), header).accept(engine).job


def placed(body, fields):
    return [body | fields, body | {"parameters": fields}]


@pytest.mark.parametrize("body", BODIES)
def test_no_field_of_the_schemas_goes_unread(engine, body):
    """No field takes this value, so whichever is read at all is refused."""
    for name in sorted((OPENAI - LABELS | set(LMI_AND_TGI.split())) - {"prompt", "messages"}):
        for request in placed(body, {name: [[7.5], [7.5]]}):
            with pytest.raises(RequestError, match=name):
                job(engine, request)


@pytest.mark.parametrize("body", BODIES)
def test_what_asks_for_nothing_passes(engine, body):
    defaults = {
        "n": 1,
        "echo": False,
        "details": False,
        "logit_bias": {},
        "stop": "",
        "stop_sequences": [],
        "tools": [],
    }
    defaults |= {"parallel_tool_calls": True, "length_penalty": 1.0, "user": "me", "nobodys_field": 3}
    for fields in (dict.fromkeys(OPENAI - {"prompt", "messages"} | set(LMI_AND_TGI.split())), defaults):
        assert [job(engine, request) for request in placed(body, fields)] == [job(engine, body)] * 2


@pytest.mark.parametrize("body", BODIES)
def test_a_shared_field_is_obeyed_in_either_place(engine, body):
    for name in ("adapters", "adapter_id", "model"):
        for request in placed(body, {name: "legal", "max_new_tokens": 3, "do_sample": False}):
            made = job(engine, request)
            assert (made.adapter, made.max_new_tokens, made.sampling.temperature) == ("legal", 3, 0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"allowed_token_ids": [5, 6]}, "allowed_token_ids"),
        ({"echo": True}, "echo .* request with prompt"),
        ({"include_usage": True}, "include_usage .* stream_options"),
        ({"stream_options": {"max_tokens": 2}}, "max_tokens"),
        ({"messages": [CHAT[0] | {"function_call": {"name": "f"}}]}, "function_call"),
        ({"inputs": "Hi"}, "messages"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_tokens and max_new_tokens"),
        ({"seed": 2, "parameters": {"seed": 3}}, "seed"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"chat_template_kwargs": {"chat_template": "mine"}}, "chat_template"),
        ({"model": "legall"}, "'legall' .* legal, medical"),
        ({"model": "legal", "adapters": "medical"}, "send one"),
    ],
)
def test_what_would_be_lost_is_refused(engine, fields, named):
    with pytest.raises(RequestError, match=named):
        job(engine, {"messages": CHAT} | fields)


def test_a_header_does_not_overrule_the_bodys_adapter(engine):
    assert job(engine, BODIES[2] | {"model": "anything"}, header="legal").adapter == "legal"
    with pytest.raises(RequestError, match="header"):
        job(engine, BODIES[0] | {"adapters": "medical"}, header="legal")


def test_the_base_model_keeps_its_names(engine, monkeypatch):
    assert {job(engine, BODIES[2] | {"model": name}).adapter for name in ("lmi", "tgi", "Org/Tiny", "tiny")} == {None}
    monkeypatch.setattr(engine, "adapters", {})
    with pytest.raises(RequestError, match="none is"):  # it was unregistered
        job(engine, BODIES[2] | {"model": "legal"})
    monkeypatch.setattr(engine, "takes_adapters", False)
    assert job(engine, BODIES[2] | {"model": "gpt-4o"}).adapter is None
