"""Stores cache entries in an S3 bucket, which the hosts of a fleet share.

    <prefix>/<kind>/<key>/files/<sha256>    a file's content
    <prefix>/<kind>/<key>/entry.json        the list of files, written last: without it there is no entry
    <prefix>/weights/<weights key>/<key>    empty: an index of the checkpoints that have the same weights

Objects are named by content because S3 has no locks. Two hosts may upload the same key at once, with engines that
differ in their bytes, and whichever entry.json lands last still lists files that agree with it.
"""

import logging
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from djl_neo.errors import InputError, NeoError
from djl_neo.store import transfer
from djl_neo.store.digests import hash_file
from djl_neo.store.entry import (
    CHECKPOINTS,
    KEY_PATTERN,
    KINDS,
    MANIFEST,
    CacheEntry,
    DamagedEntry,
    read_entry,
    weights_key,
)

logger = logging.getLogger(__name__)

DELETIONS_PER_REQUEST = 1000
OUR_OBJECT = re.compile(rf"({KEY_PATTERN.pattern})/({re.escape(MANIFEST)}|files/[0-9a-f]{{64}})")


class BucketError(NeoError):
    """The bucket cannot be reached, refuses the request, or holds a damaged entry."""


class EntryStatus(NamedTuple):
    kind: str
    key: str
    inputs: dict[str, Any]
    size_bytes: int
    modified: float
    complete: bool  # every file is there, with its listed size


