"""What the parts of `make test-gpu` share. A case is a function that returns its figures, or raises."""

import os
import subprocess
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

from djl_neo.host.processes import describe_exit, tethered

ROOT = Path(__file__).parents[2]
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
_KEPT_CHARACTERS = 4000


class NotRun(Exception):
    """This host cannot run the case, for the reason in the message."""


class Failure(Exception):
    def __init__(self, reason, figures=None):
        super().__init__(reason)
        self.figures = figures or {}


def attempt(case):
    started = time.monotonic()
    try:
        result = {"status": PASSED, **case()}
    except NotRun as reason:
        result = {"status": NOT_RUN, "reason": str(reason)}
    except Failure as failure:
        result = {"status": FAILED, "reason": str(failure), **failure.figures}
    except Exception:
        result = {"status": FAILED, "reason": traceback.format_exc().strip()[-_KEPT_CHARACTERS:]}
    return result | {"seconds": round(time.monotonic() - started, 1)}


def chosen(names, words):
    return [name for name in names if not words or any(word in name for word in words)]


def on_one_gpu():
    """A build would start a process on each of the others."""
    return mock.patch("torch.cuda.device_count", lambda: 1)


def output_of(command, seconds, **variables):
    """Runs it in the repository. It and its descendants end after `seconds`."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    lines = []
    with tethered(command, os.environ | {"PYTHONPATH": path} | variables, ROOT) as process:
        reader = threading.Thread(target=lambda: lines.extend(process.stdout))
        reader.start()
        try:
            ending = describe_exit(status) if (status := process.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            ending = f"was stopped after {seconds:.0f} seconds"
        process.kill()
        reader.join()
    if ending:
        last = next((line.strip() for line in reversed(lines) if line.strip()), "no output")
        raise Failure(f"It {ending}: {last}", {"output": "".join(lines)[-_KEPT_CHARACTERS:]})
    return "".join(lines)
