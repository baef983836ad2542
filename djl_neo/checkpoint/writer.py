"""Writing a checkpoint as its layers arrive."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint.schema import FORMAT_VERSION, MANIFEST, quantization_config
from djl_neo.checkpoint.shards import TensorFileWriter
from djl_neo.formats.numbers import StoredLinear
from djl_neo.formats.packing import pack_int4
from djl_neo.model.architectures import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from djl_neo.model.config import ModelConfig
from djl_neo.model.files import companion_files
from djl_neo.model.skeleton import with_legacy_rope
from djl_neo.model.weights import Weights, checked_cast
from djl_neo.quantize.layer import QuantizedLayer
from djl_neo.quantize.recipe import Recipe

# Several files, so that hashing and transfers can run in parallel.
_SHARD_BYTES = 4 << 30
_TENSORS_PER_LINEAR = 6  # at most five of its own, and room for the layer's norms


class CheckpointWriter:
    def __init__(self, folder: Path, source: Weights, config: ModelConfig, recipe: Recipe) -> None:
        self.folder, self.source, self.config, self.recipe = folder, source, config, recipe
        self._dtype = getattr(torch, recipe.dtype)
        self._shards: list[TensorFileWriter] = []
        self._open_shard = ExitStack()

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open_shard.__exit__(*failure)

    def copy_unquantized(self) -> None:
        """The embeddings, the final norm and the head."""
        self._write_float(FINAL_NORM, self.source.read(FINAL_NORM))
        for name in (EMBEDDING,) if self.config.tied_embeddings else (EMBEDDING, HEAD):
            blocks = self.source.row_blocks(self.source.resolve(name, self.config))
            self._write(name, (checked_cast(name, block, self._dtype) for _, block in blocks))

    def write_layer(self, number: int, layer: QuantizedLayer) -> None:
        for name, tensor in layer.tensors.items():
            self._write_float(layer_prefix(number) + name, tensor)
        for name, linear in layer.linears.items():
            self._write_linear(layer_prefix(number) + name, linear)

    def finish(self, probes: list[dict[str, Any]]) -> int:
        """Completes the folder and returns the size of its weights."""
        self._open_shard.close()
        size = sum(shard.size for shard in self._shards)
        if len(self._shards) == 1:
            self._shards[0].path.rename(self.folder / "model.safetensors")
        else:
            weight_map: dict[str, str] = {}
            for number, shard in enumerate(self._shards, 1):
                file = shard.path.rename(self.folder / f"model-{number:05}-of-{len(self._shards):05}.safetensors")
                weight_map |= dict.fromkeys(shard.names, file.name)
            self._write_json(
                "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map}
            )
        for file in companion_files(self.source.folder):
            copy = self.folder / file.relative_to(self.source.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        self._write_json("config.json", self._model_config())
        recipe = self.recipe
        manifest = {"format_version": FORMAT_VERSION, "recipe": recipe.key(), "smoothed": recipe.smoothing is not None}
        self._write_json(MANIFEST, manifest | {"probes": probes})
        return size

    def _model_config(self) -> dict[str, Any]:
        config, router = self.config, self.config.layout.router
        ignored = ["lm_head", *self.recipe.excluded(config)]
        if router:
            ignored += [layer_prefix(layer) + router for layer in range(config.layers)]
        settings = {key: value for key, value in with_legacy_rope(config.raw).items() if key != "_name_or_path"}
        return settings | {
            "architectures": [config.architecture_name],
            "dtype": self.recipe.dtype,
            "torch_dtype": self.recipe.dtype,
            "quantization_config": quantization_config(self.recipe.scheme, ignored),
        }

    def _write_linear(self, name: str, linear: StoredLinear) -> None:
        if linear.scale is None:
            self._write_float(f"{name}.weight", linear.weight)
        else:
            if self.recipe.scheme.weights == "int4":
                self._write(f"{name}.weight_packed", [pack_int4(linear.weight)])
                self._write(f"{name}.weight_shape", [torch.tensor(linear.weight.shape)])
            else:
                self._write(f"{name}.weight", [linear.weight])
            by_tensor = self.recipe.scheme.granularity == "tensor"
            self._write_float(f"{name}.weight_scale", linear.scale.flatten() if by_tensor else linear.scale)
        for part, tensor in (("input_scale", linear.input_scale), ("bias", linear.bias)):
            if tensor is not None:
                self._write_float(f"{name}.{part}", tensor)

    def _write_float(self, name: str, tensor: Tensor) -> None:
        self._write(name, [checked_cast(name, tensor, self._dtype)])

    def _write(self, name: str, blocks: Iterable[Tensor]) -> None:
        if not self._shards or self._shards[-1].size >= _SHARD_BYTES:
            self._open_shard.close()
            most = 3 + self.config.layers * (len(self.config.linears) + 1) * _TENSORS_PER_LINEAR
            path = self.folder / f"shard-{len(self._shards)}.partial"
            self._shards.append(self._open_shard.enter_context(TensorFileWriter(path, most)))
        self._shards[-1].write_blocks(name, blocks)

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(content, indent=2) + "\n")
