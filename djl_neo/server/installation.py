"""Finds Java and DJL Serving's jars, and downloads the jars once if no installation has them."""

import logging
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.request import urlopen

from filelock import FileLock

from djl_neo import logs
from djl_neo.errors import InputError, NeoError
from djl_neo.planning.image import OLDEST_IMAGE
from djl_neo.store.digests import hash_file

logger = logging.getLogger(__name__)

# The release is there as a zip too, but the tar is the one whose checksum is published, in Homebrew's formula.
RELEASE_URL = "https://publish.djl.ai/djl-serving/serving-0.36.0.tar"
RELEASE_SHA256 = "f91e90522f38a8c86172c34620d88202e7222233804a240f05d10c51b72085c0"
USUAL_PARENT = Path("/usr/local")  # of djl-serving-VERSION, in the LMI images and from the Debian package
# The server's other engines, which download native code as they start.
UNUSED = ("model-zoo-", "pytorch-", "tensorflow-", "tokenizers-", "xgboost")


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=os.path.join(home, "bin"))) or shutil.which("java")
    if not java:
        raise NeoError("DJL Serving needs Java, and there is none in JAVA_HOME or on the PATH; install Java 17")
    return os.path.abspath(java)


def find_installation(given: Path | None) -> Path:
    """A folder whose `lib` holds the server: the one named, else the usual one, else one that is downloaded."""
    for origin, named in (("--djl-home ", given), ("DJL_SERVING_HOME=", os.environ.get("DJL_SERVING_HOME"))):
        if named:
            return _checked(Path(named).expanduser().absolute(), f"{origin}{named}")
    downloads = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "djl_neo_server"
    return _newest(USUAL_PARENT) or _newest(downloads) or _fetch(downloads)


def _newest(parent: Path) -> Path | None:
    newest = max(parent.glob("djl-serving-*"), key=server_version, default=None)
    return _checked(newest, str(newest)) if newest and server_version(newest) >= OLDEST_IMAGE else None


def server_version(home: Path) -> tuple[int, ...]:
    """The major and minor version of the server's jar, or () where there is none."""
    matches = (re.match(r"serving-(\d+)\.(\d+)", jar.name) for jar in (home / "lib").glob("serving-*.jar"))
    return max(((int(match[1]), int(match[2])) for match in matches if match), default=())


def _checked(home: Path, origin: str) -> Path:
    version = server_version(home)
    if not version:
        raise InputError(f"{origin} has no lib/serving-VERSION.jar; name the folder of a DJL Serving installation")
    if version < OLDEST_IMAGE:
        raise InputError(
            f"{origin} is DJL Serving {version[0]}.{version[1]}, which has no async mode; use 0.33 or later"
        )
    if not any((home / "lib").glob("netty-transport-native-*.jar")):
        raise InputError(
            f"{origin} lacks Netty's native transport, so its workers would listen on every network interface; "
            "use a complete installation"
        )
    return home


def _fetch(downloads: Path) -> Path:
    url = os.environ.get("DJL_SERVING_URL") or RELEASE_URL
    digest = os.environ.get("DJL_SERVING_SHA256") or (RELEASE_SHA256 if url == RELEASE_URL else None)
    downloads.mkdir(parents=True, exist_ok=True)
    with FileLock(downloads / "lock"), tempfile.TemporaryDirectory(dir=downloads) as scratch:
        if fetched := _newest(downloads):  # another process downloaded it while we waited for the lock
            return fetched
        archive = Path(scratch, "archive")
        logger.info("Downloading DJL Serving from %s", logs.mask(url))
        try:
            with urlopen(url, timeout=30) as reply, archive.open("wb") as file:
                shutil.copyfileobj(reply, file)
            if digest and hash_file(archive) != digest.strip().lower():
                raise ValueError(f"its SHA-256 is not {digest}")
            home = _unpack_jars(archive, Path(scratch, "home"))
        except (OSError, ValueError, HTTPException, tarfile.TarError, zipfile.BadZipFile) as error:
            raise NeoError(
                f"No DJL Serving installation was found, and {logs.mask(url)} gave none ({error}); install DJL "
                "Serving 0.33 or later, and name its folder with --djl-home or DJL_SERVING_HOME"
            ) from error
        if not digest:
            logger.warning("The download was not checked; DJL_SERVING_SHA256 gives it a checksum")
        major, minor = server_version(_checked(home, logs.mask(url)))
        # Renamed last, so that an interrupted download is never taken for an installation.
        return home.rename(downloads / f"djl-serving-{major}.{minor}")


def _unpack_jars(archive: Path, home: Path) -> Path:
    """Extracts the jars in `lib`, which are all that the server needs, from a release's zip or tar file."""
    (home / "lib").mkdir(parents=True)
    files: dict[str, Callable[[], Any]]
    with ExitStack() as stack:
        if zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):  # a tar's last jar passes for a zip
            zipped = stack.enter_context(zipfile.ZipFile(archive))
            files = {name: partial(zipped.open, name) for name in zipped.namelist()}
        else:
            tar = stack.enter_context(tarfile.open(archive))
            files = {each.name: partial(tar.extractfile, each) for each in tar if each.isfile()}
        for name, open_member in files.items():
            path = PurePosixPath(name)
            if path.match("lib/*.jar") and not path.name.startswith(UNUSED):
                with open_member() as jar, (home / "lib" / path.name).open("wb") as copy:
                    shutil.copyfileobj(jar, copy)
    return home
