"""Runs a build in a child process. Only a process's end frees all of its GPU memory, the CUDA context included."""

import json
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

from djl_neo import logs, pipeline
from djl_neo.errors import NeoError
from djl_neo.host.processes import describe_exit, rankless_environment, tethered
from djl_neo.server import worker_log
from djl_neo.settings.sources import Settings

# The child searches the worker's path, so that it runs this very copy of the package.
PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as builder; builder.main()"
OUTCOME = "\x1edjl_neo outcome "  # starts the child's result line. A result file could not report a full disk


class Built(NamedTuple):
    deployment: Path
    tensor_parallel: int | None  # the plan's; None for a folder that was a deployment already


def build_here(settings: Settings) -> Built:
    build = pipeline.build(settings)
    return Built(build.deployment, build.plan.tensor_parallel if build.plan else None)


def build_in_child(settings: Settings) -> Built:
    """Runs the build in a child, whose output goes to our log and whose failure is raised here."""
    outcome: dict[str, Any] = {}
    request = pickle.dumps((settings, worker_log.logger.getEffectiveLevel())).hex()
    with tethered([sys.executable, "-u", "-c", PROGRAM, *sys.path], rankless_environment(), given=request) as child:
        assert child.stdout
        for line in child.stdout:
            if line.startswith(OUTCOME):
                outcome = json.loads(line.removeprefix(OUTCOME))
            elif line.strip():
                print(worker_log.defuse(logs.mask(line.rstrip())), flush=True)
        status = child.wait()
    if "deployment" in outcome:
        return Built(Path(outcome["deployment"]), outcome["tensor_parallel"])
    if outcome:
        raise worker_log.FAILURES[outcome["failure"]](outcome["message"])
    raise NeoError(
        f"The build {describe_exit(status)} and gave no reason, which usually means that the host ran out of memory; "
        "lower option.calib_size, or build ahead of time on a larger host"
    )


def main() -> None:
    settings, level = pickle.loads(bytes.fromhex(sys.stdin.read()))
    worker_log.configure()
    worker_log.logger.setLevel(level)
    try:
        outcome = build_here(settings)._asdict()
    except Exception as error:
        failure = logs.explain(error)
        outcome = {"failure": type(failure).__name__, "message": str(failure)}
    print(f"\n{OUTCOME}{json.dumps(outcome, default=str)}")  # a progress bar may have left its line open
