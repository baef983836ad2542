"""Times the starts that an owner sees. Each is a new process, and lasts until `djl-neo generate` gives one token.

- A first start from the Hub, beside `check`'s estimate, and a second replica that finds its checkpoint.
- A build that is killed halfway, and started again.
- A warm start against the start of its bare deployment folder, which has no plan to make and no cache to search. They
  alternate, so that a busy moment falls on both. With DJL_SERVING_HOME set, they last until DJL Serving takes requests.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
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
from djl_neo.store.digests import hash_file
from djl_neo.store.files import size_of

MODEL, TEMPLATE = "HuggingFaceTB/SmolLM2-135M-Instruct", "cpu-smoothquant-fp8"
DJL_NEO = (sys.executable, "-m", "djl_neo")
ONE_TOKEN = ("--prompt", "Hello", "--max-new-tokens", "1")
TARGET_RATIO = 1.2
# These shorten the build, which is not timed, and change nothing about a start.
QUICK_BUILD = {"option.rounding": "nearest", "option.calib_size": "1", "option.eval_size": "0"}


def run(*arguments: str | Path, environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    result = subprocess.run([*DJL_NEO, *arguments], capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(result.stderr)
    return result


def first_starts(model: str, sequences: int, scratch: Path) -> None:
    options = ["-o", "runtime=embedded", "-o", "quantize=awq", "-o", f"calib_size={sequences}"]

    def on_host(name: str) -> dict[str, str]:
        return os.environ | {"HF_HUB_CACHE": str(scratch / name / "hub"), "XDG_CACHE_HOME": str(scratch / name)}

    def start(label: str, host: str) -> str:
        before, started = size_of(scratch / host / "hub"), time.perf_counter()
        cpu_before = os.times().children_user + os.times().children_system
        log = run("generate", model, *options, *ONE_TOKEN, environment=on_host(host)).stderr
        seconds, downloaded = time.perf_counter() - started, size_of(scratch / host / "hub") - before
        cpu = os.times().children_user + os.times().children_system - cpu_before
        print(f"{label:<16}{seconds:7.1f} s {cpu:7.1f} CPU s {downloaded / 1e6:7.1f} MB from the Hub", flush=True)
        return log

    def weights(host: str) -> list[str]:
        return [hash_file(file) for file in sorted((scratch / host).glob("djl_neo/checkpoints/*/*.safetensors"))]

    sizes = json.loads(run("check", model, *options, "--json", environment=on_host("first")).stdout)["estimates"]
    print(f"{'estimate':<16}{sizes['ready_seconds']:7.1f} s {sizes['ready_parts']}")
    saving = re.search(r"Saving the build's state took ([\d.]+) s of ([\d.]+)", start("first start", "first"))
    print(f"{'':<16}saving took {float(saving[1]) / float(saving[2]) if saving else 0:.1%} of its build")

    # The second replica gets the checkpoint alone, as from a bucket.
    shutil.copytree(scratch / "first/djl_neo/checkpoints", scratch / "second/djl_neo/checkpoints")
    start("second replica", "second")

    command = [*DJL_NEO, "generate", model, *options, *ONE_TOKEN]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=on_host("killed")) as build:
        reports = (re.search(r"Quantizing layer (\d+)/(\d+)", line) for line in build.stderr or ())
        killed = next((each[1] for each in reports if each and 2 * int(each[1]) >= int(each[2])), None)
        build.kill()
    resumed = re.search(r"Resuming an interrupted build, (.*)\.", start("resumed build", "killed"))
    same = weights("killed") == weights("first") != []
    print(f"{'':<16}killed after layer {killed}, {f'resumed {resumed[1]}' if resumed else 'NOT resumed'}")
    print(f"{'':<16}to {'the same' if same else 'OTHER'} bytes\n", flush=True)


def prepare(model: str, warm: Path, bare: Path) -> None:
    run("init", warm, "--template", TEMPLATE)
    properties = read_properties(warm / PROPERTIES_FILE) | QUICK_BUILD
    # Local weights, as on an endpoint. A Hub id would add the network's latency to one side only.
    properties["option.model_id"] = str(ModelSource(model).folder().absolute())
    write_properties(warm / PROPERTIES_FILE, properties)
    run("build", warm, "--output", bare)
    write_properties(warm / PROPERTIES_FILE, properties | {"option.require_cached": "true"})  # a miss fails the run


def seconds_to_generate(folder: Path) -> float:
    started = time.perf_counter()
    run("generate", folder, *ONE_TOKEN)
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
    parser.add_argument("--model", default=MODEL, help="a folder or Hub id (default %(default)s)")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="default 3")
    parser.add_argument("--sequences", type=int, default=32, help="of calibration text in a first start (default 32)")
    args = parser.parse_args(argv)
    served = bool(os.environ.get("DJL_SERVING_HOME"))
    start = seconds_to_serve if served else seconds_to_generate

    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as scratch:
        warm, bare = Path(scratch, "warm"), Path(scratch, "bare")
        first_starts(args.model, args.sequences, Path(scratch))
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
