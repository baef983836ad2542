"""Which Python packages are installed, found without importing them."""

import sys
from importlib import metadata
from importlib.util import find_spec


def is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def release_of(distribution: str) -> str | None:
    """The full version, such as `0.21.0rc1`, or None where it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
