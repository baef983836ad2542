"""Starts a worker: checks the server's mode, builds or finds the deployment, loads it, and runs the self-test."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from djl_neo import pipeline
from djl_neo.errors import InputError, NeoError
from djl_neo.host.processes import RANK_VARIABLE, leave_mpi_job
from djl_neo.pipeline.finished import finished_deployment
from djl_neo.pipeline.marker import Marker, read_marker
from djl_neo.planning import image
from djl_neo.planning.checks import refuse_ignored
from djl_neo.planning.planner import serving_options
from djl_neo.report.files import REPORT_JSON, read_report
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.runtimes.runtime import Runtime
from djl_neo.server.builder import Built, build_here, build_in_child
from djl_neo.server.selftest import SelfTestError, self_test
from djl_neo.server.users_handle import UsersHandle, load_users_handle
from djl_neo.settings import names
from djl_neo.settings.sources import PREFIX, Settings, load_settings, settings_from_server
from djl_neo.store.holds import hold

logger = logging.getLogger(__name__)

# Set by `djl-neo serve` to its working folder, MODEL and overrides, as JSON. The overrides must beat the file.
SERVE_VARIABLE = "DJL_NEO_SERVE"
DEGREE = "tensor_parallel_degree"


@dataclass(frozen=True)
class Started:
    runtime: Runtime
    marker: Marker
    properties: dict[str, Any]  # as the runtime got them
    users_handle: UsersHandle | None  # None if model.py is the entry point, and so has called us


async def start(properties: Mapping[str, Any], async_mode: bool) -> Started:
    """Starts the runtime. `properties` are those of the server's init call."""
    settings = _read_settings(properties)
    backend = choose_backend(settings)
    check_mode(properties, backend, async_mode)
    refuse_ignored(settings, backend)
    entry_point = str(properties.get("entryPoint") or os.environ.get("DJL_ENTRY_POINT")).strip()
    users_handle = load_users_handle(settings.home, async_mode) if entry_point == "djl_neo" else None
    for warning in settings.warnings if finished_deployment(settings) else ():  # a build logs them itself
        logger.warning("%s", warning)
    built = _build(settings, backend)
    deployment = built.deployment
    marker = read_marker(deployment)
    rewritten = stock_properties(properties, settings, built, marker)
    leave_mpi_job()
    runtime = await backend.load(deployment, rewritten, serving_options(settings))
    try:
        await self_test(runtime, marker.probes, _reported_kl(deployment))
    except Exception as error:
        runtime.close()
        if isinstance(error, SelfTestError):
            raise _discard(deployment, settings, error) from None
        raise
    logger.info("Serving %s on the %s runtime, from %s", marker.method, marker.runtime, deployment)
    return Started(runtime, marker, rewritten, users_handle)


def choose_backend(settings: Settings) -> Backend:
    if folder := finished_deployment(settings):
        return BACKENDS[read_marker(folder).runtime]
    backend = image.choose_backend(settings)
    image.refuse_engine(settings)  # before check_mode: the server's own engine build also changes the mode
    return backend


def check_mode(properties: Mapping[str, Any], backend: Backend, async_mode: bool) -> None:
    """Refuse, before the build, a protocol in which the runtime could not answer."""
    lines = ", ".join(f"{key}={value}" for key, value in image.image_lines().items())
    if (rolling_batch := properties.get("rolling_batch", "disable")) != "disable":
        raise InputError(
            f"The server runs with option.rolling_batch={rolling_batch}, a protocol that djl_neo does not speak; "
            f"add these lines to serving.properties: {lines}"
        )
    if backend.async_only and not async_mode:
        raise InputError(
            f"The {backend.name} runtime answers in async mode only; add these lines to serving.properties: {lines}"
        )
    if async_mode and str(properties.get("batch_size", "1")).strip() != "1":
        raise InputError(
            f"batch_size={properties['batch_size']} makes the server join requests, which async mode cannot answer; "
            "remove it, and set option.max_rolling_batch_size to run requests together"
        )
    if RANK_VARIABLE in os.environ and str(properties.get("use_passive_workers", "true")).lower() != "true":
        raise InputError("option.use_passive_workers=false sends requests to MPI ranks that hold no model; remove it")


def stock_properties(received: Mapping[str, Any], settings: Settings, built: Built, marker: Marker) -> dict[str, Any]:
    """What LMI's handler would have received, had the server been started on the deployment."""
    consumed = names.OURS - names.SHARED_WITH_LMI
    properties = {name: value for name, value in received.items() if name not in consumed}
    layers: list[Mapping[str, str | None]] = [settings.passthrough, marker.properties]
    if finished_deployment(settings):  # edits to its serving.properties since the build win
        layers.reverse()
    for layer in layers:
        properties |= {key.removeprefix(PREFIX): value for key, value in layer.items()}
    if built.tensor_parallel:  # where the user left it open, the most GPUs over which this model splits
        properties[DEGREE] = str(built.tensor_parallel)
    elif properties.get(DEGREE) == "max":  # the server has counted the GPUs, if there are any
        properties[DEGREE] = received[DEGREE] if str(received.get(DEGREE)).isdecimal() else None
    # model_dir stays the user's folder, where the handlers look for formatters.
    properties |= {"model_id": str(built.deployment), "rolling_batch": "disable"}
    return {name: value for name, value in properties.items() if value is not None}


def _read_settings(properties: Mapping[str, Any]) -> Settings:
    if SERVE_VARIABLE not in os.environ:
        return settings_from_server(properties)
    folder, model, overrides = json.loads(os.environ[SERVE_VARIABLE])
    os.chdir(folder)
    return replace(load_settings(model, overrides), under_server=True)


def _build(settings: Settings, backend: Backend) -> Built:
    """Builds in a child process, unless the runtime is on the CPU and can reuse the build's imports and memory."""
    if finished_deployment(settings) or (not backend.needs_gpu and RANK_VARIABLE not in os.environ):
        return build_here(settings)
    built = build_in_child(settings)
    return built if hold(built.deployment) else _build(settings, backend)  # pruned since the child exited


def _reported_kl(deployment: Path) -> float | None:
    report = read_report(deployment) if (deployment / REPORT_JSON).is_file() else {}
    return (report.get("quality") or {}).get("kl")


def _discard(deployment: Path, settings: Settings, error: SelfTestError) -> NeoError:
    if finished_deployment(settings):
        return NeoError(f"{error}. Build this deployment again, in the image and on the kind of GPU that serves it")
    if kept := pipeline.discard(deployment, settings):
        return NeoError(f"{error}. {kept} is read-only, so every start finds it again; deploy the model without it")
    return NeoError(
        f"{error}. The deployment was discarded and the next start makes it again; if that fails too, "
        "choose another option.quantize or option.runtime, and report the model, the GPU and the image"
    )
