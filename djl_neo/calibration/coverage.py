"""Finds the texts of a record that reached none of its rows, so that a warning can name their columns."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from djl_neo.calibration import columns
from djl_neo.calibration.messages import CONTENT_KEYS, Conversation, as_json, is_message, parse_cell
from djl_neo.calibration.omissions import omit

# How many words a string needs to count as text: in a message, elsewhere, and under a key that suggests a label.
_IN_TURN, _ELSEWHERE, _IN_LABEL = 1, 2, 8
_LABEL = re.compile(
    r"(.*[_-])?(ids?|index|label|url|uri|path|file|name|source|role|from|speaker|type|status|model|format|data|bytes"
    r"|signature|version|reason|detail|time|timestamp|date|at|category|topic|language|lang|license|author|tags"
    r"|meta|metadata|parameters|stop|choice|control|image|encrypted_content)"
)
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_MEDIA = re.compile(r"(image|audio|video)s?(_(path|url|file)s?)?")
_TURN_COLUMNS = {*columns.CHAT, *columns.HISTORY, *columns.SYSTEM, *columns.PROMPT, *columns.ANSWER, "rejected"}
_LETTER = re.compile(r"[^\W\d_]")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{3}")  # in scripts without spaces, three letters count as a word
_ENOUGH_CHARACTERS = 400
_LONGEST_KEY = 64


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Conversation):
        yield from strings_in([value.messages, value.tools, value.chat_template_kwargs])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def note_unread(fields: dict[str, Any], rows: Iterable[str | Conversation]) -> None:
    """Counts, once for the record, each column and each field of a message whose text the rows lack."""
    search = _Search("\n".join(strings_in(list(rows))))
    for name, value in fields.items():
        if _MEDIA.fullmatch(name):
            search.unread["the column", name] = None
        else:
            search.visit(
                value, ("the column", name), _IN_TURN if name in _TURN_COLUMNS else _min_words(name[:_LONGEST_KEY])
            )
    for what, name in search.unread:
        omit(what, name)


class _Search:
    def __init__(self, read: str) -> None:
        self._read = read
        self._place = 0  # texts mostly keep their order, so searching on from the last one takes linear time
        self.unread: dict[tuple[str, str], None] = {}

    def visit(self, value: Any, owner: tuple[str, str], words: int) -> None:
        if owner in self.unread:
            return
        if isinstance(value, str):
            if _has_words(value, words) and not self._finds(value.strip()):
                if (inner := parse_cell(value)) is not None:
                    self.visit(inner, owner, words)
                elif not self._finds(as_json(value.strip())[1:-1]):
                    self.unread[owner] = None
        elif isinstance(value, list):
            for item in value:
                self.visit(item, owner, words)
        elif isinstance(value, dict):
            message = is_message(value)
            for key, item in value.items():
                name = str(key).lower()
                beside = message and name not in CONTENT_KEYS and owner[1] in columns.CHAT
                inner_owner = ("the message field", name) if beside else owner
                if beside and item and _MEDIA.fullmatch(name):
                    self.unread[inner_owner] = None
                usual = _IN_TURN if message else words
                needed = _IN_TURN if name in CONTENT_KEYS else _min_words(str(key)[:_LONGEST_KEY], usual)
                self.visit(item, inner_owner, needed)

    def _finds(self, text: str) -> bool:
        if (found := self._read.find(text, self._place)) < 0 and (found := self._read.find(text)) < 0:
            return False
        self._place = found
        return True


@lru_cache(maxsize=1024)
def _min_words(key: str, otherwise: int = _ELSEWHERE) -> int:
    return _IN_LABEL if _LABEL.fullmatch(_CAMEL_CASE.sub("_", key).lower()) else otherwise


def _has_words(text: str, count: int) -> bool:
    head = text.lstrip()[:_ENOUGH_CHARACTERS]
    if count == _IN_TURN:
        return bool(head)
    spaced = len(list(islice(filter(_LETTER.search, head.split()), count)))
    return spaced >= count or len(_UNSPACED.findall(head)) >= count
