"""Finds which Python packages are installed, and their versions, without importing them."""

import re
import sys
from importlib import metadata
from importlib.util import find_spec

Version = tuple[int, int]  # major and minor


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def release_of(distribution: str) -> str | None:
    """The full version, such as `0.21.0rc1`, or None where it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def parse_version(release: str | None) -> Version | None:
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})", release or "")
    return (int(match[1]), int(match[2])) if match else None


def version_of(distribution: str) -> Version | None:
    return parse_version(release_of(distribution))
