"""Copies a finished deployment to `--output`, and checks one that is given as the model."""

import logging
import os
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError, QualityError
from djl_neo.model.files import read_json
from djl_neo.pipeline.integrity import verified_report
from djl_neo.pipeline.marker import MARKER, Marker, read_marker
from djl_neo.pipeline.user_files import add_server_files
from djl_neo.planning.prequantized import conflicting_option
from djl_neo.report import Report, gate
from djl_neo.report.files import REPORT_HTML, REPORT_JSON, write_report
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import METHODS, family_of, members
from djl_neo.settings.sources import Settings
from djl_neo.store.entry import MANIFEST
from djl_neo.store.files import delete, list_files, place_files
from djl_neo.store.inventory import INVENTORY
from djl_neo.store.local import LocalCache
from djl_neo.store.location import locate
from djl_neo.store.output import check_output, filled

logger = logging.getLogger(__name__)


def finished_deployment(settings: Settings) -> Path | None:
    """The model's folder, if an earlier build made it."""
    folder = settings.source.local
    return folder if folder and (folder / MARKER).exists() else None


def export(deployment: Path, report: Report, output: Path, settings: Settings) -> Path:
    """Copies the files, since the user may edit them, which through a link would change the cache."""
    if output.resolve() != deployment.resolve():
        names = [name for name in list_files(deployment) if name not in (MANIFEST, INVENTORY)]
        with filled(output) as staging:
            place_files(deployment, names, staging)
            disclose_edits(staging, report)
            add_server_files(staging, settings)
    return output.absolute()


def disclose_edits(copy: Path, report: Report) -> None:
    """A copy gets a new list of digests, which would hide an edit if the old figures went along."""
    if report.get("edited"):
        for name in (REPORT_JSON, REPORT_HTML):
            delete(copy / name)
        write_report(copy, report)


def check_deployment(folder: Path, settings: Settings, weights: bool = True) -> Report:
    """Check that a deployment is what the settings ask for. Nothing is built."""
    marker, report = read_marker(folder), verified_report(folder, digest_cache(settings), weights=weights)
    assert report
    options = settings.options
    again = "run the command on the original model instead"
    if not marker.servable and not (folder / "rank0.engine").exists():
        raise InputError(f"{folder} was made with --no-engine; run the command that was printed then, or build again")
    if options.runtime not in ("auto", marker.runtime):
        raise InputError(f"{settings.spell('runtime')} cannot serve {folder}, a {marker.runtime} deployment; {again}")
    if name := _conflicting_option(marker, report["settings"], settings):
        raise InputError(f"{settings.spell(name)} cannot change {folder}, a {marker.method} deployment; {again}")
    built_in = ("tensor_parallel_degree", "pipeline_parallel_degree") if BACKENDS[marker.runtime].builds_engine else ()
    for name in built_in:
        built_for = marker.properties.get(f"option.{name}")
        if name in settings.written and str(getattr(options, name) or built_for) != built_for:
            raise InputError(f"{settings.spell(name)} cannot change {folder}, an engine for {built_for}; {again}")
    _check_host(folder, marker, settings)
    if fault := BACKENDS[marker.runtime].stored_fault(folder, settings.passthrough):
        raise InputError(f"{folder} {fault}")
    judged = gate.judge(report | {"prequantized": True}, gate.QualityLimits.of(options))
    if judged["verdict"] == gate.FAILED:
        raise QualityError(gate.explain_failure(judged))
    if report.get("edited"):
        logger.warning("%s", report["note"])
    logger.info("%s is a finished %s deployment for the %s runtime", folder, marker.method, marker.runtime)
    return report


def _conflicting_option(marker: Marker, made: dict[str, Any], settings: Settings) -> str | None:
    """`made` is the report's `settings`, from which this recovers the options of the build."""
    options, family = settings.options, family_of(marker.method)
    if options.quantize not in (None, "auto", "compressed-tensors", family, marker.properties.get("option.quantize")):
        return "quantize"
    if options.dtype_is_a_format and family == "none":
        return "dtype"
    stored: dict[str, object] = {}
    if "weights" in made or family == "none":
        stored["kv_cache_quant_algo"] = made.get("kv_cache")
    if made.get("group_size") and family in ("awq", "gptq"):
        stored |= {"awq_block_size": made["group_size"], "awq_zero_point": bool(made.get("zero_point"))}
    if family == "smoothquant" and "per_token" in made:
        stored["smoothquant_per_token"] = made["per_token"]
        stored["smoothquant_per_channel"] = made["granularity"] == "channel"
    if options.fp8_scheme in members(family):
        stored["fp8_scheme"] = marker.method
    if "rounding" in made:  # our own quantizer made it
        stored |= {"rounding": made["rounding"], "bits_per_weight": made.get("bits_per_weight")}
        stored |= {name: made.get(name, "none") for name in ("head_format", "embedding_format")}
        if family == "smoothquant" and options.smoothquant_alpha is not None:
            stored["smoothquant_alpha"] = made["smoothing"]
        if options.module_formats and list(map(":".join, options.module_formats)) != made.get("module_formats"):
            return "module_formats"
        if options.exclude_modules and set(options.exclude_modules) != set(made.get("exclude_modules", ())):
            return "exclude_modules"
    formats = {(made.get("weights"), made.get("activations"))} if marker.method in METHODS else None
    return conflicting_option(settings, formats, stored)


def _check_host(folder: Path, marker: Marker, settings: Settings) -> None:
    """An engine loads only where it could have been built. Facts that either side lacks are not compared."""
    backend = BACKENDS[marker.runtime]
    if not backend.builds_engine or not (folder / "rank0.engine").exists():
        return
    # Without the marker's record, the engine's own still has the version.
    built = marker.built_for or {str(backend.package): read_json(folder / "config.json").get("version")}
    here = backend.this_host()
    if differing := [name for name, value in here.items() if value and built.get(name) not in (None, value)]:
        was, now = (", ".join(f"{name} {facts[name]}" for name in differing) for facts in (built, here))
        message = (
            f"The engine in {folder} was built for {was}, and is running on {now}; build it again from the original "
            "model there, or deploy `djl-neo pack --built`, whose endpoint builds its own"
        )
        if settings.under_server:
            raise InputError(message)
        logger.warning("%s", message)


def digest_cache(settings: Settings) -> LocalCache:
    """Where to remember digests when nothing is built: by default, outside the model's folder."""
    cache_dir = settings.options.build_cache_dir
    return LocalCache(locate(cache_dir, settings.home if cache_dir else None))


def check_destination(output: Path, settings: Settings) -> None:
    """Compares folders by identity, so that no link or mount hides that the output holds an input."""
    if output.is_dir():
        destination = output.stat()
        for path in _inputs(settings):
            places = (place for spelt in (path.absolute(), path.resolve()) for place in (spelt, *spelt.parents))
            if any(place.exists() and os.path.samestat(place.stat(), destination) for place in places):
                raise InputError(
                    f"--output {output} holds {path}, which this command reads and would destroy; name another folder"
                )
    check_output(output)


def _inputs(settings: Settings) -> list[Path]:
    options, base = settings.options, settings.home or Path.cwd()
    named = (options.calib_dataset, options.eval_dataset, options.build_cache_dir)
    roots = [settings.home, settings.source.local]
    roots += [base / os.path.expanduser(name.removeprefix("file://")) for name in named if name]
    existing = [Path(os.path.normpath(root)) for root in dict.fromkeys(roots) if root and os.path.exists(root)]
    return existing + [path for root in existing for path in root.rglob("*") if path.is_symlink() and path.exists()]
