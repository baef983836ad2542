"""djl_neo_output.json, which lists what we put into a user's folder, and how a folder differs from its list."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from djl_neo.store.digests import hash_file
from djl_neo.store.entry import DamagedEntry, is_inside, read_entry
from djl_neo.store.files import list_files

INVENTORY = "djl_neo_output.json"

# By relative path: a SHA-256. The first release gave only the size of a file above 1 MiB.
Listing = Mapping[str, str | int | None]
Hasher = Callable[[Iterable[Path]], Mapping[Path, str]]


class _Inventory(BaseModel):
    format_version: Literal[1]
    files: dict[str, str | int | None]


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    paths = list(paths)
    with ThreadPoolExecutor() as pool:
        return dict(zip(paths, pool.map(hash_file, paths), strict=True))


def write_inventory(folder: Path) -> None:
    digests = hash_files(folder / name for name in list_files(folder))
    files: dict[str, str | int | None] = {path.relative_to(folder).as_posix(): digests[path] for path in digests}
    (folder / INVENTORY).write_text(_Inventory(format_version=1, files=files).model_dump_json(indent=2), "utf-8")


def read_inventory(folder: Path) -> Listing | None:
    with contextlib.suppress(OSError, ValidationError):
        files = _Inventory.model_validate_json((folder / INVENTORY).read_bytes()).files
        return files if all(map(is_inside, files)) else None
    return None


def listing_of(folder: Path) -> Listing | None:
    """Of an output folder, or of a cache entry wherever it lies now."""
    with contextlib.suppress(DamagedEntry):
        return read_inventory(folder) or read_entry(folder).digests
    return None


def differences(folder: Path, listing: Listing, hasher: Hasher = hash_files) -> dict[str, str]:
    """By name: `missing`, `changed`, or `added` for weights that a runtime might load beside the listed ones."""
    present = {name: folder / name for name in listing if (folder / name).is_file()}
    digests = hasher(path for name, path in present.items() if isinstance(listing[name], str))
    found = dict.fromkeys(listing.keys() - present.keys(), "missing")
    found |= {name: "changed" for name, path in present.items() if listing[name] != (digests.get(path) or _size(path))}
    weights = (path.name for path in folder.glob("*.safetensors") if not path.name.startswith("adapter_"))
    found |= {name: "added" for name in weights if name not in listing}
    return dict(sorted(found.items()))


def _size(path: Path) -> int:
    return path.stat().st_size
