"""Defines a source of data, which gives a digest and streams its rows, and implements it for local files."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from djl_neo.calibration.columns import HISTORY, KNOWN, NOT_TEXT, TOOLS, chosen_columns, is_name, normalize
from djl_neo.calibration.decoding import Warn
from djl_neo.calibration.folders import DEFAULT_SPLIT
from djl_neo.calibration.input_limits import MAX_ROW_CHARACTERS, ROW_TOO_DEEP, ROW_TOO_LONG, DataError
from djl_neo.calibration.omissions import Notes, counted_in
from djl_neo.calibration.records import format_of, read_records
from djl_neo.calibration.rows import Row, read_rows
from djl_neo.errors import InputError
from djl_neo.store.digests import hash_file, signatures
from djl_neo.store.entry import digest_of

_COMPARED_RECORDS = 100


@dataclass(kw_only=True)
class DataSource(ABC):
    kind: str  # builtin, files, s3 or hub
    label: str  # for logs and reports, so never an absolute path
    option: str = "calib_dataset"
    column: str | None = None
    split: str = DEFAULT_SPLIT
    config: str | None = None
    path: Path | None = None  # the local file or folder
    files: tuple[Path, ...] = ()  # the local files that are read
    warnings: list[str] = field(default_factory=list)

    @abstractmethod
    def digest(self) -> str:
        """A SHA-256 that changes with the data. It needs no tokenizer and downloads no data."""

    @abstractmethod
    def _read(self, notes: Notes) -> Iterator[Row]:
        """All rows, the empty ones too."""

    def key(self) -> dict[str, Any]:
        """All that decides which rows are read, for a cache key."""
        return {"sha256": self.digest(), "columns": list(chosen_columns(self.column))}

    def rows(self, warn: Warn = lambda _: None) -> Iterator[Row]:
        """The rows that have text, in order and in bounded memory. There is at least one."""
        total = empty = 0
        notes = Notes(warn)
        for row in self._read(notes):
            total += 1
            if row:
                yield row
            else:
                empty += 1
        left_out = ", ".join(f"{what} ({count:,})" for what, count in notes.omitted.most_common())
        left_out = left_out and f"left out of its rows: {left_out}"
        if empty == total:
            found = f"none of its {total:,} rows has text" if total else "it is empty"
            advice = 'add rows such as {"text": "..."}, or name other data'
            raise self.error("; ".join(filter(None, [found, left_out, advice])))
        for what, names in notes.files.items():
            others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            warn(f"{self.option}: {next(iter(names))}{others}: {what}")
        skipped = f"{empty:,} of {total:,} rows have no text and were skipped" if empty else ""
        if skipped or left_out:
            warn(f"{self.option}: {self.label}: " + "; ".join(filter(None, [skipped, left_out])))

    def error(self, problem: str, place: str | None = None) -> InputError:
        if self.option.endswith("eval_dataset") and "calib_" in problem:
            problem += " (calib_ options do not reach eval_dataset, so give it one file with a `text` column)"
        return InputError(f"{self.option}: {place or self.label}: {problem}")

    def _read_file(self, path: Path, name: str, notes: Notes) -> Iterator[Row]:
        records = read_records(path, name, chosen_columns(self.column), partial(notes.about_file, name))
        return self._read_records(records, name, "row" if format_of(name) in ("parquet", "arrow") else "line", notes)

    def _read_records(self, records: Iterable[tuple[int, Any]], name: str, unit: str, notes: Notes) -> Iterator[Row]:
        chosen = chosen_columns(self.column)
        read, unread = 0, Counter[str]()  # characters in the first records
        with self._explained(name, unit):
            for count, (position, record) in enumerate(records):
                with counted_in(notes.omitted):
                    rows = _checked_rows(record, chosen, position)
                yield from rows
                is_table = isinstance(record, dict) and len(record) > 1 and "captureData" not in record
                if count < _COMPARED_RECORDS and not chosen and is_table:
                    read += sum(map(len, rows))
                    unread.update({k: len(v) for k, v in record.items() if isinstance(v, str) and _is_unknown(k)})
        for column, characters in unread.most_common(1):
            if characters > read:
                notes.omitted.pop(f"the column {normalize(column)}", None)
                notes.about_file(name, f"the column {column} is not read, yet has the most text; see calib_column")

    @contextmanager
    def _explained(self, name: str, unit: str = "line") -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise self.error(str(error), f"{name}, {unit} {error.position}" if error.position else name) from None


def _checked_rows(record: Any, chosen: tuple[str, ...], position: int) -> list[Row]:
    try:
        rows = list(read_rows(record, chosen))
    except DataError as error:
        raise DataError(str(error), position) from None
    except RecursionError:
        raise DataError(ROW_TOO_DEEP, position) from None
    if max(map(len, rows), default=0) > MAX_ROW_CHARACTERS:
        raise DataError(ROW_TOO_LONG, position)
    return rows


def _is_unknown(column: str) -> bool:
    name = normalize(column)
    return is_name(column) and name not in KNOWN and name not in HISTORY + TOOLS and not NOT_TEXT.fullmatch(name)


@dataclass(kw_only=True)
class LocalData(DataSource):
    _digest: str | None = field(default=None, init=False, compare=False)
    _as_digested: dict[Path, list[int] | None] = field(default_factory=dict, init=False, compare=False)

    def digest(self, hash_file: Callable[[Path], str] = hash_file) -> str:
        """For a single file, what `sha256sum` prints. A caller that remembers digests passes its own function."""
        if self._digest is None:
            self._as_digested = signatures(self.files)
            try:
                digests = [hash_file(file) for file in self.files]
            except OSError as error:
                raise self.error(f"a file cannot be read ({error.strerror}); check its permissions") from None
            self._digest = digests[0] if len(digests) == 1 else digest_of(digests)
        return self._digest

    def key(self) -> dict[str, Any]:
        return {**super().key(), "formats": [format_of(file.name) for file in self.files]}

    def _read(self, notes: Notes) -> Iterator[Row]:
        for file in self.files:
            inside = self.path is not None and file != self.path
            name = f"{self.label}/{file.relative_to(self.path or '').as_posix()}" if inside else self.label
            self._require_as_digested(file, name)
            yield from self._read_file(file, name, notes)
            self._require_as_digested(file, name)

    def _require_as_digested(self, file: Path, name: str) -> None:
        """Refuses a file that has changed since it was hashed, since the cache key would not describe it."""
        if self._as_digested and signatures([file])[file] != self._as_digested[file]:
            raise self.error("it changed during the build; start again once it is complete", name)
