"""Lays out a checkpoint for one runtime, with its properties and report, or finds that folder in the cache."""

import logging
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from djl_neo.checkpoint.schema import read_manifest
from djl_neo.pipeline import marker as marker_format
from djl_neo.pipeline.checkpoint import BuiltCheckpoint, refuse_calibration
from djl_neo.pipeline.inputs import code_inputs, text_inputs
from djl_neo.pipeline.known_faults import known_fault
from djl_neo.pipeline.marker import HERE, MARKER, Marker, read_marker, reroot
from djl_neo.pipeline.reports import deployment_report, provenance, runtime_version
from djl_neo.pipeline.user_files import mention_left_behind
from djl_neo.planning.checks import check_disk
from djl_neo.planning.estimates import weight_bytes
from djl_neo.report import Report
from djl_neo.report.files import REPORT_HTML, REPORT_JSON, read_report, write_report
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.properties import PROPERTIES_FILE, read_properties, write_properties
from djl_neo.store.cache import Cache
from djl_neo.store.entry import DEPLOYMENTS, CacheEntry, digest_of, make_key
from djl_neo.store.files import delete, place_files

logger = logging.getLogger(__name__)

# What differs between two deployments of one engine.
METADATA_FILES = (PROPERTIES_FILE, REPORT_JSON, REPORT_HTML)


@dataclass(frozen=True)
class Deployment:
    folder: Path
    marker: Marker
    report: Report
    cached: bool


def deployed(checkpoint: BuiltCheckpoint, cache: Cache, engine: bool) -> Deployment:
    plan = checkpoint.plan
    inputs = _inputs(checkpoint, cache, engine)
    key = make_key(inputs)
    # Only an engine is worth a transfer. Any other deployment is quickly made again from the checkpoint.
    shared = BACKENDS[plan.runtime].builds_engine and engine

    def is_sound(entry: CacheEntry | None) -> bool:
        return entry is not None and not known_fault(plan, entry)

    entry, cached = cache.local.find(DEPLOYMENTS, key), True
    if not entry or not is_sound(entry):
        with cache.building(key):
            found = cache.local.find(DEPLOYMENTS, key, warn=False)
            entry = found if is_sound(found) else cache.fetch(DEPLOYMENTS, key, is_sound) if shared else None
            if not entry:
                will_refuse = not plan.has_checkpoint and plan.build.require_cached
                reason = (found and known_fault(plan, found)) or cache.explain_miss(DEPLOYMENTS, inputs, will_refuse)
                if will_refuse:
                    refuse_calibration(plan, "engine", reason, cache)
                logger.info("No cached %s deployment: %s", plan.runtime, reason)
                entry, cached = _build(checkpoint, inputs, cache, engine), False
    if shared:
        cache.share(entry, fresh=not cached)

    marker = read_marker(entry.folder)
    properties, report = _properties_and_report(checkpoint, marker)
    if (read_properties(entry.folder / PROPERTIES_FILE), read_report(entry.folder)) != (properties, report):
        entry = _variant(entry, properties, report, cache)
    if engine:
        cache.local.set_current(entry.folder)
    return Deployment(entry.folder, marker, report, cached)


def _inputs(checkpoint: BuiltCheckpoint, cache: Cache, engine: bool) -> dict[str, Any]:
    plan = checkpoint.plan
    inputs = {
        "runtime": plan.runtime,
        "method": plan.method,
        "checkpoint": digest_of(checkpoint.files),
        "layout": BACKENDS[plan.runtime].key_inputs(plan),
        "servable": engine,
        "marker_format": marker_format.FORMAT_VERSION,
    }
    if plan.runtime_recipe:
        inputs |= {"recipe": plan.runtime_recipe.key(), "calib_batch_size": plan.calib_config.batch_size}
        inputs |= text_inputs(plan, cache.local)
    else:
        inputs |= code_inputs(plan)
    return inputs


