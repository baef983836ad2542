"""Weights in torch's own format, `pytorch_model.bin`."""

import pickle
import zipfile
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from djl_neo.errors import InputError
from djl_neo.model.headers import TensorEntry


def read_index(file: Path) -> dict[str, TensorEntry]:
    """Loading fake tensors reads no data, and notes where it lies. The format from before torch 1.6 cannot tell."""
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


def unpickle(file: Path) -> dict[str, Tensor]:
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
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
