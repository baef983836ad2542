"""A stored checkpoint for a request that differs from its own in nothing that shapes the weights."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from djl_neo.model.files import PROSE, is_named
from djl_neo.pipeline.reports import rescored_report
from djl_neo.pipeline.text import held_out_first, scored_text, sequences_for_rescoring
from djl_neo.report import Report
from djl_neo.report.files import read_report
from djl_neo.runtimes.plan import Plan
from djl_neo.store.cache import Cache
from djl_neo.store.entry import CHECKPOINTS, REJECTIONS, CacheEntry, make_key, weights_key
from djl_neo.store.files import place_files

logger = logging.getLogger(__name__)


def has_weights(entry: CacheEntry) -> bool:
    """A rejection may hold only its report, as one from a bucket does."""
    return "config.json" in entry.files


def relatives(inputs: dict[str, Any], cache: Cache, is_sound: Callable[[CacheEntry], bool]) -> Iterator[CacheEntry]:
    """The entries with the same weights: first those on this host that were scored on the same text."""
    wanted, tried = weights_key(inputs), {make_key(inputs)}
    local = [entry for kind in (CHECKPOINTS, REJECTIONS) for entry in cache.local.entries(kind) if has_weights(entry)]
    for entry in sorted(local, key=lambda entry: _scoring(entry.inputs) != _scoring(inputs)):
        found = cache.local.find(entry.kind, entry.key, warn=False) if weights_key(entry.inputs) == wanted else None
        if found and is_sound(found):
            tried.add(found.key)
            yield found
    for key in sorted(set(cache.shared_with_same_weights(inputs)) - tried):
        with cache.building(key):
            found = cache.fetch(CHECKPOINTS, key, is_sound)
        if found and weights_key(found.inputs) == wanted:
            yield found


def report_for(plan: Plan, inputs: dict[str, Any], relative: CacheEntry) -> Report | None:
    """None where too little text is known to be unseen: it is used up, or its windows can no longer be made again."""
    report = read_report(relative.folder)
    if _scoring(relative.inputs) == _scoring(inputs):
        return report
    from djl_neo.evaluate.scores import score
    from djl_neo.model.sample import text_sample

    first = held_out_first(report, relative.inputs)
    sequences = sequences_for_rescoring(plan, first)
    if not sequences or sequences.report | {"source": None} != (report["calibration"] or {}) | {"source": None}:
        return None
    for warning in sequences.warnings:
        logger.warning("%s", warning)
    logger.info("Scoring the stored %s checkpoint again, which needs no calibration", plan.method)
    source, trusted = plan.source.folder(), plan.source.trust_remote_code
    quality = score(relative.folder, source, list(map(text_sample, sequences.held_out, sequences.answers)), trusted)
    return rescored_report(report, plan, quality, scored_text(plan, sequences), first)


def place_weights(
    relative: CacheEntry, source: Path, model: dict[str, str], staging: Path, cache: Cache
) -> dict[str, str]:
    """Links to the entry's files, and the source's prose as it is now. Returns the digests of the former."""
    kept = {name: digest for name, digest in relative.model_digests.items() if not is_named(name, PROSE)}
    place_files(relative.folder, kept, staging, link=relative.folder.is_relative_to(cache.local.folder))
    place_files(source, [name for name in model if is_named(name, PROSE)], staging)
    cache.local.remember(relative)
    return kept


def _scoring(inputs: dict[str, Any]) -> tuple[Any, Any]:
    return inputs.get("evaluation"), inputs.get("windows", {}).get("eval_size")
