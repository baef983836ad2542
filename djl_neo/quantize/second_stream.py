"""The second stream of `rounding=thorough`: the calibration text on its way through the quantized model.

As in GPTAQ (arXiv:2504.02692) and Qronos (arXiv:2505.11695), a linear is refitted to the inputs that it really gets,
and so takes up errors that were made before it. A layer is done one branch at a time: the branch's other linears are
rounded, it runs, and its last linear is refitted to give the original's residual stream. Refitting the first linears
too gains nothing.

Each branch runs once. Its output is kept and replayed, so the layer is not run again for the next one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.formats.linear import StoredLinear
from djl_neo.host.offload import Spool
from djl_neo.model.branches import first_output, replaying
from djl_neo.model.layer_graph import Branch
from djl_neo.model.runner import Batch
from djl_neo.model.sample import Sample, count_tokens
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.layer import LayerQuantizer
from djl_neo.quantize.recipe import refitted_tokens
from djl_neo.quantize.refit import Regression
from djl_neo.quantize.walk import Step, Stream, layer_module


def refitted_on(samples: Sequence[Sample]) -> list[bool]:
    """Whether each sample is in the second stream: every other one, or more where the text is short."""
    tokens = max(count_tokens(samples), 1)
    share = refitted_tokens(tokens) / tokens
    return [math.ceil((number + 1) * share) > math.ceil(number * share) for number in range(len(samples))]


class Targets:
    """The original's hidden states before a layer, and its branches' outputs."""

    def __init__(self, step: Step, chosen: Sequence[int], scratch: Path, files: ExitStack) -> None:
        """`chosen` has the numbers, in the original's stream, of the second stream's samples."""
        self.new_spool: Callable[[], Spool] = lambda: files.enter_context(Spool(scratch, step.compute.device))
        self.hidden = self.new_spool()
        self.outputs = {branch: self.new_spool() for branch in step.graph.branches}
        self._needs_hidden = step.graph.branch_gain is not None
        self._places = {number: place for place, number in enumerate(chosen)}

    def record(self, module: nn.Module, batch: Batch) -> ExitStack:
        """While the original layer runs on the batch."""

        def keep(spool: Spool, values: Tensor) -> None:
            for number, own in zip(batch.members, values.split(1), strict=True):
                if number in self._places:
                    spool.put([self._places[number]], own)

        def note(spool: Spool, _: nn.Module, args: tuple[Any, ...], result: Any) -> None:
            keep(spool, first_output(result).reshape(*batch.ids.shape, -1))

        if self._needs_hidden:
            keep(self.hidden, batch.hidden)
        hooks = ExitStack()
        for branch, spool in self.outputs.items():
            hooks.enter_context(module.get_submodule(branch.module).register_forward_hook(partial(note, spool)))
        return hooks


class _Reached(Exception):
    """Ends a layer's forward pass early."""


class LayerRefitter:
    """Has a quantizer round one layer, and moves the second stream through it."""

    def __init__(self, step: Step, stream: Stream, targets: Targets, quantizer: LayerQuantizer, ranks: Ranks) -> None:
        self._step, self._stream, self._targets = step, stream, targets
        self._quantizer, self._ranks = quantizer, ranks
        self._experts: dict[str, StoredLinear] = {}
        self._outputs: dict[Branch, Spool] = {}  # of the branches that are done
        self._work = self._by_branches()

    def until_experts(self) -> None:
        """Does all that comes before the layer's experts can be rounded."""
        next(self._work, None)

    def finish(self, experts: dict[str, StoredLinear]) -> None:
        self._experts = experts
        next(self._work, None)
        if not self._step.is_last:
            module = self._module(whole=True)
            for batch, output in self._stream.map(partial(self._run, module)):
                batch.hidden.copy_(output)

    def _by_branches(self) -> Iterator[None]:
        """Pauses once, where a branch needs the experts."""
        graph, quantizer = self._step.graph, self._quantizer
        within = {place for branch in graph.branches for place in branch.groups}
        for place, group in enumerate(graph.input_groups):
            if place not in within:
                quantizer.round_group(group)
        for branch in graph.branches:
            groups = [graph.input_groups[place] for place in branch.groups]
            for group in groups[: -1 if branch.writer else None]:
                quantizer.round_group(group)
            if any(group.expert_linears for group in groups):
                yield
            if branch.writer:
                self._refit_writer(branch, branch.writer)
            elif branch is not graph.branches[-1]:
                outputs = self._targets.new_spool()
                for batch, (_, output) in self._at(branch.module, self._module()):
                    outputs.put(batch.members, output.reshape(*batch.ids.shape, -1))
                self._outputs[branch] = outputs

    def _refit_writer(self, branch: Branch, name: str) -> None:
        group, quantizer = self._step.graph.input_groups[branch.groups[-1]], self._quantizer
        regression = Regression(len(self._step.weights.linears[name].weight), group.channels, self._stream.device)
        kept, outputs = self._targets.new_spool(), self._targets.new_spool()
        for batch, ((inputs,), output) in self._at(name, self._module(unrounded=name)):
            inputs, output = (each.reshape(*batch.ids.shape, -1) for each in (inputs, output))
            kept.put(batch.members, inputs)
            regression.add(self._wanted(branch, batch).sub_(output), inputs)
        quantizer.refit(group, regression.solve(self._ranks))
        del regression
        quantizer.round_group(group)
        if not self._step.is_last or branch is not self._step.graph.branches[-1]:
            writer = self._module().get_submodule(name)
            for batch, output in self._stream.map(lambda batch: writer(kept.get(batch.members))):
                outputs.put(batch.members, output)
            self._outputs[branch] = outputs
        kept.close()

    def _wanted(self, branch: Branch, batch: Batch) -> Tensor:
        """The output that would restore the original's residual stream. Where a norm is in the way, the original's."""
        targets, members = self._targets, batch.members
        wanted = targets.outputs[branch].get(members).to(torch.float32, copy=True)
        if gain := self._step.graph.branch_gain:
            wanted.add_(targets.hidden.get(members) - batch.hidden.to(wanted.device), alpha=1 / gain)
            for earlier, outputs in self._outputs.items():
                wanted.add_(targets.outputs[earlier].get(members) - outputs.get(members))
        return wanted

    def _module(self, unrounded: str | None = None, whole: bool = False) -> nn.Module:
        quantizer, step = self._quantizer, self._step
        layer = quantizer.finish(self._experts) if whole else quantizer.so_far(self._experts, unrounded)
        return layer_module(step.layer, layer, quantizer.recipe.scheme, step.compute, step.compute.dtype)

    def _run(self, module: nn.Module, batch: Batch) -> Tensor:
        outputs = {branch: partial(spool.get, batch.members) for branch, spool in self._outputs.items()}
        with replaying(module, outputs):
            return batch.run(self._step.layer.number, module, self._stream.device)

    def _at(self, name: str, module: nn.Module) -> Iterator[tuple[Batch, tuple[Any, Tensor]]]:
        """Runs each batch through that part of the layer and no further. Gives the part's arguments and its output."""
        seen: list[tuple[Any, Tensor]] = []

        def stop(_: nn.Module, args: tuple[Any, ...], result: Any) -> None:
            seen.append((args, first_output(result)))
            raise _Reached

        def run(batch: Batch) -> tuple[Any, Tensor]:
            with suppress(_Reached):
                self._run(module, replace(batch, hidden=batch.hidden.clone()))  # some layers change it in place
            return seen.pop()

        module.get_submodule(name).register_forward_hook(stop)
        return self._stream.map(run)
