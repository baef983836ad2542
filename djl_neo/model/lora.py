"""Merges a LoRA adapter (Hu et al., arXiv:2106.09685) beside the model into each weight as that is read."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.model.files import MERGE_IT, adapter_files, read_adapter_config
from djl_neo.model.weights import Weights

# Without a factor's name, a tensor replaces the base's: PEFT's `modules_to_save`, trained biases, saved embeddings.
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:base_layer\.)?"
    r"(?:lora_(?P<factor>A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?|(?P<leaf>\w+))"
)

# From a parameter's name in PEFT's file: the stored tensor behind it, and whether that is [inputs, outputs].
Locator = Callable[[str], tuple[str, bool] | None]


class MergedWeights(Weights):
    """The weights that PEFT's `merge_and_unload` would give, in their stored type."""

    def __init__(self, base: Weights, locate: Locator, tied: Mapping[str, str]) -> None:
        """`tied` has each tied parameter that the files leave out, with the stored tensor that stands for it."""
        self.folder, self._base, self._tied = base.folder, base, tied
        self._config = read_adapter_config(base.folder)
        self._adapter = Weights(base.folder, adapter_files(base.folder)[1:])
        self.shapes, self.entries = dict(base.shapes), dict(base.entries)
        self._replaced: dict[str, str] = {}  # by stored name: the adapter's tensor that takes its place
        self._factors: dict[str, dict[str, str]] = {}  # by stored name: the adapter's tensors, by their kind
        self._modules: dict[str, tuple[str, bool]] = {}  # by stored name: PEFT's name of it, and its orientation
        for name in self._adapter:
            match = _TENSOR.fullmatch(name)
            if not match or not (found := locate(f"{match['module']}.{match['leaf'] or 'weight'}")):
                raise InputError(f"The adapter in {self.folder} has {name}, which fits no stored weight; {MERGE_IT}")
            stored, transposed = found
            if match["factor"]:
                self._factors.setdefault(stored, {})[match["factor"].removeprefix("embedding_")] = name
                self._modules[stored] = match["module"], transposed or match["factor"].startswith("embedding_")
            else:
                self._replaced[stored] = name
        if not self._factors:
            raise InputError(f"The adapter in {self.folder} has no LoRA matrices; save it again, or remove its files.")
        # PEFT adapts one module, and leaves the one that is tied to it as it was.
        for name, source in tied.items():
            if self._is_adapted(name) or self._is_adapted(source):
                self.shapes[name], self.entries[name] = base.shapes[source], base.entries[source]
        self._check_shapes()

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        weight = self._base.read(self._tied.get(name, name), rows)
        if name in self._replaced:
            weight = self._adapter.read(self._replaced[name], rows).to(weight.dtype)
        return self._merged(name, weight, rows or slice(None)) if name in self._factors else weight

    def gather(self, name: str, rows: Tensor) -> Tensor:
        weight = self._base.gather(self._tied.get(name, name), rows)
        if name in self._replaced:
            weight = self._adapter.gather(self._replaced[name], rows).to(weight.dtype)
        return self._merged(name, weight, rows) if name in self._factors else weight

    def _is_adapted(self, name: str) -> bool:
        return name in self._factors or name in self._replaced

    def _merged(self, name: str, weight: Tensor, rows: slice | Tensor) -> Tensor:
        factors = {kind: self._adapter.read(tensor).float() for kind, tensor in self._factors[name].items()}
        (module, transposed), down, up = self._modules[name], factors["A"], factors["B"]  # [r, K] and [N, r]
        left, right = (down.T, up.T) if transposed else (up, down)
        merged = torch.addmm(weight.float(), left[rows], right, alpha=_scaling(self._config, module, len(down)))
        if "magnitude_vector" in factors:  # DoRA (Liu et al., arXiv:2402.09353) sets the length of each row
            merged *= factors["magnitude_vector"][rows, None] / merged.norm(dim=1, keepdim=True)
        return merged.to(weight.dtype)

    def _check_shapes(self) -> None:
        shapes = self._adapter.shapes
        fits = {stored: shapes[name] == self.shapes[stored] for stored, name in self._replaced.items()}
        for stored, factors in self._factors.items():
            found, transposed = {kind: shapes[name] for kind, name in factors.items()}, self._modules[stored][1]
            outputs, *inputs = self.shapes[stored][:: -1 if transposed else 1]
            rank = found.get("A", (0,))[0]
            wanted = {"A": (rank, *inputs), "B": (outputs, rank)}
            if self._config.get("use_dora"):
                wanted["magnitude_vector"] = (outputs,)
            mergeable = len(inputs) == 1 and not (transposed and self._config.get("use_dora"))
            fits[stored] = fits.get(stored, True) and mergeable and found == wanted
        if misfit := next((stored for stored, fit in fits.items() if not fit), None):
            raise InputError(
                f"The adapter in {self.folder} cannot be merged into {misfit}, of the shape "
                f"{list(self.shapes[misfit])}; use the base that it was trained on, or {MERGE_IT}"
            )


def _scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
