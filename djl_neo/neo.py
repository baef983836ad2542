"""Builds ahead of time for LMI's images: the SageMaker Neo job, and the `partition` command.

Everything that could fail to import is imported inside the job, where its failure reaches the error file.
"""

from __future__ import annotations

import json
import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from djl_neo import logs
from djl_neo.errors import InputError
from djl_neo.host.processes import is_spare_rank

if TYPE_CHECKING:
    from djl_neo.runtimes.backend import Backend
    from djl_neo.runtimes.plan import Plan
    from djl_neo.settings.sources import Settings

logger = logging.getLogger(__name__)

INPUT, OUTPUT, ERROR_FILE = "SM_NEO_INPUT_MODEL_DIR", "SM_NEO_COMPILED_MODEL_DIR", "SM_NEO_COMPILATION_ERROR_FILE"
KILLED = "The job was killed before it could say why, most often for want of memory; use a larger instance"
# The stock command overwrites serving.properties and config.json at the top of its output, and leaves folders alone.
PARTITION_FOLDER = "optimized_model"
PARTITION_FLAGS = ("model_id", "tensor_parallel_degree", "pipeline_parallel_degree")


def run() -> int:
    """Runs the job that the SM_NEO_* variables describe. A failure is written to the error file, then raised."""
    error_file = _required(ERROR_FILE)
    try:
        source, output = _required(INPUT), _required(OUTPUT)
        if error_file.resolve().is_relative_to(output.resolve()):
            _clear(error_file)
        else:
            _write_error(error_file, KILLED)  # now, because SIGKILL leaves no time for it
        _job(source, output)
    except BaseException as error:
        _write_error(error_file, logs.one_line(error) if isinstance(error, Exception) else "The job was interrupted")
        raise
    _clear(error_file)
    return 0


def partition(inputs: Any) -> None:
    """The same job, called by the images' `partition` command with its flags among the properties."""
    if is_spare_rank():
        return
    from djl_neo.settings.sources import load_settings

    properties = inputs.get_properties()
    if not properties.get("save_mp_checkpoint_path"):
        raise InputError("partition has nowhere to put its result; pass --save-mp-checkpoint-path")
    flags = {name: str(properties[name]) for name in PARTITION_FLAGS if properties.get(name)}
    settings = load_settings(properties["model_dir"], flags, environment_wins=True)
    output = Path(properties["save_mp_checkpoint_path"]) / PARTITION_FOLDER
    optimize(_without(settings, "option.save_mp_checkpoint_path"), output)
    logger.warning("Deploy %s; the files that `partition` writes beside it describe the original model", output)


def optimize(settings: Settings, output: Path, cache: str | None = None) -> None:
    """Writes a folder that deploys as it is. Without a cache it works in scratch space, not beside the input."""
    if settings.properties.get("option.load_format", "").strip() == "sagemaker_fast_model_loader":
        raise InputError(
            "option.load_format=sagemaker_fast_model_loader asks for a sharding job, which djl_neo does not run; "
            "remove it, or shard this job's output with LMI's own image"
        )
    asked = settings.options.build_cache_dir
    with tempfile.TemporaryDirectory(prefix="djl_neo-job-") as scratch:
        if asked and "://" in asked:
            cache = asked
        elif not cache:
            cache = str((settings.home or Path.cwd()) / os.path.expanduser(asked)) if asked else scratch
        _deliver(_using(settings, build_cache_dir=cache), output)


def _job(source: Path, output: Path) -> None:
    if datasets_cache := os.environ.get("SM_NEO_HF_CACHE_DIR"):
        os.environ["HF_DATASETS_CACHE"] = datasets_cache  # `datasets` reads it once, on import
    from djl_neo.settings.sources import load_settings
    from djl_neo.store.output import check_output

    if not source.is_dir():
        raise InputError(f"{INPUT}={source} is not a folder; name the one with the weights or serving.properties")
    try:
        check_output(output)
    except InputError as error:
        raise InputError(str(error).replace("--output ", f"{OUTPUT}=")) from None
    cache = os.environ.get("SM_NEO_CACHE_DIR")
    optimize(load_settings(str(source), environment_wins=True), output, cache and os.path.abspath(cache))