class Bucket:
    """The entries under one `s3://bucket/prefix`."""

    def __init__(self, url: str) -> None:
        address = re.fullmatch(r"s3://([A-Za-z0-9._-]+)(?:/(.*))?", url.strip(), re.IGNORECASE)
        if not address:
            raise InputError(f"option.build_cache_dir={url} names no bucket; write it as s3://bucket/prefix")
        self.name = address[1]
        prefix = (address[2] or "").strip("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{self.name}/{prefix}".rstrip("/")

    def location(self, kind: str, key: str) -> str:
        return f"{self.url}/{kind}/{key}"

    def download(self, kind: str, key: str, folder: Path) -> bool:
        """Fills the empty `folder` with a verified copy of the entry. After a miss or a failure it is still empty."""
        with self._explained(f"download {self.location(kind, key)}"):
            try:
                entry = self._download_manifest(kind, key, folder)
                if entry:
                    logger.info("Downloading %s (%.0f MB)", self.location(kind, key), entry.size_bytes / 1e6)
                    transfer.in_parallel(partial(self._download_file, entry), entry.files)
            except BaseException:
                shutil.rmtree(folder)
                folder.mkdir()
                raise
        return entry is not None

    def upload(self, kind: str, key: str, folder: Path) -> None:
        """Publishes the entry in `folder`. Objects already there are replaced, which repairs a damaged entry."""
        with self._explained(f"upload to {self.location(kind, key)}"):
            entry = _expected_entry(folder, kind, key)
            logger.info("Uploading %.0f MB to %s", entry.size_bytes / 1e6, self.location(kind, key))
            client = self._client  # created before the threads that share it
            distinct = {digest: name for name, digest in entry.digests.items()}
            transfer.in_parallel(partial(self._upload_file, entry), distinct.values())
            manifest = (folder / MANIFEST).read_bytes()
            client.put_object(Bucket=self.name, Key=self._object(kind, key, MANIFEST), Body=manifest)
            if kind == CHECKPOINTS:
                client.put_object(Bucket=self.name, Key=self._by_weights(entry.inputs) + key, Body=b"")

    def remove(self, kind: str, key: str) -> None:
        with self._explained(f"remove {self.location(kind, key)}"):
            entry = self._manifest(kind, key) if kind == CHECKPOINTS else None
            # The manifest goes first, so that no host starts on an entry that is half gone.
            self._client.delete_object(Bucket=self.name, Key=self._object(kind, key, MANIFEST))
            objects = [{"Key": item["Key"]} for item in self._list(self._object(kind, key, "files/"))]
            objects += [{"Key": self._by_weights(entry.inputs) + key}] if entry else []
            for start in range(0, len(objects), DELETIONS_PER_REQUEST):
                batch = {"Objects": objects[start : start + DELETIONS_PER_REQUEST], "Quiet": True}
                if refused := self._client.delete_objects(Bucket=self.name, Delete=batch).get("Errors"):
                    raise BucketError(f"{refused[0]['Key']}: {refused[0]['Message']}")

    def entries(self) -> list[EntryStatus]:
        """Every entry. What an interrupted upload left behind is listed as incomplete, so that it can be pruned."""
        with self._explained(f"list {self.url}"):
            return [self._describe(kind, key, objects) for kind in KINDS for key, objects in self._by_key(kind).items()]

    def has(self, kind: str, key: str) -> bool:
        """Whether that entry is there, and complete."""
        with self._explained(f"list {self.location(kind, key)}"):
            objects = self._by_key(kind, key).get(key)
            return bool(objects and self._describe(kind, key, objects).complete)

    def with_same_weights(self, inputs: dict[str, Any]) -> list[str]:
        """The keys of the checkpoints that share `weights_key(inputs)`."""
        start = self._by_weights(inputs)
        with self._explained(f"list {self.url}"):
            return list(filter(KEY_PATTERN.fullmatch, (item["Key"].removeprefix(start) for item in self._list(start))))

    def latest_inputs(self, kind: str, count: int) -> dict[str, dict[str, Any]]:
        """The inputs of the `count` entries that were uploaded last, by key."""
        with self._explained(f"list {self.url}"):
            modified = {key: max(item["LastModified"] for item in items) for key, items in self._by_key(kind).items()}
            latest = (self._manifest(kind, key) for key in sorted(modified, key=modified.__getitem__)[-count:])
            return {entry.key: entry.inputs for entry in latest if entry}

    def has_any(self, kind: str) -> bool:
        with self._explained(f"list {self.url}"):
            listed = self._client.list_objects_v2(Bucket=self.name, Prefix=f"{self._prefix}{kind}/", MaxKeys=1)
            return bool(listed.get("Contents"))

    def require_access(self) -> None:
        with self._explained(f"list {self.url}"):
            self._client.list_objects_v2(Bucket=self.name, Prefix=self._prefix, MaxKeys=1)

    def _by_key(self, kind: str, only: str = "") -> dict[str, list[dict[str, Any]]]:
        start = f"{self._prefix}{kind}/"
        groups = defaultdict(list)
        for item in self._list(start + only):
            # A prefix may be shared, and `checkpoints/` is a popular name: other objects are not ours to prune.
            if ours := OUR_OBJECT.fullmatch(item["Key"].removeprefix(start)):
                groups[ours[1]].append(item)
        return groups

    def _describe(self, kind: str, key: str, objects: list[dict[str, Any]]) -> EntryStatus:
        entry = self._manifest(kind, key)
        sizes = {PurePosixPath(item["Key"]).name: item["Size"] for item in objects}
        complete = entry is not None and all(sizes.get(file["sha256"]) == file["size"] for file in entry.files.values())
        modified = max(item["LastModified"] for item in objects).timestamp()
        return EntryStatus(kind, key, entry.inputs if entry else {}, sum(sizes.values()), modified, complete)

    def _manifest(self, kind: str, key: str) -> CacheEntry | None:
        """The entry's manifest, or None if it is absent or damaged."""
        with tempfile.TemporaryDirectory() as scratch, suppress(DamagedEntry):
            return self._download_manifest(kind, key, Path(scratch))
        return None

    def _download_manifest(self, kind: str, key: str, folder: Path) -> CacheEntry | None:
        try:
            reply = self._client.get_object(Bucket=self.name, Key=self._object(kind, key, MANIFEST))
        except self._client.exceptions.NoSuchKey:
            return None
        (folder / MANIFEST).write_bytes(reply["Body"].read())
        return _expected_entry(folder, kind, key)

    def _download_file(self, entry: CacheEntry, name: str) -> None:
        path = entry.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            transfer.download(self._client, self.name, self._content(entry, name), path)
        except self._client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                raise DamagedEntry(f"{name} is missing") from error
            raise
        _verify(entry, name)

    def _upload_file(self, entry: CacheEntry, name: str) -> None:
        _verify(entry, name)
        transfer.upload(self._client, self.name, self._content(entry, name), entry.folder / name)

    def _list(self, prefix: str) -> Iterator[dict[str, Any]]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix):
            yield from page.get("Contents", [])

    def _object(self, kind: str, key: str, name: str) -> str:
        return f"{self._prefix}{kind}/{key}/{name}"

    def _by_weights(self, inputs: dict[str, Any]) -> str:
        return f"{self._prefix}weights/{weights_key(inputs)}/"

    def _content(self, entry: CacheEntry, name: str) -> str:
        return self._object(entry.kind, entry.key, f"files/{entry.files[name]['sha256']}")

    @cached_property
    def _client(self) -> Any:
        return transfer.s3_client()

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError as error:
            raise BucketError(f"Cannot {action}: {error}; add botocore to the image or to requirements.txt") from error
        try:
            yield
        except (BotoCoreError, ClientError, BucketError, DamagedEntry, OSError) as error:
            raise BucketError(f"Cannot {action}: {' '.join(str(error).split())}") from error


def _expected_entry(folder: Path, kind: str, key: str) -> CacheEntry:
    entry = read_entry(folder)
    if (entry.kind, entry.key) != (kind, key):
        raise DamagedEntry(f"{MANIFEST} describes another entry")
    return entry


def _verify(entry: CacheEntry, name: str) -> None:
    if hash_file(entry.folder / name) != entry.files[name]["sha256"]:
        raise DamagedEntry(f"{name} does not match its digest")
