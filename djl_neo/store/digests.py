"""Computes the SHA-256 of files in parallel, and caches each digest for as long as its file is unchanged."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FORMAT_VERSION = 1
SECOND = 10**9


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(1 << 20))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()


def signature(path: Path) -> list[int]:
    """File metadata that changes with the content. It has the ctime, since programs can set the mtime back."""
    status = os.stat(path)
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def signatures(paths: Iterable[Path]) -> dict[Path, list[int] | None]:
    """Signatures of files and their links. Unlike digests, they reveal one that was replaced and then put back."""
    return {path: [*signature(path), path.lstat().st_ctime_ns] if path.exists() else None for path in paths}


def _is_settled(changed_ns: int) -> bool:
    """Whether a further write would change the ctime. One within the same tick of the clock would not."""
    tick = 2 * SECOND if changed_ns % SECOND == 0 else SECOND // 50
    return time.time_ns() - changed_ns > tick


class Digests:
    """The digests that this host has computed, saved in `file` if there is one. Losing them costs only time."""

    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        self.learned: dict[str, list] = {}
        self._known = self._read()

    def of(self, paths: Iterable[Path]) -> dict[Path, str]:
        digests = {path: self.recall(path) for path in paths}
        unknown = [path for path, digest in digests.items() if not digest]
        with ThreadPoolExecutor() as pool:  # hashlib releases the interpreter lock
            digests.update(zip(unknown, pool.map(self._hash, unknown), strict=True))
        return digests

    def recall(self, path: Path) -> str:
        """The remembered digest, or "" if the file is new, changed or absent."""
        match self._known.get(os.path.abspath(path)):
            case [remembered, str(digest)] if path.exists() and remembered == signature(path):
                return digest
        return ""

    def reload(self) -> None:
        """Adds what other processes have saved."""
        self._known |= self._read() | self.learned

    def record(self, path: Path, digest: str) -> None:
        """Records, without hashing, the digest of a file that we have just written, linked or verified."""
        self._learn(path, signature(path), digest)

    def save(self, temporary: Path) -> None:
        """Merges the new digests with those that other processes have saved, and drops those of deleted files."""
        assert self.file
        files = {path: known for path, known in (self._read() | self.learned).items() if os.path.exists(path)}
        temporary.write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}), encoding="ascii")
        temporary.replace(self.file)
        self.learned = {}

    def _hash(self, path: Path) -> str:
        before = signature(path)
        settled = _is_settled(before[-1])
        digest = hash_file(path)
        if settled:
            self._learn(path, before, digest)
        return digest

    def _learn(self, path: Path, signature: list[int], digest: str) -> None:
        name = os.path.abspath(path)
        self._known[name] = self.learned[name] = [signature, digest]

    def _read(self) -> dict[str, list]:
        try:
            saved = json.loads(self.file.read_bytes()) if self.file else None
        except (OSError, ValueError):
            return {}
        match saved:
            case {"format_version": version, "files": dict(files)} if version == FORMAT_VERSION:
                return files
        return {}
