"""Writes conversations as the model expects to see them."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import Any, SupportsIndex

from djl_neo.calibration.coverage import strings_in
from djl_neo.calibration.messages import Conversation, Message
from djl_neo.model.image import template_parts
from djl_neo.model.mistral_chat import chat_ids, formats_chats_itself

# Some templates print today's date, which would change the tokens, and so the checkpoint, from day to day.
# Newer transformers passes only plain data to a template, so a macro takes the place of its `strftime_now`.
_DATE = {f"%{code}": datetime(2025, 1, 15).strftime(f"%{code}") for code in "aAbBdFHIjmMpSyY"} | {"%-d": "15"}
_FIXED_CLOCK = (
    "{% macro strftime_now(form) %}{% set date = namespace(text=form) %}"
    "{% for code, value in fixed_date.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}{{ '' }}"
)
_ROLES = ("system", "user", "assistant", "tool")
_SEAMS = re.compile(r"\n|</?\w{1,20}>|/(?:no_)?think")


class Chat(str):
    """A written conversation."""

    form: Conversation | None = None  # as the template took it; None if it was written without one
    ids: Sequence[int] | None = None  # where the tokenizer makes them without a text, and cannot read its own marks

    def __getitem__(self, key: SupportsIndex | slice) -> "Chat":
        part = Chat(super().__getitem__(key))
        if isinstance(key, slice) and self.ids is not None:
            start, stop, _ = key.indices(len(self))
            part.ids = self.ids[len(self.ids) * start // len(self) : len(self.ids) * stop // len(self)]
        return part


class ChatTemplate:
    """Writes conversations through the model's template, and counts those that it could not take whole."""

    def __init__(self, tokenizer: Any, for_images: str | None = None) -> None:
        """`for_images` is a processor's template, which then gets every message as a list of parts."""
        self._tokenizer, self._for_images = tokenizer, for_images
        template = for_images or getattr(tokenizer, "chat_template", None)
        self.has_template = formats_chats_itself(tokenizer) or bool(template)
        self.written_plainly = 0
        self.left_out = Counter[str]()

    def write(self, conversation: Conversation) -> Chat:
        chat = self._write(conversation)
        self.left_out.update(_left_out(chat, conversation))
        return chat

    def _write(self, conversation: Conversation) -> Chat:
        for form in _forms(conversation) if self.has_template else ():
            if chat := self.apply(form):
                return self._mend(chat, form)
        self.written_plainly += 1
        return Chat(self.write_plainly(conversation.messages))

    @staticmethod
    def write_plainly(messages: list[Message], prompt: bool = False) -> str:
        turns = [f"{message['role'].title()}: {_spoken(message)}" for message in messages]
        return "\n\n".join(turns + ["Assistant:"] * prompt)

    def _mend(self, chat: Chat, conversation: Conversation) -> Chat:
        """Writes it again if the template passed over turns for their form alone, which a request would not have."""
        messages = conversation.messages
        lost = list(_lost_turns(chat, messages))
        if any(message["role"] not in _ROLES for message in lost):
            conversation = replace(conversation, messages=_with_known_roles(messages))
            chat = self.apply(conversation) or chat
            lost = list(_lost_turns(chat, messages))
        if not self._for_images and lost and len(lost) == sum(bool(message["content"].strip()) for message in messages):
            # Some multimodal templates read only lists of parts.
            listed = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in conversation.messages]
            again = self.apply(replace(conversation, messages=listed))
            if again and "'type': 'text'" not in again and not any(_lost_turns(again, messages)):
                return again
        return chat

    def apply(self, conversation: Conversation, prompt: bool | None = None) -> Chat | None:
        """None if the template rejects it. `prompt` adds the start of a reply: by default, unless one comes last."""
        try:
            chat = self._apply(conversation, not conversation.is_answered if prompt is None else prompt)
        except ImportError:
            raise
        except Exception:  # A template is a program: it may raise anything, and may quote the text when it does.
            return None
        chat.form = conversation
        return chat

    def _apply(self, conversation: Conversation, prompt: bool) -> Chat:
        tokenizer, messages, tools = self._tokenizer, conversation.messages, conversation.tools
        if formats_chats_itself(tokenizer):
            ids = chat_ids(tokenizer, messages, tools)
            chat = Chat(tokenizer.decode(ids))
            chat.ids = ids
            return chat
        template = self._for_images or tokenizer.get_chat_template(tools=tools)
        if self._for_images:
            messages = [each | {"content": template_parts(each.get("parts", [each["content"]]))} for each in messages]
        settings = {
            "tools": tools,
            "chat_template": _FIXED_CLOCK + template if "strftime_now" in template else template,
            "tokenize": False,
            "add_generation_prompt": prompt,
            "fixed_date": _DATE,
        }
        return Chat(tokenizer.apply_chat_template(messages, **(conversation.chat_template_kwargs or {}) | settings))


