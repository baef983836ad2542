"""Counts what the readers leave out of rows, so that one warning can name it all."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from djl_neo.calibration.columns import is_name
from djl_neo.calibration.decoding import Warn

_COUNTS: ContextVar[Counter[str] | None] = ContextVar("omissions", default=None)
_MAX_KINDS = 24


@dataclass
class Notes:
    """The warnings of one pass over a source. They are gathered over all files, as Data Capture has thousands."""

    warn: Warn
    omitted: Counter[str] = field(default_factory=Counter)
    files: dict[str, dict[str, None]] = field(default_factory=dict)  # each remark, with its files in order
    image_names: set[str] = field(default_factory=set)  # that rows had us look for

    def about_file(self, name: str, remark: str) -> None:
        self.files.setdefault(remark, {})[name] = None


@contextmanager
def counted_in(counts: Counter[str]) -> Iterator[None]:
    before = _COUNTS.set(counts)
    try:
        yield
    finally:
        _COUNTS.reset(before)


def omit(what: str, name: object = None) -> None:
    """Counts one omission. `name` comes from the data, and is shown only if it cannot be the user's text."""
    if (counts := _COUNTS.get()) is not None:
        named = f"{what} {name}" if name and is_name(str(name)) else what
        counts[named if named in counts or len(counts) < _MAX_KINDS else "other things"] += 1
