"""Finds a decoder layer's structure: which linears share an input, and where its smoothing can be folded.

Both are found by experiment on the dummy model, so no architecture is named.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.model.dummy import CPU, LayerTrace, agree, is_plain_linear
from djl_neo.model.experts import BroadcastExperts, is_expert_list
from djl_neo.model.runner import Batch
from djl_neo.model.shape import EXPERT

# A shape for an input's channels. Those along the middle axis come from one channel of the producer, and so share a
# smoothing factor: under grouped-query attention it is (KV heads, query heads for each, head size).
Sharing = tuple[int, int, int]

_WIDEST_GATE = 255
_OCTAVES = 6  # trial factors this far from one also reveal a clamp between the producer and the linears


@dataclass(frozen=True)
class Fold:
    """A norm or linear whose output can be divided by smoothing factors, with no effect on anything but one group."""

    producer: str
    sharing: Sharing = (1, 1, -1)
    norm_offset: float | None = None  # for a norm, which multiplies by its weight plus this
    first_row: int = 0  # for a linear, whose rows from here on make the channels
    takes_signs: bool = False  # whether factors may be negative, as they may not through a ReLU


@dataclass(frozen=True)
class InputGroup:
    """The linears that read one tensor, such as q, k and v. They share its Hessian and its smoothing factors.

    Names are relative to the layer.
    """

    channels: int
    linears: tuple[str, ...] = ()
    expert_linears: tuple[str, ...] = ()  # each expert's, which see only the tokens that are routed to it
    unquantized: tuple[str, ...] = ()  # routers and gates: they read the input too, and are only rescaled
    fold: Fold | None = None

    def of_expert(self, number: int) -> "InputGroup":
        """One expert's part of the group."""
        fold = self.fold and replace(self.fold, producer=self.fold.producer.replace(EXPERT, str(number)))
        linears = tuple(name.replace(EXPERT, str(number)) for name in self.expert_linears)
        return InputGroup(self.channels, linears, fold=fold)

    @property
    def fused_linears(self) -> list[tuple[str, ...]]:
        """The linears that runtimes fuse into one product, and that therefore share per-tensor scales."""
        parents = dict.fromkeys(name.rpartition(".")[0] for name in self.linears)
        return [tuple(name for name in self.linears if name.rpartition(".")[0] == parent) for parent in parents]


@dataclass(frozen=True)
class Branch:
    """A child of the layer that holds linears, such as its attention. It gives states [B, T, H]."""

    module: str
    groups: tuple[int, ...]  # the places of its linears' input groups
    writer: str | None  # the last one's only linear, if its output is the branch's
    returns: int | None  # the length of the tuple that it returns, if it returns one
    is_flat: bool  # whether its output is [B x T, H] instead


@dataclass(frozen=True)
class LayerGraph:
    """A layer's input groups, in the order in which its forward pass reaches them."""

    input_groups: tuple[InputGroup, ...]
    expert_groups: tuple[InputGroup, ...] = ()  # those inside each expert, such as the input of its down projection
    experts_path: str = ""
    experts: int = 0
    attention: str | None = None  # the attention module, if there is just one and it calls our attention function
    branches: tuple[Branch, ...] = ()  # in the order in which they run
    branch_gain: float | None = None  # if the layer just adds its branches' outputs to its input: their factor

    @property
    def all_groups(self) -> tuple[InputGroup, ...]:
        return self.input_groups + self.expert_groups

    @property
    def has_experts(self) -> bool:
        return any(group.expert_linears for group in self.input_groups)

    @property
    def value_group(self) -> InputGroup | None:
        """The group that reads the attention's output, if its smoothing folds into V."""
        within = [g for g in self.input_groups if g.linears and g.linears[0].startswith(f"{self.attention}.")]
        return next((group for group in within[-1:] if group.fold and group.fold.norm_offset is None), None)


def expert_lists(layer: nn.Module) -> dict[str, nn.ModuleList]:
    modules = layer.named_modules()
    return {name: m for name, m in modules if isinstance(m, nn.ModuleList) and is_expert_list(name, m)}