def _deliver(settings: Settings, output: Path) -> None:
    from djl_neo import pack, pipeline
    from djl_neo.pipeline.finished import check_destination, finished_deployment
    from djl_neo.planning.planner import make_plan
    from djl_neo.runtimes.registry import BACKENDS
    from djl_neo.store.output import filled

    check_destination(output, settings)
    if finished_deployment(settings):
        pack.pack(settings, output)
        return
    plan = make_plan(settings)
    backend = BACKENDS[plan.runtime]
    if backend.serves_without_us:
        pipeline.build_plan(plan, settings, output)
    elif backend.builds_engine:
        _deliver_with_engine(plan, settings, backend, output)
    else:
        with filled(output) as folder:
            pack.fill(folder, plan, settings, built=True)
    if not plan.tensor_parallel_given:
        degrees = ", ".join(map(str, plan.valid_tensor_parallel_degrees))
        logger.info("The endpoint chooses option.tensor_parallel_degree; these will work: %s", degrees)


def _deliver_with_engine(plan: Plan, settings: Settings, backend: Backend, output: Path) -> None:
    """An engine fits one degree, GPU and library, so it ships as a cache entry. Other endpoints build their own."""
    from djl_neo import pack
    from djl_neo.settings.methods import family_of
    from djl_neo.store.output import filled

    if plan.tensor_parallel_given:
        backend.require_builder()  # before the calibration, not after it
    elif not plan.has_checkpoint:
        raise InputError(
            f"{settings.spell('quantizer')} makes only an engine, which is tied to one degree; "
            "set option.tensor_parallel_degree"
        )
    # What the job chose by itself is stated, since an endpoint has other defaults.
    chosen = {"option.runtime": plan.runtime} | ({"option.quantize": "awq"} if family_of(plan.method) == "awq" else {})
    settings = replace(_using(settings, runtime=plan.runtime), properties={**settings.properties, **chosen})
    cache = str(settings.options.build_cache_dir)
    if plan.tensor_parallel_given and "://" not in settings.properties.get("option.build_cache_dir", ""):
        settings = _without(settings, "option.build_cache_dir")  # or the endpoint would not look where the engine is
    with filled(output) as folder:
        pack.fill(folder, plan, settings, built=plan.has_checkpoint)
        if plan.tensor_parallel_given:
            _add_engine(folder, cache)


def _add_engine(folder: Path, cache: str) -> None:
    """Builds from the packed folder itself, so that the engine's key is the one that the endpoint will look up."""
    from djl_neo import pipeline
    from djl_neo.settings.sources import load_settings
    from djl_neo.store.cache import copy_entry
    from djl_neo.store.files import delete
    from djl_neo.store.location import FOLDER_NAME

    # The file wins here, as on the endpoint. It names no model, and the job's OPTION_MODEL_ID must not fill that gap.
    settings = replace(load_settings(str(folder), {"model_id": ""}), neo_job=True)
    deployment = pipeline.build(_using(settings, build_cache_dir=cache)).deployment
    shipped = folder / f"{FOLDER_NAME}.new"
    copy_entry(deployment, shipped)
    delete(folder / FOLDER_NAME)  # with a bucket, the build's local cache lay here, locks and all
    shipped.rename(folder / FOLDER_NAME)


def _using(settings: Settings, **options: str) -> Settings:
    """Other options for this job alone: the properties, from which the output's are written, stay the user's."""
    return replace(settings, options=settings.options.model_copy(update=options))


def _without(settings: Settings, key: str) -> Settings:
    properties, passthrough = dict(settings.properties), dict(settings.passthrough)
    properties.pop(key, None)
    passthrough.pop(key, None)
    return replace(settings, properties=properties, passthrough=passthrough)


def _required(variable: str) -> Path:
    if not os.environ.get(variable):
        raise InputError(f"{variable} is not set; a Neo job needs {INPUT}, {OUTPUT} and {ERROR_FILE}")
    return Path(os.environ[variable]).absolute()


def _write_error(path: Path, message: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"error": message}), encoding="utf-8")
    except OSError as error:
        logger.warning("%s=%s cannot be written: %s", ERROR_FILE, path, error.strerror)


def _clear(path: Path) -> None:
    if path.is_file():
        path.unlink()
