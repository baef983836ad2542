"""Rewrites a checkpoint for vLLM's gpt-oss loader, which silently skips experts in the usual layout.

It takes each expert's gate and up as one tensor with alternating rows, under the names of its own parameters.
"""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from djl_neo.checkpoint.schema import MANIFEST
from djl_neo.checkpoint.shards import rewrite_weights
from djl_neo.model.files import companion_files
from djl_neo.model.weights import Weights
from djl_neo.store.files import place_files

_OF_AN_EXPERT = re.compile(r"(?P<expert>.+\.experts\.\d+)\.(?P<linear>gate|up|down)_proj\.(?P<part>\w+)")


def rewrite(checkpoint: Path, folder: Path) -> None:
    weights = Weights(checkpoint)
    rewrite_weights(weights, folder, partial(_tensors, weights))
    beside = [*companion_files(checkpoint), *checkpoint.glob(MANIFEST)]
    place_files(checkpoint, [str(file.relative_to(checkpoint)) for file in beside], folder)


def _tensors(weights: Weights, name: str) -> Iterator[tuple[str, Iterable[Tensor]]]:
    match = _OF_AN_EXPERT.fullmatch(name)
    if not match:
        yield name, weights.row_blocks(name)
    elif match["linear"] != "up" and match["part"] != "weight_shape":  # the loader would take a shape for a weight
        expert, linear, part = match.group("expert", "linear", "part")
        tensor = weights.read(name)
        if linear == "gate":
            tensor = torch.stack([tensor, weights.read(f"{expert}.up_proj.{part}")], 1).flatten(0, 1)
        # Packed weights and their scales have a row for each output, and all others a column.
        if tensor.dim() == 2 and f"{expert}.{linear}_proj.weight_packed" not in weights:
            tensor = tensor.T
        yield f"{expert}.{'w13' if linear == 'gate' else 'w2'}_{part}", [tensor]