def _forms(conversation: Conversation) -> Iterator[Conversation]:
    """The conversation, and then ever plainer forms of it for a template that rejects it."""
    yield conversation
    turns = _alternating(_with_known_roles(conversation.messages))
    yield replace(conversation, messages=turns)
    yield Conversation(turns)


def _left_out(chat: str, conversation: Conversation) -> list[str]:
    """The kinds of text that the conversation has and `chat` lacks."""
    messages = conversation.messages
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    parts = {
        "reasoning": [message.get("reasoning", "") for message in messages],
        "tool calls": _texts(calls, "arguments"),
        "tools": _texts(conversation.tools or [], "description"),
    }
    roles = dict.fromkeys(each["role"] if each["role"] in _ROLES else "other" for each in _lost_turns(chat, messages))
    return [f"text of {role} turns" for role in roles] + [
        what for what, texts in parts.items() if any(_end_of(text, chat, 0) is None for text in texts)
    ]


def _texts(calls_or_tools: list[Any], key: str) -> list[str]:
    """Each one's name and what it has under `key`, or all of one that has no name."""
    functions = [each.get("function", each) if isinstance(each, dict) else each for each in calls_or_tools]
    named = [[each["name"], each.get(key)] if isinstance(each, dict) and "name" in each else each for each in functions]
    return list(strings_in(named))


def _lost_turns(chat: str, messages: list[Message]) -> Iterator[Message]:
    """Turns are sought in order, since a short one may recur. Templates move only the system prompt."""
    place = 0
    for message in messages:
        system = message["role"] == "system"
        if (end := _end_of(message["content"], chat, 0 if system else place)) is None:
            yield message
        elif not system:
            place = end


def _end_of(text: str, chat: str, start: int) -> int | None:
    """Where the text ends in `chat`. A template may write it as JSON, or change the space around lines and tags."""
    text = text.strip()
    escaped = (json.dumps(text, ensure_ascii=ascii_only)[1:-1] for ascii_only in (False, True))
    for form in chain([text], escaped):
        if (found := chat.find(form, start)) >= 0:
            return found + len(form)
    for piece in filter(None, map(str.strip, _SEAMS.split(text))):
        if (found := chat.find(piece, start)) < 0:
            return None
        start = found + len(piece)
    return start


def _with_known_roles(messages: list[Message]) -> list[Message]:
    """Speakers with other names take the roles that are free: first the user's, then the assistant's."""
    roles = [message["role"] for message in messages]
    user = "user" if "user" in roles else next((role for role in roles if role not in (*_ROLES, "ipython")), None)
    other = "user" if {"user", "assistant"} <= set(roles) else "assistant"
    known = {role: role for role in _ROLES} | {"ipython": "tool", user: "user"}
    return [message | {"role": known.get(message["role"], other)} for message in messages]


def _alternating(messages: list[Message]) -> list[Message]:
    """The form that the strictest templates take: user and assistant in turn, the user speaking for all others."""
    turns: list[Message] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        turn = {"role": role, "content": _spoken(message)} | ({"parts": message["parts"]} if "parts" in message else {})
        if turns and turns[-1]["role"] == role:
            if "parts" in turn or "parts" in turns[-1]:
                earlier, later = (each.get("parts", [each["content"]]) for each in (turns[-1], turn))
                turns[-1]["parts"] = [*earlier, "\n\n", *later]
            turns[-1]["content"] += "\n\n" + turn["content"]
        else:
            turns.append(turn)
    return turns


def _spoken(message: Message) -> str:
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))
