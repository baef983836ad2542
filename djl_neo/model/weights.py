"""Tensors read one at a time. A file stays mapped only while a tensor from it lives, so memory never adds up."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.model.architectures import EMBEDDING, HEAD
from djl_neo.model.config import ModelConfig
from djl_neo.model.files import weight_files

_BLOCK_ELEMENTS = 1 << 24


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in weight_files(folder):
            shapes = _read_shapes(file)
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def resolve(self, name: str, config: ModelConfig) -> str:
        """The name that a tensor is stored by. Tied embeddings answer to both of theirs, whichever was stored."""
        if config.tied_embeddings and name in (EMBEDDING, HEAD):
            return EMBEDDING if EMBEDDING in self else HEAD
        return name

    def read(self, name: str) -> Tensor:
        """The tensor as stored, mapped privately: writing to it never changes the file."""
        if name not in self._files:
            raise InputError(
                f"The weights in {self.folder} lack {name}, which config.json implies; copy the model again."
            )
        file = self._files[name]
        if file.suffix != ".safetensors":
            return _unpickle(file)[name]
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(name)

    def row_blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """A large matrix as (first row, rows), with only one block resident at a time."""
        rows, columns = self.read(name).shape
        step = max(1, _BLOCK_ELEMENTS // columns)
        for start in range(0, rows, step):
            yield start, self.read(name)[start : start + step]


def checked_cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A source weight in `dtype`, refused by name if it is not finite there."""
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise InputError(f"The weight {name} is {tensor.dtype}, so it is already quantized; use the original model.")
    cast = tensor.to(dtype)
    if is_finite(cast):
        return cast
    if is_finite(tensor):
        raise InputError(f"The weight {name} overflows {dtype}; set option.dtype=bf16.")
    raise InputError(f"The weight {name} holds NaN or infinity, so the model is damaged; export or copy it again.")


def is_finite(tensor: Tensor) -> bool:
    # One pass and no temporary, unlike isfinite().all(). NaN propagates to both extremes.
    return all(bool(extreme.isfinite()) for extreme in tensor.aminmax())


def _read_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    if file.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(file).items()}
    try:
        with safe_open(file, "pt") as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{file} is truncated or damaged ({error}); copy it again.") from error


def _unpickle(file: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged or holds more than tensors, and loading it could run code; convert it to safetensors."
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{file} is truncated or damaged; copy it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} does not hold named tensors; save the model with save_pretrained.")
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
