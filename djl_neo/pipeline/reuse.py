"""A stored checkpoint for a request that differs from its own in nothing that shapes the weights."""

import logging
from pathlib import Path
from typing import Any

from djl_neo.model.files import PROSE, is_named
from djl_neo.pipeline.reports import rescored_report
from djl_neo.pipeline.text import held_out_first, windows_for
from djl_neo.report import Report
from djl_neo.report.files import read_report
from djl_neo.runtimes.plan import Plan
from djl_neo.store.cache import Cache
from djl_neo.store.entry import CHECKPOINTS, REJECTIONS, Entry
from djl_neo.store.files import place_files

logger = logging.getLogger(__name__)


def has_weights(entry: Entry) -> bool:
    """A rejection from a bucket, or of the first release, holds only its report."""
    return "config.json" in entry.files


def find_relative(inputs: dict[str, Any], cache: Cache) -> Entry | None:
    """The nearest entry with the same weights: one that was scored on the same text, if there is one."""
    wanted = _shaping(inputs)
    local = [entry for kind in (CHECKPOINTS, REJECTIONS) for entry in cache.local.entries(kind) if has_weights(entry)]
    for entry in sorted(local, key=lambda entry: _scoring(entry.inputs) != _scoring(inputs)):
        if _shaping(entry.inputs) == wanted and (sound := cache.local.find(entry.kind, entry.key, warn=False)):
            return sound
    for key, other in cache.shared_inputs(CHECKPOINTS).items():
        if _shaping(other) == wanted and other != inputs:
            with cache.building(key):
                if fetched := cache.fetch(CHECKPOINTS, key):
                    return fetched
    return None


def report_for(plan: Plan, inputs: dict[str, Any], relative: Entry) -> Report | None:
    """None where the text that it was calibrated on can no longer be told, and so no text is known to be unseen."""
    report = read_report(relative.folder)
    if _scoring(relative.inputs) == _scoring(inputs):
        return report
    from djl_neo.checkpoint.replay import score

    first = held_out_first(report, relative.inputs)
    windows = windows_for(plan, first)
    if windows.report | {"source": None} != (report["calibration"] or {}) | {"source": None}:
        return None
    logger.info("Scoring the stored %s checkpoint again, which needs no calibration", plan.method)
    source, trusted = plan.source.folder(), plan.source.trust_remote_code
    quality = score(relative.folder, source, windows.held_out, windows.answers, trusted)
    return rescored_report(report, plan, quality, first)


def place_weights(relative: Entry, source: Path, model: dict[str, str], staging: Path, cache: Cache) -> dict[str, str]:
    """Links to the entry's files, and the source's prose as it is now. Returns the digests of the former."""
    kept = {name: digest for name, digest in relative.model_digests.items() if not is_named(name, PROSE)}
    place_files(relative.folder, kept, staging, link=relative.folder.is_relative_to(cache.local.folder))
    place_files(source, [name for name in model if is_named(name, PROSE)], staging)
    cache.local.remember(relative)
    return kept


def _scoring(inputs: dict[str, Any]) -> tuple[Any, Any]:
    return inputs.get("evaluation"), inputs.get("windows", {}).get("eval_size")


def _shaping(inputs: dict[str, Any]) -> dict[str, Any]:
    model = {name: digest for name, digest in inputs.get("model", {}).items() if not is_named(name, PROSE)}
    return inputs | {"model": model, "evaluation": None, "windows": inputs.get("windows", {}) | {"eval_size": None}}
