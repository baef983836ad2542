"""Writes a folder that an LMI container serves with no install and no network (`djl-neo pack`)."""

from __future__ import annotations

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from djl_neo import pipeline
from djl_neo.calibration.dataset import DataSource, LocalData
from djl_neo.calibration.messages import with_data_addresses
from djl_neo.errors import InputError
from djl_neo.model.image import ImageError
from djl_neo.pipeline.checkpoint import SAGEMAKER_LIMIT
from djl_neo.pipeline.finished import (
    check_deployment,
    check_destination,
    digest_cache,
    disclose_edits,
    finished_deployment,
)
from djl_neo.pipeline.inputs import model_files
from djl_neo.pipeline.integrity import verified_report
from djl_neo.pipeline.marker import read_marker
from djl_neo.pipeline.user_files import NEVER_COPIED, PACKAGE, add_server_files, copy_tree
from djl_neo.planning.planner import make_plan
from djl_neo.report.files import write_report
from djl_neo.runtimes import checkpoint_lines
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import ANY_IMAGE_LINES, BACKENDS, GPU_BACKENDS
from djl_neo.settings.properties import PROPERTIES_FILE, read_properties, write_properties
from djl_neo.settings.sources import PREFIX, Settings
from djl_neo.store.entry import is_inside
from djl_neo.store.files import list_files, place_files
from djl_neo.store.output import filled

logger = logging.getLogger(__name__)

# Of our own options, those that still mean something once the model is quantized.
SERVING_OPTIONS = ("runtime", "build_cache_dir", "bucket_size", "bucket_internal")

Properties = dict[str, str]


def pack(settings: Settings, output: Path, built: bool = False) -> dict[str, Any]:
    """With `built`, the quantized checkpoint takes the place of the source weights and the calibration text."""
    check_destination(output, settings)
    if deployment := finished_deployment(settings):
        report = check_deployment(deployment, settings)
        method = report["method"]
        properties = read_properties(deployment / PROPERTIES_FILE) | dict(settings.properties)
        with filled(output) as folder:
            copy_tree(deployment, [name for name in os.listdir(deployment) if name not in NEVER_COPIED], folder)
            disclose_edits(folder, report)
            _finish(folder, settings, properties, read_marker(deployment).runtime)
    else:
        plan = make_plan(settings)
        if built and not plan.has_checkpoint:
            raise InputError(
                f"--built packs a checkpoint, and {settings.spell('quantizer')} makes only engines; "
                "pack without --built, or run `djl-neo build --output` on the GPU that will serve"
            )
        with filled(output) as folder:
            method = fill(folder, plan, settings, built).method
    size = sum((output / name).stat().st_size for name in list_files(output))
    return {"output": str(output.absolute()), "built": built, "method": method, "size_bytes": size}


def fill(folder: Path, plan: Plan, settings: Settings, built: bool) -> Plan:
    """Packs into an empty folder. Returns the plan that was followed, which `quantize=auto` settles by building."""
    for warning in plan.warnings:
        logger.warning("%s", warning)
    if settings.options.runtime == "auto":
        logger.warning(
            "option.runtime is unset, so the container chooses it, and only %s was checked; "
            "to check for the image that will serve, set it to %s",
            plan.runtime,
            " or ".join(backend.name for backend in GPU_BACKENDS),
        )
    if built:
        plan, properties = _add_checkpoint(folder, plan, settings)
    else:
        properties = _add_source(folder, plan, settings)
    _finish(folder, settings, properties, settings.options.runtime)
    return plan


def _add_checkpoint(folder: Path, plan: Plan, settings: Settings) -> tuple[Plan, Properties]:
    checkpoint = pipeline.build_checkpoint(plan, settings)
    plan = checkpoint.plan
    place_files(checkpoint.folder, checkpoint.files, folder)
    degrees = list(plan.valid_tensor_parallel_degrees)
    write_report(folder, checkpoint.report | {"runtime": plan.runtime, "valid_tensor_parallel_degrees": degrees})
    keys = {*settings.passthrough, *(PREFIX + name for name in SERVING_OPTIONS)}
    properties = {key: value for key, value in settings.properties.items() if key in keys}
    return plan, properties | checkpoint_lines(plan.is_compressed, plan.dtype)


