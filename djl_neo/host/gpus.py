"""Describes GPUs: the known models, SageMaker's instance types, and this host's own.

The host's are queried with nvidia-smi, because asking torch takes seconds and claims GPU memory.
"""

import csv
import os
import re
import subprocess
from dataclasses import dataclass, replace

from djl_neo.host.sizes import size

GB = 10**9
MOST_GPUS_IN_A_HOST = 8

Capability = tuple[int, int]


@dataclass(frozen=True)
class Gpu:
    """A GPU model. Unknown facts are None, as is `count` where no instance type or host gives it."""

    name: str
    compute_capability: Capability | None
    memory_bytes: int | None
    count: int | None = None

    def __str__(self) -> str:
        facts = []
        if self.compute_capability:
            facts.append(f"compute capability {dotted(self.compute_capability)}")
        if self.memory_bytes:
            facts.append(size(self.memory_bytes))
        return f"{self.name} ({', '.join(facts)})" if facts else self.name


# The GPUs of SageMaker's instance families.
KNOWN_GPUS = (
    Gpu("T4", (7, 5), 16 * GB),
    Gpu("A10G", (8, 6), 24 * GB),
    Gpu("A100", (8, 0), 40 * GB),
    Gpu("L4", (8, 9), 24 * GB),
    Gpu("L40S", (8, 9), 48 * GB),
    Gpu("H100", (9, 0), 80 * GB),
    Gpu("H200", (9, 0), 141 * GB),
    Gpu("B200", (10, 0), 180 * GB),
)
_FURTHER_GPUS = (
    Gpu("A100-80GB", (8, 0), 80 * GB),
    Gpu("GB200", (10, 0), 185 * GB),
    Gpu("B300", (10, 3), 268 * GB),
    Gpu("RTX-PRO-4500", (12, 0), 32 * GB),
    Gpu("RTX-PRO-6000", (12, 0), 96 * GB),
)
GPUS = {gpu.name.lower(): gpu for gpu in (*KNOWN_GPUS, *_FURTHER_GPUS)}

_SINGLE = dict.fromkeys(("xlarge", "2xlarge", "4xlarge", "8xlarge", "16xlarge"), 1)
_G_SIZES = _SINGLE | {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
_G7_SIZES = {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}
# By family: the GPU, and how many each size has.
_FAMILIES = {
    "g4dn": ("t4", _SINGLE | {"12xlarge": 4}),
    "g5": ("a10g", _G_SIZES),
    "g6": ("l4", _G_SIZES),
    "g6e": ("l40s", _G_SIZES),
    "g7": ("rtx-pro-4500", _G7_SIZES),
    "g7e": ("rtx-pro-6000", _G7_SIZES),
    "p4d": ("a100", {"24xlarge": 8}),
    "p4de": ("a100-80gb", {"24xlarge": 8}),
    "p5": ("h100", {"4xlarge": 1, "48xlarge": 8}),
    "p5e": ("h200", {"48xlarge": 8}),
    "p5en": ("h200", {"48xlarge": 8}),
    "p6-b200": ("b200", {"48xlarge": 8}),
    "p6-b300": ("b300", {"48xlarge": 8}),
    "p6e-gb200": ("gb200", {"36xlarge": 4}),
}
FAMILIES = tuple(_FAMILIES)
INSTANCES = {
    f"ml.{family}.{size}": replace(GPUS[gpu], count=count)
    for family, (gpu, sizes) in _FAMILIES.items()
    for size, count in sizes.items()
}


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def local_gpu() -> Gpu | None:
    """The first GPU that CUDA would see, with the smallest memory among those it would see, and their number."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return None
    rows = _query_gpus()
    if visible is not None:
        rows = _visible_rows(rows, visible)
    if not rows:
        return None
    capability = re.fullmatch(r"(\d+)\.(\d)", rows[0]["compute_cap"])
    mebibytes = [int(row["memory.total"]) for row in rows if row["memory.total"].isdecimal()]
    return Gpu(
        rows[0]["name"],
        (int(capability[1]), int(capability[2])) if capability else None,
        min(mebibytes) * 2**20 if mebibytes else None,
        len(rows),
    )


def _query_gpus() -> list[dict[str, str]]:
    fields = ("index", "uuid", "name", "compute_cap", "memory.total")
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = csv.reader(result.stdout.splitlines(), skipinitialspace=True)
    return [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]


def _visible_rows(rows: list[dict[str, str]], visible: str) -> list[dict[str, str]]:
    """CUDA takes indices and the beginnings of UUIDs, and stops at the first entry that names no device."""
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        if entry.startswith("MIG-") and rows:
            # A process gets one slice, whose share of the memory this query does not tell.
            return [rows[0] | {"memory.total": ""}]
        named = [
            row for row in rows if entry == row["index"] or (entry[:4] == "GPU-" and row["uuid"].startswith(entry))
        ]
        if len(named) != 1:
            break
        chosen += named
    return chosen