def _build(checkpoint: BuiltCheckpoint, inputs: dict[str, Any], cache: Cache, engine: bool) -> CacheEntry:
    plan, started = checkpoint.plan, time.monotonic()
    if plan.source.local:
        mention_left_behind(plan, plan.source.local)
    # Rank files and engine are on disk together. Files in our own cache are hard-linked, which takes no room.
    linked = checkpoint.folder.is_relative_to(cache.local.folder) and checkpoint.entry is not None
    backend = BACKENDS[plan.runtime]
    copies = 1 + engine if backend.builds_engine else int(backend.rewrites_weights(plan) or not linked)
    check_disk(plan, cache.local.folder, copies * weight_bytes(plan))
    with cache.local.staged(make_key(inputs)) as staging:
        layout = backend.deploy(plan, checkpoint.folder, staging, engine)
        known = checkpoint.files if layout.loads_checkpoint else {}
        known = {name: digest for name, digest in known.items() if not (staging / name).exists()}
        place_files(checkpoint.folder, known, staging, link=linked)
        if checkpoint.entry:
            cache.local.remember(checkpoint.entry)
        manifest = read_manifest(checkpoint.folder) or {}
        extras = reroot(layout.extras, str(staging), HERE)
        marker = Marker(
            runtime=plan.runtime,
            method=plan.method,
            smoothed=bool(manifest.get("smoothed", plan.smoothed)),
            probes=manifest.get("probes") or _probes(plan, checkpoint.folder),
            servable=engine,
            properties=layout.properties,
            calibration=extras.pop("calibration", None),
            extras=extras,
            built_for=dict(backend.this_host()) if engine else {},
            provenance=provenance(plan),
            runtime_version=runtime_version(plan),
            seconds=round(time.monotonic() - started, 2),
            peak_memory_bytes=_peak_memory(),
        )
        if checkpoint.source:
            checkpoint.source.require_unchanged()
        for name in (MARKER, *METADATA_FILES):
            delete(staging / name)  # if a runtime linked one in, writing to it would change the checkpoint's
        marker.write(staging)
        _write_metadata(staging, *_properties_and_report(checkpoint, marker))
        return cache.commit(staging, DEPLOYMENTS, inputs, known)


def _variant(base: CacheEntry, properties: dict[str, str], report: Report, cache: Cache) -> CacheEntry:
    """The same files under other properties or limits, so that a new timeout never costs a new engine."""
    known = {name: digest for name, digest in base.digests.items() if name not in METADATA_FILES}
    inputs = base.inputs | {"variant": {"of": base.key, "content": digest_of([known, properties, report])}}
    key = make_key(inputs)
    if entry := cache.local.find(DEPLOYMENTS, key):
        return entry
    with cache.building(key), cache.local.staged(key) as staging:
        if entry := cache.local.find(DEPLOYMENTS, key, warn=False):
            return entry
        place_files(base.folder, known, staging, link=base.folder.is_relative_to(cache.local.folder))
        cache.local.remember(base)
        _write_metadata(staging, properties, report)
        return cache.commit(staging, DEPLOYMENTS, inputs, known, base)


def _properties_and_report(checkpoint: BuiltCheckpoint, marker: Marker) -> tuple[dict[str, str], Report]:
    plan = checkpoint.plan
    properties = {**plan.serving.passthrough, **marker.properties}
    kept = {name: value for name, value in properties.items() if value is not None}
    return kept, deployment_report(checkpoint.report, plan, marker)


def _write_metadata(folder: Path, properties: dict[str, str], report: Report) -> None:
    write_properties(folder / PROPERTIES_FILE, properties)
    write_report(folder, report)


def _probes(plan: Plan, folder: Path) -> list[dict[str, Any]]:
    """Self-test probes for weights that we did not quantize. The embedded runtime would only test itself."""
    readable = plan.config.shape.obstacle is None and (plan.scheme is not None or not plan.prequantized)
    if not BACKENDS[plan.runtime].needs_gpu or not readable:
        return []
    from djl_neo.evaluate.probes import compute_probes, probe_prompts

    prompts = probe_prompts(plan.source.tokenizer())
    return compute_probes(folder, prompts, plan.source.trust_remote_code, is_original=not plan.has_checkpoint)


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
