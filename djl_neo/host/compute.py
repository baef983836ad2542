"""Chooses the device and the dtype that are quickest on this hardware, and sets up threads and memory for a build."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from djl_neo.host.cores import allowed_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class ComputeDevice:
    device: torch.device
    dtype: torch.dtype  # of large matrix products. Never float16, whose range real activations exceed
    fast_int8: bool

    @property
    def batch_tokens(self) -> int:
        """A CPU is quickest when a batch's activations stay in its cache; a GPU needs more to be kept busy."""
        return 8192 if self.device.type == "cuda" else 2048

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{name} in {str(self.dtype).removeprefix('torch.')}"


def choose_device() -> ComputeDevice:
    """Native bfloat16 is about five times quicker than float32, and emulated bfloat16 about eight times slower."""
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        ampere = torch.cuda.get_device_capability(device) >= (8, 0)
        return ComputeDevice(device, torch.bfloat16 if ampere else torch.float32, fast_int8=ampere)
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    bfloat16 = avx512 and torch.cpu._is_avx512_bf16_supported()
    vnni = avx512 and torch.cpu._is_vnni_supported()
    return ComputeDevice(torch.device("cpu"), torch.bfloat16 if bfloat16 else torch.float32, fast_int8=vnni)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def using_the_hardware() -> Iterator[None]:
    """Uses all allowed cores, TF32 on a GPU and no autograd, within this block only."""
    with _using_tf32(), using_threads(allowed_cores()), _reusing_freed_memory(), torch.no_grad():
        yield


@contextmanager
def _using_tf32() -> Iterator[None]:
    """torch has two switches, and reading the older raises once they disagree. Use the one that the process does."""
    matmul = torch.backends.cuda.matmul
    setting: tuple[str, object] = "allow_tf32", True
    try:
        before: object = matmul.allow_tf32
    except RuntimeError:
        setting, before = ("fp32_precision", "tf32"), matmul.fp32_precision
    setattr(matmul, *setting)
    try:
        yield
    finally:
        setattr(matmul, setting[0], before)


@contextmanager
def _reusing_freed_memory() -> Iterator[None]:
    """Has glibc keep freed blocks. Faulting each batch's temporaries in again takes a sixth of a CPU build."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    try:
        yield
    finally:
        release_host_memory()


def release_host_memory() -> None:
    """Gives back what glibc has kept. It reuses that for small blocks only, so a large tensor would come on top."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_gpu_memory() -> None:
    """Gives back what torch's allocator has kept, for the engine build that follows on the same GPU."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def reusable_size(size: int, step: int) -> int:
    """`size` rounded up to a multiple of `step`, and beyond 16 steps to one of eight sizes in each doubling.

    oneDNN compiles and keeps a kernel, of up to several MB, for each shape of product that it meets.
    """
    step = max(step, 1 << max(size.bit_length() - 4, 0))
    return -(-size // step) * step
