"""Opens a model folder: finds its structure, and reads each tensor when it is needed."""

import copy
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from djl_neo.errors import InputError
from djl_neo.model.attention import use_own_attention
from djl_neo.model.config import read_config
from djl_neo.model.dequantized import DequantizedWeights
from djl_neo.model.files import adapter_files
from djl_neo.model.graph import ModelGraph
from djl_neo.model.lora import MergedWeights
from djl_neo.model.origins import Origin
from djl_neo.model.runner import ModelRunner
from djl_neo.model.sample import Sample
from djl_neo.model.shape import Role
from djl_neo.model.skeleton import copy_module, fill, tracing
from djl_neo.model.tables import QuantizedTable
from djl_neo.model.weights import Weights

_Heads = MutableMapping[tuple[str, torch.device, torch.dtype], Tensor]


class LazyModel:
    def __init__(
        self, folder: Path, trust_remote_code: bool = False, before_reading: Callable[[Path], None] | None = None
    ) -> None:
        """Checks from the files' headers that every tensor which text needs is there, in the right shape."""
        self.folder = folder
        self.config = config = read_config(folder, trust_remote_code)
        dtype = getattr(torch, config.dtype)
        self.weights = (
            DequantizedWeights(folder, config.quantization, dtype) if config.quantization else Weights(folder)
        )
        self.weights.before_reading = before_reading or self.weights.before_reading
        with tracing(config.architecture_name):
            self.graph = ModelGraph(config.raw, config.path, trust_remote_code, self.weights.shapes)
            if adapter_files(folder):
                self._merge_adapter()
        self.layers = self.graph.layers
        self.outer_origins = dict(self.graph.outer_origins)
        self.aliases: dict[str, str] = {}  # each parameter that is tied to another, and that other
        self.untied: list[str] = []  # those that the configuration ties, but that have values of their own
        self.tables: Mapping[Role, QuantizedTable] = {}  # what a runner uses in place of the head or the embedding
        self._heads: _Heads = WeakValueDictionary()  # shared by its runners
        for group in self.graph.tied:
            if all(name in self.outer_origins for name in group):
                self._tie(*group)
            else:
                self._share_between_layers(group)
        needed = (origin for name, origin in self.outer_origins.items() if self.graph.is_for_text(name))
        for origin in (*needed, *(origin for layer in self.layers for origin in layer.origins.values())):
            if origin.transposed and f"{origin.name}_packed" in self.weights.entries:  # packed as any linear is
                self._check_shape(origin, self.weights.shapes[origin.sources[0]][::-1])
            elif not origin.sources or not origin.converted:
                self._check_shape(origin, self.weights.shapes[origin.sources[0]] if origin.sources else None)

    @property
    def vocab_size(self) -> int:
        return len(self.graph.model.get_input_embeddings().weight)

    def check_tokens(self, samples: Iterable[Sample]) -> None:
        if (largest := max((int(sample.ids.max()) for sample in samples), default=0)) >= self.vocab_size:
            raise InputError(
                f"The tokenizer gives token {largest}, but the model has only {self.vocab_size}; "
                "use the tokenizer that belongs to these weights."
            )

    @cached_property
    def dtype_stored(self) -> str:
        """The type of most of the unquantized weights."""
        entries = (self.weights.entries.get(name) for o in self.outer_origins.values() for name in o.sources)
        return max(filter(None, entries), key=lambda entry: entry.elements).dtype

    def is_kept_wide(self, origin: Origin) -> bool:
        """Whether a tensor is stored in float32 and must stay so, as a router's bias must.

        That holds if the model's other weights are narrower, or if transformers would keep it in float32.
        """
        entries = [self.weights.entries.get(name) for name in origin.sources]
        if not all(entry and entry.dtype == "float32" for entry in entries):
            return False
        return self.dtype_stored != "float32" or self.graph.stays_float32(origin.parameter, torch.float16)

    def read(self, origins: Iterable[tuple[str, Origin]]) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor in its stored dtype, with experts unstacked and Conv1D weights transposed."""
        converted: dict[str, Tensor] = {}  # the last conversion's results
        for name, origin in origins:
            rows = origin.expert and slice(origin.expert[0], origin.expert[0] + 1)
            if not origin.converted:
                tensor = self.weights.read(origin.sources[0], rows)
            else:
                if origin.parameter not in converted:
                    converted = self.graph.names.converted[origin.parameter].run(self.graph.model, self.weights)
                self._check_shape(origin, tuple(converted[origin.parameter].shape))
                tensor = converted[origin.parameter][rows or ...]
            if origin.expert:
                _, transposed, part = origin.expert
                tensor = (tensor[0].T if transposed else tensor[0])[part].clone(memory_format=torch.contiguous_format)
            yield name, tensor.T.contiguous() if origin.transposed else tensor

    def fill_outside_layers(self, model: Any, values: Callable[[str, Origin], Tensor | None], like: Tensor) -> None:
        """Fills the tensors outside the layers from `values`. The others become views of one NaN, typed as `like`."""

        def value(name: str, empty: Tensor) -> Tensor | None:
            origin = self.outer_origins.get(name)
            if origin is None:
                return None
            given = values(name, origin) if origin.sources and self.graph.may_be_read(name) else None
            return like.new_full((), torch.nan).expand(empty.shape) if given is None else given

        fill(model, value)

    def with_tables(self, tables: Mapping[Role, QuantizedTable]) -> "LazyModel":
        """The same model with a quantized head or embedding. Without any, it is this very one."""
        if not tables:
            return self
        other = copy.copy(self)
        other.tables = tables
        return other

    def fill_tower(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        """Reads the weights that only images need into a model that `fill_outside_layers` has filled."""

        def value(path: str, name: str, empty: Tensor) -> Tensor:
            origin = self.outer_origins[f"{path}.{name}"]
            if not origin.sources or not origin.converted:
                self._check_shape(origin, self.weights.shapes[origin.sources[0]] if origin.sources else None)
            ((_, tensor),) = self.read([(name, origin)])
            return tensor.to(dtype if tensor.is_floating_point() else None)

        for path in self.graph.tower:
            fill(model.get_submodule(path), partial(value, path))
            model.get_submodule(path).to(device)
        use_own_attention(model, self.graph.tower)

    def runner(self, device: torch.device, head_dtype: torch.dtype = torch.float32) -> ModelRunner:
        """A runner in float32. All but the head stays on the CPU, since TF32 is too coarse for rotary angles.

        A head in bfloat16 is quicker, but its logits are too coarse to measure an 8-bit loss.
        """
        model, tables = copy_module(self.graph.model), _StoredTables(self.weights, device, head_dtype, self._heads)
        head = model.get_output_embeddings()
        quantized = {f"{self.graph.tables[role].name}.weight": table for role, table in self.tables.items()}

        def value(name: str, origin: Origin) -> Tensor:
            owner = model.get_submodule(name.rpartition(".")[0])
            if (owner is head or isinstance(owner, nn.Embedding)) and len(origin.shape) == 2 and not origin.converted:
                return tables.placeholder(origin, quantized.get(name))
            ((_, tensor),) = self.read([(name, origin)])
            return tensor.float() if tensor.is_floating_point() else tensor

        self.fill_outside_layers(model, value, torch.empty(0))
        return self.graph.dummy.runner(model, tables=tables, tower=self.graph.tower)

    def _merge_adapter(self) -> None:
        base, model, names = self.weights, self.graph.model, self.graph.names
        tied = {
            name: stored[0]
            for group in self.graph.tied
            if (stored := [names.renamed[name] for name in group if name in names.renamed])
            for name in group
            if name not in names.renamed
        }

        def locate(name: str) -> tuple[str, bool] | None:
            """PEFT names a module as the version of transformers that trained it did."""
            parameter = name if name in names.renamed or name in tied else names.resolve(name)[0]
            if stored := names.renamed.get(parameter, parameter if parameter in tied else None):
                return stored, isinstance(model.get_submodule(parameter.rpartition(".")[0]), Conv1D)
            return (name, False) if name in base else None

        self.weights = MergedWeights(base, locate, tied)
        names.renamed |= {name: name for name in tied if name in self.weights}

    def _tie(self, first: str, *others: str) -> None:
        """Ties parameters as transformers 5 does: a stored one stands for all, and two that differ stay apart."""
        origins = self.outer_origins
        if not origins[first].sources and (stored := next((name for name in others if origins[name].sources), None)):
            origins[first] = replace(origins[stored], name=first)
        for name in others:
            if origins[name].sources and not self.weights.are_equal(
                origins[first].sources[0], origins[name].sources[0]
            ):
                self.untied.append(name)
            else:
                self.aliases[name], origins[name] = first, origins[first]

    def _share_between_layers(self, group: list[str]) -> None:
        places = [
            (each.origins, name) for each in self.layers for name, o in each.origins.items() if o.parameter in group
        ]
        if stored := next((origins[name] for origins, name in places if origins[name].sources), None):
            for origins, name in places:
                origins[name] = origins[name] if origins[name].sources else stored

    def _check_shape(self, origin: Origin, found: tuple[int, ...] | None) -> None:
        if found != origin.shape:
            name = origin.sources[0] if origin.sources else origin.parameter
            strays = sorted(self.weights.shapes.keys() - self.graph.names.used)
            if found is None and (near := difflib.get_close_matches(name, strays[:2000], 1, 0.5)):
                raise InputError(
                    f"The weights in {self.folder} lack {name}, and hold {near[0]}, which the model has no place for; "
                    "unwrap the model, merge any adapter, and save it with save_pretrained."
                )
            problem = f"lack {name}" if found is None else f"give {name} the shape {list(found)}"
            raise InputError(
                f"The weights in {self.folder} {problem}, where config.json implies {list(origin.shape)}; "
                "use the config.json that belongs to them, or copy the model again."
            )


class _StoredTables(TorchFunctionMode):
    """Leaves embeddings on disk, and the head too until logits are asked for. They can outweigh a layer."""

    def __init__(self, weights: Weights, device: torch.device, head_dtype: torch.dtype, heads: _Heads) -> None:
        """`heads` has those that other runners hold, so that none is in memory twice."""
        super().__init__()
        self._weights, self._device, self._head_dtype, self._heads = weights, device, head_dtype, heads
        self._placeholders: dict[int, tuple[Tensor, str, QuantizedTable | None]] = {}
        self._loaded: dict[str, Tensor] = {}

    def placeholder(self, origin: Origin, quantized: QuantizedTable | None) -> Tensor:
        tensor = torch.tensor(torch.nan).expand(origin.shape)
        self._placeholders[id(tensor)] = tensor, origin.sources[0], quantized
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.embedding, F.linear) or len(args) < 2 or id(args[1]) not in self._placeholders:
            return func(*args, **kwargs or {})
        inputs, (_, name, quantized) = args[0], self._placeholders[id(args[1])]
        if func is F.embedding:
            rows, places = inputs.unique(return_inverse=True)
            return (quantized.look_up(rows) if quantized else self._weights.gather(name, rows).float())[places]
        bias = args[2].to(self._device) if len(args) > 2 and args[2] is not None else None
        if quantized:
            logits = quantized.multiply(inputs.to(self._device))
        else:
            logits = F.linear(inputs.to(self._device, self._head_dtype), self._whole(name)).float()
        return logits if bias is None else logits + bias

    def _whole(self, name: str) -> Tensor:
        if (whole := self._heads.get(key := (name, self._device, self._head_dtype))) is None:
            whole, start = torch.empty(self._weights.shapes[name], dtype=self._head_dtype, device=self._device), 0
            for block in self._weights.row_blocks(name):
                whole[start : start + len(block)] = block
                start += len(block)
        self._loaded[name] = self._heads[key] = whole
        return whole
