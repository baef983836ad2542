"""Times a warm start against the start of its bare deployment folder, which has no plan to make and no cache to search.

With DJL_SERVING_HOME set, a start lasts until DJL Serving takes requests. Without it, a start is `djl-neo generate`
for one token. Each is a new process, and the two kinds alternate so that a busy moment falls on both.
"""

from __future__ import annotations

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from djl_neo.model.source import ModelSource
from djl_neo.settings.properties import PROPERTIES_FILE, read_properties, write_properties

TEMPLATE = "cpu-smoothquant-fp8"
DJL_NEO = (sys.executable, "-m", "djl_neo")
TARGET_RATIO = 1.2
# These shorten the build, which is not timed, and change nothing about a start.
QUICK_BUILD = {"option.rounding": "nearest", "option.calib_size": "1", "option.eval_size": "0"}


def run(*arguments: str | Path) -> None:
    result = subprocess.run([*DJL_NEO, *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def prepare(model: str | None, warm: Path, bare: Path) -> None:
    run("init", warm, "--template", TEMPLATE)
    properties = read_properties(warm / PROPERTIES_FILE) | QUICK_BUILD
    # Local weights, as on an endpoint. A Hub id would add the network's latency to one side only.
    properties["option.model_id"] = str(ModelSource(model or properties["option.model_id"]).folder().absolute())
    write_properties(warm / PROPERTIES_FILE, properties)
    run("build", warm, "--output", bare)
    write_properties(warm / PROPERTIES_FILE, properties | {"option.require_cached": "true"})  # a miss fails the run


def seconds_to_generate(folder: Path) -> float:
    started = time.perf_counter()
    run("generate", folder, "--prompt", "Hello", "--max-new-tokens", "1")
    return time.perf_counter() - started


def seconds_to_serve(folder: Path) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = []
    started = time.perf_counter()
    command = [*DJL_NEO, "serve", str(folder), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        assert server.stdout
        try:
            for line in server.stdout:
                if line.startswith("Serving on http"):
                    return time.perf_counter() - started
                log.append(line)
        finally:
            server.terminate()
            server.communicate()
    sys.exit("".join(log))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or Hub id (default: the template's 135M model)")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="default 3")
    args = parser.parse_args(argv)
    served = bool(os.environ.get("DJL_SERVING_HOME"))
    start = seconds_to_serve if served else seconds_to_generate

    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as scratch:
        warm, bare = Path(scratch, "warm"), Path(scratch, "bare")
        prepare(args.model, warm, bare)
        seconds: dict[Path, list[float]] = {warm: [], bare: []}
        for number in range(args.rounds):
            for folder in (bare, warm) if number % 2 else (warm, bare):
                seconds[folder].append(start(folder))

    print(f"Seconds until {'DJL Serving is ready' if served else 'the first token'}, median of {args.rounds}")
    for label, times in (("warm start", seconds[warm]), ("bare deployment", seconds[bare])):
        print(f"{label:<16}{statistics.median(times):6.2f}  ({min(times):.2f} to {max(times):.2f})")
    ratio = statistics.median(seconds[warm]) / statistics.median(seconds[bare])
    print(f"{'ratio':<16}{ratio:6.2f}  ({'within' if ratio <= TARGET_RATIO else 'OVER'} the target of {TARGET_RATIO})")


if __name__ == "__main__":
    main()
