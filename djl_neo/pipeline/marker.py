"""djl_neo_deployment.json, which marks a folder as a finished deployment and tells the handler how to serve it."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.runtimes.registry import BACKENDS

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
    match stored:
        case {"format_version": version} if version != FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version!r}, and this djl_neo reads format {FORMAT_VERSION}; "
                "use the release that wrote it, or build the deployment again"
            )
        case {"runtime": str(runtime), "method": str(), "smoothed": bool(), "probes": list()} if runtime in BACKENDS:
            return Marker(**{known.name: stored[known.name] for known in fields(Marker) if known.name in stored})
    raise InputError(f"{path} is not as djl_neo wrote it; build the deployment again")


def reroot(value: Any, old: str, new: str) -> Any:
    """`extras` with the paths under one folder moved to another."""
    if isinstance(value, dict):
        return {name: reroot(item, old, new) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [reroot(item, old, new) for item in value]
    return str(value).replace(old, new) if isinstance(value, str | Path) else value
