"""Finds how many CPU cores a build may use, and whether they have bfloat16, without importing torch."""

import math
import os
from contextlib import suppress
from pathlib import Path

from djl_neo.errors import InputError


def allowed_cores() -> int:
    """The cores that this container may use, or DJL_NEO_THREADS. DJL's launcher sets OMP_NUM_THREADS to 1."""
    if wanted := os.environ.get("DJL_NEO_THREADS", "").strip():
        if not wanted.isdecimal() or int(wanted) < 1:
            raise InputError(f"DJL_NEO_THREADS is {wanted!r}; give a whole number of 1 or more, or unset it.")
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2, then 1
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def has_native_bfloat16() -> bool:
    """Whether torch will use AVX-512's bfloat16 instructions here. ATEN_CPU_CAPABILITY can forbid them."""
    with suppress(OSError):
        allowed = os.environ.get("ATEN_CPU_CAPABILITY", "avx512") == "avx512"
        return allowed and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False
