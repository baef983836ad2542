"""Finds the digests of a model's files, and reads or downloads no more of the weights than a lookup needs.

A weight file's digest comes from this host's memory, from the Hub's listing, or from hashing it. Where no stored entry
could match, it is hashed when the build first reads from it, so that the page cache serves both from one read.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.model.files import weight_files
from djl_neo.model.source import ModelSource
from djl_neo.pipeline.inputs import model_files
from djl_neo.store.digests import signatures
from djl_neo.store.entry import NOT_HASHED, digest_of, weights_key
from djl_neo.store.local import LocalCache

_LISTINGS, _LISTING_VERSION = "listings", 1
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class ModelFiles:
    """A model's files at one moment. `digests` has NOT_HASHED for the weight files that nobody has read yet."""

    def __init__(self, folder: Path, cache: LocalCache, listed: Mapping[str, str] | None = None) -> None:
        """`listed` has the Hub's digests of weight files, which then need not be in the folder."""
        self.folder, self._cache, self.listed = folder, cache, listed or {}
        self._weights = [file.relative_to(folder).as_posix() for file in weight_files(folder, self.listed)]
        self._signatures = self._current_signatures()
        self._hashing: dict[str, Future[Any]] = {}
        self._threads = ThreadPoolExecutor()
        self.digests = {
            name: cache.digests.recall(folder / name) or self.listed.get(name, NOT_HASHED)
            for name in model_files(folder, self.listed)
        }
        self.hash(self.digests.keys() - self._weights)

    @classmethod
    def hashed(cls, folder: Path, cache: LocalCache) -> "ModelFiles":
        files = cls(folder, cache)
        files.hash(files.digests)
        return files

    @classmethod
    def for_lookup(cls, source: ModelSource, cache: LocalCache) -> "ModelFiles":
        """Downloads a Hub model's weights only if the Hub does not give their digests."""
        if source.local or not (listing := _listing(source, cache)):
            return cls(source.folder(), cache)
        folder = source.without_weights(*(name for name, digest in listing.items() if not digest))
        return cls(folder, cache, {name: digest for name, digest in listing.items() if digest})

    @property
    def unhashed(self) -> list[str]:
        return [name for name, digest in self.digests.items() if digest == NOT_HASHED]

    def hash(self, names: Iterable[str]) -> None:
        wanted = [name for name in names if self.digests[name] == NOT_HASHED]
        for name in wanted:
            self.will_read(self.folder / name)
        for name in wanted:
            self.digests[name] = self._hashing[name].result()[self.folder / name]
        self._cache.save_digests()

    def will_read(self, file: Path) -> None:
        """Starts to hash it, beside the reader."""
        name = file.relative_to(self.folder).as_posix()
        if self.digests.get(name) == NOT_HASHED and name not in self._hashing:
            self._hashing[name] = self._threads.submit(self._cache.digests.of, [file])

    def hash_if_stored(self, wanted: list[dict[str, Any]], stored: list[dict[str, Any]] | None) -> None:
        """Hashes the weights, unless no `stored` inputs can match the `wanted` ones. None stands for any inputs."""

        def blanked(inputs: dict[str, Any], model: dict[str, str]) -> str:
            return weights_key(inputs | {"model": model | dict.fromkeys(self.unhashed, NOT_HASHED)})

        def may_match(stored: list[dict[str, Any]]) -> bool:
            keys = {blanked(each, self.digests) for each in wanted}
            return any(blanked(each, each.get("model", {})) in keys for each in stored)

        if stored and may_match(stored):
            self.hash(self.unhashed[:1])  # the first shard is enough to tell most fine-tunes apart
        if stored is None or may_match(stored):
            self.hash(self.unhashed)

    def fingerprints(self) -> dict[str, str]:
        """The digests, with that of a few samples for each weight file. They name a build, and never a result."""
        return self.digests | {name: _fingerprint(self.folder / name) for name in self._weights}

    def read_so_far(self) -> dict[str, str]:
        """The digests of at least those files that have been read from."""
        self.hash(list(self._hashing))
        self._require_signatures()
        return {name: digest for name, digest in self.digests.items() if digest != NOT_HASHED}

    def has(self, digests: Mapping[str, str]) -> bool:
        self.hash(digests.keys() & self.digests.keys())
        return digests.items() <= self.digests.items()

    def require_unchanged(self) -> None:
        """Completes the digests. A result built from other bytes than its key names would be a wrong hit for good."""
        self.hash(self.digests)
        self._require_signatures()
        for path, digest in self._cache.digests.of(self._signatures).items():  # a write may not have moved the clock
            if digest != self.digests[path.relative_to(self.folder).as_posix()]:
                raise _changed(path)

    def _require_signatures(self) -> None:
        before, now = self._signatures, self._current_signatures()
        if changed := [path for path in before.keys() | now.keys() if before.get(path) != now.get(path)]:
            raise _changed(min(changed))

    def _current_signatures(self) -> dict[Path, list[int] | None]:
        names = model_files(self.folder, self.listed)
        return signatures(self.folder / name for name in names if name not in self.listed)


def _changed(path: Path) -> InputError:
    return InputError(f"{path} changed during the build; start again once it is complete")


def _fingerprint(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for number in range(_SAMPLES):
            file.seek(size * number // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _listing(source: ModelSource, cache: LocalCache) -> dict[str, str]:
    """A commit's listing never changes. It is kept, so that a host without the weights can start without the Hub."""
    name = f"{digest_of([source.location, source.commit])}.json"
    for folder in cache.searched:
        with suppress(OSError, ValueError):
            match json.loads((folder / _LISTINGS / name).read_bytes()):
                case {"format_version": version, "files": dict(files)} if version == _LISTING_VERSION:
                    return files
    if files := source.listing():
        cache.keep(_LISTINGS, name, json.dumps({"format_version": _LISTING_VERSION, "files": files}).encode())
    return files
