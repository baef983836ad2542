"""Applies LoRA adapters to the linears' outputs, one request at a time. The quantized weights do not change."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.model.files import read_json
from djl_neo.model.skeleton import put
from djl_neo.runtimes.embedded.model import Model

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<linear>.+)\.lora_(?P<half>[AB])\.weight")
# PEFT's settings that make an adapter more than two matrices for each linear.
_UNSUPPORTED = ("use_dora", "alpha_pattern", "modules_to_save", "lora_bias", "alora_invocation_tokens")


@dataclass(frozen=True)
class Adapter:
    matrices: dict[str, tuple[Tensor, Tensor]]  # by the linear's path in the model: [r, K], and [N, r] with the scale

    @contextmanager
    def applied(self, model: Model) -> Iterator[None]:
        originals = {path: reduce(getattr, path.split("."), model.native) for path in self.matrices}
        for path, linear in originals.items():
            put(model.native, path, _Adapted(linear, *self.matrices[path]))
        try:
            yield
        finally:
            for path, linear in originals.items():
                put(model.native, path, linear)


@dataclass(frozen=True)
class _Adapted:
    linear: Any
    down: Tensor
    up: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs) + (inputs.float() @ self.down.T @ self.up.T).to(inputs.dtype)


def read_adapter(folder: Path, model: Model) -> Adapter:
    """A folder as PEFT saves it."""
    config = read_json(folder / "adapter_config.json")
    used = [name for name in _UNSUPPORTED if config.get(name)]
    if used or config.get("peft_type", "LORA") != "LORA":
        raise InputError(
            f"{folder} uses {(used or [config['peft_type']])[0]}, and only plain LoRA is served; merge it."
        )
    linears = _linears(model)
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in _tensors(folder).items():
        if not (match := _TENSOR.fullmatch(name)) or match["linear"] not in linears:
            raise InputError(f"{folder} has {name}, which adapts no linear of the decoder's layers; merge the adapter.")
        halves.setdefault(match["linear"], {})[match["half"]] = tensor.to(model.device, torch.float32)
    matrices = {}
    for name, pair in halves.items():
        path, (rows, columns) = linears[name]
        rank = len(pair.get("A", ()))
        if not rank or [tuple(pair[half].shape) for half in sorted(pair)] != [(rank, columns), (rows, rank)]:
            raise InputError(
                f"{folder} does not fit {name}, which is {rows} x {columns}; use an adapter of this model."
            )
        scale = config.get("lora_alpha", 8) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        matrices[path] = pair["A"], pair["B"] * scale
    return Adapter(matrices)


def _linears(model: Model) -> dict[str, tuple[str, tuple[int, int]]]:
    """The path and the shape of each, by its path and by its stored name: PEFT's versions differ in which they save."""
    shapes, found = model.config.shape.linears(), {}
    for layer in model.graph.layers:
        for name in model.graph.linears(layer):
            path, stored = layer.template.path + name, layer.stored_name(name)
            if stored in shapes:
                found[path] = found[stored] = path, shapes[stored]
    return found


def _tensors(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if (pickled := folder / "adapter_model.bin").is_file() and not (folder / "adapter_model.safetensors").exists():
            return torch.load(pickled, "cpu", weights_only=True)
        return load_file(folder / "adapter_model.safetensors")
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"The adapter in {folder} cannot be read ({error}); copy it again.") from error