def _add_source(folder: Path, plan: Plan, settings: Settings) -> Properties:
    weights = settings.source.folder()
    report = verified_report(weights, digest_cache(settings)) if plan.prequantized else None
    place_files(weights, model_files(weights), folder)
    if report:
        write_report(folder, report)
        if report.get("edited"):
            logger.warning("%s", report["note"])
    properties = dict(settings.properties)
    for option, candidates in (
        ("calib_dataset", [candidate.data for candidate in (plan, *plan.fallbacks)]),
        ("eval_dataset", [plan.eval_data]),
    ):
        data = next(filter(None, candidates), None)
        if data is None or data.kind == "builtin":
            properties.pop(PREFIX + option, None)
        elif isinstance(data, LocalData):
            properties[PREFIX + option] = _add_files(folder, data, settings.home, option)
        else:
            properties[PREFIX + option] = _add_rows(folder, data, option)
            if option == "calib_dataset":  # these chose the rows, and do not describe the file that now holds them
                for name in ("calib_column", "calib_split", "calib_config"):
                    properties.pop(PREFIX + name, None)
    return properties


def _add_files(folder: Path, data: LocalData, home: Path | None, option: str) -> str:
    """Copies local data and its images unchanged, so that its key holds, and returns its path in the packed folder."""
    assert data.path
    place = Path(os.path.relpath(data.path, home)).as_posix() if home else ""
    if not is_inside(place) or place.partition("/")[0] in NEVER_COPIED:
        place = f"{option}/{data.path.name}" if data.path.is_file() else option
    packed = (folder / place).parent if data.path.is_file() else folder / place
    for file in (*data.files, *data.image_files.values()):
        target = packed / file.relative_to(data.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    return place


def _add_rows(folder: Path, data: DataSource, option: str) -> str:
    """Data from S3 or the Hub, which the container may have no way to reach."""
    name = f"{option}.jsonl"
    logger.info("Copying the rows of %s to %s", data.label, name)
    with open(folder / name, "w", encoding="ascii") as file:
        for row in data.rows(logger.warning):
            record: dict[str, Any] = {"text": row}
            if not isinstance(row, str):
                try:
                    record = vars(row) | {"messages": list(map(with_data_addresses, row.messages))}
                except ImageError as error:
                    raise data.error(f"its image {error}", row.images[0].place) from None
            file.write(json.dumps(record) + "\n")
    return name


def _finish(folder: Path, settings: Settings, properties: Properties, runtime: str) -> None:
    """Adds this package, the user's files for the server, and serving.properties."""
    copy_tree(PACKAGE.parent, [PACKAGE.name], folder)
    add_server_files(folder, settings)
    if settings.home:
        _mention_unpacked(folder, settings.home)
    for name in ("model_id", "revision"):
        properties.pop(PREFIX + name, None)
    cache = settings.written.get("build_cache_dir")
    # A folder given to this command is one of this host's. One in the file may be meant for the container.
    if cache and not cache.value.startswith("s3://") and not cache.where.startswith(PROPERTIES_FILE):
        properties.pop("option.build_cache_dir", None)
    write_properties(folder / PROPERTIES_FILE, _with_image_lines(properties, runtime))


def _with_image_lines(properties: Properties, runtime: str) -> Properties:
    """The lines with which the server hands the untouched model to our handler, in a protocol that it speaks."""
    required = {"engine": "Python", "option.entryPoint": "djl_neo", "option.rolling_batch": "disable"}
    defaults = {"option.model_loading_timeout": str(SAGEMAKER_LIMIT)}
    if runtime == "auto":
        required |= ANY_IMAGE_LINES
    else:
        required |= BACKENDS[runtime].required_lines
        defaults |= BACKENDS[runtime].default_lines
    for key, value in required.items():
        if properties.get(key, value).strip() != value:
            logger.warning("%s=%s becomes %s in the packed folder, as djl_neo needs", key, properties[key], value)
    return required | defaults | properties | required


def _mention_unpacked(folder: Path, home: Path) -> None:
    left = [name for name in os.listdir(home) if name[0] != "." and name not in NEVER_COPIED]
    if left := sorted(name for name in left if not (folder / name).exists()):
        logger.info("Not packed: %s%s", ", ".join(left[:10]), f" and {len(left) - 10} more" * (len(left) > 10))
