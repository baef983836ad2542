"""Lists our files in an output folder (djl_neo_output.json), and finds how a folder differs from its list."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from djl_neo.model.files import COMPANION_PATTERNS, PROSE, is_named
from djl_neo.store.digests import Digests
from djl_neo.store.entry import DamagedEntry, is_inside, read_entry
from djl_neo.store.files import list_files

INVENTORY = "djl_neo_output.json"

# What some loader reads from a model's folder. Nobody edits the first kind by hand.
WEIGHTS_AND_VOCABULARY = (
    *("*.safetensors", "*.bin", "*.engine", "*.index.json", "adapter_config.json"),
    *("tokenizer.json", "*.model", "tekken.json"),
)
_SETTINGS = ("config.json", "params.json", "*quant*.json", "djl_neo.json", *COMPANION_PATTERNS)
_LOADED_FOLDERS = ("additional_chat_templates", "custom_generate")

# By relative path: a SHA-256. The first release gave only the size of a file above 1 MiB.
Listing = Mapping[str, str | int | None]
Hasher = Callable[[Iterable[Path]], Mapping[Path, str]]


class _Inventory(BaseModel):
    format_version: Literal[1]
    files: dict[str, str | int | None]


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Reads every file, and takes no digest from this host's memory."""
    return Digests().of(paths)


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


def is_loaded(name: str) -> bool:
    """Whether a file at this relative path has a part in what the model computes."""
    if "/" in name:
        return name.rpartition("/")[0] in _LOADED_FOLDERS
    return is_named(name, (*WEIGHTS_AND_VOCABULARY, *_SETTINGS)) and not is_named(name, PROSE)


def additions(folder: Path, listed: Collection[str]) -> list[str]:
    """Files that a loader would read beside the listed ones. Others, such as a log, do no harm."""
    paths = (path for place in ("", *_LOADED_FOLDERS) for path in (folder / place).glob("*") if not path.is_dir())
    names = (path.relative_to(folder).as_posix() for path in paths)
    # After --no-engine there is no config.json: the user's own trtllm-build writes it, with the engines.
    expected = () if "config.json" in listed else ("config.json", "*.engine")
    return sorted(name for name in names if name not in listed and is_loaded(name) and not is_named(name, expected))


def differences(folder: Path, listing: Listing, hasher: Hasher = hash_files) -> dict[str, str]:
    """By name: `missing`, `changed` or `added`."""
    present = {name: folder / name for name in listing if (folder / name).is_file()}
    digests = hasher(path for name, path in present.items() if isinstance(listing[name], str))
    actual = {name: digests.get(path) or path.stat().st_size for name, path in present.items()}
    found = dict.fromkeys(listing.keys() - present.keys(), "missing")
    found |= {name: "changed" for name in present if listing[name] != actual[name]}
    found |= dict.fromkeys(additions(folder, listing), "added")
    return dict(sorted(found.items()))
