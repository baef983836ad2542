"""Writes conversations as the model expects to see them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, SupportsIndex

from djl_neo.calibration.messages import Conversation, Message
from djl_neo.model.mistral_chat import chat_ids, formats_chats_itself

# Some templates print today's date, which would change the tokens, and so the checkpoint, from day to day.
# Newer transformers passes only plain data to a template, so a macro takes the place of its `strftime_now`.
_DATE = {f"%{code}": datetime(2025, 1, 15).strftime(f"%{code}") for code in "aAbBdFHIjmMpSyY"} | {"%-d": "15"}
_FIXED_CLOCK = (
    "{% macro strftime_now(form) %}{% set date = namespace(text=form) %}"
    "{% for code, value in fixed_date.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}{{ '' }}"
)


class Chat(str):
    """A written conversation, which knows where the assistant speaks. So does a slice of it."""

    answers: Sequence[tuple[int, int]] = ()
    ids: Sequence[int] | None = None  # where the tokenizer makes them without a text, and cannot read its own marks

    def __getitem__(self, key: SupportsIndex | slice) -> "Chat":
        part = Chat(super().__getitem__(key))
        if isinstance(key, slice):
            start, stop, _ = key.indices(len(self))
            part.answers = [
                (first - start, last - start) for first, last in self.answers if first < stop and last > start
            ]
            if self.ids is not None:
                part.ids = self.ids[len(self.ids) * start // len(self) : len(self.ids) * stop // len(self)]
        return part


class ChatWriter:
    """Writes conversations through the model's template, and counts those that it could not take whole."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.has_template = formats_chats_itself(tokenizer) or bool(getattr(tokenizer, "chat_template", None))
        self.written_plainly = 0
        self.left_out = Counter[str]()

    def write(self, conversation: Conversation) -> Chat:
        chat = self._write(conversation)
        chat.answers = list(_answers(chat, conversation.messages))
        parts = {
            "reasoning": [message.get("reasoning", "") for message in conversation.messages],
            "tool calls": [name for message in conversation.messages for name in _names(message.get("tool_calls"))],
            "tools": _names(conversation.tools),
        }
        self.left_out.update(what for what, texts in parts.items() if any(text.strip() not in chat for text in texts))
        return chat

    def _write(self, conversation: Conversation) -> Chat:
        for messages in (conversation.messages, _alternating(conversation.messages)) if self.has_template else ():
            try:
                if chat := self._apply_template(replace(conversation, messages=messages)):
                    return chat
            except ImportError:
                raise
            except Exception:  # A template is a program: it may raise anything, and may quote the text when it does.
                continue
        self.written_plainly += 1
        return Chat("\n\n".join(f"{message['role'].title()}: {_spoken(message)}" for message in conversation.messages))

    def _apply_template(self, conversation: Conversation) -> Chat:
        tokenizer, messages, tools = self._tokenizer, conversation.messages, conversation.tools
        if formats_chats_itself(tokenizer):
            ids = chat_ids(tokenizer, messages, tools)
            chat = Chat(tokenizer.decode(ids))
            chat.ids = ids
            return chat
        template = tokenizer.get_chat_template(tools=tools)
        settings = {
            "tools": tools,
            "chat_template": _FIXED_CLOCK + template if "strftime_now" in template else template,
            "tokenize": False,
            "add_generation_prompt": messages[-1]["role"] != "assistant",
            "fixed_date": _DATE,
        }
        return Chat(tokenizer.apply_chat_template(messages, **(conversation.chat_template_kwargs or {}) | settings))


def _answers(chat: str, messages: list[Message]) -> Iterator[tuple[int, int]]:
    """Templates do not mark an assistant's turn, so it is found by its words: from the first of them to the last."""
    place = 0
    for message in messages:
        first = None
        for words in (message.get("reasoning", ""), message["content"], *_words(message.get("tool_calls"))):
            if words.strip() and (found := chat.find(words.strip(), place)) >= 0:
                first, place = found if first is None else first, found + len(words.strip())
        if first is not None and message["role"] == "assistant":
            yield first, place


def _names(calls_or_tools: list[Any] | None) -> list[str]:
    functions = [each.get("function", each) for each in calls_or_tools or () if isinstance(each, dict)]
    return [str(function.get("name", "")) for function in functions if isinstance(function, dict)]


def _words(calls: list[Any] | None) -> Iterator[str]:
    for call in calls or ():
        yield from _names([call])
        match call:
            case {"function": {"arguments": dict(arguments)}} if arguments:
                yield json.dumps(list(arguments.values())[-1], ensure_ascii=False, default=str).strip('"')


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
