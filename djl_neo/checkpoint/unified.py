"""Lays a checkpoint out again as NVIDIA's unified one. No weight is quantized a second time."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.checkpoint.shards import rewrite_weights
from djl_neo.formats import unified
from djl_neo.formats.compressed_tensors import LEAVES
from djl_neo.formats.scheme import Scheme
from djl_neo.formats.unified_config import is_fused, is_latent, loads_latent, needs_deepseek_scales, unified_files
from djl_neo.model.config import with_dtype
from djl_neo.model.files import companion_files
from djl_neo.store.files import place_files

_KV_SCALE = re.compile(r"(?P<attention>.+)\.(?P<part>[kv])_scale")
_WITHIN_AN_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..+")


def write_unified(source: Path, folder: Path, trust_remote_code: bool = False, dtype: str | None = None) -> None:
    """`dtype` is the one to serve in, if not the checkpoint's."""
    checkpoint = Checkpoint(source, trust_remote_code)
    dtype = dtype or checkpoint.config.dtype
    relayout = _Relayout(checkpoint, getattr(torch, dtype))
    rewrite_weights(checkpoint.weights, folder, relayout.tensors)
    place_files(source, [file.relative_to(source).as_posix() for file in companion_files(source)], folder)
    files, inline = unified_files(relayout.schemes, relayout.excluded())
    config = {
        key: value for key, value in with_dtype(checkpoint.config.raw, dtype).items() if key != "compression_config"
    }
    for name, content in (files | {"config.json": config | {"quantization_config": inline}}).items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


class _Relayout:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        self.schemes: dict[str, Scheme] = {}  # of the linears that have been written
        self.quantized = {name.rpartition(".")[0] for name in checkpoint.weights if name.endswith(".weight_scale")}
        self.widened = self._unloadable()  # written as the 16-bit weights that their codes stand for
        self.quantized -= self.widened
        # Attention's scales then follow suit: Qwen3-MoE's loader copies only those of that name with the KV heads.
        self.deepseek_scales = any(map(needs_deepseek_scales, self.quantized))
        groups = (group for layer in checkpoint.config.shape.layers for group in layer.full_groups())
        self.fused = {name: tuple(group) for group in groups for name in group}
        self.largest = lru_cache(None)(self._largest)

    def tensors(self, name: str) -> Iterator[tuple[str, Iterable[Tensor]]]:
        """What stands in the place of one stored tensor."""
        module, _, leaf = name.rpartition(".")
        if module in self.quantized and leaf in LEAVES:
            if leaf == "weight_scale":
                yield from ((f"{module}.{own}", [tensor]) for own, tensor in self._linear(module).items())
        elif module in self.widened and leaf in LEAVES and leaf != "bias":
            if leaf == "weight_scale":
                yield f"{module}.weight", [self.checkpoint.linear(module).dequantize().to(self.dtype)]
        elif scale := _KV_SCALE.fullmatch(name):
            part = scale["part"]
            yield f"{scale['attention']}.{part}_proj.{part}_scale", [self.checkpoint.tensor(name).float().reshape(())]
        else:
            yield name, self.checkpoint.weights.row_blocks(name)

    def excluded(self) -> list[str]:
        """A layer's experts are one module in TensorRT-LLM. A tied head has no tensor, but is a module all the same."""
        shapes = self.checkpoint.weights.shapes
        matrices = (name.removesuffix(".weight") for name in shapes if name.endswith(".weight") and shapes[name][1:])
        plain = (_WITHIN_AN_EXPERT.sub("*", name) for name in matrices if name not in self.quantized)
        return sorted({"lm_head", *plain, *self.widened} - self.quantized)

    def _unloadable(self) -> set[str]:
        """Latent attention's linears. A build for this runtime leaves them out, but another's checkpoint may not."""
        latent, schemes = set(filter(is_latent, self.quantized)), self.checkpoint.schemes
        assert schemes
        return set() if loads_latent(map(schemes.of, latent), self.checkpoint.config.text) else latent

    def _linear(self, name: str) -> dict[str, Tensor]:
        linear, fused = self.checkpoint.linear(name), self.fused.get(name, (name,))
        assert linear.scheme
        self.schemes[name] = linear.scheme
        return unified.encode(
            linear,
            self.largest(fused) if linear.scheme.widens_weights else 0.0,
            None if is_fused(fused) else self.dtype,  # the loader requires factors of each linear that it takes alone
            self.deepseek_scales,
        )

    def _largest(self, names: tuple[str, ...]) -> float:
        return max(float(self.checkpoint.linear(name).dequantize().abs().max()) for name in names)
