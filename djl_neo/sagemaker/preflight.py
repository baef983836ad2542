"""Plans a folder for its instance and image, to refuse now what would fail a quarter of an hour later, at a cost."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from djl_neo.errors import InputError
from djl_neo.host.gpus import FAMILIES, GB, INSTANCES, dotted
from djl_neo.pipeline.finished import check_deployment, finished_deployment
from djl_neo.pipeline.forecast import overrun, uncached
from djl_neo.pipeline.marker import Marker, read_marker
from djl_neo.planning.estimates import estimate, serving_memory, usable_bytes
from djl_neo.planning.planner import make_plan
from djl_neo.planning.summary import capacity
from djl_neo.report import figures
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS, GPU_BACKENDS, USUAL_TARGET
from djl_neo.sagemaker.calls import Request, upload_place
from djl_neo.sagemaker.images import has_gpu, published_image, tag_of
from djl_neo.settings.properties import PROPERTIES_FILE
from djl_neo.settings.sources import Settings, load_settings
from djl_neo.store.cache import Cache
from djl_neo.store.location import locate

_SETTING = re.compile(r"OPTION_|HF_MODEL_ID$|(TENSOR|PIPELINE)_PARALLEL_DEGREE$|MODEL_LOADING_TIMEOUT$|VLLM_ALLOW_")
_CPU_INSTANCE = re.compile(r"ml\.([cmr])\d\w*\.(\d*)(x?)large")
_GB_PER_CORE = {"c": 2, "m": 4, "r": 8}
_SERVER_BYTES = 3 * GB  # the system, Java, and Python with torch


@dataclass(frozen=True)
class Preflight:
    image: str
    runtime: str
    summary: str
    warnings: list[str]
    estimates: dict[str, Any] = field(default_factory=dict)  # empty where the folder cannot be planned here


def preflight(request: Request) -> Preflight:
    upload_place(request.s3_uri, request.name)
    if not (request.folder / PROPERTIES_FILE).is_file():
        raise InputError(f"{request.folder} has no {PROPERTIES_FILE}; make the folder with `djl-neo pack`")
    with _as_in_the_container({"MODEL_LOADING_TIMEOUT": str(request.startup_timeout), **dict(request.env)}):
        settings = load_settings(str(request.folder))
        _check_folder(request, settings)
        is_remote = "://" in settings.location or settings.location.startswith("/opt/ml/")
        finished = None if is_remote else finished_deployment(settings)
        marker = read_marker(finished) if finished else None
        backend = _backend(request, settings, marker)
        image = request.image or _default_image(request, settings, backend)
        target = _target(request, settings, backend, image)
        if is_remote:
            unplanned = f"{settings.spell('model_id')} cannot be read here, so the model was not planned."
            return Preflight(image, backend.name, f"{backend.name} on {request.instance_type}", [unplanned])
        if finished:
            check_deployment(finished, settings, weights=False)
        if marker and backend.builds_engine:
            _check_engine(request, marker, backend, target)
            return Preflight(image, backend.name, f"A {marker.method} engine on {request.instance_type}", [])
        plan = make_plan(load_settings(str(request.folder), target))
        cache = Cache(locate(settings.options.build_cache_dir, settings.home))
        warnings = [*plan.warnings, *overrun(plan, request.startup_timeout)]
        warnings += () if cache.bucket else uncached(plan, cache)  # a dry run does not contact a bucket
    _check_room(request, plan)
    sizes = estimate(plan)
    summary = f"{plan.method} on {request.instance_type}, with {plan.runtime} at TP {plan.tensor_parallel}"
    summary += f": {capacity(plan, sizes)}" if sizes.kv_tokens is not None else ""
    return Preflight(image, backend.name, summary, warnings, asdict(sizes))


@contextmanager
def _as_in_the_container(variables: Mapping[str, str]) -> Iterator[None]:
    """The settings in this shell's environment do not reach the endpoint, and those of --env do."""
    own = {name: os.environ.pop(name) for name in list(os.environ) if _SETTING.match(name)}
    theirs = {name: value for name, value in variables.items() if _SETTING.match(name)}
    os.environ.update(theirs)
    try:
        yield
    finally:
        for name in theirs:
            del os.environ[name]
        os.environ.update(own)


def _check_folder(request: Request, settings: Settings) -> None:
    if request.derived_image and not request.image:
        raise InputError("--derived-image needs that image's address; pass --image")
    is_ours = settings.properties.get("option.entryPoint", "").strip() == "djl_neo"
    if is_ours and not (request.derived_image or (request.folder / "djl_neo").is_dir()):
        raise InputError(
            f"{request.folder} has no copy of djl_neo, which LMI images lack; run `djl-neo pack`, or pass "
            "--derived-image"
        )
    model_id = settings.options.model_id or ""
    is_in_container = model_id.startswith("/opt/ml/") or (request.derived_image and model_id.startswith("/"))
    is_uploaded = not os.path.isabs(model_id) and settings.location.startswith(f"{settings.home}{os.sep}")
    if not model_id or is_in_container or is_uploaded or settings.location == str(settings.home):
        return
    if os.path.isdir(settings.location):
        raise InputError(f"{settings.spell('model_id')} is a folder that the endpoint will lack; run `djl-neo pack`")
    if request.network_isolation:
        raise InputError(
            f"{settings.spell('model_id')} cannot be downloaded under --network-isolation; run `djl-neo pack --built`"
        )


