"""Reads JSON Lines, a JSON array, or pretty-printed values one after another, one record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from djl_neo.calibration.input_limits import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    ROW_TOO_DEEP,
    ROW_TOO_LONG,
    DataError,
    is_too_deep,
)
from djl_neo.calibration.messages import is_message

_DECODER = json.JSONDecoder(strict=False)  # allows raw tabs and line breaks inside strings
_NEXT_VALUE = re.compile(r"[^\s,\x1a\x1e]")  # also passes DOS's end-of-file mark and RFC 7464's separator
_FENCE = re.compile(r"```+[A-Za-z]{0,10}")
_LONGEST_TOKEN = 16  # a fault this near the buffer's end may be a literal or an escape that was cut in two


def read_json(blocks: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Each record with the line on which it starts."""
    cursor = _Cursor(blocks)
    while character := cursor.peek():
        if character == "[":
            yield from _read_array(cursor)
        elif character != "`" or not cursor.skip_fence():
            yield cursor.line, cursor.value()


def _read_array(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    """The elements of an array, except that an array of messages is one conversation."""
    first_line, first_offset = cursor.line, cursor.offset
    messages: list[Any] = []
    cursor.skip()
    while (character := cursor.peek()) != "]":
        if not character:
            raise DataError("the JSON array is never closed, so the file is cut short; copy it again", first_line)
        line, value = cursor.line, cursor.value()
        if not is_message(value):
            yield line, value
        elif cursor.offset - first_offset > MAX_ROW_CHARACTERS:
            raise DataError(ROW_TOO_LONG, first_line)
        else:
            messages.append(value)
    cursor.skip()
    if messages:
        yield first_line, messages


class _Cursor:
    """A place in a stream of text, of which only the current value and one block are in memory."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks = iter(blocks)
        self._text = ""
        self._index = 0
        self.line = 1
        self.offset = 0

    def peek(self) -> str:
        """Moves to the next character that matters, and returns it; empty at the end."""
        while not (found := _NEXT_VALUE.search(self._text, self._index)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def skip(self) -> None:
        self._move(self._index + 1)

    def skip_fence(self) -> bool:
        """Skips a Markdown code fence, which surrounds rows that were pasted from a chat or a page."""
        if len(self._text) - self._index < _LONGEST_TOKEN:
            self._read_more()
        if fence := _FENCE.match(self._text, self._index):
            self._move(fence.end())
        return bool(fence)

    def value(self) -> Any:
        value, end = self._decode()
        if end - self._index > MAX_ROW_CHARACTERS:
            raise DataError(ROW_TOO_LONG, self.line)
        brackets = self._text.count("[", self._index, end) + self._text.count("{", self._index, end)
        if brackets > MAX_DEPTH and is_too_deep(value):
            raise DataError(ROW_TOO_DEEP, self.line)
        self._move(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._index)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if unfinished and len(self._text) - self._index > MAX_ROW_CHARACTERS:
                    raise DataError(ROW_TOO_LONG, self.line) from None
                if not (unfinished and self._read_more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    problem = f"the row that starts here is not valid JSON ({reason}); mend or remove it"
                    raise DataError(problem, self.line) from None
            except RecursionError:
                raise DataError(ROW_TOO_DEEP, self.line) from None
            except ValueError:
                raise DataError("the row holds a number with thousands of digits; quote it", self.line) from None

    def _move(self, index: int) -> None:
        self.line += self._text.count("\n", self._index, index)
        self.offset += index - self._index
        self._index = index

    def _read_more(self) -> bool:
        """Doubles what is pending, so that a long value is parsed a few times and not once per block."""
        pending = self._text[self._index :]
        wanted = min(len(pending), MAX_ROW_CHARACTERS - len(pending))
        more: list[str] = []
        for block in self._blocks:
            more.append(block)
            wanted -= len(block)
            if wanted < 0:
                break
        if more:
            self._text, self._index = "".join([pending, *more]), 0
        return bool(more)
