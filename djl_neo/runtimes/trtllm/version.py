"""Reads TensorRT-LLM's version from package metadata, since importing it takes seconds and needs a GPU."""

from djl_neo.host.packages import Version, parse_version, release_of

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


def tensorrt_release() -> str | None:
    """The full version of TensorRT itself, which refuses engines that any other version built."""
    return next(filter(None, map(release_of, _TENSORRT_DISTRIBUTIONS)), None)
