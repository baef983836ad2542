"""Conversations in OpenAI's layout, read from that and from ShareGPT's, Anthropic's, Bedrock's and Gemini's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from djl_neo.calibration import columns
from djl_neo.calibration.input_limits import DataError
from djl_neo.calibration.parts import first_of, parsed, read_calls, read_parts

Message = dict[str, Any]

_ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
# Servers and templates differ in which of these they use.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id")
_SAID = (*CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call")
_CALLERS = ("function_call", "tool_call")  # roles whose content is a call in JSON
_ITEMS = ("reasoning", "function_call", "function_call_output")  # OpenAI's Responses API gives these no role
_ROLES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("ai", "bot", "chatgpt", "gpt", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}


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
        return any(message["content"] or "tool_calls" in message or "reasoning" in message for message in self.messages)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    if "role" in keys and not keys.isdisjoint(("content", "parts", "tool_calls", "function_call")):
        return True
    return {"from", "value"} <= keys or keys == {"parts"} or _is_item(value)


def _is_item(value: dict[Any, Any]) -> bool:
    return value.get("type") in _ITEMS and not value.keys().isdisjoint(("call_id", "summary", "arguments"))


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
    """The Responses API lists the reasoning, the text and each call of one turn as items of their own."""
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
    if isinstance(role, str) and not fields.keys().isdisjoint(_SAID):
        yield from _read_message(role.strip().lower(), fields)
    elif role is None and fields.get("type") in ("system", "human", "ai", "tool") and "content" in fields:  # LangChain
        yield from _read_message(fields["type"], fields)
    elif role is None and "parts" in fields:  # Gemini's default
        yield from _read_message("user", fields)
    elif role is None and (_is_item(fields) or str(fields.get("type")).endswith("_call")):
        yield from filter(_says_something, _read_message("assistant", {"content": [turn]}))
    elif (asked := first_of(fields, *columns.SPEAKER, *columns.PROMPT)) and role is None:
        yield from _read_message("user", {"content": asked})
        if answer := first_of(fields, *columns.ANSWER, "bot", "gpt"):
            yield from _read_message("assistant", {"content": answer})
    else:
        raise DataError(f"message {number} needs `role` and `content`, or `from` and `value`")


def _says_something(message: Message) -> bool:
    return bool(Conversation([message]))


def _read_message(role: str, fields: dict[str, Any]) -> Iterator[Message]:
    """The results of tools that it carries, each as a message, and then the message itself."""
    content = first_of(fields, *CONTENT_KEYS)
    calls = read_calls(content) if role in _CALLERS else []
    role = _ROLES.get(role, role)
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": calls, "result": []}
    for kind, value in () if calls else read_parts(content, data=role == "tool"):
        parts[kind].append(value)
    message: Message = {"role": role, "content": "\n".join(parts["text"])}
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
    if not parts["result"] or _says_something(message):
        yield message


def _read_call(call: Any) -> Any:
    """The OpenAI API sends arguments as a string of JSON; templates expect the object."""
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            return {**call, "function": {**function, "arguments": parsed(arguments)}}
    return call
