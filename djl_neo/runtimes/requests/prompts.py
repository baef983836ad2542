"""Turns a request of any schema into a job, within the served model's limits."""

import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from djl_neo.errors import InputError
from djl_neo.model.image import template_parts
from djl_neo.model.mistral_chat import chat_ids, formats_chats_itself
from djl_neo.runtimes.requests.grammars import check_grammar, reply_schema
from djl_neo.runtimes.requests.images import read_parts, refusing_broken_images
from djl_neo.runtimes.requests.job import Job, Sampling
from djl_neo.runtimes.requests.layouts import reply_layout
from djl_neo.runtimes.requests.schemas import (
    DEFAULT_MODEL,
    ChatRequest,
    CompletionRequest,
    InputsRequest,
    Parameters,
    Request,
    SamplingFields,
    bad_input,
)
from djl_neo.runtimes.requests.served import ServedModel

# The stock handlers' defaults. A chat reply may take all the room that is left.
INPUTS_NEW_TOKENS = 30
COMPLETION_NEW_TOKENS = 16
TEMPLATE_FIELDS = (
    *("add_generation_prompt", "add_special_tokens", "chat_template_kwargs", "continue_final_message"),
    *("documents", "reasoning_effort"),
)


def make_job(request: Request, model: ServedModel) -> Job:
    if request.truncate == -1:
        room = min(model.max_input_len, model.max_seq_len - (request.max_tokens or 1))
        request = request.model_copy(update={"truncate": max(room, 1)})
    images = None
    if isinstance(request, InputsRequest):
        ids = encode(request.inputs, model, request.add_special_tokens, request.truncate)
        default_length = INPUTS_NEW_TOKENS
        alternatives = 0 if request.stream or request.details else None
        score_prompt = request.decoder_input_details
    elif isinstance(request, CompletionRequest):
        prompt = request.prompt
        ids = encode(prompt, model, request.add_special_tokens, request.truncate) if isinstance(prompt, str) else prompt
        default_length = 1 if request.max_tokens == 0 else COMPLETION_NEW_TOKENS  # the reply then leaves that one out
        alternatives = request.logprobs
        score_prompt = request.echo and alternatives is not None
    else:
        if any(message.parts for message in request.messages):
            ids, images = encode_chat_with_images(request, model)
        else:
            ids = encode_chat(request, model)
        default_length, alternatives = model.max_seq_len, request.top_logprobs if request.logprobs else None
        score_prompt = False

    ids = ids[-request.truncate :] if request.truncate else ids
    check_prompt(ids, request.max_tokens or 1, model)
    if schema := reply_schema(request):
        if request.ignore_eos:
            raise bad_input("ignore_eos would go on past the JSON that response_format or tool_choice asks for")
        check_grammar(schema, model.tokenizer)
    layout = reply_layout(request, model, ids) if isinstance(request, ChatRequest) else None
    markers = layout.markers if layout else ()
    return Job(
        prompt_ids=ids,
        max_new_tokens=request.max_tokens or min(default_length, model.max_seq_len - len(ids)),
        sampling=make_sampling(request, model.defaults),
        stops=request.stop,
        stop_ids=frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else model.eos_ids),
        alternatives=alternatives,
        score_prompt=score_prompt,
        adapter=choose_adapter(request, model),
        shown={
            token: text
            for token, text in model.special_tokens.items()
            if text in markers or not request.skip_special_tokens
        },
        keeps_stop=request.include_stop_str_in_output,
        schema=schema,
        schema_after=layout.answer_after if layout else None,
        images=images,
    )


def choose_adapter(request: Request, model: ServedModel) -> str | None:
    """As with vLLM, `model` can name one too. Only where there are none to be meant does any name mean the base."""
    known = f"these are: {', '.join(model.adapters)}" if model.adapters else "none is"
    if request.adapters and request.adapters not in model.adapters:
        raise bad_input(f"the adapter {request.adapters!r} is not registered; {known}")
    if request.model in model.adapters:
        if request.adapters not in ("", request.model):
            raise bad_input(f"model names the adapter {request.model!r}, and adapters {request.adapters!r}; send one")
        return request.model
    if model.takes_adapters and not request.adapters and request.model.lower() not in model.base_names:
        raise bad_input(
            f"model {request.model!r} is neither the base model, which is {DEFAULT_MODEL!r}, nor an adapter that is "
            f"registered; {known}"
        )
    return request.adapters or None


