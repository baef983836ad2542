"""The parts of `make test-gpu` that are other commands: the benchmark, and the suite's tests that need CUDA."""

import shutil
import sys
from importlib.util import find_spec

from tests.gpu.checks import ROOT, NotRun, output_of

BENCH = (sys.executable, "scripts/bench_scale.py", "gpu")
BENCH_DISK_GB = 24  # the weights of Llama 3 8B, and their INT4 checkpoint


def bench(folder, seconds):
    """The row of the benchmark's table, by the titles of its columns."""
    if (free := shutil.disk_usage(folder).free / 1e9) < BENCH_DISK_GB:
        raise NotRun(f"it needs {BENCH_DISK_GB} GB of disk, and {folder.parent} has {free:.0f}; set TMPDIR")
    output = output_of(BENCH, max(seconds, 0), TMPDIR=str(folder))
    titles, *_, row = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| "))
    return {"figures": dict(zip(titles, row, strict=True))}


def marked_tests():
    if missing := [name for name in ("pytest", "hypothesis") if not find_spec(name)]:
        raise NotRun(f"{' and '.join(missing)} not installed")
    # Naming the files spares the packages that other tests import.
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in file.read_bytes()]
    output = output_of([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files], 1800)
    return {"summary": output.strip().splitlines()[-1]}
