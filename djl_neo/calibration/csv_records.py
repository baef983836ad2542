"""Reads tables separated by commas, semicolons, tabs or bars, one record at a time."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from djl_neo.calibration import columns
from djl_neo.calibration.decoding import Warn
from djl_neo.calibration.images import IMAGE_COLUMN
from djl_neo.calibration.input_limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG, DataError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, people see no need to quote a comma
_HEADER_LINES = 30  # how many lines of title may stand above the header
_LONGEST_HEADER = 100_000


class _Line(NamedTuple):
    """A line, split as if it were the header."""

    number: int
    text: str
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_plain(self) -> bool:
        return all(map(columns.is_name, self.names))

    def count_among(self, wanted: Iterable[str]) -> int:
        return len(set(map(columns.normalize, self.cells)).intersection(wanted))


def is_tab_header(text: str) -> bool:
    line = _split(1, text, "\t")
    return len(line.names) > 1 and line.is_plain and line.count_among(columns.MAIN) > 0


def read_csv(
    lines: Iterator[str], chosen: tuple[str, ...], likely_delimiter: str, warn: Warn
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each record with the line on which it starts."""
    numbered = itertools.dropwhile(lambda line: not line[1].strip(), enumerate(lines, 1))
    head = list(itertools.islice(numbered, _HEADER_LINES + 1))
    if not head:
        return
    splits = (_split_best(*line, chosen, likely_delimiter + _DELIMITERS) for line in head)
    candidates = [line for line in splits if line.names and not line.text.startswith("sep=")]  # Excel's hint
    if not candidates:
        raise DataError("it has no header; head the column of text `text`", head[0][0])
    header = _find_header(candidates, chosen)
    if title := [line for line in candidates if line.number < header.number]:
        warn(f"the header is on line {header.number}; {len(title)} above it were skipped as a title")
    names = [columns.normalize(name) for name in header.cells]
    if twice := [name for name in chosen or sorted(columns.KNOWN) if names.count(name) > 1]:
        raise DataError(f"two columns are called {twice[0]}; rename one", header.number)

    body = (text for number, text in itertools.chain(head, numbered) if number > header.number)
    width = len(header.cells)
    for number, cells in _read_cells(body, header):
        if not cells or cells == header.cells:  # files that were concatenated repeat it
            continue
        if any(cell.strip() for cell in cells[width:]):
            problem = f"the row has {len(cells)} cells and the header {width} ({columns.describe(header.cells)})"
            raise DataError(f"{problem}; put quotes around cells that contain {header.delimiter!r}", number)
        yield number, dict(itertools.zip_longest(header.cells, cells[:width]))


def _split(number: int, text: str, delimiter: str) -> _Line:
    text = text[:_LONGEST_HEADER].rstrip("\n")
    return _Line(number, text, delimiter, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))


def _split_best(number: int, text: str, chosen: tuple[str, ...], delimiters: str) -> _Line:
    splits = (_split(number, text, delimiter) for delimiter in delimiters)
    return max(splits, key=lambda line: (line.count_among(chosen or columns.KNOWN), len(line.cells)))


def _find_header(lines: list[_Line], chosen: tuple[str, ...]) -> _Line:
    """The first line that names a column of text, unless it is a title that happens to, such as "Prompts"."""
    for index, line in enumerate(lines):
        if _names_text(line, chosen):
            below = lines[index + 1 : index + 3] if len(line.names) == 1 else []
            return next((b for b in below if len(b.names) > 1 and b.is_plain and _names_text(b, chosen)), line)
        if _looks_like_header(line, lines[index + 1 : index + 2]):
            break  # a later line that seems to name such a column is data
    else:
        line = next((line for line in lines[:3] if len(line.names) > 1), lines[0])
    # Without a header, this line is the user's text.
    found = columns.describe(line.names) if line.is_plain else "the line does not look like a header"
    if chosen:
        raise DataError(f"there is no column {', '.join(chosen)} ({found}); correct calib_column", line.number)
    problem = f"cannot tell which column holds the text ({found}); head it `text`, or set calib_column"
    raise DataError(problem, line.number)


def _looks_like_header(line: _Line, below: list[_Line]) -> bool:
    """Whether a line has a header's form: single words, directly above a row that is no wider."""
    words = len(line.names) > 1 and line.is_plain and " " not in "".join(line.names)
    return words and all(row.number == line.number + 1 and len(row.cells) <= len(line.cells) for row in below)


def _names_text(line: _Line, chosen: tuple[str, ...]) -> bool:
    if chosen:
        return line.count_among(chosen) > 0
    has_images = any(IMAGE_COLUMN.fullmatch(columns.normalize(name)) for name in line.names)
    return line.count_among(columns.MAIN) > 0 or line.count_among(columns.KNOWN) + has_images > 1


def _read_cells(lines: Iterable[str], header: _Line) -> Iterator[tuple[int, list[str]]]:
    number, characters, latest = header.number + 1, 0, ""

    def watched() -> Iterator[str]:
        nonlocal characters, latest
        for latest in lines:
            characters += len(latest)
            if characters > MAX_ROW_CHARACTERS:
                raise DataError(ROW_TOO_LONG, number)
            yield latest

    # The limit belongs to the process, not the reader, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    reader = csv.reader(watched(), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header.text, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Where no cell needs quoting, most writers quote none, and a line may begin with a quotation.
            if delimiter not in ("\t", _NO_DELIMITER) or characters > len(latest) or "end of data" in str(error):
                raise DataError('a quoted cell is not closed properly; write a quote in a cell as ""', number) from None
            cells = latest.rstrip("\n").split(delimiter)
        yield number, cells
        number, characters = header.number + 1 + reader.line_num, 0
