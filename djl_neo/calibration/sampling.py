"""Draws a seeded random sample of the rows, in one pass and in bounded memory.

Rows longer than about a sequence are cut into passages, unless they have images. Every passage draws a random rank,
and the lowest ranks that fit the budget are kept. The sample thus depends on the rows alone, not on their storage.
"""

import heapq
import random
from collections.abc import Callable, Iterable
from typing import NamedTuple

from djl_neo.calibration.messages import Conversation
from djl_neo.calibration.rows import Completion, Row, has_images

TYPICAL_CHARACTERS_PER_TOKEN = 4
_MAX_CHARACTERS_PER_TOKEN = 32  # indentation compresses well; no real text averages this
_SHORTEST_CUT = 256
_SEARCH_CHARACTERS = 100
_MOST_PARTS_OF_WHOLE_TEXT = 4


class Passage(NamedTuple):
    row: int
    part: int
    last: bool  # whether it ends its row
    content: Row
    whole: Row | None = None  # its row, in the first passage of one that may be scored whole
    request: int | None = None  # the same for all passages of requests that ask the same


def sample_passages(
    rows: Iterable[Row], sequences: int, length: int, seed: int, write: Callable[[Conversation], str]
) -> tuple[list[Passage], int]:
    """More than enough passages for the sequences (or all there are) in random order, and the number of rows."""
    passage_size = max(length * TYPICAL_CHARACTERS_PER_TOKEN, _SHORTEST_CUT)
    room = (sequences + 1) * length * _MAX_CHARACTERS_PER_TOKEN + 2 * passage_size
    draw = random.Random(seed).random
    kept: list[tuple[float, Passage]] = []  # a heap with the highest rank on top
    cutoff, count = 1.0, 0
    for count, row in enumerate(rows, 1):
        parts, request = 1 if has_images(row) else -(-len(row) // passage_size), None
        whole = row if isinstance(row, Conversation | Completion) or parts <= _MOST_PARTS_OF_WHOLE_TEXT else None
        for part in range(parts):
            if (rank := draw()) >= cutoff:
                continue
            if request is None and (isinstance(row, Conversation) or (isinstance(row, Completion) and row.reply)):
                request = request_of(row)
            # Templates are slow, so a conversation is rendered only when it has to be cut, or is really used.
            if parts > 1 and isinstance(row, Conversation):
                row = write(row)
            content = row[_cut(row, part, parts) : _cut(row, part + 1, parts)] if isinstance(row, str) else row
            heapq.heappush(
                kept, (-rank, Passage(count, part, part == parts - 1, content, None if part else whole, request))
            )
            room -= _cost(content, length)
            while room + _cost(kept[0][1].content, length) < 0:
                negated_rank, dropped = heapq.heappop(kept)
                cutoff = -negated_rank
                room += _cost(dropped.content, length)
    return [passage for _, passage in sorted(kept, reverse=True)], count


def request_of(row: Conversation | Completion) -> int:
    if isinstance(row, Completion):
        return hash(row.prompt)
    return hash(repr((row.messages[:-1] if row.is_answered else row.messages, row.tools)))


def _cost(content: Row, length: int) -> int:
    """A passage's share of the budget. Even the shortest gives a token and takes memory."""
    if has_images(content):  # it is sure to count as a whole sequence
        return length * _MAX_CHARACTERS_PER_TOKEN
    return len(content) + _MAX_CHARACTERS_PER_TOKEN


def _cut(text: str, part: int, parts: int) -> int:
    """Where a part begins: after a line break or before a space, as tokenizers split, if one is near."""
    index = len(text) * part // parts
    if part in (0, parts):
        return index
    start = max(index - _SEARCH_CHARACTERS, len(text) * (part - 1) // parts + 1)
    if (found := text.rfind("\n", start, index)) >= 0:
        return found + 1
    return found if (found := text.rfind(" ", start, index)) >= 0 else index