def find_layer_graph(layer: nn.Module, trace: LayerTrace, writable: Callable[[str], bool]) -> LayerGraph:
    """Groups a dummy layer's linears by their traced inputs, without folds.

    `writable` says whether a module's weight can be stored again under its own name.
    """
    path, experts = next(iter(expert_lists(layer).items()), ("", nn.ModuleList()))
    expert_input = trace.inputs.get(f"{path}.0")
    outside: list[tuple[Tensor, list[str]]] = []
    inside: list[tuple[Tensor, list[str]]] = []
    for name, tensor in trace.inputs.items():
        weight = layer.get_submodule(name)._parameters.get("weight")
        if weight is None or weight.dim() != 2 or tensor.shape[-1:] != weight.shape[1:] or not writable(name):
            continue
        rows, in_expert = tensor.reshape(-1, weight.shape[1]), bool(path) and name.startswith(f"{path}.")
        if not in_expert:
            _names_for(outside, rows, torch.equal).append(name)
        elif not is_plain_linear(layer.get_submodule(name)):
            continue
        elif expert_input is not None and torch.equal(rows, expert_input.reshape(-1, expert_input.shape[-1])):
            same = _has_scaled_row if isinstance(experts, BroadcastExperts) else _has_row
            _names_for(outside, rows, same).append(name)
        else:
            _names_for(inside, rows, torch.equal).append(name)

    def input_group(rows: Tensor, names: list[str]) -> InputGroup:
        routed = [name for name in names if path and name.startswith(f"{path}.")]
        others = [name for name in names if name not in routed]
        linears = [name for name in others if _is_quantizable(layer, name, len(experts) if routed else 0)]
        return InputGroup(
            rows.shape[1],
            tuple(linears),
            tuple(name.replace(f"{path}.0.", f"{path}.{EXPERT}.", 1) for name in routed),
            tuple(name for name in others if name not in linears),
        )

    groups = (input_group(*each) for each in outside)
    return LayerGraph(
        tuple(group for group in groups if group.linears or group.expert_linears),
        tuple(input_group(*each) for each in inside),
        path,
        len(experts),
        trace.attention,
    )


def _names_for(seen: list[tuple[Tensor, list[str]]], rows: Tensor, same: Callable[[Tensor, Tensor], bool]) -> list[str]:
    """The list of the modules that read these rows. It is added to `seen` if there is none yet."""
    for known, names in seen:
        if known.shape[1] == rows.shape[1] and same(known, rows.to(known.dtype)):
            return names
    seen.append((rows, []))
    return seen[-1][1]


def _has_row(known: Tensor, rows: Tensor) -> bool:
    return bool((known == rows[0]).all(1).any())


def _has_scaled_row(known: Tensor, rows: Tensor) -> bool:
    return bool((torch.cosine_similarity(known, rows[:1]) > 1 - 1e-5).any())


