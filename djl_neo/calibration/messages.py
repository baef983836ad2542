"""Conversations, read from the OpenAI, ShareGPT, Anthropic and Gemini shapes."""

import ast
import json
from dataclasses import dataclass
from typing import Any

from djl_neo.calibration.limits import DataError

Message = dict[str, Any]

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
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

    def __len__(self) -> int:
        """Its characters, before any template."""
        tools = len(str(self.tools)) if self.tools else 0
        return tools + sum(len(str(value)) for message in self.messages for value in message.values())

    def __bool__(self) -> bool:
        return any(message["content"] or "tool_calls" in message for message in self.messages)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return {"from", "value"} <= keys or ("role" in keys and not keys.isdisjoint(("content", "parts", "tool_calls")))


def read_messages(turns: list[Any]) -> list[Message]:
    """Messages with a `role` and a string as `content`. Bare strings alternate between user and assistant."""
    messages = []
    for number, turn in enumerate(turns):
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


def text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of parts. Images and audio have none."""
    if isinstance(content, str):
        return content.strip()
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        if "type" in content or "text" in content:
            return text_of(content.get("text") or content.get("content"))
        return json.dumps(content, ensure_ascii=False, default=str)  # a tool's result
    return "" if content is None else str(content)


def _read_message(turn: Any, number: int) -> Message:
    fields = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    role = next((fields[key] for key in _ROLE_KEYS if fields.get(key)), None)
    if not isinstance(role, str) or fields.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls")):
        raise DataError(f"message {number} needs `role` and `content`, or `from` and `value`")
    role = role.strip().lower()
    content = next((fields[key] for key in _CONTENT_KEYS if fields.get(key) is not None), None)
    message: Message = {"role": _ROLES.get(role, role), "content": text_of(content)}
    message.update({key: fields[key] for key in ("name", "tool_call_id") if fields.get(key)})
    if isinstance(calls := fields.get("tool_calls"), list) and calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    return message


def _read_call(call: Any) -> Any:
    """The OpenAI API sends arguments as a string of JSON; templates expect the object."""
    function = call.get("function") if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
        parsed = parse_cell(arguments)
        return {**call, "function": {**function, "arguments": arguments if parsed is None else parsed}}
    return call
