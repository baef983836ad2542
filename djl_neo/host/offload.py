"""Keeping tensors on disk until they are needed again."""

import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TypeVar

import torch

Value = TypeVar("Value")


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
