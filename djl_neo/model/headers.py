"""Indexes a weight file, safetensors or pickled: each tensor's dtype, shape and offset.

The safetensors library would map the whole file, which may be larger than the host's memory. torch is imported only for
pickles.
"""

import json
import math
import pickle
import re
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError

# By safetensors' name: torch's name, and the bytes of one element.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
_LONGEST_HEADER = 100_000_000  # the format's own limit
# What torch.compile, activation checkpointing, FSDP and DistributedDataParallel add to the names of what they wrap.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<![^.])_(orig_mod|(checkpoint|fsdp)_wrapped_module)\.")


@dataclass(frozen=True)
class TensorEntry:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int | None  # of its first byte; None where it is no plain run of bytes, and its file must be unpickled

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def unwrapped(name: str) -> str:
    """A tensor's name as it would be had the model been unwrapped before it was saved."""
    return _WRAPPERS.sub("", name)


def read_index(file: Path) -> dict[str, TensorEntry]:
    return read_header(file) if file.suffix == ".safetensors" else _read_pickle_index(file)


def read_header(file: Path) -> dict[str, TensorEntry]:
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(length, _LONGEST_HEADER)))
        data, entries = 8 + length, {}
        header.pop("__metadata__", None)
        for name, fields in header.items():
            (dtype, width), (start, end) = DTYPES[fields["dtype"]], fields["data_offsets"]
            entry = entries[name] = TensorEntry(file, dtype, tuple(fields["shape"]), data + start)
            whole = all(type(number) is int and number >= 0 for number in (start, end, *entry.shape))
            if not whole or end - start != entry.elements * width:
                raise ValueError(f"the shape and the bytes of {name} disagree")
        size = data
        for start, end in sorted(fields["data_offsets"] for fields in header.values()):
            if data + start != size:
                raise ValueError("its tensors overlap or leave a gap")
            size = data + end
        if size != file.stat().st_size:
            raise ValueError(f"it has {file.stat().st_size} bytes, where its header implies {size}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is truncated or damaged ({error}); copy it again.") from error
    return entries


def _read_pickle_index(file: Path) -> dict[str, TensorEntry]:
    """Loads fake tensors, which reads no data but notes their offsets. The format before torch 1.6 has none."""
    from torch._subclasses import FakeTensorMode

    zipped = zipfile.is_zipfile(file)
    with FakeTensorMode() if zipped else nullcontext():
        tensors = unpickle(file)
    entries = {}
    for name, tensor in tensors.items():
        offset = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if tensor.is_contiguous() else None
        if offset is not None:
            offset += int(tensor.storage_offset()) * tensor.element_size()
        entries[name] = TensorEntry(file, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), offset)
    return entries


def unpickle(file: Path) -> dict[str, Any]:
    import torch

    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged, is in the format from before torch 1.6, or holds more than tensors, "
            "and loading it could run code; convert it to safetensors."
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{file} is truncated or damaged; copy it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} does not hold named tensors; save the model with save_pretrained.")
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}
