"""`make test-gpu`: runs what only a GPU can check, and writes one JSON file that says what ran.

The first two parts need only this package's own requirements and no network, and end within ten minutes. The others
run where their packages are installed. It exits with 1 if anything failed, and with 2 if there is no GPU.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from djl_neo.host.packages import release_of
from djl_neo.version import __version__
from tests.gpu.checks import FAILED, NOT_RUN, PASSED, attempt

PARTS = ("formats", "bench", "pytest", "vllm", "trtllm", "trtllm_pytorch")
PACKAGES = ("torch", "transformers", "vllm", "tensorrt_llm")
FIRST_PARTS_SECONDS = 600
FORMAT_VERSION = 1


def parse_arguments(words):
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="the cases with one of these in the name")
    parser.add_argument("--model", help="a small model's folder or Hub id for the runtimes, in place of random ones")
    parser.add_argument("--output", type=Path, default=Path("out/test-gpu.json"))
    parser.add_argument("--stand-in", action="store_true", help="rehearse `formats` on a CPU that imitates CUDA")
    return parser.parse_args(words)


def find_gpus():
    """Their descriptions, and if there is none, why."""
    if missing := [name for name in ("torch", "transformers", "pydantic") if not find_spec(name)]:
        return [], f"{sys.executable} lacks {', '.join(missing)}; run `pip install .`, or set PYTHON"
    import torch

    if not torch.cuda.is_available():
        return [], f"torch {torch.__version__} finds no CUDA device"
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [{"name": g.name, "compute_capability": f"{g.major}.{g.minor}", "bytes": g.total_memory} for g in found], ""


def cases_of(part, arguments, folder, deadline):
    """Each case's name, and the function that runs it."""
    from tests.gpu import commands, formats, runtimes

    if part == "formats":
        return formats.cases(folder, arguments.only, arguments.stand_in)
    if part == "bench":
        return {"make bench-gpu": lambda: commands.bench(folder, deadline - time.monotonic())}
    if part == "pytest":
        return {"tests marked gpu": commands.marked_tests}
    return runtimes.cases(part, folder, arguments.only, arguments.model)


def main(words=None):
    deadline, arguments = time.monotonic() + FIRST_PARTS_SECONDS, parse_arguments(words)
    gpus, why_none = find_gpus()
    versions = {"djl_neo": __version__, "python": platform.python_version()} | {n: release_of(n) for n in PACKAGES}
    results = {part: [{"case": "all", "status": NOT_RUN, "reason": "the run ended before it"}] for part in PARTS}
    report = {"format_version": FORMAT_VERSION, "gpus": gpus, "stand_in": arguments.stand_in, "versions": versions}

    def save():
        """After each case, so that an interrupted run still says what ran."""
        counts = Counter(case["status"] for cases in results.values() for case in cases)
        totals = {status: counts[status] for status in (PASSED, FAILED, NOT_RUN)}
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(json.dumps(report | {"totals": totals, "parts": results}, indent=2) + "\n")
        return totals

    def record(part, case):
        results[part].insert(-1, case)
        reason = "".join(f": {line}" for line in case.get("reason", "").splitlines()[-1:])
        print(f"{case['status']:>7}  {part}, {case['case']}{reason}", flush=True)
        save()

    for part in PARTS:
        rehearsed = arguments.stand_in and part == "formats"
        if obstacle := "not in --parts" if part not in arguments.parts else "" if rehearsed else why_none:
            record(part, {"case": "all", "status": NOT_RUN, "reason": obstacle})
        else:
            with tempfile.TemporaryDirectory(prefix="djl_neo-gpu-") as folder:
                for name, run in cases_of(part, arguments, Path(folder), deadline).items():
                    record(part, {"case": name} | attempt(run))
        results[part].pop()
    totals = save()
    print(f"{', '.join(f'{count} {status}' for status, count in totals.items())}; see {arguments.output}")
    if not gpus:
        print(f"Nothing ran on a GPU: {why_none}.")
    return 1 if totals[FAILED] else 0 if totals[PASSED] else 2


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", TRTLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    sys.exit(main())
