"""Reads the images in a record's message parts and columns, and gives each its place in a conversation.

An image is in the row itself, or in a file of the dataset's own folder. Nothing here fetches an address.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from djl_neo.calibration.input_limits import MAX_ROW_IMAGES, DataError
from djl_neo.calibration.omissions import omit
from djl_neo.model.image import Image, ImageError, is_data_address
from djl_neo.store.entry import is_inside

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".avif")
OUTSIDE = "images outside the dataset's folder or with an absolute path"
AT_AN_ADDRESS = "images at an address, which is never fetched"

IMAGE_COLUMN = re.compile(r"(image|img|picture|photo)s?(_?(\d+|paths?|urls?|files?|names?|bytes|base64))?|file_?names?")
_ADDRESS = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_ABSOLUTE = re.compile(r"/|~/|[a-z]:|file:", re.IGNORECASE)
_SIGNATURES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL)
_SIGNATURES_IN_BASE64 = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")
# Where the APIs keep an image within a part, the content before its name. Keys are lowercase, without underscores.
_ENCODED, _WRAPPERS = ("bytes", "data", "base64"), ("imageurl", "image", "source", "inlinedata", "url", "path")


class LeftOut(Exception):
    """An image that we will not read. Its row stays, and a warning counts it under this message."""


@dataclass(frozen=True)
class ImageFolder:
    """Where one data file's rows may have their images."""

    find: Callable[[str], Image | None]  # by a name within the dataset's folder; None if there is no such file
    subfolder: str = ""  # in which the data file lies


@dataclass
class _Record:
    folder: ImageFolder | None
    place: str
    left_out: dict[str, None] = field(default_factory=dict)


_RECORD: ContextVar[_Record | None] = ContextVar("images", default=None)


@contextmanager
def reading_images(folder: ImageFolder | None, place: str) -> Iterator[None]:
    """For one record. Outside this block, images are omitted like any other part that is not text."""
    before = _RECORD.set(record := _Record(folder, place))
    try:
        yield
    finally:
        _RECORD.reset(before)
    for what in record.left_out:
        omit(what)


def is_reading_images() -> bool:
    return _RECORD.get() is not None


def is_image_part(fields: dict[str, Any]) -> bool:
    """`fields` are a message part's, under keys in lowercase and without underscores."""
    match fields:
        case {"inlinedata": {"mimeType": str(kind)} | {"mime_type": str(kind)}}:
            return kind.startswith("image/")
        case {"type": kind}:
            return kind in ("image", "image_url", "input_image")
    return len(fields) == 1 and isinstance(fields.get("image", fields.get("imageurl")), dict)  # Bedrock's


def read_part(fields: dict[str, Any]) -> list[Image | None]:
    """Its image, or nothing if that is left out. None marks the place of one that a column holds."""
    if (source := _source(fields)) is None:
        return [None]
    return [image] if (image := _read(*source)) else []


def read_columns(cells: dict[str, Any]) -> dict[str, list[Image | None]]:
    """The columns that hold images, with None for each that is left out."""
    found = {}
    for name, cell in cells.items():
        values = [each for each in (cell if isinstance(cell, list) else [cell]) if each is not None]
        sources = list(map(_source, values))
        if sources and all(
            source and (_is_image(name, *source) or _is_linked_by_datasets(value))
            for value, source in zip(values, sources, strict=True)
        ):
            found[name] = [_read(*source) for source in sources if source]
    return found


def _source(value: Any, is_encoded: bool = False) -> tuple[str | bytes, bool] | None:
    """The bytes, address or path within a part or a cell, and whether its key says that a string is base64."""
    if isinstance(value, dict):
        fields = {str(key).lower().replace("_", ""): item for key, item in value.items()}
        name = next((name for name in (*_ENCODED, *_WRAPPERS, "fileid") if fields.get(name)), None)
        if name == "fileid":
            return "stored://", False  # with the API's provider
        return _source(fields[name], name in _ENCODED) if name else None
    if isinstance(value, str) and value.strip():
        return value.strip(), is_encoded
    return (value, True) if isinstance(value, bytes) else None


