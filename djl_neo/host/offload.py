"""Keeping tensors on disk until they are needed again."""

import tempfile
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
_SPARE_GPU_SHARE = 0.5  # of its memory, which a spool leaves free


class DiskOffload:
    def __init__(self, parent: Path | None, device: torch.device) -> None:
        self._folder, self._device = tempfile.TemporaryDirectory(prefix="djl_neo-", dir=parent), device
        self._names = map(str, count())

    def __enter__(self) -> "DiskOffload":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def put(self, value: Value) -> Callable[[], Value]:
        """Calling the result, once, loads the value onto the device and frees its file."""
        path = Path(self._folder.name, next(self._names))
        with path.open("wb") as file:  # so that a full disk is an OSError
            torch.save(value, file)

        def load() -> Value:
            loaded = torch.load(path, self._device, weights_only=False)  # the folder is this process's own
            path.unlink()
            return loaded

        return load


class Spool:
    """One tensor for each sample: on a GPU while that has room, and otherwise in a file that has no name."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._file, self._device = tempfile.TemporaryFile(dir=folder), device  # noqa: SIM115
        self._on_gpu: dict[int, Tensor] = {}
        self._in_file: dict[int, tuple[int, torch.Size, torch.dtype]] = {}  # each one's offset, shape and type

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()
        self._on_gpu.clear()

    def put(self, samples: Sequence[int], batch: Tensor) -> None:
        """Copies a batch [samples, ...]."""
        if self._gpu_has_room():
            self._on_gpu.update(zip(samples, batch.to(self._device, copy=True), strict=True))
            return
        for sample, tensor in zip(samples, batch.cpu().contiguous(), strict=True):
            self._on_gpu.pop(sample, None)
            self._in_file[sample] = self._file.seek(0, 2), tensor.shape, tensor.dtype
            self._file.write(tensor.view(torch.uint8).numpy().data)

    def get(self, samples: Sequence[int]) -> Tensor:
        """A new batch on the device."""
        return torch.stack([self._on_gpu[each] if each in self._on_gpu else self._read(each) for each in samples])

    def _read(self, sample: int) -> Tensor:
        offset, shape, dtype = self._in_file[sample]
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(tensor.view(torch.uint8).numpy().data)
        return tensor.to(self._device)

    def _gpu_has_room(self) -> bool:
        if self._device.type != "cuda":
            return False
        free, total = torch.cuda.mem_get_info(self._device)
        reusable = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return free + reusable > _SPARE_GPU_SHARE * total
