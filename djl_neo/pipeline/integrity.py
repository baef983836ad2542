"""Checks that a stored folder still holds the model that its report describes."""

from pathlib import Path

from djl_neo.checkpoint.schema import read_manifest
from djl_neo.errors import InputError, QualityError
from djl_neo.model.files import code_files, is_named
from djl_neo.pipeline.marker import MARKER
from djl_neo.report import Report, gate
from djl_neo.report.files import REPORT_JSON, read_report
from djl_neo.store.entry import MANIFEST, REJECTIONS, DamagedEntry, read_entry
from djl_neo.store.holds import hold
from djl_neo.store.inventory import (
    INVENTORY,
    WEIGHTS_AND_VOCABULARY,
    Hasher,
    differences,
    hash_files,
    is_loaded,
    listing_of,
)
from djl_neo.store.local import LocalCache


def verified_report(folder: Path, cache: LocalCache, weights: bool = True) -> Report | None:
    """Our report in a folder, if any. Changed weights are refused, and other edits remove the report's figures.

    A host hashes a file once, so later starts cost one `stat` for each. Without `weights`, only small files are read.
    """
    hold(folder)
    edits = _edits(folder, cache.digests.of if weights else hash_files, weights)
    cache.save_digests()
    has_report = (folder / MARKER).exists() or (read_manifest(folder) and (folder / REPORT_JSON).exists())
    report = read_report(folder) if has_report else None
    if report and report["quality"] and edits is None:
        edits = {INVENTORY: "missing"}
    if _was_rejected(folder, report) and (edits or not report or not report["quality"]):
        raise QualityError(
            f"{folder} holds a build that failed the quality gate, and has no figures for its present files; "
            "build again from the original model"
        )
    if not edits or not report:
        return report
    listed = ", ".join(f"{name} is {fault}" for name, fault in edits.items())
    note = f"This is not the model that was built, so no figures describe it: {listed}."
    kept = {name: value for name, value in report.items() if name != "evaluation"}
    edited = sorted({*report.get("edited", ()), *edits})
    verdict = gate.UNQUANTIZED if report["method"] == "none" else gate.UNMEASURED
    return kept | {"quality": None, "verdict": verdict, "note": note, "edited": edited}


def _edits(folder: Path, hasher: Hasher, weights: bool) -> dict[str, str] | None:
    """The files that a loader or the gate reads and that differ from the folder's list. None if it has no list."""
    if not (listing := listing_of(folder)):
        if damaged := [name for name in (INVENTORY, MANIFEST) if (folder / name).exists()]:
            raise InputError(f"{folder / damaged[0]} is damaged, so the folder cannot be checked; copy it again")
        return None
    records = [name for name in (REPORT_JSON, MARKER) if (folder / name).exists()]
    records += [file.name for file in code_files(folder)]
    own = {name: known for name, known in listing.items() if is_loaded(name) or name in records}
    if not weights:  # known by their size, they are not read
        large = (name for name in own if is_named(name, WEIGHTS_AND_VOCABULARY) and (folder / name).is_file())
        own |= {name: (folder / name).stat().st_size for name in large}
    found = differences(folder, own, hasher)
    if damaged := [f"{name} is {fault}" for name, fault in found.items() if is_named(name, WEIGHTS_AND_VOCABULARY)]:
        raise InputError(
            f"{folder} is not the model that was built and measured: {', '.join(damaged[:5])}; copy it again, or "
            "build it again from the original"
        )
    return found


def _was_rejected(folder: Path, report: Report | None) -> bool:
    try:
        return read_entry(folder).kind == REJECTIONS
    except DamagedEntry:
        return bool(report and report.get("verdict") == gate.FAILED)
