"""Detects the surrounding LMI image: its runtime, and whether its server built an engine before calling us."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from djl_neo.errors import InputError
from djl_neo.host.packages import is_installed
from djl_neo.model.files import read_json
from djl_neo.runtimes import ASYNC_LINES
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.registry import ANY_IMAGE_LINES, BACKENDS, FALLBACK, GPU_BACKENDS
from djl_neo.settings.sources import Settings

OLDEST_IMAGE = (0, 33)  # the first whose server has async mode


def choose_backend(settings: Settings) -> Backend:
    _refuse_old_image(_features())
    installed = [backend for backend in GPU_BACKENDS if backend.package and is_installed(backend.package)]
    best = next(filter(_suits_installed, installed), FALLBACK)
    if settings.options.runtime == "auto":
        if not installed and (promised := _backend_of_image()):
            raise InputError(
                f"This is an LMI GPU image, but {sys.executable} cannot import {promised.package}; use the "
                f"image's own Python, or set option.runtime={FALLBACK.name} if you mean to serve without it."
            )
        return best
    backend = BACKENDS[settings.options.runtime]
    if settings.under_server and backend.package and backend not in installed:
        raise InputError(
            f"{settings.spell('runtime')} needs the package {backend.package}, which {sys.executable} cannot "
            f"import; use the LMI image that has it, or set option.runtime={best.name}."
        )
    return backend


def refuse_engine(settings: Settings) -> None:
    """An engine in the model's place has no weights left to quantize."""
    folder = settings.source.local
    if folder is None or not _holds_engine(folder):
        return
    lacking = lacking_lines(settings, ANY_IMAGE_LINES)
    if settings.under_server and lacking:
        raise InputError(
            f"DJL Serving ran its own TensorRT-LLM build first and handed over an unquantized engine ({folder}) in "
            f"place of the model; add these lines to serving.properties: {', '.join(lacking)}"
        )
    raise InputError(
        f"{folder} holds a TensorRT-LLM engine, which cannot be quantized or rebuilt; set option.model_id to the "
        "original model, or serve the engine with LMI's own handler."
    )


def image_lines() -> dict[str, str]:
    """The lines with which this image's server hands us the untouched model, in async mode."""
    backend = _backend_of_image()
    return dict(backend.required_lines if backend else ASYNC_LINES)


def lacking_lines(settings: Settings, required: Mapping[str, str]) -> list[str]:
    present = {key: value.lower() for key, value in settings.properties.items()}
    return [f"{key}={value}" for key, value in required.items() if present.get(key) != value]


def _suits_installed(backend: Backend) -> bool:
    installed, newest = backend.installed_version(), backend.newest_version
    return not (installed and newest) or installed <= newest


def _backend_of_image() -> Backend | None:
    return next((backend for backend in GPU_BACKENDS if backend.name in _features()), None)


def _features() -> set[str]:
    return {feature.strip() for feature in os.environ.get("SERVING_FEATURES", "").split(",")}


def _holds_engine(folder: Path) -> bool:
    config = folder / "config.json"
    if config.is_file():
        return "build_config" in read_json(config)
    return any(folder.glob("*/config.pbtxt"))  # the layout of image 0.32 and older


def _refuse_old_image(features: set[str]) -> None:
    worker = re.match(r"(\d+)\.(\d+)", str(getattr(sys.modules.get("djl_python"), "__version__", "")))
    old_worker = worker is not None and (int(worker[1]), int(worker[2])) < OLDEST_IMAGE
    # Outside a worker, as in a Neo job, the old images still show by what only they carry.
    if old_worker or "lmi-dist" in features or is_installed("tensorrt_llm_toolkit"):
        raise InputError(
            "This is LMI 0.32 or older, whose handlers and libraries predate what djl_neo needs; "
            "use an image of version 0.33 or later."
        )
