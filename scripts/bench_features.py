"""What the quality check adds to a default build, and what `compare` costs beside building each method alone."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from djl_neo.planning.methods import method_options


def run(command: str, model: str, options: list[str]) -> dict[str, Any]:
    """The real command, from an empty cache. A report's seconds leave out imports, which would flatter us."""
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as cache:
        flags = [f"--option={option}" for option in (*options, "runtime=embedded", f"build_cache_dir={cache}")]
        process = subprocess.run(
            [sys.executable, "-m", "djl_neo", command, model, "--json", *flags], capture_output=True
        )
    if process.returncode:
        sys.exit(process.stderr.decode())
    return json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, help="enough text for the default 128 sequences: 300 kB or more")
    arguments = parser.parse_args()
    data = [f"calib_dataset={arguments.calibration.resolve()}"] if arguments.calibration else []

    def build_seconds(method: str, *options: str) -> float:
        selecting = (f"{name}={value}" for name, value in method_options(method).items())
        return run("build", arguments.model, [*data, *selecting, *options])["report"]["seconds"]

    # FP8 is the quickest build, and its activations the dearest to simulate, so the check's share is largest there.
    unchecked, alone = build_seconds("fp8", "eval_size=0"), {"fp8": build_seconds("fp8")}
    print(f"fp8: {unchecked:.1f} s with eval_size=0, so the check adds {alone['fp8'] / unchecked - 1:.0%}", flush=True)
    reports = run("compare", arguments.model, data)["methods"]
    for report in reports:
        method = report["method"]
        alone[method] = alone.get(method) or build_seconds(method)
        print(f"{method}: {alone[method]:.1f} s alone, KL {report['quality']['kl']:.4f}", flush=True)
    together = max(report["seconds"] for report in reports)
    print(f"compare: {together:.1f} s, {together / sum(alone.values()):.0%} of the builds one by one")


if __name__ == "__main__":
    main()
