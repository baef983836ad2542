"""Splits a chat reply into reasoning, content and tool calls, as its text arrives.

`transformers` has a streaming parser too, but not in the versions that LMI's images carry, and with no template for
Llama, Mistral or gpt-oss. Here a layout is a generator that reads the reply from start to end, and yields whenever it
has to wait for more text. A whole reply and a stream therefore go through the same code.

A call is given out once it is complete. One that is not valid JSON is given out as content.
"""

import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from djl_neo.runtimes.requests.text import StopFilter

T = TypeVar("T")
Reading = Generator[None, None, T]
Layout = Callable[["Parser"], Reading[None]]

_JSON = json.JSONDecoder()
_SEPARATOR = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Parser:
    """Reads one reply. `add` is for the reply's writer, and the other methods are for layouts."""

    def __init__(self, layout: Layout) -> None:
        self.unread, self.ended, self.has_called = "", False, False
        self.parts = Parts()
        self.blank: str | None = ""  # whitespace since the start or the last call, until other content follows it
        self.reading = layout(self)

    def add(self, text: str, last: bool) -> Parts:
        """What this text adds to the reply."""
        self.unread, self.ended, self.parts = self.unread + text, last, Parts()
        next(self.reading, None)
        if last and not self.has_called:
            self.parts.content += self.blank or ""
        return self.parts

    def think(self, text: str) -> None:
        self.parts.reasoning += text

    def say(self, text: str) -> None:
        if self.blank is not None and not text.strip():
            self.blank += text
        else:
            self.parts.content += (self.blank or "") + text
            self.blank = None

    def call(self, calls: list[Call], otherwise: str) -> None:
        if calls:
            self.parts.calls += calls
            self.blank, self.has_called = "", True
        else:
            self.say(otherwise)

    def copy(self, write: Callable[[str], None], *marks: str) -> Reading[str]:
        """Passes on the text up to the first of the marks. Returns that mark, or "" at the reply's end."""
        stops = StopFilter(marks)
        while True:
            write(stops.add(self.unread))
            self.unread = stops.following
            if stops.matched:
                return stops.matched
            if self.ended:
                write(stops.held)
                return ""
            yield

    def read(self, *marks: str) -> Reading[tuple[str, str]]:
        """The text up to the first of the marks, and that mark."""
        pieces: list[str] = []
        mark = yield from self.copy(pieces.append, *marks)
        return "".join(pieces), mark

    def is_at(self, *marks: str) -> Reading[bool]:
        """Whether one of the marks comes next, after any whitespace. Reads nothing."""
        while not (text := self.unread.lstrip()).startswith(marks):
            if self.ended or not any(mark.startswith(text) for mark in marks):
                return False
            yield
        return True


def json_calls(text: str, name: str | None = None) -> list[Call]:
    """The calls in a run or a list of JSON objects; none unless all are calls. Under a `name`, each is arguments."""
    values: list[Any] = []
    try:
        while text := _SEPARATOR.sub("", text, count=1):
            value, end = _JSON.raw_decode(text)
            values += value if isinstance(value, list) else [value]
            text = text[end:]
        return [_call(value if name is None else {"name": name, "arguments": value}) for value in values]
    except (ValueError, RecursionError):
        return []


def _call(value: object) -> Call:
    match value:
        case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            if name.encode() and text.encode():  # which raises for half a surrogate pair
                return Call(name, text)
    raise ValueError("not a call")


def plain(reply: Parser) -> Reading[None]:
    yield from reply.copy(reply.say)


def hermes(reply: Parser) -> Reading[None]:
    """Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, anywhere in the text."""
    while opening := (yield from reply.copy(reply.say, "<tool_call>")):
        body, closing = yield from reply.read("</tool_call>")
        reply.call(json_calls(body), opening + body + closing)


def llama(reply: Parser) -> Reading[None]:
    """The whole reply is `{"name": ..., "parameters": ...}`, or several of them, perhaps after `<|python_tag|>`."""
    if (yield from reply.is_at("{", "<|python_tag|>")):
        body, _ = yield from reply.read()
        body = body.replace("<|python_tag|>", "", 1)
        reply.call(json_calls(body), body)
    else:
        yield from plain(reply)


def mistral(reply: Parser) -> Reading[None]:
    """`[TOOL_CALLS]` and a JSON list of calls; or, from the tokenizer's version 11, `[TOOL_CALLS]name[ARGS]{...}`."""
    opening = yield from reply.copy(reply.say, "[TOOL_CALLS]")
    while opening:
        body, following = yield from reply.read("[TOOL_CALLS]")
        named = re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?", body)
        reply.call(json_calls(body[named.end() :], named[1]) if named else json_calls(body), opening + body)
        opening = following


def forced(name: str | None) -> Layout:
    """What a grammar has made of the reply: the named tool's arguments, or a list of calls."""

    def layout(reply: Parser) -> Reading[None]:
        body, _ = yield from reply.read()
        reply.call(json_calls(body, name), body)

    return layout


def reasoning_first(opening: str, closing: str, answer: Layout, has_begun: bool, or_until: str = "") -> Layout:
    """Reasoning between two tags, and then the answer. Where it `has_begun`, the opening tag may be missing."""

    def layout(reply: Parser) -> Reading[None]:
        if opens := (yield from reply.is_at(opening)):
            yield from reply.read(opening)
        if opens or has_begun:
            end = yield from reply.copy(reply.think, *filter(None, (closing, or_until)))
            if end != closing:
                reply.unread = end + reply.unread
        yield from answer(reply)

    return layout


def harmony(takes_calls: bool, answer: Layout | None = None) -> Layout:
    """gpt-oss's messages, each `header<|message|>body<|end|>`. A header names a channel, and perhaps a recipient.

    A given `answer` reads the first message that is not analysis, whatever its header says.
    """

    def layout(reply: Parser) -> Reading[None]:
        written = set()
        while True:
            header, mark = yield from reply.read("<|message|>")
            if not mark:  # a header that was cut short, or a model that writes none
                return reply.say("" if re.search(r"<\||to=", header) else header)
            is_analysis = "<|channel|>analysis" in header
            if answer and not is_analysis:
                return (yield from answer(reply))
            function = re.search(r"to=functions\.([\w.-]+)", header)
            if function and takes_calls and not answer:
                body, _ = yield from reply.read("<|end|>")
                reply.call(json_calls(body, function[1]), body)
                continue
            write = reply.think if is_analysis else reply.say
            write("\n" if is_analysis in written else "")
            written.add(is_analysis)
            yield from reply.copy(write, "<|end|>")

    return layout
