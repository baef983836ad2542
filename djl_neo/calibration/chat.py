"""Writes conversations as the model expects to see them."""

import json
from datetime import datetime
from typing import Any

from djl_neo.calibration.messages import Conversation, Message

# Some templates print today's date, which would change the tokens, and so the checkpoint, from day to day.
# Newer transformers passes only plain data to a template, so a macro takes the place of its `strftime_now`.
_DATE = {f"%{code}": datetime(2025, 1, 15).strftime(f"%{code}") for code in "aAbBdFHIjmMpSyY"} | {"%-d": "15"}
_FIXED_CLOCK = (
    "{% macro strftime_now(form) %}{% set date = namespace(text=form) %}"
    "{% for code, value in fixed_date.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}{{ '' }}"
)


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
            template = self._tokenizer.get_chat_template(tools=tools)
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=_FIXED_CLOCK + template if "strftime_now" in template else template,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                fixed_date=_DATE,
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
