"""Reads TensorRT-LLM's version from package metadata, since importing it takes seconds and needs a GPU."""

import math
import re

from djl_neo.host.packages import Version, parse_version, release_of

Release = tuple[int, int, float]  # major, minor, and the candidate's number. A final release comes after them all

OLDEST = (0, 21)
DEFAULT = OLDEST  # that of the last image that was published
NEWEST = (1, 1)  # LMI's handler cannot be imported with 1.2, and 1.3 builds no engines
# TensorRT's distribution carries the CUDA version in its name, and the plain name is only a metapackage.
_TENSORRT_DISTRIBUTIONS = ("tensorrt", "tensorrt_cu12", "tensorrt_cu13")


def installed_release() -> str | None:
    """TensorRT-LLM's full version, such as `0.21.0rc1`, or None where it is not installed."""
    return release_of("tensorrt_llm")


def installed_version() -> Version | None:
    return parse_version(installed_release())


def is_at_least(release: str, least: Release) -> bool:
    """Candidates count, since NVIDIA publishes them for months, and a feature may arrive with any one."""
    found = re.match(r"v?(\d+)\.(\d+)(?:\.0rc(\d+))?", release)
    return not found or (int(found[1]), int(found[2]), float(found[3] or math.inf)) >= least


def tensorrt_release() -> str | None:
    """The full version of TensorRT itself, which refuses engines that any other version built."""
    return next(filter(None, map(release_of, _TENSORRT_DISTRIBUTIONS)), None)
