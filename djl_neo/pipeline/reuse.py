"""Reuses stored weights where nothing that shapes them has changed, and scores them again where that has."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.model.files import PROSE, is_named
from djl_neo.pipeline.reports import rescored_report
from djl_neo.pipeline.text import held_out_first, tried_quietly
from djl_neo.report import Report, figures
from djl_neo.report.files import read_report
from djl_neo.runtimes.plan import Plan
from djl_neo.store.cache import Cache
from djl_neo.store.entry import CHECKPOINTS, REJECTIONS, CacheEntry, make_key, weights_key
from djl_neo.store.files import place_files

logger = logging.getLogger(__name__)


def has_weights(entry: CacheEntry) -> bool:
    """A rejection may hold only its report, as one from a bucket does."""
    return "config.json" in entry.files


def is_outdated(entry: CacheEntry, report: Report, plan: Plan) -> bool:
    """Whether its figures are from an earlier kind of scoring, or leave out positions that are now served."""
    quality, context = report["quality"], plan.limits.max_seq_len
    if not quality or not has_weights(entry):
        return False
    if plan.scheme and plan.scheme.rounds_queries and not report.get("rounded_queries"):
        return True
    return not figures.is_current(quality) or quality.get("cut_at", context) < context


def relatives(
    plan: Plan, inputs: dict[str, Any], cache: Cache, is_sound: Callable[[CacheEntry], bool]
) -> Iterator[CacheEntry]:
    """The entries with the same weights: first those on this host that need no new figures."""
    wanted, tried = weights_key(inputs), {make_key(inputs)}
    local = [entry for kind in (CHECKPOINTS, REJECTIONS) for entry in cache.local.entries(kind) if has_weights(entry)]
    same = (cache.local.find(each.kind, each.key, warn=False) for each in local if weights_key(each.inputs) == wanted)
    sound = (entry for entry in same if entry and is_sound(entry))

    def staleness(entry: CacheEntry) -> tuple[bool, bool]:
        return _scoring(entry.inputs) != _scoring(inputs), is_outdated(entry, read_report(entry.folder), plan)

    for entry in sorted(sound, key=staleness):
        tried.add(entry.key)
        yield entry
    for key in sorted(set(cache.shared_with_same_weights(inputs)) - tried):
        with cache.building(key):
            found = cache.fetch(CHECKPOINTS, key, is_sound)
        if found and weights_key(found.inputs) == wanted:
            yield found


def report_for(plan: Plan, inputs: dict[str, Any], relative: CacheEntry) -> Report | None:
    """None where the data or the model cannot be read, or a new build would be scored on far more unseen text."""
    report, is_same_request = read_report(relative.folder), _scoring(relative.inputs) == _scoring(inputs)
    if is_same_request and not is_outdated(relative, report, plan):
        return report
    if not (sequences := tried_quietly(plan, relative)):
        return None
    held_out, notes = sequences.held_out, []
    now, then = ({"images": 0} | (each or {}) | {"source": None} for each in (sequences.report, report["calibration"]))
    is_as_built = now == then
    if not is_same_request:
        anew = tried_quietly(plan)
        if not is_as_built or not anew or anew.held_out.source != held_out.source:
            return None
        if sum(map(len, anew.held_out.samples)) > 1.5 * sum(map(len, held_out.samples)):
            return None
    elif not is_as_built and not plan.eval_data:
        notes.append("An earlier release read this data otherwise, so its calibration may have seen the scored text.")
    for warning in sequences.warnings:
        logger.warning("%s", warning)

    quality = None
    if samples := held_out.samples:
        from djl_neo.evaluate.scores import Scorer
        from djl_neo.model.lazy import LazyModel

        logger.info("Scoring the stored %s checkpoint again, which needs no calibration", plan.method)
        try:
            scorer = Scorer(LazyModel(plan.source.folder(), plan.source.trust_remote_code), [relative.folder])
            (quality,) = scorer.conclude(scorer.score(samples), held_out.reserve)
        except InputError as error:  # as under an older transformers. The runtime may load these weights all the same
            logger.warning("The stored checkpoint cannot be scored again here: %s", error)
            return None
    return rescored_report(report, plan, quality, held_out.source, held_out_first(relative), notes)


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
