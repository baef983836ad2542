"""Looks entries up on this host's disk and then in the bucket, and stores new ones in both.

A failure of the bucket is only a warning, unless the caller's job is to fill it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from djl_neo.store.bucket import Bucket, BucketError
from djl_neo.store.entry import (
    CHECKPOINTS,
    DEPLOYMENTS,
    MANIFEST,
    REJECTIONS,
    CacheEntry,
    DamagedEntry,
    changed_inputs,
    digest_of,
    make_key,
    read_entry,
)
from djl_neo.store.files import delete, place_files
from djl_neo.store.local import LocalCache
from djl_neo.store.location import Location, locate
from djl_neo.version import __version__

logger = logging.getLogger(__name__)

CHANGES_SHOWN = 6
LATEST_COMPARED = 3  # how many of the bucket's newest entries are compared to explain a miss
# Exception classes by name, since botocore, which defines two of them, may not be installed.
UNREACHABLE = {"ImportError", "ConnectionError", "NoCredentialsError"}


class Cache:
    def __init__(self, location: Location, must_share: bool = False) -> None:
        self.must_share = must_share  # a failed upload is then an error, not a warning
        self.local = LocalCache(location)
        self.bucket = Bucket(location.bucket) if location.bucket else None
        self.bucket_failure: BucketError | None = None
        self._reachable = True

    def building(self, key: str) -> contextlib.AbstractContextManager[bool]:
        """The lock under which an entry is fetched or built, so that of several starts only one does it."""
        return self.local.locked(key, announce=f"Waiting for another process, which is building {key}")

    def fetch(self, kind: str, key: str, is_sound: Callable[[CacheEntry], bool] = lambda _: True) -> CacheEntry | None:
        """Finds the entry on disk, where another process may just have built it, else downloads it. Needs its lock."""
        if (entry := self.local.find(kind, key, warn=False)) and is_sound(entry):
            return entry
        if self.bucket and self._reachable:
            with self._tolerating_bucket(), self.local.staged(key) as staging:
                if self.bucket.download(kind, key, staging) and is_sound(fetched := self._downloaded(staging, key)):
                    entry = self.local.publish(fetched)
                    self._note_shared(entry)
                    return entry
        return None

    def commit(
        self,
        staging: Path,
        kind: str,
        inputs: dict[str, Any],
        known: Mapping[str, str] | None = None,
        made_from: CacheEntry | None = None,
    ) -> CacheEntry:
        """Publishes a filled staging folder as the entry for these inputs. The caller holds the key's lock.

        An entry that reuses the weights of `made_from` records that entry's release, since known faults go by release.
        """
        release = made_from.release if made_from else __version__
        entry = self.local.publish(self.local.seal(staging, kind, inputs, known or {}, release))
        self.local.forget_sharing(kind, entry.key)  # the receipt was for the entry that this one replaces
        return entry

    def share(self, entry: CacheEntry, fresh: bool) -> None:
        """Uploads an entry. Unless it is `fresh` from a build, it goes up only if the bucket lacks it."""
        if self.must_share and self.bucket_failure and not self._reachable:
            raise self.bucket_failure
        if not self.bucket or not self._reachable or (not (fresh or self.must_share) and self._receipt(entry).exists()):
            return
        with (
            self.local.locked(f"upload-{entry.key}", wait=self.must_share) as alone,
            self._tolerating_bucket(self.must_share),
        ):
            if alone:
                if fresh or not self.bucket.has(entry.kind, entry.key):
                    self._upload(entry, self.bucket)
                self._note_shared(entry)

    def _upload(self, entry: CacheEntry, bucket: Bucket) -> None:
        """A rejected checkpoint is uploaded without its weights, since other hosts need only its report."""
        if entry.kind != REJECTIONS:
            bucket.upload(entry.kind, entry.key, entry.folder)
            return
        with self.local.staged(f"upload-{entry.key}") as staging:
            place_files(entry.folder, entry.files.keys() - entry.model_digests.keys(), staging)
            self.local.seal(staging, entry.kind, entry.inputs, {}, entry.release)
            bucket.upload(entry.kind, entry.key, staging)

    def discard(self, deployment: Path) -> Path | None:
        """Removes a deployment and all that share its engine. Returns one that is read-only, and so stays."""
        folders = self.local.folders(DEPLOYMENTS)
        if deployment.resolve() not in [folder.resolve() for folder in folders]:
            return None
        key = _original_key(deployment.resolve())
        folders = [folder for folder in folders if _original_key(folder) == key]
        for folder in folders:
            self.local.remove(DEPLOYMENTS, folder.name, even_in_use=True)
        if self.bucket:
            with self._tolerating_bucket():
                self.bucket.remove(DEPLOYMENTS, key)
        if kept := next(filter(Path.exists, folders), None):
            return kept
        logger.info("Discarded the deployment %s", key)
        return None

    def explain_miss(self, kind: str, inputs: dict[str, Any], ask_bucket: bool) -> str:
        """How the nearest stored entry differs from the one that is wanted."""
        stored = {entry.key: entry.inputs for entry in self.local.entries(kind)}
        if ask_bucket and self.bucket and self._reachable:
            with contextlib.suppress(BucketError):
                stored |= self.bucket.latest_inputs(kind, LATEST_COMPARED)
        if make_key(inputs) in stored:
            return "the stored one cannot be used"
        if not stored:
            return "none is stored"
        key, changes = min(((key, changed_inputs(old, inputs)) for key, old in stored.items()), key=lambda c: len(c[1]))
        more = f" and {len(changes) - CHANGES_SHOWN} more" if len(changes) > CHANGES_SHOWN else ""
        return f"the nearest, {key[:12]}, differs in {', '.join(changes[:CHANGES_SHOWN]) or 'its format'}{more}"

    def built_inputs(self, ask_bucket: bool) -> list[dict[str, Any]] | None:
        """The inputs of all checkpoints and rejections. None if the bucket may have some, which only a key finds."""
        kinds = CHECKPOINTS, REJECTIONS
        local = [entry.inputs for kind in kinds for entry in self.local.entries(kind)]
        if not (ask_bucket and self.bucket and self._reachable):
            return local
        with self._tolerating_bucket():
            try:
                return None if any(map(self.bucket.has_any, kinds)) else local
            except BucketError as error:
                if _is_unreachable(error):  # else a role may be allowed to read objects but not to list them
                    raise
        return None

    def shared_with_same_weights(self, inputs: dict[str, Any]) -> list[str]:
        """The keys of the bucket's checkpoints that have the weights which these inputs ask for."""
        if self.bucket and self._reachable:
            with contextlib.suppress(BucketError):  # a role may be allowed to read objects but not to list them
                return self.bucket.with_same_weights(inputs)
        return []

    @staticmethod
    def _downloaded(staging: Path, key: str) -> CacheEntry:
        entry = read_entry(staging)
        if make_key(entry.inputs) != key:
            raise DamagedEntry(f"The bucket's entry {key} was built from other inputs than its key says")
        return entry

    def _receipt(self, entry: CacheEntry) -> Path:
        """A marker file which says that the bucket has the entry, so that a warm start need not ask it."""
        url = self.bucket.url if self.bucket else ""
        return self.local.folder / "shared" / f"{entry.key}.{entry.kind}.{digest_of(url)[:16]}"

    def _note_shared(self, entry: CacheEntry) -> None:
        self._receipt(entry).parent.mkdir(exist_ok=True)
        self._receipt(entry).touch()

    @contextlib.contextmanager
    def _tolerating_bucket(self, required: bool = False) -> Iterator[None]:
        try:
            yield
        except (BucketError, DamagedEntry) as error:
            if required:
                raise
            logger.warning("%s. Going on without it", str(error).rstrip("."))
            self.bucket_failure = BucketError(str(error))
            # Every further request would wait as long again for the same answer.
            if _is_unreachable(error):
                self._reachable = False


