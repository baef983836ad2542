"""Keeps in the build cache what a pass over a dataset found of its images, so that a warm start reads no row."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from djl_neo.store.entry import digest_of
from djl_neo.store.local import LocalCache

FORMAT_VERSION = 1
_FOLDER = "surveys"


class Survey(BaseModel):
    has_images: bool = False
    names: list[str] = []  # that the rows had us look for in the dataset's folder, whether or not we could read them


def remembered(cache: LocalCache | None, dataset: Any, survey: Callable[[], Survey]) -> Survey:
    """`dataset` is all that decides the rows, as JSON."""
    name = f"{digest_of([FORMAT_VERSION, dataset])}.json"
    for folder in cache.searched if cache else ():
        with suppress(OSError, ValidationError):  # a missing or damaged one only costs a pass
            return Survey.model_validate_json((folder / _FOLDER / name).read_bytes())
    found = survey()
    if cache:
        cache.keep(_FOLDER, name, found.model_dump_json().encode())
    return found
