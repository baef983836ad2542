"""Decompresses and decodes a file into blocks of text.

A single codec would not do: users' files include UTF-8 joined to Windows-1252, and files that were concatenated with a
byte-order mark at each seam.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from djl_neo.calibration.input_limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG, DataError

Warn = Callable[[str], None]

BLOCK_CHARACTERS = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRAY_ZEROS = 3  # some exporters leave a few NUL bytes, which must not make a file count as binary or UTF-16
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")  # how `surrogateescape` hands over what is not UTF-8
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


def open_bytes(path: Path) -> Any:
    """The file's content, decompressed if its first bytes say so, whatever its name."""
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return bz2.open(path)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.open(path)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))
    return path.open("rb")


def read_blocks(path: Path, head: bytes, warn: Warn) -> Iterator[str]:
    """The text of the file that begins with `head`, a block at a time, with line feeds and no byte-order marks."""
    encoding = _encoding(head)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    with io.TextIOWrapper(open_bytes(path), encoding, errors) as file:
        try:
            while block := file.read(BLOCK_CHARACTERS):
                if "\0" in block and block.count("\0") > max(len(block) // 100, _STRAY_ZEROS):
                    raise DataError("it holds binary data, not text; save it as UTF-8 JSON Lines, CSV or text")
                # Files that were concatenated keep a mark at every seam.
                yield _read_stray_bytes(block, warn).replace("\ufeff", "").replace("\0", "")
        except UnicodeError:
            raise DataError(f"it starts as {encoding.upper()} but does not go on so; save it as UTF-8") from None


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Lines with their line feeds. Unlike `str.splitlines`, no other character ends a line."""
    unfinished, count = "", 0
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        count += len(lines)
        for line in lines:
            yield line + "\n"
        if len(unfinished) > MAX_ROW_CHARACTERS:
            raise DataError(ROW_TOO_LONG, count + 1)
    if unfinished:
        yield unfinished


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its spaces and punctuation, whose high bytes are zero.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 100, _STRAY_ZEROS):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _read_stray_bytes(block: str, warn: Warn) -> str:
    if block.isascii():
        return block
    try:
        block.encode()
    except UnicodeEncodeError:
        runs = [len(run) for run in _STRAY_BYTES.findall(block)]
        # Western text has an accent here and there. Cyrillic, Greek and East Asian code pages fill whole words.
        if sum(runs) >= 16 and sum(runs) > 1.6 * len(runs):
            raise DataError("it is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from None
        warn("it is not valid UTF-8 and was read as Windows-1252; save it as UTF-8 if that is wrong")
        return block.translate(_WINDOWS_1252)
    return block
