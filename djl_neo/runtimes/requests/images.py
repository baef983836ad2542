"""Reads a chat request's images. They must be in the request: a client cannot make us fetch an address or a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from djl_neo.model.image import MAX_PIXELS, Image, ImageError, is_data_address
from djl_neo.runtimes.requests.schemas import ChatRequest, bad_input

MAX_IMAGES = 16


def read_parts(request: ChatRequest) -> list[list[str | Image]]:
    """Each message's texts and images, in order."""
    if sum(part.get("type") == "image_url" for each in request.messages for part in each.parts) > MAX_IMAGES:
        raise bad_input(f"the request has more than {MAX_IMAGES} images; send fewer")
    if request.truncate or request.add_special_tokens:
        raise bad_input("a request with images can have neither truncation nor add_special_tokens; leave them out")
    with refusing_broken_images():
        messages = [list(map(_read_part, each.parts)) or [each.content] for each in request.messages]
        if sum(part.pixels() for parts in messages for part in parts if isinstance(part, Image)) > MAX_PIXELS:
            raise bad_input(f"the images have more than {MAX_PIXELS:,} pixels together; scale them down")
    return messages


@contextmanager
def refusing_broken_images() -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise bad_input(f"an image {error}") from None


def _read_part(part: dict[str, Any]) -> str | Image:
    match part:
        case {"type": "image_url", "image_url": {"url": str(address)} | str(address)} if is_data_address(address):
            return Image.of_base64(address)
        case {"type": "image_url"}:
            raise bad_input("image_url.url must be a data address (data:image/png;base64,...), since none is fetched")
    return part["text"]
