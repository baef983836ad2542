"""Reads and writes djl_neo_deployment.json, which marks a finished deployment and says how to serve it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from djl_neo.errors import InputError
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.store.entry import first_fault

FORMAT_VERSION = 1
MARKER = "djl_neo_deployment.json"
# Stands for the deployment's own folder in `extras`, so that the folder can move.
HERE = "${deployment}"


@dataclass(frozen=True)
class Marker:
    runtime: str
    method: str
    smoothed: bool
    probes: list[dict[str, Any]]  # for the self-test; empty where we cannot run the model ourselves
    servable: bool = True  # false after --no-engine
    properties: dict[str, str | None] = field(default_factory=dict)  # the runtime's lines of serving.properties
    extras: dict[str, Any] = field(default_factory=dict)
    calibration: dict[str, Any] | None = None  # for the report, where the runtime itself calibrated
    built_for: dict[str, str | None] = field(default_factory=dict)  # what an engine is tied to
    provenance: dict[str, Any] = field(default_factory=dict)  # for the report, where the checkpoint's has none
    runtime_version: dict[str, str | None] = field(default_factory=dict)
    seconds: float = 0
    peak_memory_bytes: int = 0

    def write(self, folder: Path) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})
        (folder / MARKER).write_text(text + "\n", encoding="ascii")


def read_marker(folder: Path) -> Marker:
    path = folder / MARKER
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}); build the deployment again") from error
    if isinstance(stored, dict) and (version := stored.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version!r}, and this djl_neo reads format {FORMAT_VERSION}; "
            "use the release that wrote it, or build the deployment again"
        )
    try:
        marker = TypeAdapter(Marker).validate_python(stored)
    except ValidationError as error:
        raise InputError(f"{path} {first_fault(error)}; build the deployment again") from None
    if marker.runtime not in BACKENDS:
        raise InputError(f"{path} is for the runtime {marker.runtime!r}, which this djl_neo lacks; build it again")
    return marker


def reroot(value: Any, old: str, new: str) -> Any:
    """`extras` with the paths under one folder moved to another."""
    if isinstance(value, dict):
        return {name: reroot(item, old, new) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [reroot(item, old, new) for item in value]
    return str(value).replace(old, new) if isinstance(value, str | Path) else value
