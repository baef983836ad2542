"""Converts messages, content parts and tools to OpenAI's layout, which chat templates take.

It reads that layout and ShareGPT's, Anthropic's, Bedrock's, Gemini's and LangChain's.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from djl_neo.calibration import columns, images
from djl_neo.calibration.input_limits import DataError, is_too_deep
from djl_neo.calibration.omissions import omit
from djl_neo.model.image import Image

Message = dict[str, Any]  # one with images also has `parts`: its texts and images, in order

_ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
# Servers and templates differ in which of these they use.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id")
_PAYLOAD_KEYS = (*CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call")
_CALL_ROLES = ("function_call", "tool_call")  # roles whose content is a call in JSON
_RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output")  # OpenAI's Responses API gives these no role
_ROLES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("ai", "bot", "chatgpt", "gpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}

Part = tuple[Literal["text", "image", "reasoning", "call", "result"], Any]

_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser needs hundreds of bytes for each
_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_MEDIA = re.compile("image(url)?|audio|video|document|file(data)?|inlinedata")


@dataclass(frozen=True, repr=False)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # a request's, such as enable_thinking

    def __len__(self) -> int:
        """The number of its characters, before any template."""
        tools = len(str(self.tools)) if self.tools else 0
        values = (value for each in self.messages for key, value in each.items() if key not in ("reasoning", "parts"))
        return tools + sum(len(str(value)) for value in values)

    @property
    def is_answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    @property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.get("parts", ()) if isinstance(part, Image)]

    def __bool__(self) -> bool:
        return any(each["content"] or each.keys() & ("tool_calls", "reasoning", "parts") for each in self.messages)


def with_data_addresses(message: Message) -> Message:
    """With its images in OpenAI's form."""

    def written(part: str | Image) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": part.data_address()}}

    plain = {key: value for key, value in message.items() if key != "parts"}
    return plain | {"content": list(map(written, message["parts"]))} if "parts" in message else plain


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    if "role" in keys and not keys.isdisjoint(("content", "parts", "tool_calls", "function_call")):
        return True
    return {"from", "value"} <= keys or keys == {"parts"} or _is_item(value)


def _is_item(value: dict[Any, Any]) -> bool:
    return value.get("type") in _RESPONSES_ITEMS and not value.keys().isdisjoint(("call_id", "summary", "arguments"))


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(map(is_message, cell))


def read_messages(turns: list[Any]) -> list[Message]:
    """Messages with a `role` and a string as `content`. Bare strings alternate between user and assistant."""
    messages: list[Message] = []
    for number, given in enumerate(turns):
        turn = parsed(given)
        if isinstance(given, str) and not is_message(turn):
            messages.append({"role": ("user", "assistant")[number % 2], "content": given.strip()})
        elif isinstance(turn, list) and len(turn) == 2:  # a question and its answer
            messages += read_messages(turn)
        elif turn is not None:
            for message in _read_turn(turn, number + 1):
                if messages and _continues(messages[-1], message, _is_item(turn)):
                    calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
                    messages[-1] |= {key: value for key, value in message.items() if value}
                    messages[-1] |= {"tool_calls": calls} if calls else {}
                else:
                    messages.append(message)
    return messages


def _continues(before: Message, message: Message, is_item: bool) -> bool:
    """Whether to merge two messages. The Responses API splits one turn's reasoning, text and calls into items."""
    only_thought = "reasoning" in before and not before["content"] and "tool_calls" not in before
    same_speaker = before["role"] == message["role"] == "assistant"
    return same_speaker and "reasoning" not in message and (only_thought or (is_item and not message["content"]))


def read_replies(answer: Any) -> list[list[Any]]:
    """The turns of each reply in a message, a list of messages or an API's response; none in anything else."""
    match answer:
        case _ if is_message(answer):
            return [[answer]]
        case list() if is_chat(answer):
            return [answer]
        case {"choices": list(choices)} | {"candidates": list(choices)}:
            found = [first_of(each, "message", "content") for each in choices if isinstance(each, dict)]
            return [[{"role": "assistant", "content": None} | each] for each in found if isinstance(each, dict)]
        case {"output": inner} | {"message": inner} | {"body": inner} if isinstance(inner, dict | list):
            return read_replies(inner)
    return []