def open_cache(build_cache_dir: str | None, home: Path | None, must_share: bool = False) -> Cache:
    """Opens the cache that the option names, and removes what killed builds left in it."""
    location = locate(build_cache_dir, home)
    if location.read_only:
        # A read-only model folder is usual, as on SageMaker. A read-only folder that the user named is a mistake.
        level = logging.WARNING if build_cache_dir and not location.bucket else logging.INFO
        logger.log(level, "%s cannot be written, so new results go to %s", location.read_only, location.folder)
    cache = Cache(location, must_share)
    if must_share and cache.bucket:
        cache.bucket.require_access()  # report a missing bucket before the build, not after it
    cache.local.sweep()
    return cache


def _is_unreachable(error: Exception) -> bool:
    return not UNREACHABLE.isdisjoint(kind.__name__ for kind in type(error.__cause__).__mro__)


def _original_key(deployment: Path) -> str:
    with contextlib.suppress(DamagedEntry):
        return read_entry(deployment).original_key
    return deployment.name


def copy_entry(folder: Path, other_cache: Path) -> Path:
    """Copy an entry into a cache folder that nobody is using yet, such as one that ships beside a model."""
    # A variant (the same engine under other properties) is found only through its original, so copy that.
    original = folder.with_name(_original_key(folder))
    entry = read_entry(original)
    target = other_cache / entry.kind / entry.key
    delete(target)
    place_files(original, [*entry.files, MANIFEST], target)
    return target