def _is_quantizable(layer: nn.Module, name: str, experts: int) -> bool:
    """Routers and gates are not: they are small and sensitive, and the runtimes expect them unquantized."""
    module, parent = layer.get_submodule(name), layer.get_submodule(name.rpartition(".")[0])
    if not isinstance(module, nn.Linear) or not is_plain_linear(module) or "router" in name:
        return False
    outputs, inputs = module.weight.shape
    if outputs == experts and "expert" not in name:
        return False
    head_size = getattr(parent, "head_dim", None)
    whole_heads = isinstance(head_size, int) and outputs % head_size == 0
    return whole_heads or outputs > min(_WIDEST_GATE, inputs // 16)


def signature(layer: nn.Module, graph: LayerGraph) -> str:
    """Layers with the same signature have the same folds."""

    def settings(module: nn.Module) -> dict[str, Any]:
        plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
        return plain | {"layer_idx": None}

    return repr((graph, [(name, type(module), settings(module)) for name, module in layer.named_modules()]))


def with_folds(
    graph: LayerGraph, layer: nn.Module, number: int, batch: Batch, trace: LayerTrace, writable: Callable[[str], bool]
) -> LayerGraph:
    """Finds each group's fold on a dummy layer, from the batch that reaches it.

    A candidate's channels are scaled and the group's linears undo that. It is a fold if the layer's output is the same.
    """

    def effect() -> list[Tensor]:
        """What the layer adds to the hidden state, and whatever else it leaves for later layers."""
        trial = batch.fork()
        added = trial.run(number, layer, CPU) - batch.hidden
        return [added, *_tensors([*trial.passed_on.values(), *(list(t.values()) for t in trial.shared_tables())])]

    def holds(fold: Fold, channels: int, readers: list[str]) -> bool:
        with _applied(fold, channels, readers, layer):
            return all(agree(*pair) for pair in zip(expected, effect(), strict=True))

    def folded(group: InputGroup, producers: set[str]) -> InputGroup:
        names = [name.replace(EXPERT, "0") for name in (*group.linears, *group.expert_linears, *group.unquantized)]
        for fold in _candidates(group.channels, names, layer, trace, producers, writable):
            if holds(fold, group.channels, names):
                producer = fold.producer.replace(f"{graph.experts_path}.0.", f"{graph.experts_path}.{EXPERT}.")
                takes_signs = holds(replace(fold, takes_signs=True), group.channels, names)
                return replace(group, fold=replace(fold, producer=producer, takes_signs=takes_signs))
        return group

    expected = effect()
    dense = {name for group in graph.input_groups for name in group.linears}
    outer = tuple(folded(group, dense) for group in graph.input_groups)
    # Experts are solved separately, so a group inside one folds into that expert's own linear or not at all.
    own = {name for group in graph.all_groups for name in group.of_expert(0).linears}
    found = (folded(group, own) for group in graph.expert_groups)
    inner = tuple(g if g.fold and g.fold.norm_offset is None else replace(g, fold=None) for g in found)
    return replace(graph, input_groups=outer, expert_groups=inner)


def _candidates(
    channels: int,
    readers: list[str],
    layer: nn.Module,
    trace: LayerTrace,
    linears: set[str],
    writable: Callable[[str], bool],
) -> Iterator[Fold]:
    """Folds into the norms, and those of `linears`, that ran before the `readers`: the nearest first."""
    order = list(trace.inputs)
    # Query heads that share a KV head read the same rows of V.
    shared = [(heads, size) for _, (_, heads, _, size) in trace.attentions.values() if channels % (heads * size) == 0]
    for name in reversed(order[: min(map(order.index, readers))]):
        weight = layer.get_submodule(name)._parameters.get("weight")
        if weight is None or not writable(name):
            continue
        if weight.dim() == 1 and channels % len(weight) == 0:  # narrower, if each head goes through the one norm
            yield from (Fold(name, (1, -1, len(weight)), offset) for offset in (0.0, 1.0))
        elif name in linears:
            for sharing in [(1, 1, channels), *((heads, -1, size) for heads, size in shared)]:
                spare = len(weight) - sharing[0] * sharing[2]
                yield from (Fold(name, sharing, None, row) for row in dict.fromkeys((spare, 0)) if spare >= 0)


@contextmanager
def _applied(fold: Fold, channels: int, readers: list[str], layer: nn.Module) -> Iterator[None]:
    groups, _, size = fold.sharing
    generator = torch.Generator().manual_seed(0)
    own = 2 ** (_OCTAVES * (2 * torch.rand(groups * size, generator=generator) - 1))
    if fold.takes_signs:
        own[torch.rand(len(own), generator=generator) < 0.5] *= -1
    factors = own.view(groups, 1, size).expand(-1, channels // len(own), -1).flatten()
    producer: Any = layer.get_submodule(fold.producer)
    with ExitStack() as undo:

        def change(module: Any, name: str, value: Tensor) -> None:
            undo.callback(module._parameters.__setitem__, name, module._parameters[name])
            module._parameters[name] = value

        if fold.norm_offset is None:
            divisors = torch.ones(len(producer.weight))
            divisors[fold.first_row : fold.first_row + len(own)] = own
            undo.enter_context(producer.register_forward_hook(lambda _, __, output: output / divisors))
        else:
            change(producer, "weight", (producer.weight + fold.norm_offset) / own - fold.norm_offset)
            if producer._parameters.get("bias") is not None:
                change(producer, "bias", producer.bias / own)
        for name in readers:
            reader: Any = layer.get_submodule(name)
            if is_plain_linear(reader):
                undo.enter_context(reader.register_forward_pre_hook(lambda _, inputs: (inputs[0] * factors,)))
            else:
                change(reader, "weight", reader.weight * factors)
        yield


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.float()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