def _is_image(column: str, source: str | bytes, _: bool) -> bool:
    """A column called `image` may also name a container's, and one of any name may hold an image's bytes."""
    if isinstance(source, bytes):
        return bool(_SIGNATURES.match(source) or IMAGE_COLUMN.fullmatch(column))
    if not IMAGE_COLUMN.fullmatch(column):
        return False
    is_elsewhere = bool(_ADDRESS.match(source)) and not column.startswith("file")
    is_inline = is_data_address(source) or source.startswith(_SIGNATURES_IN_BASE64)
    return is_inline or is_elsewhere or source[-8:].lower().endswith(SUFFIXES)


def _is_linked_by_datasets(value: Any) -> bool:
    """Its image columns may have any name, and hold a path in place of the bytes."""
    return (
        isinstance(value, dict) and value.keys() == {"bytes", "path"} and str(value["path"]).lower().endswith(SUFFIXES)
    )


def _read(source: str | bytes, is_encoded: bool) -> Image | None:
    record = _RECORD.get()
    assert record
    try:
        if isinstance(source, bytes):
            image = Image.of_bytes(source)
        elif is_encoded or is_data_address(source) or source.startswith(_SIGNATURES_IN_BASE64):
            image = Image.of_base64(source)
        else:
            image = _find(source.replace("\\", "/"), record.folder)
    except LeftOut as reason:
        record.left_out[str(reason)] = None
        return None
    except ImageError as error:
        raise DataError(f"its image {error}") from None
    return replace(image, place=record.place)


def _find(path: str, folder: ImageFolder | None) -> Image:
    """Relative to the data file, or else to the dataset's folder."""
    if _ADDRESS.match(path):
        raise LeftOut(AT_AN_ADDRESS)
    if folder is None:
        raise LeftOut("images given by a path, which needs a folder or an S3 prefix")
    names = [posixpath.normpath(posixpath.join(base, path)) for base in (folder.subfolder, "")]
    if _ABSOLUTE.match(path) or not is_inside(names[0]):
        raise LeftOut(OUTSIDE)
    for name in filter(is_inside, dict.fromkeys(names)):
        if image := folder.find(name):
            return image
    raise ImageError("is no file beside the data; give its path from the data file's folder")


def place_images(messages: list[dict[str, Any]], images: list[Image | None]) -> list[dict[str, Any]]:
    """Puts a record's `images` where its messages have an empty image part or `<image>`, or else before the question.

    Only messages that then have an image keep their `parts`.
    """
    parts = [each.get("parts", [each["content"]]) for each in messages]
    if any(images) and not any(None in each for each in parts):
        parts = [[piece for part in each for piece in _split_at_marks(part)] for each in parts]
        if all(isinstance(part, str) for each in parts for part in each):
            first = next((number for number, each in enumerate(messages) if each["role"] != "system"), 0)
            parts[first] = [*[None] * len(images), *parts[first]]
    places = sum(each.count(None) for each in parts)
    if places != len(images) and (places or any(images)):
        omit("images that a message names and its row lacks" if places > len(images) else "images without a place")
    waiting, placed = iter(images), []
    for message, own in zip(messages, parts, strict=True):
        own = [filled for part in own if (filled := next(waiting, None) if part is None else part)]
        plain = {key: value for key, value in message.items() if key != "parts"}
        placed.append(plain | {"parts": own} if any(isinstance(part, Image) for part in own) else plain)
    if sum(isinstance(part, Image) for each in placed for part in each.get("parts", ())) > MAX_ROW_IMAGES:
        raise DataError(f"it has more than {MAX_ROW_IMAGES} images; split the row")
    return placed


def _split_at_marks(part: str | Image) -> list[str | Image | None]:
    if not isinstance(part, str):
        return [part]
    return [None if piece == "<image>" else piece for piece in re.split("\n?(<image>)\n?", part)]
