"""Conversations, read from the OpenAI, ShareGPT, Anthropic and Gemini shapes."""

import ast
import json
from dataclasses import dataclass
from typing import Any

from djl_neo.calibration.limits import DataError
from djl_neo.calibration.omissions import omit

Message = dict[str, Any]

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
# Servers and templates differ in which of these they use.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id")
_READ = {*_ROLE_KEYS, *_CONTENT_KEYS, *REASONING_KEYS, *_PASSED_ON, "tool_calls", "function_call"}
_ROLES = {
    "developer": "system",
    "human": "user",
    "prompter": "user",
    "ai": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "function_call": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
}
_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser needs hundreds of bytes for each


@dataclass(frozen=True, repr=False)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # a request's, such as enable_thinking

    def __len__(self) -> int:
        """Its characters, before any template."""
        tools = len(str(self.tools)) if self.tools else 0
        return tools + sum(
            len(str(value)) for message in self.messages for key, value in message.items() if key != "reasoning"
        )

    def __bool__(self) -> bool:
        return any(message["content"] or "tool_calls" in message for message in self.messages)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return {"from", "value"} <= keys or (
        "role" in keys and not keys.isdisjoint(("content", "parts", "tool_calls", "function_call"))
    )


def read_messages(turns: list[Any]) -> list[Message]:
    """Messages with a `role` and a string as `content`. Bare strings alternate between user and assistant."""
    messages = []
    for number, given in enumerate(turns):
        turn = parsed(given) if is_message(parsed(given)) else given
        if isinstance(turn, str):
            messages.append({"role": ("user", "assistant")[number % 2], "content": turn.strip()})
        elif turn is not None:
            messages.append(_read_message(turn, number + 1))
    return messages


def parse_cell(cell: str) -> Any:
    """The list or object that a table holds as text, in JSON or as pandas prints it; None if it is neither."""
    if not cell.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell.strip()) if len(cell) <= _MAX_LITERAL_CHARACTERS else None
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None


def parsed(value: Any) -> Any:
    """The list or object that a string spells, and anything else as it is."""
    found = parse_cell(value) if isinstance(value, str) else None
    return value if found is None else found


def text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of parts. Images and audio have none."""
    if isinstance(content, str):
        return content.strip()
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        if "type" in content or "text" in content:
            if not (inner := content.get("text") or content.get("content")) and content.get("type") not in (
                None,
                "text",
            ):
                omit("parts of the type", content["type"])
            return text_of(inner)
        return json.dumps(content, ensure_ascii=False, default=str)  # a tool's result
    return "" if content is None else str(content)


def _read_message(turn: Any, number: int) -> Message:
    fields = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    role = next((fields[key] for key in _ROLE_KEYS if fields.get(key)), None)
    if not isinstance(role, str) or fields.keys().isdisjoint(
        (*_CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call")
    ):
        raise DataError(f"message {number} needs `role` and `content`, or `from` and `value`")
    role = role.strip().lower()
    content = next((fields[key] for key in _CONTENT_KEYS if fields.get(key) is not None), None)
    parts = content if isinstance(content, list) else []
    thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") == "thinking"]
    uses = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_use"]
    spoken = [part for part in parts if part not in thoughts and part not in uses] if parts else content
    message: Message = {"role": _ROLES.get(role, role), "content": _verbatim(spoken)}
    message.update({key: fields[key] for key in _PASSED_ON if fields.get(key)})
    given = next(
        (fields[key] for key in REASONING_KEYS if fields.get(key)), [part.get("thinking") for part in thoughts]
    )
    if reasoning := _verbatim(given):  # vLLM gives a template both of its names
        message |= dict.fromkeys(REASONING_KEYS if fields.get("thinking") else REASONING_KEYS[:2], reasoning)
    calls = parsed(fields.get("tool_calls"))
    calls = [_read_call(parsed(call)) for call in calls] if isinstance(calls, list) else []
    if fields.get("function_call"):
        calls.append(_read_call({"type": "function", "function": parsed(fields["function_call"])}))
    for use in uses:
        function = {"name": use.get("name"), "arguments": use.get("input")}
        calls.append({"id": use.get("id"), "type": "function", "function": function})
    for key in fields.keys() - _READ:
        if fields[key]:
            omit("the message field", key)
    return message | ({"tool_calls": calls} if calls else {})


def _verbatim(content: Any) -> str:
    """With the spaces at its ends, which a server keeps too."""
    match content:
        case str(text) | {"text": str(text)} if text.strip():
            return text
        case list(parts):
            return "\n".join(filter(None, map(_verbatim, parts)))
    return text_of(content)


def _read_call(call: Any) -> Any:
    """The OpenAI API sends arguments as a string of JSON; templates expect the object."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return {**call, "function": {**function, "arguments": parsed(arguments)}}
    return call
