"""Describes a model for planning, without torch: its sizes, and its linears under their stored names."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

EXPERT = "{}"  # in a name, stands for each expert's number


Role = Literal["head", "embedding"]
ROLES: tuple[Role, ...] = ("head", "embedding")


@dataclass(frozen=True)
class Table:
    """The head or the token embedding."""

    name: str  # transformers' name of its module
    stored: str  # that in the weight files, or the one that a tied head gets once it is untied
    shape: tuple[int, int]  # [vocabulary, width]

    @property
    def names(self) -> tuple[str, str]:
        return self.stored, self.name


@dataclass(frozen=True)
class LayerShape:
    """One decoder layer's linears. Names are relative to `prefix`."""

    prefix: str
    shapes: dict[str, tuple[int, int]]  # [outputs, inputs] of each linear that can be quantized
    groups: tuple[tuple[str, ...], ...]  # linears that runtimes fuse, and that are quantized together or not at all
    experts: int
    kv_values: int  # the numbers that one token adds to the KV cache
    conv_values: int = 0  # of linear attention or Mamba: the past inputs that a sequence keeps for its convolution
    state_values: int = 0  # and its recurrent state

    def linears(self) -> dict[str, tuple[int, int]]:
        """Each linear's shape by its full name, with every expert's."""
        return {full: shape for name, shape in self.shapes.items() for full in self._full_names([name])}

    def full_groups(self) -> Iterator[list[str]]:
        """The groups by full name. All experts' gate and up share an input, and so a group; each down has its own."""
        first_of_experts = next((group for group in self.groups if EXPERT in group[0]), None)
        for group in self.groups:
            if EXPERT in group[0] and group != first_of_experts:
                yield from ([self.prefix + name.format(expert) for name in group] for expert in range(self.experts))
            else:
                yield self._full_names(group)

    def fused_shape(self, group: tuple[str, ...]) -> tuple[int, int]:
        """[outputs, inputs] of a group's linears fused into one. For a group of experts, that of one expert."""
        return sum(self.shapes[name][0] for name in group), self.shapes[group[0]][1]

    def of_first_expert(self) -> list[str]:
        return [self.prefix + name.replace(EXPERT, "0") for name in self.shapes if EXPERT in name]

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) * (self.experts if EXPERT in name else 1) for name, shape in self.shapes.items())

    def _full_names(self, names: Iterable[str]) -> list[str]:
        return [
            self.prefix + name.replace(EXPERT, str(expert))
            for name in names
            for expert in range(self.experts if EXPERT in name else 1)
        ]


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[LayerShape, ...]
    parameters: int  # of the whole model, with tied embeddings counted once
    unquantized: tuple[str, ...]  # the modules with matrices outside the layers' linears, such as routers and the head
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    split_widths: tuple[int, ...]  # the input widths of the linears that tensor-parallel ranks split along their input
    tables: dict[Role, Table]  # those that can be quantized
    tied: bool  # the head is the embedding
    plain_kv_cache: bool = True  # it holds K and V themselves, not a latent, so we can quantize it
    multimodal: bool = False
    obstacle: str | None = None  # why we cannot quantize it
    known: bool = True  # whether transformers has it. If not, the sizes are a guess and `obstacle` says why

    @property
    def kv_values(self) -> int:
        return sum(layer.kv_values for layer in self.layers)

    def linears(self) -> dict[str, tuple[int, int]]:
        return {name: shape for layer in self.layers for name, shape in layer.linears().items()}

    def experts_by_layer(self) -> Iterator[tuple[str, set[str]]]:
        """The path of each layer's experts, and the full names of all their linears."""
        for layer in self.layers:
            if names := [layer.prefix + name for name in layer.shapes if EXPERT in name]:
                linears = {name.replace(EXPERT, str(number)) for name in names for number in range(layer.experts)}
                yield names[0].partition(f".{EXPERT}")[0], linears
