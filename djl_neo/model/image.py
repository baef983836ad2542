"""An image from a row or a request: its encoded bytes, checked by their header and decoded as vLLM decodes them."""

import base64
import binascii
import hashlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

MAX_BYTES = 32_000_000
MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would hand some others to outside programs
_BROKEN = "is broken, or is no PNG, JPEG, WebP, GIF, BMP or TIFF; save it again as one of those"


class ImageError(Exception):
    """Its message follows "the image", and quotes nothing of it."""


@dataclass(frozen=True)
class Image:
    identity: str  # a digest, or a file's whole path
    read: Callable[[], bytes] = field(repr=False, compare=False)
    place: str = field(default="", repr=False, compare=False)  # of its row, for an error; none if it was captured

    @staticmethod
    def of_bytes(data: bytes) -> "Image":
        """Checks its header, which is quick at any size."""
        image = Image(hashlib.sha256(data).hexdigest(), lambda: data)
        image.pixels()
        return image

    @staticmethod
    def of_base64(text: str) -> "Image":
        """With or without the head of a data address, and in either alphabet."""
        encoded = unquote(text.partition(",")[2] if is_data_address(text) else text)
        try:
            return Image.of_bytes(base64.urlsafe_b64decode(encoded + "=="))
        except (binascii.Error, ValueError):
            raise ImageError("is not valid base64; encode it again") from None

    @staticmethod
    def of_file(path: Path, read: Callable[[], bytes]) -> "Image":
        """Reads no more than its header."""
        with path.open("rb") as file, _opened(file):
            return Image(str(path.resolve()), read)

    def pixels(self) -> int:
        with _opened(self.read()) as image:
            return image.width * image.height

    def decode(self) -> Any:
        """Pillow's image in RGB: upright, and on white where it is transparent."""
        import PIL.Image
        import PIL.ImageOps

        with _opened(self.read()) as image:
            image.load()
            with suppress(Exception):  # a camera's damaged metadata
                image = PIL.ImageOps.exif_transpose(image)
            if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
                image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def data_address(self) -> str:
        with _opened(data := self.read()) as image:
            return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def template_parts(parts: Iterable[str | Image]) -> list[dict[str, str]]:
    """A message's content as the chat templates of vision-language models take it."""
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]


def is_data_address(text: str) -> bool:
    return text[:5].lower() == "data:"


def refuse_large(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"has {size:,} bytes, and the limit is {MAX_BYTES:,}; scale it down or compress it")


@contextmanager
def _opened(data: bytes | BinaryIO) -> Iterator[Any]:
    import PIL.Image

    file = io.BytesIO(data) if isinstance(data, bytes) else data
    refuse_large(file.seek(0, io.SEEK_END))
    too_large = ImageError(f"has more than {MAX_PIXELS:,} pixels; scale it down")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)  # our limit is lower
            image = PIL.Image.open(file, formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image
    except (ImageError, MemoryError):
        raise
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # its decoders raise many kinds
        raise ImageError(_BROKEN) from None
