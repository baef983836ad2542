"""What the readers leave out of rows, counted so that one warning can name it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from djl_neo.calibration.columns import is_name

_COUNTS: ContextVar[Counter[str] | None] = ContextVar("omissions", default=None)
_MOST_KINDS = 12


@contextmanager
def counted_in(counts: Counter[str]) -> Iterator[None]:
    before = _COUNTS.set(counts)
    try:
        yield
    finally:
        _COUNTS.reset(before)


def omit(what: str, name: object = None) -> None:
    """`name` comes from the data, and is shown only if it cannot be the user's text."""
    if (counts := _COUNTS.get()) is not None:
        named = f"{what} {name}" if name and is_name(str(name)) else what
        counts[named if named in counts or len(counts) < _MOST_KINDS else "other things"] += 1