def _backend(request: Request, settings: Settings, marker: Marker | None) -> Backend:
    """The folder's runtime or, where it leaves that to the container, the image's."""
    tag = tag_of(request.image or "")
    able = [backend for backend in GPU_BACKENDS if backend.image_word in tag]
    name = marker.runtime if marker else settings.options.runtime
    if name == "auto":
        return able[0] if able else USUAL_TARGET
    if able and BACKENDS[name].needs_gpu and BACKENDS[name] not in able:
        raise InputError(f"{request.folder} is for {name}, and --image has {able[0].title}; leave --image out")
    return BACKENDS[name]


def _default_image(request: Request, settings: Settings, backend: Backend) -> str:
    stated = settings.options.target_runtime_version
    if backend.package and stated not in (None, backend.default_version):
        raise InputError(
            f"{settings.spell('target_runtime_version')} is not the default image's {dotted(backend.default_version)}; "
            "pass --image"
        )
    if not (tag := (backend if backend.needs_gpu else USUAL_TARGET).image_tag):
        raise InputError(f"No published LMI image serves option.runtime={backend.name}; build one, and pass --image")
    return published_image(tag, request.region)


def _target(request: Request, settings: Settings, backend: Backend, image: str) -> dict[str, str]:
    """The options that describe the endpoint to the planner, in place of the folder's own."""
    target, kind = {"runtime": backend.name}, request.instance_type
    if tag_of(image) == backend.image_tag:
        target["target_runtime_version"] = dotted(backend.default_version)
    if kind in INSTANCES:
        target |= {"target_instance_type": kind, "target_gpu": "", "target_compute_capability": ""}
    elif has_gpu(kind):
        if not (settings.options.target_gpu or settings.options.target_compute_capability):
            raise InputError(
                f"--instance-type {kind} is no known size of {', '.join(FAMILIES)}; correct it, or describe its GPU in "
                "option.target_compute_capability and option.target_gpu_memory_gb"
            )
        target["target_instance_type"] = ""
    elif backend.needs_gpu:
        raise InputError(f"--instance-type {kind} has no GPU, which {backend.title} needs; `djl-neo plan` lists some")
    elif not _CPU_INSTANCE.fullmatch(kind):
        raise InputError(f"--instance-type {kind} cannot serve a language model; on a CPU, take a c, m or r type")
    return target


def _check_engine(request: Request, marker: Marker, backend: Backend, target: Mapping[str, str]) -> None:
    if not (gpu := INSTANCES.get(request.instance_type)):
        return
    assert gpu.compute_capability and gpu.count and gpu.memory_bytes
    built, again = marker.built_for, "deploy `djl-neo pack --built`, whose endpoint builds its own"
    if built.get("compute capability") not in (None, dotted(gpu.compute_capability)):
        raise InputError(
            f"The engine in {request.folder} is for compute capability {built['compute capability']}, and "
            f"{request.instance_type} has {gpu}; {again}"
        )
    version, release = target.get("target_runtime_version"), built.get(str(backend.package))
    if version and release and not release.startswith(f"{version}."):
        raise InputError(f"The engine is for {backend.title} {release}, and the image has {version}; {again}")
    ranks = [file.stat().st_size for file in request.folder.glob("rank*.engine")]
    if len(ranks) > gpu.count or max(ranks) > gpu.memory_bytes:
        raise InputError(
            f"The engine takes {len(ranks)} x {figures.size(max(ranks))}, and {request.instance_type} has "
            f"{gpu.count} x {gpu}; name a larger instance"
        )


def _check_room(request: Request, plan: Plan) -> None:
    """`check` only warns where a default length does not fit, since a runtime may yet be given a shorter one."""
    sizes = estimate(plan)
    if (memory := serving_memory(plan)) and sizes.gpu_memory_bytes > usable_bytes(plan, memory):
        raise InputError(
            f"{request.instance_type} has no room for one request of {plan.limits.max_seq_len:,} tokens beside the "
            "weights; set option.max_seq_len to what your requests need, or see `djl-neo plan`"
        )
    if cpu := _CPU_INSTANCE.fullmatch(request.instance_type):
        memory = _GB_PER_CORE[cpu[1]] * (4 * int(cpu[2] or 1) if cpu[3] else 2) * 2**30
        if (needed := _SERVER_BYTES + max(sizes.gpu_memory_bytes, sizes.build_memory_bytes)) > memory:
            raise InputError(
                f"{request.instance_type} has {figures.size(memory)} of memory, and the model needs about "
                f"{figures.size(needed)}; name a larger instance"
            )
