"""Store entries in an S3 bucket, which the hosts of a fleet share.

    <prefix>/<kind>/<key>/files/<sha256>    a file's content
    <prefix>/<kind>/<key>/entry.json        the list of files, written last: without it there is no entry

Objects are named by content because S3 has no locks. Two hosts may upload the same key at once, with engines that
differ in their bytes, and whichever entry.json lands last still lists files that agree with it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from djl_neo.errors import InputError, NeoError

logger = logging.getLogger(__name__)

ENTRY_FILE = "entry.json"
FORMAT_VERSION = 1
KINDS = ("checkpoints", "deployments")
FILES_AT_ONCE = 4
PARTS_AT_ONCE = 8
PART_BYTES = 32 << 20
DELETIONS_PER_REQUEST = 1000


class BucketError(NeoError):
    """The bucket cannot be reached, refuses the request, or holds a damaged entry."""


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
        """Fills the empty `folder` with a checked copy of the entry. After a miss or a failure it is empty still."""
        with self._explained(f"download {self.location(kind, key)}"):
            entry = self._read_entry(kind, key)
            if entry is None:
                return False
            logger.info("Downloading %s (%.0f MB)", self.location(kind, key), _size(entry) / 1e6)
            try:
                _in_parallel(lambda name: self._download_file(entry, name, folder), entry["files"])
                (folder / ENTRY_FILE).write_text(json.dumps(entry, indent=2) + "\n", encoding="utf-8")
            except BaseException:
                shutil.rmtree(folder)
                folder.mkdir()
                raise
        return True

    def upload(self, kind: str, key: str, folder: Path) -> None:
        """Publishes the entry in `folder`. Objects already there are replaced, which repairs a damaged entry."""
        with self._explained(f"upload to {self.location(kind, key)}"):
            listing = (folder / ENTRY_FILE).read_bytes()
            entry = _parse_entry(listing, kind, key)
            logger.info("Uploading %.0f MB to %s", _size(entry) / 1e6, self.location(kind, key))
            client = self._client
            distinct = {file["sha256"]: name for name, file in entry["files"].items()}
            _in_parallel(lambda name: self._upload_file(entry, name, folder), distinct.values())
            client.put_object(Bucket=self.name, Key=self._object(kind, key, ENTRY_FILE), Body=listing)

    def remove(self, kind: str, key: str) -> None:
        with self._explained(f"remove {self.location(kind, key)}"):
            # The listing goes first, so that no host starts on an entry that is half gone.
            self._client.delete_object(Bucket=self.name, Key=self._object(kind, key, ENTRY_FILE))
            objects = [{"Key": item["Key"]} for item in self._list(self._object(kind, key, "files/"))]
            for start in range(0, len(objects), DELETIONS_PER_REQUEST):
                batch = {"Objects": objects[start : start + DELETIONS_PER_REQUEST], "Quiet": True}
                if refused := self._client.delete_objects(Bucket=self.name, Delete=batch).get("Errors"):
                    raise BucketError(f"{refused[0]['Key']}: {refused[0]['Message']}")

    def entries(self) -> list[dict[str, Any]]:
        """Every entry's entry.json, with `size_bytes`, `modified` and `complete`.

        What a cut upload left behind is listed too, as incomplete, so that it can be pruned.
        """
        with self._explained(f"list {self.url}"):
            return [self._describe(kind, key, objects) for kind in KINDS for key, objects in self._by_key(kind).items()]

    def _by_key(self, kind: str) -> dict[str, list[dict[str, Any]]]:
        start = f"{self._prefix}{kind}/"
        groups = defaultdict(list)
        for item in self._list(start):
            # A prefix may be shared, and `checkpoints/` is a popular name: other objects are not ours to prune.
            if ours := re.fullmatch(r"([^/]+)/(entry\.json|files/[0-9a-f]{64})", item["Key"].removeprefix(start)):
                groups[ours[1]].append(item)
        return groups

    def _describe(self, kind: str, key: str, objects: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            entry = self._read_entry(kind, key)
        except BucketError as error:
            logger.warning("%s: %s", self.location(kind, key), error)
            entry = None
        sizes = {PurePosixPath(item["Key"]).name: item["Size"] for item in objects}
        return {
            **(entry or {"kind": kind, "key": key, "inputs": {}, "files": {}}),
            "size_bytes": sum(sizes.values()),
            "modified": max(item["LastModified"] for item in objects).timestamp(),
            "complete": entry is not None
            and all(sizes.get(file["sha256"]) == file["size"] for file in entry["files"].values()),
        }

    def _read_entry(self, kind: str, key: str) -> dict[str, Any] | None:
        try:
            reply = self._client.get_object(Bucket=self.name, Key=self._object(kind, key, ENTRY_FILE))
        except self._client.exceptions.NoSuchKey:
            return None
        return _parse_entry(reply["Body"].read(), kind, key)

    def _download_file(self, entry: dict[str, Any], name: str, folder: Path) -> None:
        from botocore.exceptions import ClientError

        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._client.download_file(self.name, self._content(entry, name), str(path), Config=_transfer_config())
        except ClientError as error:
            if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                raise BucketError(f"the entry is damaged: {name} is missing") from error
            raise
        _verify(path, name, entry)

    def _upload_file(self, entry: dict[str, Any], name: str, folder: Path) -> None:
        _verify(folder / name, name, entry)
        self._client.upload_file(str(folder / name), self.name, self._content(entry, name), Config=_transfer_config())

    def _list(self, prefix: str) -> Iterator[dict[str, Any]]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix):
            yield from page.get("Contents", [])

    def _object(self, kind: str, key: str, name: str) -> str:
        return f"{self._prefix}{kind}/{key}/{name}"

    def _content(self, entry: dict[str, Any], name: str) -> str:
        return self._object(entry["kind"], entry["key"], f"files/{entry['files'][name]['sha256']}")

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        # botocore's own limits would spend minutes of the startup time on a bucket that cannot be reached.
        config = Config(
            connect_timeout=5, retries={"mode": "standard"}, max_pool_connections=FILES_AT_ONCE * PARTS_AT_ONCE
        )
        return boto3.Session().client("s3", config=config)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            from boto3.exceptions import Boto3Error
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError as error:
            raise BucketError(f"Cannot {action}: {error}; add boto3 to the image or to requirements.txt") from error
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, BucketError, OSError) as error:
            raise BucketError(f"Cannot {action}: {' '.join(str(error).split())}") from error


def _parse_entry(listing: bytes, kind: str, key: str) -> dict[str, Any]:
    try:
        entry = json.loads(listing)
        if entry["format_version"] != FORMAT_VERSION:
            raise BucketError(f"the entry has format {entry['format_version']}, which needs another version of djl_neo")
        sound = (entry["kind"], entry["key"]) == (kind, key) and all(
            _stays_inside(name) and re.fullmatch("[0-9a-f]{64}", file["sha256"]) and file["size"] >= 0
            for name, file in entry["files"].items()
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise BucketError(f"the entry is damaged: its {ENTRY_FILE} is not a list of its files")
    return entry


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _verify(path: Path, name: str, entry: dict[str, Any]) -> None:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    if digest.hexdigest() != entry["files"][name]["sha256"]:
        raise BucketError(f"the entry is damaged: {name} does not match its SHA-256 digest")


def _size(entry: dict[str, Any]) -> int:
    return sum(file["size"] for file in entry["files"].values())


def _transfer_config() -> Any:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES, max_concurrency=PARTS_AT_ONCE)


def _in_parallel(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    """Runs every transfer. After the first failure no further one starts, and those under way are waited for."""
    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        for finished in as_completed([pool.submit(transfer, name) for name in names]):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)
