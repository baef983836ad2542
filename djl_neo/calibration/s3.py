"""Reads data from S3: one object, or all under a prefix."""

import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from djl_neo.calibration.dataset import DataSource
from djl_neo.calibration.folders import DEFAULT_SPLIT, choose_files
from djl_neo.calibration.images import SUFFIXES, ImageFolder
from djl_neo.calibration.omissions import Notes
from djl_neo.calibration.records import format_of
from djl_neo.calibration.rows import Row
from djl_neo.errors import NeoError
from djl_neo.model.image import Image, refuse_large
from djl_neo.store.entry import digest_of
from djl_neo.store.transfer import s3_client

_NOT_FOUND = ("404", "NoSuchKey", "NoSuchBucket")
_DENIED = ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")


class _Object(NamedTuple):
    key: str
    size: int
    etag: str


class _Listing(NamedTuple):
    objects: list[_Object]
    warnings: list[str]
    images: dict[str, _Object]  # by their names under the prefix


@dataclass(kw_only=True)
class S3Data(DataSource):
    def __post_init__(self) -> None:
        self._bucket, _, self._key = self.label[len("s3://") :].partition("/")
        self._prefix = self._key.rstrip("/") + "/" if self._key else ""
        if not self._bucket:
            raise self.error("it names no bucket; write s3://bucket/key or s3://bucket/prefix/")

    def digest(self) -> str:
        # An ETag changes whenever the content does, so a warm start needs no download.
        return digest_of([(format_of(entry.key), entry.size, entry.etag) for entry in self._listing.objects])

    def key(self) -> dict[str, Any]:
        """With every image under the prefix, since only a download would tell which of them the rows name."""
        images = {name: [entry.size, entry.etag] for name, entry in self._listing.images.items()}
        return super().key() | ({"images": digest_of(images)} if images else {})

    def _find_image(self, name: str) -> Image | None:
        """It is downloaded only if its row is sampled."""
        if not (entry := self._listing.images.get(name)):
            return None
        refuse_large(entry.size)

        @cache
        def read() -> bytes:
            with tempfile.TemporaryDirectory(prefix="djl-neo-data-") as scratch:
                self._download(entry, copy := Path(scratch, "image"))
                return copy.read_bytes()

        return Image(f"s3://{self._bucket}/{entry.key}", read)

    def _read(self, notes: Notes) -> Iterator[Row]:
        objects, warnings, _ = self._listing
        for warning in warnings:
            notes.warn(f"{self.option}: {self.label}: {warning}")
        with tempfile.TemporaryDirectory(prefix="djl-neo-data-") as scratch:
            copy = Path(scratch, "object")
            for entry in objects:
                self._download(entry, copy)
                subfolder = posixpath.dirname(entry.key.removeprefix(self._prefix))
                folder = None if entry.key == self._key else ImageFolder(self._find_image, subfolder)
                yield from self._read_file(copy, f"s3://{self._bucket}/{entry.key}", notes, folder)

    def _download(self, entry: _Object, path: Path) -> None:
        try:
            with self._client() as client, path.open("wb") as file:
                # IfMatch: what we read is what the digest, and so the cache key, describes.
                reply = client.get_object(Bucket=self._bucket, Key=entry.key, IfMatch=entry.etag)
                with closing(reply["Body"]) as body:
                    shutil.copyfileobj(body, file, 1 << 20)
        except OSError as error:
            problem = f"{entry.key} ({entry.size:,} bytes) could not be copied to {tempfile.gettempdir()}"
            raise NeoError(f"{self.option}: {problem} ({error.strerror}); set TMPDIR to a larger disk") from None

    @cached_property
    def _listing(self) -> _Listing:
        with self._client() as client:
            if single := self._find_object(client):
                if self.config or self.split != DEFAULT_SPLIT:
                    raise self.error("a single object has no splits or configs; remove calib_split and calib_config")
                return _Listing([single], [], {})
            prefix = self._prefix
            found = {
                item["Key"].removeprefix(prefix): _Object(item["Key"], item["Size"], item["ETag"])
                for page in client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
                for item in page.get("Contents", ())
                if not item["Key"].endswith("/")
            }
        if not found:
            raise self.error("there is no such object, and none under that prefix; correct the address")
        with self._explained(self.label):
            names, warnings = choose_files(list(found), self.split, self.config, self.reads_images)
        images = {name: found[name] for name in found if self.reads_images and name.lower().endswith(SUFFIXES)}
        return _Listing([found[name] for name in names], warnings, images)

    def _find_object(self, client: Any) -> _Object | None:
        """Asks for the object before listing, since a role may be allowed to read and not to list."""
        if not self._key or self._key.endswith("/"):
            return None
        try:
            head = client.head_object(Bucket=self._bucket, Key=self._key)
        except client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in (*_NOT_FOUND, *_DENIED):
                return None
            raise
        return _Object(self._key, head["ContentLength"], head["ETag"])

    @contextmanager
    def _client(self) -> Iterator[Any]:
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

        try:
            with closing(s3_client()) as client:
                yield client
        except NoCredentialsError:
            raise self.error("there are no AWS credentials; give the host a role, or pack the data") from None
        except ParamValidationError:
            raise self.error("that is not a valid bucket name; write s3://bucket/key") from None
        except ClientError as error:
            code = error.response["Error"]["Code"]
            if code in _NOT_FOUND:
                raise self.error(f"S3 does not have it ({code}); correct the address") from None
            if code in _DENIED:
                raise self.error(f"S3 refused ({code}); allow s3:GetObject, and s3:ListBucket for a prefix") from None
            reason = "it changed during the build" if code == "PreconditionFailed" else f"S3 answered {code}"
            raise NeoError(f"{self.option}: {self.label}: {reason}; start again") from None
        except BotoCoreError as error:
            reason = f"S3 could not be reached ({type(error).__name__})"
            raise NeoError(f"{self.option}: {self.label}: {reason}; check the network, or pack the data") from None
