"""Reads stored tensors one at a time, each into memory of its own.

No file is mapped: a mapping cannot be larger than the host's memory, and dies of SIGBUS when its file is cut short.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.model.files import weight_files
from djl_neo.model.headers import TensorEntry, read_index, unpickle, unwrapped

_BLOCK_ELEMENTS = 1 << 24


class Weights:
    def __init__(self, folder: Path, files: Iterable[Path] = ()) -> None:
        """`files` are by default those of the folder's model."""
        self.folder = folder
        self.before_reading: Callable[[Path], None] = lambda file: None
        stored: dict[str, TensorEntry] = {}
        for file in files or weight_files(folder):
            stored |= read_index(file)
        self._stored_names = {unwrapped(name): name for name in stored}
        if twice := next((name for name in stored if self._stored_names[unwrapped(name)] != name), None):
            other = self._stored_names[unwrapped(twice)]
            raise InputError(f"The weights in {folder} hold both {twice} and {other}; save the model again.")
        self.entries = {unwrapped(name): entry for name, entry in stored.items()}
        self.shapes = {name: entry.shape for name, entry in self.entries.items()}
        self._unpickle = lru_cache(2)(unpickle)  # a layer may lie across two shards

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shapes[name] if name in self.shapes else self._entry(name).shape

    def are_equal(self, first: str, second: str) -> bool:
        blocks = zip(self.row_blocks(first), self.row_blocks(second), strict=False)
        return first == second or all(torch.equal(one, other.to(one.dtype)) for one, other in blocks)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """The tensor as stored, or a run of its rows."""
        entry = self._entry(name)
        self.before_reading(entry.file)
        if entry.offset is None:
            return self._unpickled(name)[... if rows is None else rows].clone().contiguous()
        if rows is None:
            return _read_pieces(entry, [0], entry.elements).view(entry.shape)
        chosen, width = range(entry.shape[0])[rows], math.prod(entry.shape[1:])
        return _read_pieces(entry, [chosen.start * width], len(chosen) * width).view(len(chosen), *entry.shape[1:])

    def gather(self, name: str, rows: Tensor) -> Tensor:
        """Single rows [n] of a matrix."""
        entry = self._entry(name)
        self.before_reading(entry.file)
        if entry.offset is None:
            return self._unpickled(name)[rows]
        return _read_pieces(entry, (rows * entry.shape[1]).tolist(), entry.shape[1])

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        """A tensor of any size, in consecutive blocks of rows."""
        shape = self.shapes[name]
        if math.prod(shape) <= _BLOCK_ELEMENTS:
            yield self.read(name)
            return
        step = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            yield self.read(name, slice(start, start + step))

    def _unpickled(self, name: str) -> Tensor:
        return self._unpickle(self.entries[name].file)[self._stored_names[name]]

    def _entry(self, name: str) -> TensorEntry:
        if name not in self.entries:
            raise InputError(
                f"The weights in {self.folder} lack {name}, which config.json implies; copy the model again."
            )
        return self.entries[name]


def _read_pieces(entry: TensorEntry, starts: Iterable[int], length: int) -> Tensor:
    """[pieces, length]: the runs of elements that begin at `starts`."""
    assert entry.offset is not None
    starts = list(starts)
    pieces = torch.empty(len(starts), length, dtype=getattr(torch, entry.dtype))
    if not pieces.numel():
        return pieces
    try:
        with entry.file.open("rb") as stream:
            for start, piece in zip(starts, pieces.view(torch.uint8).numpy(), strict=True):
                stream.seek(entry.offset + start * pieces.element_size())
                if stream.readinto(piece) != len(piece):
                    raise InputError(f"{entry.file} was cut short while it was read; start again once it is complete.")
    except OSError as error:
        raise InputError(f"{entry.file} can no longer be read ({error.strerror}); copy it again.") from error
    return pieces


def checked_cast(name: str, tensor: Tensor, dtype: torch.dtype, may_be_table: bool = False) -> Tensor:
    """Casts a weight to `dtype`, and refuses it if it is not finite. With `may_be_table`, integers stay as they are."""
    if may_be_table and tensor.dtype in (torch.int64, torch.int32, torch.bool):
        return tensor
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
    return not tensor.numel() or all(bool(extreme.isfinite()) for extreme in tensor.aminmax())
