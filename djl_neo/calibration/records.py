"""Reads one file's records. Its first bytes decide the format where they can, and its name where they cannot."""

import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from djl_neo.calibration import columns
from djl_neo.calibration.csv_records import is_tab_header, read_csv
from djl_neo.calibration.decoding import BLOCK_CHARACTERS, Warn, open_bytes, read_blocks, split_lines
from djl_neo.calibration.input_limits import DataError
from djl_neo.calibration.json_records import read_json

Records = Iterator[tuple[int, Any]]

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".jsonlines": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")

_EXPORT = "export the text as JSON Lines, CSV or Parquet"
_REFUSED = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
    b"PK\x03\x04": f"it is a zip archive or an Office file; unpack it, or {_EXPORT}",
    b"\xd0\xcf\x11\xe0": f"it is an Office file; {_EXPORT}",
    b"%PDF-": f"it is a PDF; {_EXPORT}",
    b"\x80\x04\x95": f"it is a pickle, which could run code; {_EXPORT}",
    b"\x80\x05\x95": f"it is a pickle, which could run code; {_EXPORT}",
}
_HEAD_BYTES = 4096
_JSON_START = re.compile(r'(\s*```\w*)?[\s\[]*\{\s*"')
_JSON_KEY = re.compile(r'"([^"\n]{1,64})"\s*:')
_FENCE_OR_NOTHING = re.compile(r"((```+|~~~+)[\w+-]{0,16})?")
_BLANK_LINES = re.compile(r"\n\s*\n")
_BATCH_ROWS = 128


def format_of(name: str) -> str | None:
    """The format that a file's name promises."""
    path = PurePosixPath(name.lower())
    return FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix)


def read_records(path: Path, name: str, chosen: tuple[str, ...], warn: Warn, images: bool = False) -> Records:
    """Each record of the file that the user knows as `name`, with its line, or its row if the file has no lines."""
    try:
        with open_bytes(path) as file:
            head = file.read(_HEAD_BYTES)
        for magic, problem in _REFUSED.items():
            if head.startswith(magic):
                raise DataError(problem)
        if head[257:262] == b"ustar" and b"\0" in head[:257]:
            raise DataError("it is a tar archive; unpack it and name the folder")
        if head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")) or format_of(name) in ("parquet", "arrow"):
            yield from _read_binary(path, head, partial(columns.useful, chosen=chosen, images=images, warn=warn))
        else:
            yield from _read_text(read_blocks(path, head, warn), format_of(name), chosen, warn)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise DataError(f"it cannot be read ({reason}); check the file and its permissions") from None
        raise DataError("it is damaged or cut short; copy it again") from None


def _read_binary(path: Path, head: bytes, useful: Callable[[Any], list[str]]) -> Records:
    import pyarrow

    try:
        batches = _read_batches(path, head, useful)
        slices = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
        yield from enumerate((_as_written(record, part.schema) for part in slices for record in part.to_pylist()), 1)
    except (pyarrow.ArrowException, UnicodeDecodeError):
        raise DataError("it is not a whole Parquet or Arrow file; copy it again, without outer compression") from None


def _read_batches(path: Path, head: bytes, useful: Callable[[Any], list[str]]) -> Iterator[Any]:
    import pyarrow.parquet

    if head.startswith(b"PAR1"):
        # Without a buffer size, a whole row group is read at once, and one group may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = useful(file.schema_arrow)
            yield from file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False)
    elif head:
        with pyarrow.OSFile(str(path)) as file:
            streamed = not head.startswith(b"ARROW1")
            reader = pyarrow.ipc.open_stream(file) if streamed else pyarrow.ipc.open_file(file)
            batches = reader if streamed else map(reader.get_batch, range(reader.num_record_batches))
            names = useful(reader.schema)
            yield from (batch.select(names) for batch in batches)


def _as_written(record: dict[str, Any], fields: Any) -> dict[str, Any]:
    return {field.name: _cell(record[field.name], field.type) for field in fields}


def _cell(value: Any, kind: Any) -> Any:
    """Undoes Arrow's common schema: parses JSON kept as a string, and drops the nulls for other rows' keys."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_cell(item, kind.value_type) for item in value]
    if isinstance(value, dict) and str(kind).startswith("struct"):
        return {name: item for name, item in _as_written(value, kind).items() if item is not None}
    return value


def _read_text(blocks: Iterator[str], format: str | None, chosen: tuple[str, ...], warn: Warn) -> Records:
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if format == "json" or _is_json(first[:_HEAD_BYTES], chosen):
        return read_json(blocks)
    # Excel saves a table as "Unicode Text", with tabs and the suffix .txt.
    if format in ("csv", "tsv") or chosen or is_tab_header(first[:_HEAD_BYTES].partition("\n")[0]):
        return read_csv(split_lines(blocks), chosen, "," if format == "csv" else "\t", warn)
    return _read_paragraphs(blocks)


def _is_json(head: str, chosen: tuple[str, ...]) -> bool:
    """Whether a file of another name holds JSON rows, as opposed to text that happens to begin with JSON."""
    keys = map(columns.normalize, _JSON_KEY.findall(head))
    return bool(_JSON_START.match(head)) and not columns.MAIN.union(chosen).isdisjoint(keys)


def _read_paragraphs(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields the text between blank lines. The numbers count paragraphs, not lines, since no error cites them."""
    unfinished, numbers = "", itertools.count(1)
    for block in blocks:
        *paragraphs, unfinished = _BLANK_LINES.split(unfinished + block)
        if len(unfinished) > BLOCK_CHARACTERS:  # a file of any size may lack blank lines
            cut = max(unfinished.rfind("\n", -4096), unfinished.rfind(" ", -4096))
            cut = cut if cut > 0 else len(unfinished)
            paragraphs.append(unfinished[:cut])
            unfinished = unfinished[cut:]
        yield from ((next(numbers), paragraph) for paragraph in paragraphs if _has_text(paragraph))
    if _has_text(unfinished):
        yield next(numbers), unfinished


def _has_text(paragraph: str) -> bool:
    """False for blanks, and for a code fence that blank lines have cut off from its code."""
    return not _FENCE_OR_NOTHING.fullmatch(paragraph.strip())
