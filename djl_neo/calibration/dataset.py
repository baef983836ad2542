"""Defines a source of data, which gives a digest and streams its rows, and implements it for local files."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from djl_neo.calibration.columns import HISTORY, KNOWN, NOT_TEXT, TOOLS, chosen_columns, is_name, normalize
from djl_neo.calibration.decoding import Warn
from djl_neo.calibration.folders import DEFAULT_SPLIT
from djl_neo.calibration.images import IMAGE_COLUMN, OUTSIDE, ImageFolder, LeftOut, is_reading_images, reading_images
from djl_neo.calibration.input_limits import MAX_ROW_CHARACTERS, ROW_TOO_DEEP, ROW_TOO_LONG, DataError
from djl_neo.calibration.omissions import Notes, counted_in
from djl_neo.calibration.records import format_of, read_records
from djl_neo.calibration.rows import Row, has_images, read_rows, with_images
from djl_neo.calibration.survey import Survey, remembered
from djl_neo.errors import InputError
from djl_neo.model.image import Image, ImageError
from djl_neo.store.digests import Digests, hash_file, signatures
from djl_neo.store.entry import digest_of
from djl_neo.store.local import LocalCache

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
    reads_images: bool = False
    cache: LocalCache | None = field(default=None, compare=False, repr=False)  # for the survey, and images' digests

    @abstractmethod
    def digest(self) -> str:
        """A SHA-256 that changes with the data. It needs no tokenizer and downloads no data."""

    @abstractmethod
    def _read(self, notes: Notes) -> Iterator[Row]:
        """All rows, the empty ones too."""

    def key(self) -> dict[str, Any]:
        """All that decides which rows are read, for a cache key."""
        return {"sha256": self.digest(), "columns": list(chosen_columns(self.column))}

    @cached_property
    def survey(self) -> Survey:
        """What the rows have of images. It takes a pass over all of them, once for each host."""

        def look() -> Survey:
            notes = Notes(lambda _: None)
            rows = map(has_images, self._read(notes))
            found = sum(rows) > 0 if self.path else any(rows)  # only a local folder's key needs every name
            return Survey(has_images=found, names=sorted(notes.image_names))

        return remembered(self.cache, self._identity(), look) if self.reads_images else Survey()

    def _identity(self) -> Any:
        return self.key()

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

    def _read_file(self, path: Path, name: str, notes: Notes, folder: ImageFolder | None) -> Iterator[Row]:
        warn, unit = partial(notes.about_file, name), "row" if format_of(name) in ("parquet", "arrow") else "line"
        records = read_records(path, name, chosen_columns(self.column), warn, self.reads_images)
        return self._read_records(records, name, unit, notes, folder)

    def _read_records(
        self, records: Iterable[tuple[int, Any]], name: str, unit: str, notes: Notes, folder: ImageFolder | None = None
    ) -> Iterator[Row]:
        chosen = chosen_columns(self.column)
        read, unread = 0, Counter[str]()  # characters in the first records
        with self._explained(name, unit):
            for count, (position, record) in enumerate(records):
                images = reading_images(folder, f"{name}, {unit} {position}") if self.reads_images else nullcontext()
                with counted_in(notes.omitted), images:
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
        rows = [with_images(row, []) for row in rows] if is_reading_images() else rows  # drops places left empty
    except DataError as error:
        raise DataError(str(error), position) from None
    except RecursionError:
        raise DataError(ROW_TOO_DEEP, position) from None
    if max(map(len, rows), default=0) > MAX_ROW_CHARACTERS:
        raise DataError(ROW_TOO_LONG, position)
    return rows


@contextmanager
def _reading_image() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror}); check its permissions") from None


def _is_unknown(column: str) -> bool:
    name = normalize(column)
    is_other = NOT_TEXT.fullmatch(name) or IMAGE_COLUMN.fullmatch(name)
    return is_name(column) and name not in KNOWN and name not in HISTORY + TOOLS and not is_other


@dataclass(kw_only=True)
class LocalData(DataSource):
    _digest: str | None = field(default=None, init=False, compare=False)
    _as_digested: dict[Path, list[int] | None] = field(default_factory=dict, init=False, compare=False)
    _images_as_digested: dict[Path, list[int] | None] = field(default_factory=dict, init=False, compare=False)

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
        """Images in the rows are among the files' bytes. Only those beside them add to the key."""
        return self._key_of_rows() | ({"images": self._digest_of_images} if self.image_files else {})

    @cached_property
    def folder(self) -> Path:
        """The one that rows may name images in."""
        assert self.path
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def image_files(self) -> dict[str, Path]:
        """By their names in `folder`."""
        paths = {name: self.folder / name for name in self.survey.names}
        return {name: path for name, path in paths.items() if self._holds(path) and os.path.isfile(path)}

    @cached_property
    def _digest_of_images(self) -> str:
        paths = list(self.image_files.values())
        self._images_as_digested.update(signatures(paths))
        try:
            digests = (self.cache.digests if self.cache else Digests()).of(paths)
        except OSError as error:
            raise self.error(f"an image cannot be read ({error.strerror}); check its permissions") from None
        return digest_of({name: digests[path] for name, path in self.image_files.items()})

    def _key_of_rows(self) -> dict[str, Any]:
        return {**super().key(), "formats": [format_of(file.name) for file in self.files]}

    def _identity(self) -> Any:
        return [self._key_of_rows(), [self._subfolder(file) for file in self.files]]

    def _subfolder(self, file: Path) -> str:
        return file.parent.relative_to(self.folder).as_posix()

    def _holds(self, path: Path) -> bool:
        """A link may lead out of the folder."""
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.folder))

    def _find_image(self, notes: Notes, name: str) -> Image | None:
        notes.image_names.add(name)
        if not self._holds(path := self.folder / name):
            raise LeftOut(OUTSIDE)

        def read() -> bytes:
            with _reading_image():
                content = path.read_bytes()
            if self._images_as_digested and signatures([path])[path] != self._images_as_digested.get(path):
                raise self.error("an image changed during the build; start again once it is complete")
            return content

        with _reading_image():
            return Image.of_file(path, read) if os.path.isfile(path) else None

    def _read(self, notes: Notes) -> Iterator[Row]:
        for file in self.files:
            inside = self.path is not None and file != self.path
            name = f"{self.label}/{file.relative_to(self.path or '').as_posix()}" if inside else self.label
            self._require_as_digested(file, name)
            folder = ImageFolder(partial(self._find_image, notes), self._subfolder(file)) if self.reads_images else None
            yield from self._read_file(file, name, notes, folder)
            self._require_as_digested(file, name)

    def _require_as_digested(self, file: Path, name: str) -> None:
        """Refuses a file that has changed since it was hashed, since the cache key would not describe it."""
        if self._as_digested and signatures([file])[file] != self._as_digested[file]:
            raise self.error("it changed during the build; start again once it is complete", name)
