"""Keeps cache entries that are in use from being pruned.

Each process that uses an entry holds a shared lock on its manifest, and pruning needs an exclusive one. The kernel
releases the lock when the process ends. `filelock` has no shared locks.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from djl_neo.store.entry import MANIFEST

MAX_HELD = 64  # far more than one build uses; a long prebuild list must not run out of descriptors
_held: dict[tuple[int, int], int] = {}  # open descriptors by (device, inode), oldest first


def hold(folder: Path) -> bool:
    """Keeps an entry from being pruned while this process lives. False if it is gone already."""
    try:
        descriptor = os.open(folder / MANIFEST, os.O_RDONLY)
    except OSError:
        return folder.exists()
    with contextlib.suppress(OSError):  # a read-only mount may have no locks, and nobody prunes it
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    status = os.fstat(descriptor)
    _release(status)
    _held[status.st_dev, status.st_ino] = descriptor
    if len(_held) > MAX_HELD:
        os.close(_held.pop(next(iter(_held))))
    with contextlib.suppress(OSError):
        if os.path.samestat(status, os.stat(folder / MANIFEST)):
            return True
    return hold(folder)  # it was pruned while we waited, and perhaps built again


@contextlib.contextmanager
def alone_with(folder: Path) -> Iterator[bool]:
    """Yields whether no other process holds the entry. If so, none can until the block ends."""
    with contextlib.ExitStack() as stack:
        alone = True
        try:
            manifest = stack.enter_context(open(folder / MANIFEST, "r+b"))  # NFS locks only what is open for writing
            _release(os.fstat(manifest.fileno()))
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # without a manifest, nobody can be using it
            alone = not isinstance(error, BlockingIOError)
        yield alone


def _release(status: os.stat_result) -> None:
    if (descriptor := _held.pop((status.st_dev, status.st_ino), None)) is not None:
        os.close(descriptor)
