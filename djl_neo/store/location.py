"""Finds the cache's folder from `option.build_cache_dir`, with a scratch folder in place of a read-only one."""

import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from djl_neo.errors import InputError, NeoError
from djl_neo.store.entry import KINDS, MANIFEST

FOLDER_NAME = "djl_neo_cache"


@dataclass(frozen=True)
class Location:
    folder: Path  # new entries go here
    read_only: Path | None = None  # the folder that was asked for, if it cannot be written; still searched for hits
    bucket: str | None = None


def locate(build_cache_dir: str | Path | None, home: Path | None) -> Location:
    """Resolve `option.build_cache_dir`, creating nothing. `home` is the folder of serving.properties, if any."""
    given = str(build_cache_dir or "")
    bucket = given if given.startswith("s3://") else None
    if given and not bucket:
        if "://" in given:
            raise InputError(
                f"option.build_cache_dir={given} is neither a folder nor an s3:// prefix; give one of them"
            )
        wanted = (home or Path.cwd()) / os.path.expanduser(given)
        if wanted.exists() and not wanted.is_dir():
            raise InputError(f"option.build_cache_dir={given} is a file; give a folder or an s3:// prefix")
    elif home:
        wanted = home / FOLDER_NAME
    else:
        wanted = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "djl_neo"
    wanted = Path(os.path.abspath(wanted))
    if is_writable(wanted):
        return Location(wanted, bucket=bucket)
    return Location(_scratch(), read_only=wanted, bucket=bucket)


def is_cache(folder: Path) -> bool:
    """Whether a folder is a cache, perhaps an emptied one."""
    has_entries = any(any(folder.glob(f"{kind}/*/{MANIFEST}")) for kind in KINDS)
    return has_entries or ((folder / "locks").is_dir() and (folder / "staging").is_dir())


def is_writable(folder: Path) -> bool:
    """Whether a folder can be written, or made. A read-only mode counts even for root, who could ignore it."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK) and bool(existing.stat().st_mode & 0o222)


def _scratch() -> Path:
    folder = Path(tempfile.gettempdir()) / f"{FOLDER_NAME}-{os.getuid()}"
    if os.path.lexists(folder):
        status = folder.lstat()
        # Anyone can make a folder of this name, and what lies in it would be served.
        if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
            raise NeoError(
                f"The scratch cache {folder} is not this user's folder; set option.build_cache_dir or TMPDIR"
            )
    return folder
