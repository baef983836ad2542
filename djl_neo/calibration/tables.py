"""CSV and its relatives, Parquet and Arrow, read one record at a time."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from djl_neo.calibration import columns
from djl_neo.calibration.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG, DataError

Records = Iterator[tuple[int, dict[str, Any]]]

_DELIMITERS = ",;\t|"
_HEADER_LINES = 30  # how far down the header may stand
_LONGEST_HEADER = 100_000
_BATCH_ROWS = 256


def read_csv(lines: Iterator[str], chosen: tuple[str, ...], tabs: bool) -> Records:
    """Each record with the line on which it starts. Lines above the header are a title."""
    head = list(itertools.islice(lines, _HEADER_LINES))
    if not any(line.strip() for line in head):
        head += itertools.islice(filter(str.strip, lines), 1)
        if not head or not head[-1].strip():
            return
    start, delimiter, header = _find_header(head, chosen, "\t" + _DELIMITERS if tabs else _DELIMITERS)
    names = [columns.normalize(name) for name in header]
    if twice := [name for name in chosen or sorted(columns.KNOWN) if names.count(name) > 1]:
        raise DataError(f"two columns are called {twice[0]}; rename one", start + 1)
    for line, cells in _read_cells(itertools.chain(head[start + 1 :], lines), delimiter, start + 2):
        if not cells or cells == header:  # files that were concatenated repeat it
            continue
        if len(header) == 1:
            cells = [delimiter.join(cells)]  # with one column, nothing had to be quoted
        elif any(cell.strip() for cell in cells[len(header) :]):
            problem = f"the row has {len(cells)} cells and the header {len(header)} ({columns.describe(header)})"
            raise DataError(f"{problem}; put quotes around cells that contain {delimiter!r}", line)
        yield line, dict(itertools.zip_longest(header, cells[: len(header)]))


def _find_header(head: list[str], chosen: tuple[str, ...], delimiters: str) -> tuple[int, str, list[str]]:
    """The first line that names a text column, and the delimiter that splits it best."""
    wanted = set(chosen) or columns.KNOWN
    splits = [_split_best(line[:_LONGEST_HEADER], wanted, delimiters) for line in head]
    headers = [(index, *split) for index, split in enumerate(splits) if _count(split[1], wanted)]
    if not headers:
        index, (_, cells) = max(enumerate(splits[:5]), key=lambda split: _width_as_header(split[1][1]))
        missing = f"names the column {', '.join(chosen)}" if chosen else "names a column of text"
        found = columns.describe(cells)
        raise DataError(f"no header {missing} ({found}); set calib_column, or add a header `text`", index + 1)
    # A title such as "Prompts" is itself a column's name, but a wider header follows it.
    for header in headers[1:2]:
        if _width_as_header(headers[0][2]) == 1 < _width_as_header(header[2]):
            return header
    return headers[0]


def _split_best(line: str, wanted: Iterable[str], delimiters: str) -> tuple[str, list[str]]:
    splits = [
        (mark, next(csv.reader([line.rstrip("\n")], delimiter=mark, skipinitialspace=True))) for mark in delimiters
    ]
    return max(splits, key=lambda split: (_count(split[1], wanted), len(split[1])))


def _count(cells: list[str], wanted: Iterable[str]) -> int:
    return len({columns.normalize(cell) for cell in cells}.intersection(wanted))


def _width_as_header(cells: list[str]) -> int:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(names) if all(map(columns.is_name, names)) else min(len(names), 1)


def _read_cells(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    line, characters = first_line, 0

    def counted() -> Iterator[str]:
        nonlocal characters
        for text in lines:
            characters += len(text)
            if characters > MAX_ROW_CHARACTERS:
                raise DataError(ROW_TOO_LONG, line)
            yield text

    # The limit belongs to the process, not the reader, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # Python 3.10's reader refuses NUL.
    cleaned = (text.replace("\0", "") for text in counted())
    reader = csv.reader(cleaned, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield line, cells
            line, characters = first_line + reader.line_num, 0
    except csv.Error:
        raise DataError('a quoted cell is not closed properly; write a quote inside a cell as ""', line) from None


def read_parquet(path: Path, chosen: tuple[str, ...]) -> Records:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and one group may be the whole file.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = useful_columns(file.schema_arrow.names, chosen)
        yield from _records(file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False))


def read_arrow(path: Path, chosen: tuple[str, ...], streamed: bool) -> Records:
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        reader = pyarrow.ipc.open_stream(file) if streamed else pyarrow.ipc.open_file(file)
        batches = reader if streamed else map(reader.get_batch, range(reader.num_record_batches))
        names = useful_columns(reader.schema.names, chosen)
        yield from _records(batch.select(names) for batch in batches)


def useful_columns(names: list[str], chosen: tuple[str, ...]) -> list[str]:
    """Leaves out images, embeddings and the like, unless a message will have to list what there is."""
    if not set(chosen) <= set(map(columns.normalize, names)):
        return names
    wanted = {*chosen, *columns.SYSTEM, "tools"} if chosen else columns.KNOWN
    return [name for name in names if columns.normalize(name) in wanted] or names


def _records(batches: Iterable[Any]) -> Records:
    slices = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
    return enumerate((record for part in slices for record in part.to_pylist()), 1)
