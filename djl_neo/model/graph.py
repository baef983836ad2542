"""Finds a model's structure without reading a weight, by asking transformers and by tracing a dummy model."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.model.attention import BANDED, use_attention
from djl_neo.model.branches import with_branches
from djl_neo.model.dummy import DummyModel, experimenting, is_plain_linear
from djl_neo.model.layer_graph import LayerGraph, expert_lists, find_layer_graph, signature, with_folds
from djl_neo.model.origins import LayerTemplate, Origin, StoredNames, common_module, origin_of, saved_tensors
from djl_neo.model.shape import EXPERT, ROLES, LayerShape, ModelShape, Role, Table
from djl_neo.model.skeleton import copy_module, decoder_layers, empty_model, put, tracing


@dataclass(frozen=True)
class Layer:
    """A decoder layer that runs on text input. Names are relative to it."""

    number: int
    template: LayerTemplate
    origins: dict[str, Origin]
    attention: str | None  # the attention module, if there is just one and it calls our attention function
    kv_widths: tuple[int, int]  # of its K and its V, over all heads; 1 if there is no such module

    def stored_name(self, module: str) -> str:
        """The full stored name of a linear. That of an expert may have "{}" for its number."""
        name = self.origins[f"{module.replace(EXPERT, '0')}.weight"].name
        assert name is not None
        before, _, after = name.removesuffix(".weight").rpartition(".0.")
        return f"{before}.{EXPERT}.{after}" if EXPERT in module else name.removesuffix(".weight")

    @property
    def stored_attention(self) -> str:
        within = (origin.name for name, origin in self.origins.items() if name.startswith(f"{self.attention}."))
        return common_module(filter(None, within))

    def is_writable(self, module: str) -> bool:
        return (self.origins[f"{module}.weight"].name or "").endswith(".weight")


class ModelGraph:
    def __init__(
        self, raw: dict[str, Any], path: Path, trust_remote_code: bool = False, stored: Collection[str] | None = None
    ) -> None:
        """`stored` has the names in the weight files. Without it, they are the ones that transformers would write."""
        self._empty_model = partial(empty_model, raw, path, trust_remote_code)
        self.model = self._empty_model()
        self.layers_path = decoder_layers(self.model)
        stored = set(saved_tensors(self.model) if stored is None else stored)
        self.names = StoredNames(self.model, stored)
        self._templates = [
            LayerTemplate(layer, f"{self.layers_path}.{number}.", self.names, stored)
            for number, layer in enumerate(self.model.get_submodule(self.layers_path))
        ]
        self.dummy = DummyModel(self.new_model(one_expert=True), self.layers_path)
        use_attention(self.model, self.dummy.attention)
        self.layers = [
            Layer(number, template, template.origins(), trace.attention, trace.kv_widths)
            for number, template in enumerate(self._templates)
            if (trace := self.dummy.traces.get(number))
        ]

    def new_model(self, one_expert: bool = False) -> Any:
        """An empty model, with its layers as we run them."""
        model = copy_module(self.model)
        for number, template in enumerate(self._templates):
            put(model, f"{self.layers_path}.{number}", template.new(one_expert))
        return model

    @cached_property
    def outer_origins(self) -> dict[str, Origin]:
        """The origin of every tensor outside the decoder layers."""
        inside = tuple(layer.template.path for layer in self.layers)
        tensors = self.model.state_dict().items()
        return {name: origin_of(name, tensor, self.names) for name, tensor in tensors if not name.startswith(inside)}

    @cached_property
    def tied(self) -> list[list[str]]:
        """The groups of tied parameters, such as the embedding and the head."""
        groups: dict[int, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            groups.setdefault(id(parameter), []).append(name)
        return [group for group in groups.values() if len(group) > 1]

    def stays_float32(self, parameter: str, dtype: torch.dtype) -> bool:
        """Whether `from_pretrained` holds this tensor in float32 when it loads the model in `dtype`."""
        patterns = list(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ())
        patterns += list(self.model._keep_in_fp32_modules or ()) if dtype == torch.float16 else []
        return parameter in self._declared_float32 or any(re.search(pattern, parameter) for pattern in patterns)

    @cached_property
    def _declared_float32(self) -> set[str]:
        tensors = self._empty_model(torch.bfloat16).state_dict()
        return {name for name, tensor in tensors.items() if tensor.dtype == torch.float32}

    def is_for_text(self, parameter: str) -> bool:
        return parameter.rpartition(".")[0] in self.dummy.ran

    def may_be_read(self, parameter: str) -> bool:
        """Whether text may need this parameter. A parent may use the weight of a child that it never calls."""
        owner = parameter.rpartition(".")[0]
        childless = not self.model.get_submodule(owner)._modules
        return self.is_for_text(parameter) or (childless and owner.rpartition(".")[0] in self.dummy.ran)

    @cached_property
    def layer_graphs(self) -> dict[int, LayerGraph]:
        """Each layer's input groups by its number, without the folds for smoothing."""
        dummy = self.dummy
        return {
            layer.number: find_layer_graph(dummy.layer(layer.number), dummy.traces[layer.number], layer.is_writable)
            for layer in self.layers
        }

    @cached_property
    @experimenting()
    def folded_layer_graphs(self) -> dict[int, LayerGraph]:
        by_signature: dict[str, LayerGraph] = {}
        layer_graphs = {}
        with tracing(type(self.model).__name__):
            for layer, (number, batch) in zip(self.layers, self.dummy.batches(), strict=True):
                module, layer_graph = self.dummy.layer(number), self.layer_graphs[number]
                if (kind := signature(module, layer_graph)) not in by_signature:
                    trace = self.dummy.traces[number]
                    folded = with_folds(layer_graph, module, number, batch, trace, layer.is_writable)
                    by_signature[kind] = with_branches(folded, module, number, batch)
                layer_graphs[number] = by_signature[kind]
        return layer_graphs

    @cached_property
    def obstacle(self) -> str | None:
        """Why the model cannot be quantized, if it cannot."""
        name = type(self.model).__name__
        for layer in self.layers:
            path = layer.template.path
            if stacks := layer.template.unknown_stacks():
                return f"{name} stacks weights in {path}{stacks[0]}, outside transformers 5's interface for experts."
            if len(expert_lists(self.dummy.layer(layer.number))) > 1:
                return f"{name} has several sets of experts in {path[:-1]}."
            if shared := [group for group in self.tied if any(member.startswith(path) for member in group)]:
                return f"{name} shares weights between layers, such as {shared[0][0]}."
        if not self.dummy.runs_by_layer:
            return f"The layers of {name} depend on each other in a way that cannot be run one layer at a time."
        if not any(layer_graph.input_groups for layer_graph in self.layer_graphs.values()):
            return f"The layers of {name} have no linear that is stored as one."
        return None

    @cached_property
    def shape(self) -> ModelShape:
        return replace(self.shape_without_trial, obstacle=self.obstacle)

    @cached_property
    def shape_without_trial(self) -> ModelShape:
        """The shape without testing whether the model can be quantized, for callers that only run it."""
        setting = partial(_setting, self.model.config.get_text_config())
        vocabulary, width = self.model.get_input_embeddings().weight.shape
        hidden, heads = setting("hidden_size", width), setting("num_attention_heads", 1)
        kv_heads, head_size = setting("num_key_value_heads", heads), setting("head_dim", hidden // heads)
        latent = setting("kv_lora_rank", 0) and setting("kv_lora_rank", 0) + setting("qk_rope_head_dim", 0)
        layers = []
        for layer in self.layers:
            kv_values = 0 if self.dummy.traces[layer.number].state_values else 2 * kv_heads * head_size
            if self.dummy.attention == BANDED:
                kv_values = len(self.dummy.traces[layer.number].attentions) * (latent or sum(layer.kv_widths))
            layers.append(self._layer_shape(layer, kv_values))
        splits = [
            shape[1]
            for layer in layers
            for group in reversed(layer.groups[1:])
            if len(group) == 1 and (shape := layer.shapes[group[0]])[0] == hidden
        ]
        attending = [layer for layer in self.layers if self.dummy.traces[layer.number].attentions]
        return ModelShape(
            layers=tuple(layers),
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            unquantized=tuple(dict.fromkeys(self.unquantized_matrices.values())),
            hidden_size=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocab_size=vocabulary,
            max_positions=setting("max_position_embeddings", 2048),
            split_widths=tuple(dict.fromkeys(splits)),
            tables=self.tables,
            tied=any({f"{each.name}.weight" for each in self.tables.values()} == {*group} for group in self.tied),
            plain_kv_cache=bool(attending) and not latent and all(layer.attention for layer in attending),
            multimodal=self.multimodal,
        )

    @property
    def multimodal(self) -> bool:
        return not all(map(self.may_be_read, self.outer_origins))

    @cached_property
    def tables(self) -> dict[Role, Table]:
        """The head and the embedding, if they are a plain linear and a plain lookup, each stored as one matrix."""
        head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if not is_plain_linear(head) or not isinstance(embedding, nn.Embedding):
            return {}
        names, tables = {module: name for name, module in self.model.named_modules()}, {}
        for role, module in zip(ROLES, (head, embedding), strict=True):
            origin = self.outer_origins.get(f"{names[module]}.weight")
            if origin is None or origin.converted:
                return {}
            stored = origin.name or next(iter(saved_tensors(self.model, {origin.parameter: module.weight})))
            tables[role] = Table(names[module], stored.removesuffix(".weight"), _shape(module))
        return tables

    @cached_property
    def tower(self) -> list[str]:
        """The outermost modules with weights that text never reads: a vision tower, its projector, and their like."""
        for_text = {path for name in self.dummy.ran for path in _ancestry(name)}

        def is_tower(path: str) -> bool:
            is_list = isinstance(self.model.get_submodule(path), nn.ModuleList | nn.ModuleDict)
            return not (is_list or path in for_text or path.startswith(f"{self.layers_path}."))

        unread = (name.rpartition(".")[0] for name in self.outer_origins if not self.may_be_read(name))
        return sorted({path for owner in unread for path in islice(filter(is_tower, _ancestry(owner)), 1)})

    @cached_property
    def unquantized_matrices(self) -> dict[str, str]:
        """The modules with a matrix outside the layers' linears: transformers' name of each, and its stored one."""
        origins = dict(self.outer_origins)
        for layer in self.layers:
            linears = {f"{name}.weight" for name in self.linears(layer)}
            origins |= {layer.template.path + name: o for name, o in layer.origins.items() if name not in linears}
        return {
            name.removesuffix(".weight"): (origin.name or name).removesuffix(".weight")
            for name, origin in origins.items()
            if name.endswith(".weight") and len(origin.shape) == 2
        }

    def linears(self, layer: Layer) -> list[str]:
        """The layer's linears that can be quantized, with every expert's."""
        layer_graph = self.layer_graphs[layer.number]
        routed = [name for group in layer_graph.all_groups for name in group.expert_linears]
        of_experts = [name.replace(EXPERT, str(number)) for number in range(layer_graph.experts) for name in routed]
        return [name for group in layer_graph.input_groups for name in group.linears] + of_experts

    def _layer_shape(self, layer: Layer, kv_values: int) -> LayerShape:
        layer_graph, module = self.layer_graphs[layer.number], self.dummy.layer(layer.number)
        groups = [fused for group in layer_graph.all_groups for fused in (*group.fused_linears, group.expert_linears)]
        stored = {name: layer.stored_name(name) for group in groups for name in group}
        prefix = layer.template.stored_prefix
        prefix = prefix if all(name.startswith(prefix) for name in stored.values()) else ""
        stored = {name: full.removeprefix(prefix) for name, full in stored.items()}
        shapes = {stored[name]: _shape(module.get_submodule(name.replace(EXPERT, "0"))) for name in stored}
        named = tuple(tuple(stored[name] for name in group) for group in groups if group)
        trace = self.dummy.traces[layer.number]
        return LayerShape(prefix, shapes, named, layer_graph.experts, kv_values, trace.conv_values, trace.state_values)


def _ancestry(path: str) -> Iterator[str]:
    """Gives "a", "a.b" and "a.b.c" for the last."""
    return accumulate(path.split("."), "{}.{}".format)


def _shape(linear: nn.Module) -> tuple[int, int]:
    assert isinstance(linear.weight, Tensor)
    return linear.weight.shape[0], linear.weight.shape[1]


def _setting(config: Any, name: str, default: int) -> int:
    with suppress(Exception):  # it may be absent, or refuse to answer because it differs between layers
        if isinstance(value := getattr(config, name), int) and value > 0:
            return value
    return default