def _read_turn(turn: Any, number: int) -> Iterator[Message]:
    fields = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    role = first_of(fields, *_ROLE_KEYS)
    if isinstance(role, str) and not fields.keys().isdisjoint(_PAYLOAD_KEYS):
        yield from _read_message(role.strip().lower(), fields)
    elif role is None and fields.get("type") in ("system", "human", "ai", "tool") and "content" in fields:  # LangChain
        yield from _read_message(fields["type"], fields)
    elif role is None and "parts" in fields:  # Gemini's default
        yield from _read_message("user", fields)
    elif role is None and (_is_item(fields) or str(fields.get("type")).endswith("_call")):
        yield from filter(_has_content, _read_message("assistant", {"content": [turn]}))
    elif (asked := first_of(fields, *columns.SPEAKER, *columns.PROMPT)) and role is None:
        yield from _read_message("user", {"content": asked})
        if answer := first_of(fields, *columns.ANSWER, "bot", "gpt"):
            yield from _read_message("assistant", {"content": answer})
    else:
        raise DataError(f"message {number} needs `role` and `content`, or `from` and `value`")


def _has_content(message: Message) -> bool:
    return bool(Conversation([message]))


def _read_message(role: str, fields: dict[str, Any]) -> Iterator[Message]:
    """Yields a message for each tool result inside this one, and then the message itself."""
    content = first_of(fields, *CONTENT_KEYS)
    calls = read_calls(content) if role in _CALL_ROLES else []
    role = _ROLES.get(role, role)
    parts: dict[str, list[Any]] = {"text": [], "image": [], "reasoning": [], "call": calls, "result": []}
    found = [] if calls else list(read_parts(content, data=role == "tool"))
    for kind, value in found:
        parts[kind].append(value)
    message: Message = {"role": role, "content": "\n".join(parts["text"])}
    if parts["image"]:
        message["parts"] = [value for kind, value in found if kind in ("text", "image")]
    message.update({key: fields[key] for key in _PASSED_ON if fields.get(key)})
    given = next((fields[key] for key in REASONING_KEYS if fields.get(key)), None)
    thoughts = [text for _, text in read_parts(given, data=True) if isinstance(text, str)]
    if reasoning := "\n".join(thoughts or parts["reasoning"]):
        # vLLM gives a template both of its names.
        message |= dict.fromkeys(REASONING_KEYS if fields.get("thinking") else REASONING_KEYS[:2], reasoning)
    listed = parsed(fields.get("tool_calls"))
    named = [_read_call(parsed(call)) for call in listed] if isinstance(listed, list) else []
    if fields.get("function_call"):
        named.append(_read_call({"type": "function", "function": parsed(fields["function_call"])}))
    if named or calls:
        message["tool_calls"] = named + calls
    yield from parts["result"]
    if not parts["result"] or _has_content(message):
        yield message


def _read_call(call: Any) -> Any:
    """The OpenAI API sends arguments as a string of JSON; templates expect the object."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return {**call, "function": {**function, "arguments": parsed(arguments)}}
    return call


def parse_cell(cell: str) -> Any:
    """The list or object that a table holds as text, in JSON or as pandas prints it; None if it is neither."""
    if not cell.lstrip().startswith(("[", "{")):
        return None
    try:
        value = json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        if len(cell) > _MAX_LITERAL_CHARACTERS:
            return None
        try:
            value = json.loads(json.dumps(ast.literal_eval(cell.strip())))  # a literal may hold what JSON cannot
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            return None
    return None if is_too_deep(value) else value


def parsed(value: Any) -> Any:
    """The list or object that a string encodes; any other value unchanged."""
    found = parse_cell(value) if isinstance(value, str) else None
    return value if found is None else found


def _normalize_keys(value: dict[Any, Any]) -> dict[str, Any]:
    """One spelling for `toolUse` and `tool_use`, without the nulls that a table adds for other rows' keys."""
    return {str(key).lower().replace("_", ""): item for key, item in value.items() if item is not None}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def text_of(content: Any) -> str:
    """The text of a cell or of a tool's result, which may be a list of parts, or data."""
    parts = list(read_parts(content, data=True))
    if any(kind == "image" for kind, _ in parts):
        omit("images outside a message")
    return "\n".join(text.strip() for kind, text in parts if kind == "text")


