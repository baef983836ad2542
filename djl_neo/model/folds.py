"""A site's fold, found by experiment: scale a candidate's channels, undo that in the readers, compare the output."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.model.mockup import CPU, LayerTrace, agree, is_plain_linear
from djl_neo.model.outer import Batch
from djl_neo.model.outline import EXPERT
from djl_neo.model.sites import Fold, Site, Wiring

_OCTAVES = 6  # factors this far from one also show a clamp between producer and readers


def signature(layer: nn.Module, wiring: Wiring) -> str:
    """Layers with the same signature have the same folds."""

    def settings(module: nn.Module) -> dict[str, Any]:
        plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
        return plain | {"layer_idx": None}

    return repr((wiring, [(name, type(module), settings(module)) for name, module in layer.named_modules()]))


def with_folds(
    wiring: Wiring, layer: nn.Module, number: int, batch: Batch, trace: LayerTrace, writable: Callable[[str], bool]
) -> Wiring:
    """From a mock-up's layer, and the batch as it reaches that layer."""

    def effect() -> list[Tensor]:
        """What the layer adds to the hidden state, and whatever else it leaves for later layers."""
        trial = batch.fork()
        added = trial.run(number, layer, CPU) - batch.hidden
        return [added, *_tensors([*trial.passed_on.values(), *(list(t.values()) for t in trial.shared_tables())])]

    def folded(site: Site) -> Site:
        names = [name.replace(EXPERT, "0") for name in (*site.readers, *site.routed, *site.bystanders)]
        for fold in _candidates(site, names, layer, trace, linears, writable):
            with _applied(fold, site.channels, names, layer):
                if all(agree(*pair) for pair in zip(expected, effect(), strict=True)):
                    producer = fold.producer.replace(f"{wiring.experts_path}.0.", f"{wiring.experts_path}.{EXPERT}.")
                    return replace(site, fold=replace(fold, producer=producer))
        return site

    expected = effect()
    linears = {name for site in wiring.sites for name in site.readers}
    sites = tuple(map(folded, wiring.sites))
    # Experts are solved one at a time, so a site inside one folds into that expert or not at all.
    linears = {name for site in (*wiring.sites, *wiring.expert_sites) for name in site.of_expert(0).readers}
    inner = (folded(site) for site in wiring.expert_sites)
    own = tuple(site if site.fold and site.fold.norm_offset is None else replace(site, fold=None) for site in inner)
    return replace(wiring, sites=sites, expert_sites=own)


def _candidates(
    site: Site,
    readers: list[str],
    layer: nn.Module,
    trace: LayerTrace,
    linears: set[str],
    writable: Callable[[str], bool],
) -> Iterator[Fold]:
    """The modules that ran before the site, nearest first."""
    order, channels = list(trace.inputs), site.channels
    # Heads that share a KV head read the same rows of V.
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
    own = 2 ** (_OCTAVES * (2 * torch.rand(groups * size, generator=torch.Generator().manual_seed(0)) - 1))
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
