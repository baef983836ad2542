"""Stores cache entries on this host's disk. Each is built under a lock in `staging/`, and appears by one rename."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from djl_neo.errors import Interrupted
from djl_neo.store.digests import Digests, hash_file
from djl_neo.store.entry import KEY_PATTERN, MANIFEST, UNFINISHED, CacheEntry, DamagedEntry, make_key, read_entry
from djl_neo.store.files import delete, flush, list_files
from djl_neo.store.holds import alone_with, hold
from djl_neo.store.inventory import additions
from djl_neo.store.location import Location

logger = logging.getLogger(__name__)

_UNFINISHED_SECONDS = 7 * 86_400  # for which an interrupted build is kept


class LocalCache:
    def __init__(self, location: Location) -> None:
        self.folder = location.folder
        self.searched = [folder for folder in (location.folder, location.read_only) if folder]
        self.digests = Digests(self.folder / "digests.json")
        self._mode = 0o700 if location.read_only else 0o777  # scratch space is shared with other users

    def find(self, kind: str, key: str, warn: bool = True) -> CacheEntry | None:
        """The entry, if it is there and every file has its digest. It is then held against pruning."""
        for root in self.searched:
            folder = root / kind / key
            if hold(folder):
                try:
                    return self._verify(read_entry(folder), kind, key)
                except (DamagedEntry, OSError) as damage:
                    if warn:
                        logger.warning("Not using the damaged cache entry %s: %s", folder, damage)
        return None

    def folders(self, kind: str) -> list[Path]:
        """Every entry's folder, sound or not, and nothing else that a user may keep beside them."""
        found = (folder for root in self.searched for folder in sorted((root / kind).glob("*")))
        return [folder for folder in found if KEY_PATTERN.fullmatch(folder.name)]

    def entries(self, kind: str) -> Iterator[CacheEntry]:
        """The entries whose manifest can be read. Their files are not checked."""
        for folder in self.folders(kind):
            with contextlib.suppress(DamagedEntry):
                yield read_entry(folder)

    @contextlib.contextmanager
    def locked(self, name: str, wait: bool = True, announce: str = "") -> Iterator[bool]:
        """Yield whether the lock was taken. The kernel releases it however its holder ends."""
        import filelock  # a warm start takes no lock, and the import costs more than the rest of the look-up

        self.folder.mkdir(self._mode, parents=True, exist_ok=True)
        (self.folder / "locks").mkdir(exist_ok=True)
        lock = filelock.FileLock(self.folder / "locks" / f"{name}.lock")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0)
        if wait and not lock.is_locked:
            if announce:
                logger.info("%s", announce)
            lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()

    @contextlib.contextmanager
    def staged(self, lock_name: str) -> Iterator[Path]:
        """A new folder for the holder of that lock, gone afterwards.

        Its name is never used again, since a killed builder's child may still be writing to the last one.
        """
        self._clear_staging(lock_name)
        folder = self.folder / "staging" / f"{lock_name}.{os.urandom(4).hex()}.partial"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            delete(folder)

    @contextlib.contextmanager
    def unfinished(self, name: str) -> Iterator[Path]:
        """A private folder for one build at a time. It outlasts a kill or an interruption, and no other ending."""
        key = make_key({"build": name, "user": os.getuid()})  # other users could not read it
        folder = self.folder / UNFINISHED / key
        with self.locked(key, announce=f"Waiting for another process, which is building {key}"):
            # A build empties and shortens what it finds here, so no link may lead it elsewhere.
            if folder.is_symlink() or folder.is_file() or any(path.is_symlink() for path in folder.rglob("*")):
                delete(folder)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # not every file system has modes
                folder.chmod(0o700)
                folder.touch()
            try:
                yield folder
            except Exception as error:
                if not isinstance(error, Interrupted):
                    delete(folder)
                raise
            delete(folder)

    def seal(
        self, staging: Path, kind: str, inputs: dict[str, Any], known: Mapping[str, str], release: str
    ) -> CacheEntry:
        """Write the manifest of a filled folder. `known` has the digests of files that need no hashing."""

        def describe(name: str) -> dict[str, Any]:
            path = staging / name
            return {"sha256": known.get(name) or hash_file(path), "size": path.stat().st_size}

        names = [name for name in list_files(staging) if name != MANIFEST]
        with ThreadPoolExecutor() as pool:
            flushed = pool.map(flush, [staging / name for name in names])
            files = dict(zip(names, pool.map(describe, names), strict=True))
            list(flushed)
        entry = CacheEntry(staging, kind, make_key(inputs), inputs, files, release)
        entry.write_manifest()
        flush(staging / MANIFEST)
        return entry

    def publish(self, staged: CacheEntry) -> CacheEntry:
        """Move a sealed folder to its key, in place of a damaged one. The caller holds the key's lock."""
        folder = self.folder / staged.kind / staged.key
        folder.parent.mkdir(exist_ok=True)
        self._retire(folder, staged.folder.with_suffix(".old.partial"))
        hold(staged.folder)
        staged.folder.rename(folder)
        entry = replace(staged, folder=folder)
        self.remember(entry)
        return entry

    def remember(self, entry: CacheEntry) -> None:
        """Note the digests of an entry whose files we have just written, or touched by linking to them."""
        for name, digest in entry.digests.items():
            self.digests.record(entry.folder / name, digest)
        self.save_digests()

    def remove(self, kind: str, key: str, even_in_use: bool = False) -> bool:
        """Removes an entry unless another process is using it. Returns whether it is gone."""
        folder = self.folder / kind / key
        if kind == UNFINISHED:
            with self.locked(key, wait=False) as abandoned:
                if abandoned:
                    delete(folder)
                return not folder.exists()
        with self.locked(key), self.staged(key) as staging, alone_with(folder) as unused:
            if not (unused or even_in_use):
                return False
            self._retire(folder, staging / "old")
        self.forget_sharing(kind, key)
        with self.locked("current"):
            if not (self.folder / "current").exists():
                delete(self.folder / "current")
        return True

    def forget_sharing(self, kind: str, key: str) -> None:
        """Deletes the marker files which say that a bucket has this entry."""
        for receipt in self.folder.glob(f"shared/{key}.{kind}.*"):
            delete(receipt)

    def set_current(self, deployment: Path) -> None:
        link = self.folder / "current"
        target = deployment.relative_to(self.folder) if deployment.is_relative_to(self.folder) else deployment
        if link.is_symlink() and link.readlink() == target:
            return
        try:
            with self.locked("current"), self.staged("current") as staging:
                (staging / "current").symlink_to(target)
                (staging / "current").replace(link)
        except OSError as error:
            logger.warning("%s cannot be made to lead to the deployment: %s", link, error)

    def keep(self, subfolder: str, name: str, content: bytes) -> None:
        """Writes, whole or not at all, a file whose loss costs only time."""
        with contextlib.suppress(OSError), self.locked(subfolder), self.staged(subfolder) as staging:
            (staging / name).write_bytes(content)
            (self.folder / subfolder).mkdir(exist_ok=True)
            (staging / name).replace(self.folder / subfolder / name)

    def save_digests(self) -> None:
        if self.digests.learned:
            # A full disk must not stop a warm start.
            with contextlib.suppress(OSError), self.locked("digests"), self.staged("digests") as staging:
                self.digests.save(staging / "digests.json")

    def sweep(self) -> None:
        """Remove what killed builds left behind: staging folders whose lock nobody holds, and long unused states."""
        for folder in self.folders(UNFINISHED):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _UNFINISHED_SECONDS:
                    self.remove(UNFINISHED, folder.name)
        for name in {path.name.partition(".")[0] for path in self.folder.glob("staging/*.partial")}:
            with contextlib.suppress(OSError), self.locked(name, wait=False) as abandoned:
                if abandoned:
                    self._clear_staging(name)

    def _clear_staging(self, lock_name: str) -> None:
        for leftover in self.folder.glob(f"staging/{lock_name}.*.partial"):
            logger.info("Removing %s, left by an interrupted build", leftover)
            delete(leftover)

    @staticmethod
    def _retire(folder: Path, hidden: Path) -> None:
        """Deletes a folder after renaming it, so that nobody sees half an entry."""
        if os.path.lexists(folder):
            folder.rename(hidden)
            delete(hidden)

    def _verify(self, entry: CacheEntry, kind: str, key: str) -> CacheEntry:
        if (entry.kind, entry.key, make_key(entry.inputs)) != (kind, key, key):
            raise DamagedEntry(f"{MANIFEST} describes another entry")
        if added := additions(entry.folder, entry.files):
            raise DamagedEntry(f"{added[0]} is not in {MANIFEST}")
        root = entry.folder.resolve()
        for name, listed in entry.files.items():
            path = entry.folder / name
            if not path.is_file():
                raise DamagedEntry(f"{name} is missing")
            if not path.resolve().is_relative_to(root):
                raise DamagedEntry(f"{name} is a link that leads outside the entry")
            if path.stat().st_size != listed["size"]:
                raise DamagedEntry(f"{name} has {path.stat().st_size} bytes instead of {listed['size']}")
        found = self.digests.of(entry.folder / name for name in entry.files)
        self.save_digests()
        for name, digest in entry.digests.items():
            if found[entry.folder / name] != digest:
                raise DamagedEntry(f"{name} does not match its digest")
        return entry
