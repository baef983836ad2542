"""A finished deployment outside the cache: writing one to `--output`, and checking one that is given as the model."""

import logging
from pathlib import Path

from djl_neo.errors import InputError, QualityError
from djl_neo.pipeline.marker import MARKER, read_marker
from djl_neo.report import Report, gate
from djl_neo.report.files import read_report
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import family_of
from djl_neo.settings.sources import Settings
from djl_neo.store.entry import MANIFEST
from djl_neo.store.files import list_files, place_files
from djl_neo.store.output import INVENTORY, filled

logger = logging.getLogger(__name__)

# What the server and its handlers look for beside serving.properties.
SERVER_FILES = ("model.py", "adapters", "requirements.txt", "requirements")


def finished_deployment(settings: Settings) -> Path | None:
    """The model's folder, if an earlier build made it."""
    folder = settings.source.local
    return folder if folder and (folder / MARKER).exists() else None


def export(deployment: Path, output: Path) -> Path:
    """Copies, not links: the folder is the user's to edit."""
    if output.resolve() != deployment.resolve():
        names = [name for name in list_files(deployment) if name not in (MANIFEST, INVENTORY)]
        with filled(output) as staging:
            place_files(deployment, names, staging)
    return output.absolute()


def mention_server_files(settings: Settings, output: Path) -> None:
    """They are not copied, since a model.py that imports djl_neo would break a folder that needs none."""
    if left := [name for name in SERVER_FILES if settings.home and (settings.home / name).exists()]:
        logger.warning("%s does not hold your %s; copy in what the endpoint needs", output, ", ".join(left))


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
    judged = gate.judge(report | {"prequantized": True}, options)
    if judged["verdict"] == gate.FAILED:
        raise QualityError(gate.explain_failure(judged))
    logger.info("%s is a finished %s deployment for the %s runtime", folder, marker.method, marker.runtime)
    return report
