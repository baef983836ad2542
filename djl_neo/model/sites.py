"""Sites: the linears of a layer that receive the same tensor, found from a trace of its forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from djl_neo.model.experts import BroadcastExperts, is_expert_list
from djl_neo.model.mockup import LayerTrace, is_plain_linear
from djl_neo.model.outline import EXPERT

# A shape for a site's channels in which those along the middle axis have one producer, and so one factor.
Sharing = tuple[int, int, int]

_WIDEST_GATE = 255


@dataclass(frozen=True)
class Fold:
    """Where a site's input channels can be divided by smoothing factors without anything else noticing."""

    producer: str
    sharing: Sharing = (1, 1, -1)
    norm_offset: float | None = None  # for a norm, which multiplies by its weight plus this
    first_row: int = 0  # for a linear, whose rows from here on make the channels


@dataclass(frozen=True)
class Site:
    """Its linears share statistics, smoothing factors and one factorization. Names are relative to the layer."""

    channels: int
    readers: tuple[str, ...] = ()
    routed: tuple[str, ...] = ()  # each expert's readers, which see only the tokens that are sent to it
    bystanders: tuple[str, ...] = ()  # they read the input too, and stay unquantized: routers and gates
    fold: Fold | None = None

    def of_expert(self, number: int) -> "Site":
        """One expert's part of the site."""
        fold = self.fold and replace(self.fold, producer=self.fold.producer.replace(EXPERT, str(number)))
        return Site(self.channels, tuple(name.replace(EXPERT, str(number)) for name in self.routed), fold=fold)

    @property
    def fused_readers(self) -> list[tuple[str, ...]]:
        """The readers that runtimes fuse into one product, and that therefore share per-tensor scales."""
        parents = dict.fromkeys(name.rpartition(".")[0] for name in self.readers)
        return [tuple(name for name in self.readers if name.rpartition(".")[0] == parent) for parent in parents]


@dataclass(frozen=True)
class Wiring:
    """A layer's sites, in the order in which it reaches them."""

    sites: tuple[Site, ...]
    expert_sites: tuple[Site, ...] = ()  # those inside each expert, which have only `routed` readers
    experts_path: str = ""
    experts: int = 0
    attention: str | None = None  # the module that attends, where there is just one and it calls our function

    @property
    def has_experts(self) -> bool:
        return any(site.routed for site in self.sites)

    @property
    def value_site(self) -> Site | None:
        """The one that reads the attention's output, if its smoothing folds into V."""
        within = [site for site in self.sites if site.readers and site.readers[0].startswith(f"{self.attention}.")]
        return next((site for site in within[-1:] if site.fold and site.fold.norm_offset is None), None)


def expert_lists(layer: nn.Module) -> dict[str, nn.ModuleList]:
    modules = layer.named_modules()
    return {name: m for name, m in modules if isinstance(m, nn.ModuleList) and is_expert_list(name, m)}


def find_wiring(layer: nn.Module, trace: LayerTrace, writable: Callable[[str], bool]) -> Wiring:
    """From a mock-up's layer. `writable` tells the modules whose weight can be stored again under its own name."""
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
            _group(outside, rows, torch.equal).append(name)
        elif not is_plain_linear(layer.get_submodule(name)):
            continue
        elif expert_input is not None and torch.equal(rows, expert_input.reshape(-1, expert_input.shape[-1])):
            _group(outside, rows, _has_scaled_row if isinstance(experts, BroadcastExperts) else _has_row).append(name)
        else:
            _group(inside, rows, torch.equal).append(name)

    def site(rows: Tensor, names: list[str]) -> Site:
        routed = [name for name in names if path and name.startswith(f"{path}.")]
        others = [name for name in names if name not in routed]
        readers = [name for name in others if _is_quantizable(layer, name, len(experts) if routed else 0)]
        return Site(
            rows.shape[1],
            tuple(readers),
            tuple(name.replace(f"{path}.0.", f"{path}.{EXPERT}.", 1) for name in routed),
            tuple(name for name in others if name not in readers),
        )

    sites = (site(*group) for group in outside)
    return Wiring(
        tuple(site for site in sites if site.readers or site.routed),
        tuple(site(*group) for group in inside),
        path,
        len(experts),
        trace.attention,
    )


def _group(groups: list[tuple[Tensor, list[str]]], rows: Tensor, same: Callable[[Tensor, Tensor], bool]) -> list[str]:
    for known, names in groups:
        if known.shape[1] == rows.shape[1] and same(known, rows.to(known.dtype)):
            return names
    groups.append((rows, []))
    return groups[-1][1]


def _has_row(known: Tensor, rows: Tensor) -> bool:
    return bool((known == rows[0]).all(1).any())


def _has_scaled_row(known: Tensor, rows: Tensor) -> bool:
    return bool((torch.cosine_similarity(known, rows[:1]) > 1 - 1e-5).any())


def _is_quantizable(layer: nn.Module, name: str, experts: int) -> bool:
    """Not routers and gates: they are few numbers, each decides much, and the runtimes expect them unquantized."""
    module, parent = layer.get_submodule(name), layer.get_submodule(name.rpartition(".")[0])
    if not isinstance(module, nn.Linear) or not is_plain_linear(module) or "router" in name:
        return False
    outputs, inputs = module.weight.shape
    if outputs == experts and "expert" not in name:
        return False
    head_size = getattr(parent, "head_dim", None)
    whole_heads = isinstance(head_size, int) and outputs % head_size == 0
    return whole_heads or outputs > min(_WIDEST_GATE, inputs // 16)
