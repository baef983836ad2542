"""safetensors files written tensor by tensor. The library's own writer needs a whole file's tensors in memory."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.model.headers import DTYPES
from djl_neo.model.weights import Weights

_DTYPE_NAMES = {getattr(torch, dtype, None): name for name, (dtype, _) in DTYPES.items()}
_HEADER_BYTES_PER_TENSOR = 192


class TensorFileWriter:
    """One file. Room for the header is left at the start and filled on closing; the format allows the padding."""

    def __init__(self, path: Path, max_tensors: int = 4096, reopen: bool = False) -> None:
        self.path = path
        self.size = 0
        self.names: list[str] = []
        self._header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._header_room = (max_tensors + 1) * _HEADER_BYTES_PER_TENSOR - 8
        self._header_bytes = len(json.dumps(self._header))
        self._checksum = 0
        self._file = path.open("r+b" if reopen else "wb")
        self._file.seek(8 + self._header_room)

    def __enter__(self) -> TensorFileWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if error_type is None:
                self._write_header()

    def has_room_for(self, name: str) -> bool:
        return self._header_bytes + len(json.dumps(name)) + _HEADER_BYTES_PER_TENSOR <= self._header_room

    def write(self, name: str, tensor: Tensor) -> None:
        self.write_blocks(name, [tensor])

    def write_blocks(self, name: str, blocks: Iterable[Tensor]) -> None:
        """One tensor, given as consecutive blocks of rows."""
        if name in self._header:
            raise ValueError(f"{name} was already written to {self.path}")
        start, shape = self.size, None
        for block in blocks:
            shape = list(block.shape) if shape is None else [shape[0] + len(block), *shape[1:]]
            data = block.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            self.size += self._file.write(data)
            self._checksum = zlib.crc32(data, self._checksum)
        self._header[name] = {"dtype": _DTYPE_NAMES[block.dtype], "shape": shape, "data_offsets": [start, self.size]}
        self._header_bytes += len(json.dumps({name: self._header[name]}))
        self.names.append(name)

    def state_dict(self) -> dict[str, Any]:
        if not self._file.closed:
            self._file.flush()
        return {"header": self._header, "header_bytes": self._header_bytes, "size": self.size, "crc32": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Cuts a reopened file back to that state. Raises ValueError if it no longer holds what it held then."""
        while block := self._file.read(min(1 << 24, state["size"] - self.size)):
            self.size, self._checksum = self.size + len(block), zlib.crc32(block, self._checksum)
        if (self.size, self._checksum) != (state["size"], state["crc32"]):
            raise ValueError(f"{self.path} is damaged")
        self._file.truncate()
        self._header, self._header_bytes = state["header"], state["header_bytes"]
        self.names = [name for name in self._header if name != "__metadata__"]

    def make_readable(self) -> None:
        """Makes it a valid file of the tensors so far. More can still be written."""
        if not self._file.closed:
            self._write_header()
            self._file.flush()
            self._file.seek(8 + self._header_room + self.size)

    def _write_header(self) -> None:
        header = json.dumps(self._header, separators=(",", ":")).encode()
        if len(header) > self._header_room:
            raise ValueError(f"{self.path} has {len(self.names)} tensors, more than its header has room for")
        self._file.seek(0)
        self._file.write(struct.pack("<Q", self._header_room) + header.ljust(self._header_room))


def rewrite_weights(
    weights: Weights, folder: Path, replace: Callable[[str], Iterable[tuple[str, Iterable[Tensor]]]]
) -> None:
    """File by file. `replace` gives what stands in a stored tensor's place: names, each with its blocks of rows."""
    by_file: dict[Path, list[str]] = {}
    for name in weights:
        by_file.setdefault(weights.entries[name].file, []).append(name)
    shards = list(by_file.values())
    weight_map: dict[str, str] = {}
    size = 0
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        with TensorFileWriter(folder / file, 2 * len(names) + 8) as shard:
            for stored in names:
                for name, blocks in replace(stored):
                    shard.write_blocks(name, blocks)
        weight_map |= dict.fromkeys(shard.names, file)
        size += shard.size
    if len(shards) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