def make_sampling(parameters: Parameters, defaults: SamplingFields) -> Sampling:
    """The request's values, then the model's, then plain sampling: vLLM's order."""
    names = {field.name for field in fields(Sampling)}
    values: dict[str, Any] = {"temperature": 1.0}
    for source in (defaults, parameters):
        values |= source.model_dump(include=names, exclude_none=True)
    if parameters.greedy:
        values["temperature"] = 0.0
    return Sampling(**values)


def encode_chat(request: ChatRequest, model: ServedModel) -> list[int]:
    tools = request.tools if request.tools and request.tool_choice != "none" else None
    if formats_chats_itself(model.tokenizer):
        for name in TEMPLATE_FIELDS:
            if getattr(request, name) != ChatRequest.model_fields[name].default:
                raise bad_input(f"the model's tokenizer formats chats without a template, and cannot obey {name}")
        try:
            turns = [message.model_dump() for message in request.messages]
            return chat_ids(model.tokenizer, turns, tools)
        except Exception as error:  # its checks raise many kinds
            raise bad_input(f"the model's tokenizer refused these messages: {error}") from None
    if not model.tokenizer.chat_template:
        raise bad_input("this model has no chat template; send inputs or prompt instead of messages")
    return encode(write_chat(request, model), model, request.add_special_tokens, request.truncate)


def encode_chat_with_images(request: ChatRequest, model: ServedModel) -> tuple[list[int], Any]:
    """The prompt's ids, and its job's `images`."""
    try:
        processor = model.processor
    except InputError as error:
        raise bad_input(f"this endpoint reads text only. {error}") from None
    if processor is None:
        raise bad_input("this model reads text only here; leave the images out")
    messages = read_parts(request)
    text = write_chat(request, model, list(map(template_parts, messages)))
    check_prompt(encode(text, model, False, None), 1, model)  # before the processor takes a text of any length
    with refusing_broken_images():
        sample = processor.sample(text, [part for parts in messages for part in parts if not isinstance(part, str)])
    return sample.ids.tolist(), sample.images.process


def write_chat(request: ChatRequest, model: ServedModel, contents: Sequence[Any] = ()) -> str:
    """With images, `contents` has each message's parts, and the template is the processor's or the user's own."""
    tools = request.tools if request.tools and request.tool_choice != "none" else None
    settings: dict[str, Any] = {
        "tokenize": False,
        "add_generation_prompt": request.add_generation_prompt and not request.continue_final_message,
        "continue_final_message": request.continue_final_message,
        "chat_template": None,  # a client's own template would be code that we run
        "tools": tools,
    }
    for name, value in settings.items():
        if request.chat_template_kwargs.get(name) not in (None, value):
            raise bad_input(f"chat_template_kwargs cannot set {name}; leave it out there")
    # Templates ask whether a message has the key tool_calls.
    messages = [each.model_dump(exclude=None if each.tool_calls else {"tool_calls"}) for each in request.messages]
    if contents and not model.chat.template:
        settings["chat_template"] = model.processor.chat_template
    template = settings["chat_template"] or model.tokenizer.get_chat_template(tools=tools)
    if tools and "tools" not in template and not request.forces_call:
        raise bad_input("the model's chat template has no place for tools; describe them in a system message")
    if request.documents and "documents" not in template:
        raise bad_input("the model's chat template has no place for documents; put them in a message")
    if request.reasoning_effort and "reasoning_effort" not in template and "enable_thinking" not in template:
        raise bad_input("the model's chat template has no place for reasoning_effort; leave it out")
    if "tool_calls" not in template:
        messages = list(map(with_calls_as_text, messages))
    for message, parts in zip(messages, contents, strict=False):
        has_image = any(part["type"] == "image" for part in parts)
        message["content"] = parts if has_image else template_parts([message["content"]])
    try:
        return model.tokenizer.apply_chat_template(messages, **request.template_arguments | settings)
    except Exception as error:  # a template raises what it likes, for instance about the order of roles
        raise bad_input(f"the model's chat template refused the messages: {error}") from None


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
