"""What the quality check adds to a default build, and what `compare` costs beside building each method alone."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

METHOD_OPTIONS = {
    "fp8": ["quantize=fp8"],
    "fp8_dynamic": ["quantize=fp8", "fp8_scheme=FP8_DYNAMIC"],
    "smoothquant_fp8": ["quantize=smoothquant", "dtype=fp8"],
    "smoothquant_int8": ["quantize=smoothquant"],
    "awq_w4a16": ["quantize=awq"],
    "awq_w4a8": ["quantize=awq", "dtype=fp8"],
}


def timed(command: str, model: str, options: list[str]) -> tuple[float, dict[str, Any]]:
    """The real command, from an empty cache."""
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as cache:
        flags = [f"--option={option}" for option in (*options, "runtime=embedded", f"build_cache_dir={cache}")]
        started = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-m", "djl_neo", command, model, "--json", *flags], capture_output=True
        )
        seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(process.stderr.decode())
    return seconds, json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, help="enough text for the default 128 windows: 300 kB or more")
    arguments = parser.parse_args()
    data = [f"calib_dataset={arguments.calibration.resolve()}"] if arguments.calibration else []

    together, comparison = timed("compare", arguments.model, data)
    print("| Method | Seconds alone | KL | Top-1 | Perplexity | Original's | MB |\n|---|" + "--:|" * 6)
    alone = {}
    for report in comparison["methods"]:
        method, quality = report["method"], report["quality"]
        alone[method], _ = timed("build", arguments.model, [*data, *METHOD_OPTIONS[method]])
        print(
            f"| {method} | {alone[method]:.1f} | {quality['kl']:.4f} ± {quality['kl_margin']:.4f} | {quality['top1']:.1%} "
            f"| {quality['perplexity']:.2f} | {quality['reference_perplexity']:.2f} | {report['size_bytes'] / 1e6:.0f} |",
            flush=True,
        )
    print(f"\ncompare: {together:.1f} s, {together / sum(alone.values()):.0%} of the builds one by one")
    # FP8 is the quickest build, and its activations the dearest to simulate, so the check's share is largest there.
    unchecked, _ = timed("build", arguments.model, [*data, *METHOD_OPTIONS["fp8"], "eval_size=0"])
    print(f"fp8 with eval_size=0: {unchecked:.1f} s, so the quality check adds {alone['fp8'] / unchecked - 1:.0%}")


if __name__ == "__main__":
    main()
