"""A finished deployment outside the cache: writing one to `--output`, and checking one that is given as the model."""

import logging
from pathlib import Path

from djl_neo.errors import InputError, QualityError
from djl_neo.model.files import read_json
from djl_neo.pipeline.marker import MARKER, Marker, read_marker
from djl_neo.pipeline.server_files import add_server_files
from djl_neo.report import Report, gate
from djl_neo.report.files import read_report
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import family_of
from djl_neo.settings.sources import Settings
from djl_neo.store.entry import MANIFEST
from djl_neo.store.files import list_files, place_files
from djl_neo.store.output import INVENTORY, filled

logger = logging.getLogger(__name__)


def finished_deployment(settings: Settings) -> Path | None:
    """The model's folder, if an earlier build made it."""
    folder = settings.source.local
    return folder if folder and (folder / MARKER).exists() else None


def export(deployment: Path, output: Path, settings: Settings) -> Path:
    """Copies, not links: the folder is the user's to edit."""
    if output.resolve() != deployment.resolve():
        names = [name for name in list_files(deployment) if name not in (MANIFEST, INVENTORY)]
        with filled(output) as staging:
            place_files(deployment, names, staging)
            add_server_files(staging, settings)
    return output.absolute()


def check_deployment(folder: Path, settings: Settings) -> Report:
    """Check that a deployment is what the settings ask for. Nothing is built: its weights are past changing."""
    marker, report = read_marker(folder), read_report(folder)
    options = settings.options
    again = "run the command on the original model instead"
    if not marker.servable and not (folder / "rank0.engine").exists():
        raise InputError(f"{folder} was made with --no-engine; run the command that was printed then, or build again")
    if options.runtime not in ("auto", marker.runtime):
        raise InputError(f"{settings.spell('runtime')} cannot serve {folder}, a {marker.runtime} deployment; {again}")
    unchanged = (None, "auto", "compressed-tensors", marker.properties.get("option.quantize"))
    if options.quantize not in unchanged and options.quantize != family_of(marker.method):
        raise InputError(f"{settings.spell('quantize')} cannot change {folder}, a {marker.method} deployment; {again}")
    built_in = ("tensor_parallel_degree", "pipeline_parallel_degree") if BACKENDS[marker.runtime].builds_engine else ()
    for name in built_in:
        built_for = marker.properties.get(f"option.{name}")
        if name in settings.written and str(getattr(options, name) or built_for) != built_for:
            raise InputError(f"{settings.spell(name)} cannot change {folder}, an engine for {built_for}; {again}")
    _check_host(folder, marker, settings)
    judged = gate.judge(report | {"prequantized": True}, options)
    if judged["verdict"] == gate.FAILED:
        raise QualityError(gate.explain_failure(judged))
    logger.info("%s is a finished %s deployment for the %s runtime", folder, marker.method, marker.runtime)
    return report


def _check_host(folder: Path, marker: Marker, settings: Settings) -> None:
    """An engine loads only where it could have been built. What either side does not know is not held against it."""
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
