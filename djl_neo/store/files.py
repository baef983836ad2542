"""Copies, links, lists and deletes files. Copies share blocks where the file system can."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FICLONE = 0x40049409  # Linux: share the blocks until either file is written (XFS, Btrfs)


def list_files(folder: Path) -> list[str]:
    """Relative names of everything but real folders."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def size_of(folder: Path) -> int:
    """The bytes of its files, which another process may be removing."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(Path(parent, name)).st_size
    return size


def place_files(source: Path, names: Iterable[str], target: Path, link: bool = False) -> None:
    """Copy files in parallel. `link` is for cache entries alone: both names of a hard link see every later edit."""

    def place(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if link:
            with contextlib.suppress(OSError):  # another disk, or a file system without links
                os.link(source / name, target / name)
                return
        _copy(source / name, target / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(place, names))


def _copy(source: Path, target: Path) -> None:
    with open(source, "rb") as reader, open(target, "xb") as writer, contextlib.suppress(OSError):
        fcntl.ioctl(writer, FICLONE, reader.fileno())
        return
    shutil.copyfile(source, target)


def flush(path: Path) -> None:
    """Wait until the disk has the file. A network disk may admit only now that it is full."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    """Remove a file or folder, if it can be. A symbolic link goes, and what it leads to stays."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
