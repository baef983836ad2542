"""SHA-256 of whole files, in parallel, remembered for as long as a file stays untouched."""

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
    """Changes with the content. Programs can set the modification time back, but not the change time."""
    status = os.stat(path)
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def signatures(paths: Iterable[Path]) -> dict[Path, list[int] | None]:
    """Unlike digests, these also tell of a file or link that was replaced and then put back."""
    return {path: [*signature(path), path.lstat().st_ctime_ns] if path.exists() else None for path in paths}


def _is_settled(changed_ns: int) -> bool:
    """A second write within one tick of the file system's clock would leave the signature as it is."""
    tick = 2 * SECOND if changed_ns % SECOND == 0 else SECOND // 50
    return time.time_ns() - changed_ns > tick


class Digests:
    """This host's memory of digests. Losing it costs only the time to hash again."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.learned: dict[str, list] = {}
        self._known = self._read()

    def of(self, paths: Iterable[Path]) -> dict[Path, str]:
        digests = {path: self._recall(path) for path in paths}
        unknown = [path for path, digest in digests.items() if not digest]
        with ThreadPoolExecutor() as pool:  # hashlib releases the interpreter lock
            digests.update(zip(unknown, pool.map(self._hash, unknown), strict=True))
        return digests

    def record(self, path: Path, digest: str) -> None:
        """Take on trust the digest of a file that we have just written, linked or checked."""
        self._learn(path, signature(path), digest)

    def save(self, temporary: Path) -> None:
        """Add what was learned to what other processes have saved, and forget files that are gone."""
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

    def _recall(self, path: Path) -> str:
        match self._known.get(os.path.abspath(path)):
            case [remembered, str(digest)] if remembered == signature(path):
                return digest
        return ""

    def _read(self) -> dict[str, list]:
        try:
            saved = json.loads(self.file.read_bytes())
        except (OSError, ValueError):
            return {}
        match saved:
            case {"format_version": version, "files": dict(files)} if version == FORMAT_VERSION:
                return files
        return {}
