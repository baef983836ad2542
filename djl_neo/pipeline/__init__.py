"""Runs a build for the handler, the Neo job and the commands: settings, plan, checkpoint, deployment.

A warm start passes through here without importing torch or transformers.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.pipeline.checkpoint import BuiltCheckpoint
from djl_neo.pipeline.choice import first_that_passes
from djl_neo.pipeline.deployment import deployed
from djl_neo.pipeline.finished import check_deployment, check_destination, export, finished_deployment
from djl_neo.pipeline.marker import HERE, read_marker, reroot
from djl_neo.planning.planner import make_plan
from djl_neo.report import Report
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.sources import Settings
from djl_neo.store.cache import open_cache

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    plan: Plan | None  # the one that was carried out; None for a folder that was a deployment already
    checkpoint: Path
    deployment: Path
    cached: dict[str, bool]
    report: Report
    extras: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        paths = {"deployment": str(self.deployment), "checkpoint": str(self.checkpoint)}
        return {**paths, "cached": self.cached, "report": self.report, **self.extras}


def build(settings: Settings, output: Path | None = None, engine: bool = True) -> Build:
    """A folder that is ready to serve: in the cache, or copied to `output`."""
    folder = finished_deployment(settings)
    if output and not (folder and output.resolve() == folder.resolve()):
        check_destination(output, settings)
    if not folder:
        return build_plan(make_plan(settings), settings, output, engine)
    report = check_deployment(folder, settings)
    cached = {"checkpoint": True, "deployment": True}
    return Build(None, folder, export(folder, report, output, settings) if output else folder, cached, report, {})


def build_plan(
    plan: Plan, settings: Settings, output: Path | None = None, engine: bool = True, must_share: bool = False
) -> Build:
    """`build`, for a caller that has planned already. With `must_share`, a failed upload to the bucket is an error."""
    for warning in plan.warnings:
        logger.warning("%s", warning)
    if not engine and not BACKENDS[plan.runtime].builds_engine:
        logger.warning("--no-engine has no effect on the %s runtime; did you mean -o runtime=trtllm?", plan.runtime)
        engine = True

    cache = open_cache(settings.options.build_cache_dir, settings.home, must_share)
    checkpoint = first_that_passes(plan, settings, cache)
    deployment = deployed(checkpoint, cache, engine)

    folder = export(deployment.folder, deployment.report, output, settings) if output else deployment.folder
    logger.info("The deployment%s is %s", ", which was cached," if deployment.cached else "", folder)
    cached = {
        "checkpoint": checkpoint.cached if plan.has_checkpoint else deployment.cached,
        "deployment": deployment.cached,
    }
    extras = reroot(deployment.marker.extras, HERE, str(folder))
    return Build(checkpoint.plan, checkpoint.folder, folder, cached, deployment.report, extras)


def build_checkpoint(plan: Plan, settings: Settings) -> BuiltCheckpoint:
    """The checkpoint step alone. Under `option.quantize=auto`, the result's plan may be one of the fallbacks."""
    return first_that_passes(plan, settings, open_cache(settings.options.build_cache_dir, settings.home))


def build_for_embedded(settings: Settings) -> Path:
    """A folder that the embedded runtime loads. Settings for a GPU runtime give their checkpoint, and no engine."""
    if folder := finished_deployment(settings):
        check_deployment(folder, settings)
        if BACKENDS[read_marker(folder).runtime].builds_engine:
            raise InputError(f"{folder} holds a TensorRT engine, which only a GPU runs; name the original model")
        return folder
    plan = make_plan(settings)
    if not plan.has_checkpoint:
        raise InputError(f"{settings.spell('quantizer')} makes no checkpoint to generate from; serve it on a GPU")
    if BACKENDS[plan.runtime].needs_gpu:
        return build_checkpoint(plan, settings).folder
    return build_plan(plan, settings).deployment


def discard(deployment: Path, settings: Settings) -> Path | None:
    """Drop a cached deployment that failed its self-test, here and in the bucket. Returns a copy that has to stay."""
    return open_cache(settings.options.build_cache_dir, settings.home).discard(deployment)
