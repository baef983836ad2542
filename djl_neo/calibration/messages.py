"""Conversations: read from the OpenAI, ShareGPT and Anthropic shapes, and written as the model expects them."""

import ast
import json
from dataclasses import dataclass
from datetime import datetime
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
# Some templates print today's date, which would change the tokens, and so the checkpoint, from day to day.
_DATE = datetime(2025, 1, 15)
_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser needs hundreds of bytes for each


@dataclass(frozen=True, repr=False)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None

    def __len__(self) -> int:
        """Its characters, before any template."""
        calls = sum(len(str(message["tool_calls"])) for message in self.messages if "tool_calls" in message)
        tools = len(str(self.tools)) if self.tools else 0
        return sum(len(message["content"]) for message in self.messages) + calls + tools


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.lower() for key in value}
    return not keys.isdisjoint(_ROLE_KEYS[:2]) and not keys.isdisjoint(("content", "value", "parts", "tool_calls"))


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


class ChatWriter:
    """Writes conversations through the model's template, and counts those that it could not take."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.has_template = bool(getattr(tokenizer, "chat_template", None))
        self.written_plainly = 0

    def write(self, conversation: Conversation) -> str:
        if self.has_template:
            for messages in (conversation.messages, _alternating(conversation.messages)):
                if text := self._apply_template(messages, conversation.tools):
                    return text
        self.written_plainly += 1
        return "\n\n".join(f"{message['role'].title()}: {_spoken(message)}" for message in conversation.messages)

    def _apply_template(self, messages: list[Message], tools: list[Any] | None) -> str | None:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                strftime_now=_DATE.strftime,
            )
        except ImportError:
            raise
        except Exception:  # A template is a program: it may raise anything, and may quote the text when it does.
            return None


def _alternating(messages: list[Message]) -> list[Message]:
    """The form that the strictest templates take: user and assistant in turn, the user speaking for all others."""
    turns: list[Message] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n\n" + _spoken(message)
        else:
            turns.append({"role": role, "content": _spoken(message)})
    return turns


def _spoken(message: Message) -> str:
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))
