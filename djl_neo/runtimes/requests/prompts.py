"""From a request in any schema to a job, within the served model's limits."""

import json
from dataclasses import fields
from typing import Any

from djl_neo.model.mistral_chat import chat_ids, formats_chats_itself
from djl_neo.runtimes.requests.defaults import SamplingFields
from djl_neo.runtimes.requests.job import Job, Sampling
from djl_neo.runtimes.requests.schemas import (
    ChatRequest,
    CompletionRequest,
    InputsRequest,
    Parameters,
    Request,
    bad_input,
)
from djl_neo.runtimes.requests.served import ServedModel

# The stock handlers' defaults. A chat reply may take all the room that is left.
INPUTS_NEW_TOKENS = 30
COMPLETION_NEW_TOKENS = 16


def make_job(request: Request, model: ServedModel) -> Job:
    parameters: Parameters
    if isinstance(request, InputsRequest):
        parameters = request.parameters
        if request.parameters.greedy:
            parameters = parameters.model_copy(update={"temperature": 0.0})
        ids = encode(request.inputs, model, True, parameters.truncate)
        default_length = INPUTS_NEW_TOKENS
        alternatives = 0 if request.stream or request.parameters.details else None
        score_prompt = request.parameters.details and request.parameters.decoder_input_details and not request.stream
    elif isinstance(request, CompletionRequest):
        parameters, prompt = request, request.prompt
        ids = encode(prompt, model, request.add_special_tokens, request.truncate) if isinstance(prompt, str) else prompt
        default_length, alternatives = COMPLETION_NEW_TOKENS, request.logprobs
        score_prompt = request.echo and alternatives is not None
    else:
        parameters = request
        ids = encode_chat(request, model)
        default_length, alternatives = model.max_seq_len, request.top_logprobs if request.logprobs else None
        score_prompt = False

    ids = ids[-parameters.truncate :] if parameters.truncate else ids
    check_prompt(ids, parameters.max_tokens or 1, model)
    return Job(
        prompt_ids=ids,
        max_new_tokens=parameters.max_tokens or min(default_length, model.max_seq_len - len(ids)),
        sampling=make_sampling(parameters, model.defaults),
        stops=parameters.stop,
        stop_ids=frozenset(parameters.stop_token_ids) | (frozenset() if parameters.ignore_eos else model.eos_ids),
        alternatives=alternatives,
        score_prompt=score_prompt,
        adapter=choose_adapter(request, model),
    )


def choose_adapter(request: Request, model: ServedModel) -> str | None:
    """As with vLLM, OpenAI's field `model` can name one too. Any other name there means the base model."""
    if request.adapters and request.adapters not in model.adapters:
        known = f"these are: {', '.join(model.adapters)}" if model.adapters else "none is"
        raise bad_input(f"the adapter {request.adapters!r} is not registered; {known}")
    named = request.adapters or (None if isinstance(request, InputsRequest) else request.model)
    return named if named in model.adapters else None


def make_sampling(parameters: Parameters, defaults: SamplingFields) -> Sampling:
    """The request's values, then the model's, then plain sampling: vLLM's order."""
    names = {field.name for field in fields(Sampling)}
    values: dict[str, Any] = {"temperature": 1.0}
    for source in (defaults, parameters):
        values |= source.model_dump(include=names, exclude_none=True)
    return Sampling(**values)


def encode_chat(request: ChatRequest, model: ServedModel) -> list[int]:
    if formats_chats_itself(model.tokenizer):
        try:
            turns = [message.model_dump() for message in request.messages]
            return chat_ids(model.tokenizer, turns, request.tools or None)
        except Exception as error:  # its checks raise many kinds
            raise bad_input(f"the model's tokenizer refused these messages: {error}") from None
    if not model.tokenizer.chat_template:
        raise bad_input("this model has no chat template; send inputs or prompt instead of messages")
    settings: dict[str, Any] = {
        "tokenize": False,
        "add_generation_prompt": request.add_generation_prompt and not request.continue_final_message,
        "continue_final_message": request.continue_final_message,
        "chat_template": None,  # a client's own template would be code that we run
    }
    tools = request.tools if request.tools and request.tool_choice != "none" else None
    # Templates ask whether a message has the key tool_calls.
    messages = [each.model_dump(exclude=None if each.tool_calls else {"tool_calls"}) for each in request.messages]
    template = model.tokenizer.get_chat_template(tools=tools)
    if tools and "tools" not in template:
        raise bad_input("the model's chat template has no place for tools; describe them in a system message")
    if "tool_calls" not in template:
        messages = list(map(with_calls_as_text, messages))
    settings |= {"tools": tools}
    try:
        text = model.tokenizer.apply_chat_template(messages, **request.chat_template_kwargs | settings)
    except Exception as error:  # a template raises what it likes, for instance about the order of roles
        raise bad_input(f"the model's chat template refused the messages: {error}") from None
    return encode(text, model, add_special_tokens=False, truncate=request.truncate)  # the template has added them


def with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that would pass over them, and leave the model a result without its call."""
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def encode(text: str, model: ServedModel, add_special_tokens: bool, truncate: int | None) -> list[int]:
    """The ids of `text`; or, if it is far too long, enough from its end to truncate it or to refuse it quickly."""
    enough = 2 * min(truncate or model.max_input_len, model.max_input_len) + 64
    characters = 8 * enough
    while True:
        ids = model.tokenizer.encode(text[-characters:], add_special_tokens=add_special_tokens, verbose=False)
        if characters >= len(text) or len(ids) > enough:
            return ids
        characters *= 2


def check_prompt(ids: list[int], new_tokens: int, model: ServedModel) -> None:
    if not ids:
        raise bad_input("the prompt has no tokens")
    if len(ids) > model.max_input_len:
        raise bad_input(
            f"the prompt has at least {len(ids)} tokens, and the limit is {model.max_input_len}; "
            "shorten it, or raise option.max_input_len"
        )
    if len(ids) + new_tokens > model.max_seq_len:
        raise bad_input(
            f"{len(ids)} prompt tokens and {new_tokens} new ones exceed the limit of {model.max_seq_len}; "
            f"ask for at most {model.max_seq_len - len(ids)}, or raise option.max_seq_len"
        )
    unknown = next((token for token in ids if not 0 <= token < model.vocab_size), None)
    if unknown is not None:
        raise bad_input(f"token id {unknown} is outside the vocabulary of {model.vocab_size}")
