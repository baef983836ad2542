"""Writes a checkpoint as TensorRT-LLM's config.json and rank files, one module at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.checkpoint.shards import TensorFileWriter
from djl_neo.errors import InputError
from djl_neo.formats.grids import GRIDS
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.quant_algo import FP8, INT8_PER_TOKEN
from djl_neo.model.families import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from djl_neo.model.weights import checked_cast
from djl_neo.runtimes.trtllm.config import engine_config, engine_family, is_gemma, is_tied, quant_algo
from djl_neo.runtimes.trtllm.linears import module_tensors, require_equal_scales
from djl_neo.runtimes.trtllm.modules import Module, engine_exclusions, engine_layer_prefix, layer_modules, layer_norms

_TENSORS_PER_LAYER = 64  # an upper bound, for the room that a file's header needs
_TABLE_BLOCK_ROWS = 4096


def write_rank_files(source: Path, folder: Path, dtype: str, tp: int = 1, pp: int = 1) -> dict[str, Any]:
    """Fills `folder` for degrees that the plan has accepted, and returns the config that it wrote."""
    model = _Source(Checkpoint(source), dtype, tp, pp)
    depth = model.config.layers // pp
    folder.mkdir(parents=True, exist_ok=True)
    for stage in range(pp):
        with ExitStack() as stack:
            paths = [folder / f"rank{stage * tp + rank}.safetensors" for rank in range(tp)]
            files = [stack.enter_context(TensorFileWriter(path, (depth + 1) * _TENSORS_PER_LAYER)) for path in paths]
            for rank, file in enumerate(files):
                if stage == 0:
                    file.write_blocks("transformer.vocab_embedding.weight", model.table(EMBEDDING, rank))
                if stage == pp - 1:
                    file.write("transformer.ln_f.weight", model.norm(FINAL_NORM))
                    if not model.engine_config["share_embedding_table"]:
                        file.write_blocks("lm_head.weight", model.table(HEAD, rank))
            for local in range(depth):
                for rank, name, tensor in model.layer(stage * depth + local):
                    files[rank].write(engine_layer_prefix(local) + name, tensor)
    (folder / "config.json").write_text(json.dumps(model.engine_config, indent=2) + "\n")
    return model.engine_config


class _Source:
    """The stored model, read in TensorRT-LLM's terms. It may be the user's own file, so what is read is checked."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, tp: int, pp: int) -> None:
        self.checkpoint, self.config, self.dtype, self.ranks = checkpoint, checkpoint.config, getattr(torch, dtype), tp
        self.algorithm = quant_algo(checkpoint.scheme)
        self.shapes = self.config.shape.linears()
        stored = [name for name in (EMBEDDING, HEAD) if name in checkpoint]
        # As in transformers, a head with values of its own outweighs the flag.
        tied = is_tied(self.config) and bool(stored) and checkpoint.weights.are_equal(stored[0], stored[-1])
        self.stored_names = dict.fromkeys((EMBEDDING, HEAD), stored[0]) if tied else {}
        unquantized = [name for name in self.shapes if f"{name}.weight_scale" not in checkpoint]
        exclusions = engine_exclusions(self.config, unquantized, self.algorithm, pp)
        self.engine_config = engine_config(self.config, checkpoint.scheme, exclusions, dtype, tp, pp, tied)

    def table(self, name: str, rank: int) -> Iterator[Tensor]:
        """One rank's rows of the embedding or the head, in blocks. Zero rows pad the vocabulary to split evenly."""
        vocabulary, hidden = self.config.shape.vocab_size, self.config.shape.hidden_size
        if f"{name}_scale" in self.checkpoint.weights:
            raise InputError(
                f"{name} is quantized, and TensorRT-LLM takes it only unquantized; "
                "serve this checkpoint with option.runtime=vllm, or quantize the original model."
            )
        name = self.stored_names.get(name, name)
        self._require_shape(name, self.checkpoint.weights.shape(name), vocabulary, hidden)
        size = -(-vocabulary // self.ranks)
        end = min((rank + 1) * size, vocabulary)
        for start in range(rank * size, end, _TABLE_BLOCK_ROWS):
            rows = self.checkpoint.weights.read(name, slice(start, min(start + _TABLE_BLOCK_ROWS, end)))
            yield checked_cast(name, rows, self.dtype)
        if padding := min((rank + 1) * size - end, size):
            yield torch.zeros(padding, hidden, dtype=self.dtype)

    def norm(self, name: str) -> Tensor:
        size = self.config.shape.head_size if ".self_attn." in name else self.config.shape.hidden_size
        return checked_cast(name, self._read(name, size).float() + is_gemma(self.config), self.dtype)

    def layer(self, layer: int) -> Iterator[tuple[int, str, Tensor]]:
        """Each of a layer's tensors as (tensor-parallel rank, name within the layer, values)."""
        for name, tensor in self._copied(layer):
            for rank in range(self.ranks):
                yield rank, name, tensor
        mlp_inputs: dict[str, StoredLinear] = {}
        for module in layer_modules(self.config):
            module = _in_layer(module, layer)
            stored = {name: self._linear(name, module) for name in module.linears}
            algorithm = None if stored[module.linears[0]].scale is None else self.algorithm
            if algorithm == FP8 and module.name in ("mlp.fc", "mlp.gate") and not module.mixture:
                mlp_inputs |= stored  # two modules here, which the build fuses
                require_equal_scales({name: linear.scale for name, linear in mlp_inputs.items()}, "weight")
            for rank, tensors in enumerate(module_tensors(module, stored, algorithm, self.dtype, self.ranks)):
                for leaf, tensor in tensors.items():
                    yield rank, f"{module.name}.{leaf}", tensor

    def _copied(self, layer: int) -> Iterator[tuple[str, Tensor]]:
        """The tensors that every rank holds whole."""
        prefix = layer_prefix(layer)
        for name, stored_name in layer_norms(self.config).items():
            yield f"{name}.weight", self.norm(f"{prefix}{stored_name}.weight")
            if self.algorithm == INT8_PER_TOKEN:
                yield f"{name}.scale_to_int", torch.ones(1)  # required, though each token brings its own scale
        if router := engine_family(self.config).router:
            weight = self.checkpoint.linear(prefix + router).dequantize()
            yield "mlp.router.weight", checked_cast(prefix + router, weight, torch.float32)
        if scales := self.checkpoint.kv_scales(f"{prefix}self_attn"):
            # FP8 attention rounds the queries under this scale too, and they were never measured. As in NVIDIA's
            # exporter it is therefore at least 1, which costs a floating-point format next to nothing.
            least = 1.0 if self.engine_config["quantization"]["kv_cache_quant_algo"] == FP8 else 0.0
            yield "attention.kv_cache_scaling_factor", torch.maximum(*scales).clamp(min=least)

    def _linear(self, name: str, module: Module) -> StoredLinear:
        linear, scheme = self.checkpoint.linear(name), self.checkpoint.scheme
        rows, columns = self.shapes[name]
        self._require_shape(f"{name}.weight", linear.weight.shape, rows, columns)
        bias = checked_cast(name, self._read(f"{name}.bias", rows), self.dtype) if self._has_bias(module) else None
        if linear.scale is None or scheme is None:
            return StoredLinear(checked_cast(name, linear.weight, self.dtype), bias=bias)
        shape = (1, 1) if scheme.granularity == "tensor" else (rows, columns // (scheme.group_size or columns))
        self._require_shape(f"{name}.weight_scale", linear.scale.shape, *shape)
        scales = [scale for scale in (linear.scale, linear.input_scale) if scale is not None]
        if linear.weight.dtype != GRIDS[scheme.weights].storage or not all(s.isfinite().all() for s in scales):
            raise InputError(
                f"{name} in {self.checkpoint.folder} does not hold {scheme.weights.upper()} weights with finite "
                "scales, as config.json says; export the model again."
            )
        return replace(linear, bias=bias)

    def _has_bias(self, module: Module) -> bool:
        if module.name == "attention.dense" and "qwen_type" in self.engine_config:
            return False
        return bool(self.engine_config["attn_bias" if module.name.startswith("attention") else "mlp_bias"])

    def _read(self, name: str, *shape: int) -> Tensor:
        self._require_shape(name, self.checkpoint.weights.shape(name), *shape)
        return self.checkpoint.tensor(name)

    def _require_shape(self, name: str, found: tuple[int, ...], *shape: int) -> None:
        if found != shape:
            raise InputError(
                f"{name} in {self.checkpoint.folder} has the shape {list(found)}, but config.json implies "
                f"{list(shape)}; copy the model again."
            )


def _in_layer(module: Module, layer: int) -> Module:
    """The module with the full names of its stored linears."""
    prefix = layer_prefix(layer)
    experts = tuple(tuple(replace(part, linear=prefix + part.linear) for part in parts) for parts in module.experts)
    return replace(module, experts=experts)
