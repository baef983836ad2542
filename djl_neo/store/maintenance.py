"""Lists, prunes and verifies what is stored: `djl-neo cache list`, `cache prune` and `verify`."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.store.bucket import EntryStatus
from djl_neo.store.cache import Cache
from djl_neo.store.entry import (
    CHECKPOINTS,
    KEY_PATTERN,
    KINDS,
    MANIFEST,
    REJECTIONS,
    UNFINISHED,
    DamagedEntry,
    digest_of,
    read_entry,
)
from djl_neo.store.files import size_of
from djl_neo.store.holds import hold
from djl_neo.store.inventory import INVENTORY, differences, listing_of
from djl_neo.store.location import FOLDER_NAME, is_cache

DAY = 86_400
# An upload under way looks just like an interrupted one, so an incomplete entry in the bucket is kept this long.
UPLOAD_GRACE = DAY
SHORTEST_KEY = 6


@dataclass(frozen=True)
class Stored:
    kind: str
    key: str
    location: str
    where: str  # local, read-only or bucket
    method: str | None
    runtime: str | None
    size_bytes: int
    modified: float
    complete: bool
    current: bool = False  # the latest deployment, or part of what it was made from

    def describe(self) -> dict[str, Any]:
        modified = datetime.fromtimestamp(self.modified, timezone.utc).isoformat(timespec="seconds")
        return asdict(self) | {"modified": modified}


def stored(cache: Cache, on_disk: bool = True) -> list[Stored]:
    """Every entry, the newest first. Sizes are checked here, and digests when an entry is used."""
    found = list(_on_disk(cache)) if on_disk else []
    if cache.bucket:
        found += [(each, cache.bucket.location(each.kind, each.key), "bucket") for each in cache.bucket.entries()]
    current = _current_keys(cache)
    entries = [
        Stored(kind, key, location, where, *_method_and_runtime(inputs), size, modified, complete, key in current)
        for (kind, key, inputs, size, modified, complete), location, where in found
    ]
    return sorted(entries, key=lambda entry: -entry.modified)


def choose(entries: Sequence[Stored], keys: Sequence[str], days: float | None, everything: bool) -> list[Stored]:
    """The entries to prune: those that are named, old enough, or all. With no such choice, what is not current.

    Other hosts' needs cannot be seen from here, so only an explicit choice takes a complete entry from the bucket.
    """
    entries = [entry for entry in entries if entry.where != "read-only"]
    for key in keys:
        if len(key) < SHORTEST_KEY or len({entry.key for entry in entries if entry.key.startswith(key)}) != 1:
            raise InputError(
                f"--key {key} does not name one removable entry; "
                f"give at least {SHORTEST_KEY} characters of a key that djl-neo cache list shows"
            )

    def is_chosen(entry: Stored) -> bool:
        age = time.time() - entry.modified
        if everything or keys:
            return everything or entry.key.startswith(tuple(keys))
        if not entry.complete:
            return entry.where == "local" or age > UPLOAD_GRACE
        return not entry.current and (entry.where == "local" if days is None else age >= days * DAY)

    return [entry for entry in entries if is_chosen(entry)]


def remove(cache: Cache, entries: Sequence[Stored]) -> list[Stored]:
    """Removes the entries. Returns those that stay, because another process is using them."""
    cache.local.sweep()
    in_use = []
    for entry in entries:
        if entry.where == "bucket" and cache.bucket:
            cache.bucket.remove(entry.kind, entry.key)
            cache.local.forget_sharing(entry.kind, entry.key)
        elif not cache.local.remove(entry.kind, entry.key):
            in_use.append(entry)
    return in_use


def _on_disk(cache: Cache) -> Iterator[tuple[EntryStatus, str, str]]:
    for kind in (*KINDS, UNFINISHED):
        for folder in cache.local.folders(kind):
            inputs, size, complete = {}, size_of(folder) if kind == UNFINISHED else 0, False
            with contextlib.suppress(DamagedEntry, OSError):
                entry = read_entry(folder)
                inputs, size = entry.inputs, entry.size_bytes
                complete = all((folder / name).stat().st_size == file["size"] for name, file in entry.files.items())
            where = "local" if folder.parent.parent == cache.local.folder else "read-only"
            try:
                modified = (folder / MANIFEST if complete else folder).lstat().st_mtime
            except FileNotFoundError:  # another process has just removed it
                continue
            yield EntryStatus(kind, folder.name, inputs, size, modified, complete), str(folder), where


def _method_and_runtime(inputs: dict[str, Any]) -> tuple[str | None, str | None]:
    match inputs:
        case {"method": str(method), "runtime": str(runtime)}:
            return method, runtime
        case {"recipe": {"method": str(method)}}:
            return method, None
    return None, None


def _current_keys(cache: Cache) -> set[str]:
    """The keys that the latest start needs to be warm again: its deployment, checkpoint and rejected candidates."""
    try:
        deployment = read_entry(cache.local.folder / "current")
    except DamagedEntry:
        return set()
    keys = {deployment.key, deployment.original_key}
    for checkpoint in cache.local.entries(CHECKPOINTS):
        if digest_of(checkpoint.model_digests) == deployment.inputs.get("checkpoint"):
            any_recipe = checkpoint.inputs | {"recipe": None}
            rejected = cache.local.entries(REJECTIONS)
            keys.add(checkpoint.key)
            keys.update(entry.key for entry in rejected if entry.inputs | {"recipe": None} == any_recipe)
    return keys


def verify(folder: Path) -> dict[str, Any]:
    """Hashes every file of a deployment, a packed folder or a cache again, and compares it with its listed digest."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; name a deployment, a packed folder or a cache")
    caches = [cache for cache in (folder, folder / FOLDER_NAME) if is_cache(cache)]
    entries = [entry for cache in caches for kind in KINDS for entry in sorted(cache.glob(f"{kind}/*"))]
    stored = [folder] if (folder / INVENTORY).exists() or (folder / MANIFEST).exists() else []
    if not stored and not caches:
        raise InputError(
            f"{folder} has no {INVENTORY} or {MANIFEST} to check it against; name a cache, or a folder that "
            "`build --output`, `pack` or a Neo job made"
        )
    stored += [entry for entry in entries if KEY_PATTERN.fullmatch(entry.name)]
    files, sizes_only, problems = 0, 0, dict[str, str]()
    for each in filter(hold, stored):
        listing = listing_of(each)
        record = INVENTORY if (each / INVENTORY).exists() else MANIFEST
        found = differences(each, listing) if listing else {record: "unreadable"}
        problems |= {(each / name).relative_to(folder).as_posix(): fault for name, fault in found.items()}
        files += len(listing or ())
        sizes_only += sum(isinstance(value, int) for value in (listing or {}).values())
    return {"files": files, "sizes_only": sizes_only, "problems": problems}
