"""Finds a decoder layer's branches, such as its attention and its MLP, by experiment on the dummy model.

A branch is a child of the layer that holds linears. Once its output is known, the layer can run on without it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.model.dummy import CPU, agree
from djl_neo.model.layer_graph import Branch, InputGroup, LayerGraph
from djl_neo.model.runner import Batch
from djl_neo.model.tower import map_tensors


def with_branches(graph: LayerGraph, layer: nn.Module, number: int, batch: Batch) -> LayerGraph:
    """The graph stays without any if replaying their outputs does not give the layer's."""
    members: dict[str, list[InputGroup]] = {}
    for group in graph.input_groups:
        for name in (*group.linears, *group.expert_linears):
            if "." in name and group not in (own := members.setdefault(name.partition(".")[0], [])):
                own.append(group)
    calls: dict[str, list[Any]] = {}  # by module: each call's result

    def note(name: str, _: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        calls.setdefault(name, []).append(map_tensors(Tensor.clone, result))  # some layers add in place

    with ExitStack() as hooks:
        for name in (*members, *(linear for groups in members.values() for linear in groups[-1].linears)):
            hooks.enter_context(layer.get_submodule(name).register_forward_hook(partial(note, name)))
        expected = batch.fork().run(number, layer, CPU) - batch.hidden

    branches, outputs = [], {}
    for name in (name for name in calls if name in members):
        result, *more = calls[name]
        output, by_token = first_output(result), (batch.ids.shape, batch.ids.flatten().shape)
        if more or not isinstance(output, Tensor) or output.shape[:-1] not in by_token:
            return graph
        first, last = members[name][0], members[name][-1]
        writes = len(last.linears) == 1 and not last.expert_linears and last is not first
        writes = writes and [_same(made, output) for made in calls.get(last.linears[0], ())] == [True]
        places = tuple(map(graph.input_groups.index, members[name]))
        length = None if isinstance(result, Tensor) else len(result)
        branches.append(Branch(name, places, last.linears[0] if writes else None, length, output.dim() == 2))
        outputs[branches[-1]] = output.reshape(*batch.ids.shape, -1)
    with suppress(Exception), replaying(layer, {branch: output.clone for branch, output in outputs.items()}):
        # The layer may need more of a branch than its first result, and then its code raises.
        if branches and agree(expected, batch.fork().run(number, layer, CPU) - batch.hidden):
            return replace(graph, branches=tuple(branches), branch_gain=_gain(expected, sum(outputs.values())))
    return graph


@contextmanager
def replaying(layer: nn.Module, outputs: Mapping[Branch, Callable[[], Tensor]]) -> Iterator[None]:
    """Has those branches return the outputs [B, T, H] instead of running."""

    def replay(branch: Branch, *_: Any, **__: Any) -> Any:
        output = outputs[branch]().flatten(0, 1 if branch.is_flat else 0)
        return output if branch.returns is None else (output, *[None] * (branch.returns - 1))

    with ExitStack() as undo:
        for branch in outputs:
            module = layer.get_submodule(branch.module)
            undo.callback(setattr, module, "forward", module.forward)
            module.forward = partial(replay, branch)
        yield


def first_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _same(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten())


def _gain(added: Tensor, outputs: Any) -> float | None:
    if added.shape != outputs.shape:
        return None
    gain = float((added * outputs).sum() / outputs.square().sum())
    return gain if agree(added, gain * outputs) else None
