"""Reads and writes serving.properties exactly as DJL Serving does, in the syntax of java.util.Properties."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from djl_neo.errors import InputError

PROPERTIES_FILE = "serving.properties"
MAX_FILE_BYTES = 1 << 20
IMAGE_TIMEOUT = 1200  # the LMI images' MODEL_LOADING_TIMEOUT

# Java's white space is narrower than Python's, and so is its idea of a line break.
_SPACE = " \t\f"
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_KEY_AND_SEPARATOR = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_ESCAPED = {"\\": "\\\\"} | {character: "\\" + letter for letter, character in _CONTROLS.items()}


class Property(NamedTuple):
    key: str
    value: str
    line: int


def read_properties(path: Path) -> dict[str, str]:
    """The file's keys and values. As in Java, the last of two equal keys wins."""
    return {entry.key: entry.value for entry in read_file(path)[0]}


def read_file(path: Path) -> tuple[list[Property], str]:
    """The entries in the order of the file, and the encoding that it turned out to have."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); make it a readable text file.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a properties file; keep only settings in it.")
    encoding = _encoding(content)
    text = content.decode(encoding, errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not text in an encoding that we can tell; save it as UTF-8.")
    return list(parse_entries(text, str(path))), encoding


def parse_entries(text: str, origin: str = PROPERTIES_FILE) -> Iterator[Property]:
    for number, line in _logical_lines(text):
        head = _KEY_AND_SEPARATOR.match(line)
        assert head is not None  # Every part of the pattern is optional.
        where = f"{origin} line {number}"
        yield Property(_unescape(head[1], where), _unescape(line[head.end() :], where), number)


def format_properties(properties: Mapping[str, str]) -> str:
    """ASCII only: the server reads the file once as Latin-1 and once as UTF-8, and nothing else survives both."""
    lines = []
    for key, value in properties.items():
        key = re.sub(r"[ =:#!]", r"\\\g<0>", _escape(key))
        value = re.sub(r"^ ", r"\\ ", _escape(value))
        lines.append(f"{key}={value}\n")
    return "".join(lines)


def write_properties(path: Path, properties: Mapping[str, str]) -> None:
    Path(path).write_bytes(format_properties(properties).encode("ascii"))


def loading_timeout(properties: Mapping[str, str]) -> int:
    """The seconds that DJL Serving gives a model to load. The places are in the server's order of precedence."""
    places = (
        os.environ.get("SAGEMAKER_STARTUP_TIMEOUT"),
        properties.get("option.model_loading_timeout"),
        os.environ.get("MODEL_LOADING_TIMEOUT"),
    )
    return next((int(text) for text in places if text and text.strip().isdecimal()), IMAGE_TIMEOUT)


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if content.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        return "latin-1"  # Java's own encoding for these files
    return "utf-8"


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joins lines that end in a backslash, and drops comments and blank lines."""
    parts: list[str] = []
    first = 0
    for number, line in enumerate(_LINE_BREAK.split(text), start=1):
        line = line.lstrip(_SPACE)
        if not parts:
            if not line or line[0] in "#!":
                continue
            first = number
        if (len(line) - len(line.rstrip("\\"))) % 2 == 0:
            yield first, "".join(parts) + line
            parts = []
        elif len(line) > 1:
            parts.append(line[:-1])
    if parts:
        yield first, "".join(parts)


def _unescape(text: str, where: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if code == "u":
            raise InputError(f"{where} has \\u without four hexadecimal digits; write a backslash as \\\\, or use /.")
        return chr(int(code[1:], 16)) if len(code) == 5 else _CONTROLS.get(code, code)

    # Escapes are UTF-16 units, so two of them may make one character.
    return _ESCAPE.sub(character, text).encode("utf-16-be", "surrogatepass").decode("utf-16-be", "surrogatepass")


def _escape(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        return _ESCAPED.get(match[0]) or "".join(f"\\u{unit}" for unit in units)

    return re.sub(r"[^ -~]|\\", escaped, text)
