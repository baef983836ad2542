"""Writing a checkpoint as its layers arrive, under the names of its source."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint.schema import FORMAT_VERSION, MANIFEST
from djl_neo.checkpoint.shards import TensorFileWriter
from djl_neo.formats.compressed_config import alias_of, is_packed_table, quantization_config
from djl_neo.formats.compressed_tensors import encode, encode_codes, encode_rest
from djl_neo.formats.linear import StoredLayer, StoredLinear
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import untied
from djl_neo.model.files import companion_files
from djl_neo.model.graph import Layer
from djl_neo.model.lazy import LazyModel
from djl_neo.model.origins import Origin
from djl_neo.model.shape import Role
from djl_neo.model.skeleton import with_legacy_rope
from djl_neo.model.tables import QuantizedTable
from djl_neo.model.weights import Weights, checked_cast
from djl_neo.quantize.recipe import Recipe
from djl_neo.store.files import delete

# Several files, so that hashing and transfers can run in parallel.
_SHARD_BYTES = 4 << 30
_SHARD_TENSORS = 1 << 14
_TENSORS_PER_WEIGHT = 4
_UNFINISHED_SHARD = "partial-{}.safetensors"
# They describe the source's files, and would be false of ours.
_SOURCE_KEYS = ("_name_or_path", "transformers_weights", "compression_config", "quantization_config")


class CheckpointWriter:
    def __init__(self, folder: Path, source: LazyModel, recipe: Recipe, carried: Sequence[str]) -> None:
        """`carried` are the stored tensors that the model does not use, and that are to be kept all the same."""
        self.folder, self.source, self.recipe, self._carried = folder, source, recipe, carried
        self._dtype = getattr(torch, recipe.dtype)
        self._shards: list[TensorFileWriter] = []
        self._open_shard = ExitStack()
        self._copied: set[str] = set()

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open_shard.__exit__(*failure)

    def copy_outside_layers(self) -> None:
        """Embeddings and head take the recipe's type. What text does not pass through stays byte for byte.

        A table that is quantized is left to `write_table`, and the other is then stored even if the two were tied.
        """
        graph, quantized = self.source.graph, self.recipe.tables
        tables = {f"{table.name}.weight": (role, table) for role, table in graph.tables.items() if quantized}
        for name, origin in self.source.outer_origins.items():
            if name in tables:
                role, table = tables[name]
                if role not in quantized:
                    self._copy(replace(origin, name=f"{table.stored}.weight"), cast=True)
            elif name not in self.source.aliases:
                self._copy(origin, cast=graph.is_for_text(name))
        for name in self._carried:
            self._write(name, self.source.weights.row_blocks(name))

    def write_layer(self, layer: Layer, quantized: StoredLayer) -> None:
        for name, tensor in quantized.tensors.items():
            if (origin := layer.origins[name]).name is None:
                self._copy(origin, cast=True)
            else:
                tensor = tensor.T if origin.transposed else tensor
                self._write(origin.name, [checked_cast(origin.name, tensor, tensor.dtype, may_be_table=True)])
        # In the layer's own order, so that the bytes do not depend on which rank solved which expert.
        for name in self.source.graph.linears(layer):
            transposed = layer.origins[f"{name}.weight"].transposed
            self._write_encoded(layer.stored_name(name), *encode(quantized.linears[name]), transposed)
        for part, scale in zip("kv", quantized.kv_scales or (), strict=False):
            self._write_float(f"{layer.stored_attention}.{part}_scale", scale)

    def write_table(self, role: Role, blocks: Iterable[StoredLinear]) -> None:
        """The head or the embedding, in consecutive blocks of rows. Only their scales wait in memory."""
        table, scheme = self.source.graph.tables[role], self.recipe.tables[role]
        packed_int8, scales, global_scales = is_packed_table(role, scheme), list[Any](), list[Tensor]()

        def encoded(block: StoredLinear) -> tuple[str, Tensor]:
            scales.append(block.scale)
            global_scales.extend(() if block.global_scale is None else [block.global_scale])
            return encode_codes(block, packed_int8)

        for leaf, codes in groupby(map(encoded, blocks), itemgetter(0)):
            self._write(f"{table.stored}.{leaf}", map(itemgetter(1), codes))
        # Global scales are powers of two, so under the largest a block's scales stay exact, short of underflowing.
        largest = max(global_scales, key=float, default=None)
        whole = StoredLinear(
            torch.empty(table.shape, device="meta"), torch.cat(scales), global_scale=largest, scheme=scheme
        )
        self._write_encoded(table.stored, *encode_rest(whole, packed_int8))

    def tables(self) -> dict[Role, QuantizedTable]:
        """The quantized head and embedding, each of which can be used between `write_table` and `finish`."""

        def written() -> Weights:
            self._shards[-1].make_readable()
            return Weights(self.folder, [shard.path for shard in self._shards])

        stored = self.source.graph.tables
        return {role: QuantizedTable(stored[role].stored, each, written) for role, each in self.recipe.tables.items()}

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

    def state_dict(self) -> dict[str, Any]:
        return {"shards": [shard.state_dict() for shard in self._shards], "copied": sorted(self._copied)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Puts the folder back as it was, even after `finish`. None empties it. Damage is a ValueError or OSError."""
        self._open_shard.close()
        shards, self._shards, self._copied = state["shards"] if state else [], [], set(state["copied"] if state else ())
        for number, finished in enumerate(sorted(self.folder.glob("model*.safetensors"))):
            finished.rename(self.folder / _UNFINISHED_SHARD.format(number))
        for shard in shards:
            self._next_shard(reopen=True).load_state_dict(shard)
        for path in {*self.folder.iterdir()} - {shard.path for shard in self._shards}:
            delete(path)

    def _model_config(self) -> dict[str, Any]:
        changes: dict[str, Any] = {"dtype": self.recipe.dtype, "torch_dtype": self.recipe.dtype}
        if self.source.untied:
            changes["tie_word_embeddings"] = False
        raw = with_legacy_rope(untied(self.source.config.raw) if self.recipe.tables else self.source.config.raw)
        settings = {key: value for key, value in raw.items() if key not in _SOURCE_KEYS} | changes
        if isinstance(text := settings.get("text_config"), dict):
            settings["text_config"] = {key: value for key, value in text.items() if key not in _SOURCE_KEYS} | changes
        model, config = self.source.graph.model, self.source.config
        return settings | {
            # A family keeps its name, which every runtime knows, even where transformers takes a sibling class for it.
            "architectures": [config.architecture_name if config.family else type(model).__name__],
            "model_type": raw.get("model_type") or model.config.model_type,
            "quantization_config": self._quantization_config(),
        }

    def _quantization_config(self) -> dict[str, Any]:
        """Modules are listed by transformers' name and by their stored one, which vLLM goes by."""
        source, graph = self.source, self.source.graph
        overrides = self.recipe.assignment(graph.shape).overrides
        names: dict[Scheme | None, list[str]] = {None: [*chain(*graph.unquantized_matrices.items())]}
        for layer in source.layers if overrides else ():
            for name in graph.linears(layer):
                if (stored := layer.stored_name(name)) in overrides:
                    names.setdefault(overrides[stored], []).extend(
                        (stored, layer.template.path + name, alias_of(stored))
                    )
        carried = (name for name in self._carried if name.endswith(".weight") and len(source.weights.shapes[name]) == 2)
        ignored = [*names.pop(None), *(name.removesuffix(".weight") for name in carried)]
        others = {scheme: list(dict.fromkeys(targets)) for scheme, targets in names.items() if scheme}
        tables = {role: (scheme, graph.tables[role].names) for role, scheme in self.recipe.tables.items()}
        ignored += [name for table in graph.tables.values() for name in table.names] if tables else []  # once untied
        return quantization_config(self.recipe.scheme, list(dict.fromkeys(ignored)), others, tables)

    def _copy(self, origin: Origin, cast: bool) -> None:
        for stored in (name for name in origin.sources if origin.name or name not in self._copied):
            self._copied.add(stored)
            blocks = self.source.weights.row_blocks(stored)
            if cast and not self.source.is_kept_wide(origin):
                blocks = (checked_cast(stored, block, self._dtype, may_be_table=True) for block in blocks)
            self._write(origin.name or stored, blocks)

    def _write_encoded(
        self, name: str, fixed: dict[str, Tensor], plain: dict[str, Tensor], transposed: bool = False
    ) -> None:
        for tensors, write in ((fixed, lambda name, tensor: self._write(name, [tensor])), (plain, self._write_float)):
            for leaf, tensor in tensors.items():
                write(f"{name}.{leaf}", tensor.T if transposed and leaf == "weight" else tensor)

    def _write_float(self, name: str, tensor: Tensor) -> None:
        self._write(name, [checked_cast(name, tensor, self._dtype)])

    def _write(self, name: str, blocks: Iterable[Tensor]) -> None:
        if not self._shards or self._shards[-1].size >= _SHARD_BYTES or not self._shards[-1].has_room_for(name):
            self._next_shard()
        self._shards[-1].write_blocks(name, blocks)

    def _next_shard(self, reopen: bool = False) -> TensorFileWriter:
        self._open_shard.close()
        copied = len(self.source.outer_origins) + len(self._carried)
        weights = sum(len(layer.origins) for layer in self.source.layers)
        most = min(_SHARD_TENSORS, 2 * copied + _TENSORS_PER_WEIGHT * weights)
        path = self.folder / _UNFINISHED_SHARD.format(len(self._shards))
        self._shards.append(self._open_shard.enter_context(TensorFileWriter(path, most, reopen)))
        return self._shards[-1]

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(content, indent=2) + "\n")