def read_parts(content: Any, data: bool = False) -> Iterator[Part]:
    """Yields each part's kind and value. With `data`, as in a tool's result, an unknown part becomes JSON text."""
    if isinstance(content, list):
        for part in content:
            yield from _read_part(part, data) if isinstance(part, dict) else read_parts(part, data)
    elif isinstance(content, dict):
        yield from _read_part(content, data=True)
    elif content is not None and (text := str(content)).strip():
        yield "text", text  # with the spaces at its ends, which a server keeps too


def _read_part(part: dict[Any, Any], data: bool) -> Iterator[Part]:
    fields = _normalize_keys(part)
    match fields:
        case _ if images.is_reading_images() and images.is_image_part(fields):
            yield from (("image", image) for image in images.read_part(fields))
        case {"type": "thinking" | "reasoning"} | {"thought": True}:
            thought = first_of(fields, "thinking", "reasoning", "text", "value", "content", "summary")
            yield from (("reasoning", text) for kind, text in read_parts(thought) if kind == "text")
        case {"reasoningcontent": {"reasoningText": {"text": str(thought)}}}:
            yield "reasoning", thought
        case {"type": "tool_use" | "tool_call" | "function_call"} if calls := read_calls(fields.get("value", part)):
            yield from (("call", call) for call in calls)
        case {"tooluse": dict(call)} | {"functioncall": dict(call)}:
            yield from (("call", each) for each in read_calls(call))
        case {"type": "tool_result" | "function_call_output"}:
            yield "result", _read_result(fields)
        case {"toolresult": dict(result)} | {"functionresponse": dict(result)}:
            yield "result", _read_result(_normalize_keys(result))
        case {"text": {"value": str(inner)}} | {"parts": list(inner)}:
            yield from read_parts(inner)
        case {"json": value} if len(fields) == 1:
            yield "text", as_json(value)
        case {"type": _} | {"text": _}:
            is_text = fields.get("type") in _TEXT_TYPES
            if text := first_of(fields, "text", "content", *(("value", "refusal") if is_text else ())):
                yield from read_parts(text, data)
            elif not is_text and data and not _MEDIA.search(str(fields["type"])):
                yield "text", as_json(part)
            elif not is_text:
                omit("parts of the type", fields["type"])
        case _ if _is_untyped_part(fields, data):
            omit("parts of the type", next(key for key, value in part.items() if value is not None))
        case _:
            yield "text", as_json(part)


def _is_untyped_part(fields: dict[str, Any], data: bool) -> bool:
    """Bedrock and Gemini give a part no `type`, but one key that names it."""
    return any(_MEDIA.fullmatch(key) for key in fields if len(fields) == 1 or not data) or (
        not data and len(fields) == 1 and isinstance(next(iter(fields.values())), dict)
    )


def first_of(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def read_calls(value: Any) -> list[dict[str, Any]]:
    """The tool calls in an object, a list of objects or their JSON; none if it holds anything else."""
    value, calls = parsed(value), []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or "name" not in (fields := _normalize_keys(each)):
            return []
        arguments = parsed(first_of(fields, "arguments", "input", "args", "parameters") or {})
        function = {"name": fields["name"], "arguments": arguments}
        calls.append({"id": first_of(fields, "callid", "tooluseid", "id"), "type": "function", "function": function})
    return calls


def _read_result(fields: dict[str, Any]) -> dict[str, Any]:
    result = first_of(fields, "content", "output", "response", "value")
    content = result if isinstance(result, str) else as_json(result) if isinstance(result, dict) else text_of(result)
    labels = {"name": fields.get("name"), "tool_call_id": first_of(fields, "callid", "tooluseid", "id")}
    return {"role": "tool", "content": content} | {key: value for key, value in labels.items() if value}


def read_tools(tools: Any) -> Iterator[Any]:
    match _normalize_keys(tools) if isinstance(tools, dict) else tools:
        case list(inner) | {"tools": list(inner)} | {"functiondeclarations": list(inner)} | {"toolspec": dict(inner)}:
            for tool in inner if isinstance(inner, list) else [inner]:
                yield from read_tools(parsed(tool))
        case {"name": name} as fields if "function" not in fields:
            schema = first_of(fields, "parameters", "inputschema", "parametersjsonschema")
            schema = schema.get("json", schema) if isinstance(schema, dict) else schema
            function = {"name": name, "description": fields.get("description"), "parameters": schema}
            yield {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
        case dict():
            yield tools
