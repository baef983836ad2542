"""Times `djl-neo compare` against building its methods one by one, and prints the table of docs/quality.md.

Every command is a new process with an empty cache. Processor time is shown too, since a busy host disturbs it less.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from djl_neo.report.figures import comparison_rows

TARGET_RATIO = 0.6
OPTIONS = {
    "fp8": ["quantize=fp8"],
    "fp8_dynamic": ["quantize=fp8", "fp8_scheme=FP8_DYNAMIC"],
    "smoothquant_fp8": ["quantize=smoothquant", "dtype=fp8"],
    "smoothquant_int8": ["quantize=smoothquant"],
    "awq_w4a16": ["quantize=awq"],
    "awq_w4a8": ["quantize=awq", "dtype=fp8"],
}


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(command: str, model: str, options: Sequence[str]) -> tuple[dict[str, Any], float, float]:
    """The command's JSON, and its seconds on the clock and on the processor."""
    with tempfile.TemporaryDirectory() as cache:
        flags = [f"--option={option}" for option in ("runtime=embedded", *options, f"build_cache_dir={cache}")]
        started, used = time.perf_counter(), processor_seconds()
        result = subprocess.run(
            [sys.executable, "-m", "djl_neo", command, model, "--json", *flags], capture_output=True, text=True
        )
        seconds = time.perf_counter() - started, processor_seconds() - used
    if result.returncode not in (0, 3):  # a method that misses its quality limit has still been built
        sys.exit(result.stderr)
    return json.loads(result.stdout), *seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-o", dest="options", metavar="KEY=VALUE", action="append", default=[])
    arguments = parser.parse_args()

    comparison, *together = timed("compare", arguments.model, arguments.options)
    methods = comparison["methods"]
    header, *rows = comparison_rows(methods)
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row).replace('+/-', '±')} |")
    print(f"\nCalibration: {methods[0]['calibration']}\nDevice: {methods[0]['device']}\n", flush=True)

    builds = [timed("build", arguments.model, [*arguments.options, *OPTIONS[row["method"]]])[1:] for row in methods]
    for name, shared, separate in zip(("clock", "processor"), together, zip(*builds, strict=True), strict=True):
        ratio = shared / sum(separate)
        print(
            f"{name}: compare {shared:.0f} s, one by one {sum(separate):.0f} s: {ratio:.0%} (aim: {TARGET_RATIO:.0%})"
        )


if __name__ == "__main__":
    main()
