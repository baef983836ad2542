"""Mixture-of-experts (MoE) layers: running experts in batches, and recording the tokens that each one gets.

One expert gives a GPU too little work for a launch, so experts are run and solved in batches. A batch's tensors have a
leading axis for its experts. A batch of one has no such axis, and copies nothing.

Hessians for all experts at once would outweigh the layer. So calibration keeps each token's input once, with the
experts that it went to, and an expert's inner activations are computed again when its batch is solved.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.host.compute import reusable_size
from djl_neo.model.experts import RoutedExperts
from djl_neo.model.layer_graph import InputGroup, LayerGraph, expert_lists
from djl_neo.model.skeleton import put
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.fake_quant import FakeQuantLinear
from djl_neo.quantize.observers import (
    EXPERT_SAMPLE_ROWS,
    ExpertObserver,
    InputStats,
    StatsNeeded,
    enough_rows,
    raise_maximum_,
)

FEWEST_TOKENS = 256  # an expert with fewer is also shown this many of the tokens that the layer saw
_BATCH_ELEMENTS = 1 << 23  # that a batch of experts holds on a CPU
_CUDA_BATCH_ELEMENTS = 1 << 28
_EXPERT_ROWS = 1024  # observed at once. An expert holds about six times as many rows of its inner width while it runs
_ROUTED_ROWS = 1 << 16  # that a batch of several experts is given at once
# In float32 the kept inputs would be as large as all the hidden states. Their rounding is lost in any sum of rows.
_KEPT_DTYPE = torch.bfloat16
_HASHED_CHANNELS = 64

ExpertBatch = tuple[list[int], dict[InputGroup, InputStats]]  # experts' numbers, and the inputs inside those experts


def experts_at_once(experts: Sequence[nn.Module]) -> int:
    """How many fit in the memory of one solve. One, if they differ or have parameters beside their linears."""
    linears = [_linears(expert) for expert in experts]
    kinds = {tuple((linear.scheme, linear.stored.weight.shape) for linear in own.values()) for own in linears}
    if len(kinds) > 1 or not linears[0] or any(True for _ in (*experts[0].parameters(), *experts[0].buffers())):
        return 1
    weights = [linear.stored.weight for linear in linears[0].values()]
    # Beside the weights: the down projection's Hessian, and its inputs and outputs.
    hidden, inner = weights[-1].shape
    elements = sum(weight.numel() for weight in weights) + inner**2 + _EXPERT_ROWS * (hidden + inner)
    return max(1, (_CUDA_BATCH_ELEMENTS if weights[0].is_cuda else _BATCH_ELEMENTS) // elements)


@contextmanager
def stacked(experts: Sequence[Any]) -> Iterator[nn.Module]:
    """The first expert, with each linear replaced by the stack of all experts'. Hooks on those end with the block."""
    first, own = experts[0], _linears(experts[0])
    for name in own:
        put(first, name, FakeQuantLinear.stack([expert.get_submodule(name) for expert in experts]))
    try:
        yield first
    finally:
        for name, linear in own.items():
            put(first, name, linear)


def padded(counts: Tensor, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Indices [E, length] into each expert's run of rows, repeated to that length, and a mask that omits repeats."""
    steps = torch.arange(length, device=counts.device)
    return starts[:, None] + steps % counts[:, None], steps < counts[:, None]


class BatchedExperts(RoutedExperts):
    """Runs experts with similar numbers of tokens together, so that little of the work is padding."""

    def __init__(self, experts: Sequence[nn.Module], size: int) -> None:
        super().__init__(experts)
        self._size = size
        # Called before each batch runs, with its module, its experts' numbers [E], and each one's rows by its number.
        self.watcher: Callable[[nn.Module, Tensor, dict[int, Tensor]], None] | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, shares = top_k_index.flatten(), top_k_weights.flatten()
        slots = chosen.argsort(stable=True)
        counts = slots.new_zeros(len(self)).index_add_(0, chosen, torch.ones_like(slots))  # bincount would wait
        starts, by_load = counts.cumsum(0) - counts, counts.argsort(descending=True, stable=True)
        numbers, loads = torch.stack([by_load, counts[by_load]]).tolist()
        output, done, busy = torch.zeros_like(hidden_states), 0, len(loads) - loads.count(0)
        while done < busy:
            now = slice(done, min(busy, done + min(self._size, max(1, _ROUTED_ROWS // loads[done]))))
            members = by_load[now]
            places, real = padded(counts[members], starts[members], loads[done])
            own = slots[places]
            tokens = own // top_k_index.shape[-1]
            rows = hidden_states[tokens]
            with stacked([self[number] for number in numbers[now]]) as batch:
                if self.watcher:
                    parts = zip(numbers[now], rows, loads[now], strict=True)
                    self.watcher(batch, members, {number: part[:load] for number, part, load in parts})
                outputs = batch(rows) * (shares[own] * real)[..., None]
            output.index_add_(0, tokens.flatten(), outputs.flatten(0, 1).to(output.dtype))
            done = now.stop
        return output


def batch_experts(layer: nn.Module) -> None:
    """Experts whose loop is the model's own code, as in transformers 4, go on running one by one."""
    for path, experts in expert_lists(layer).items():
        if isinstance(experts, RoutedExperts) and (size := experts_at_once(list(experts))) > 1:
            put(layer, path, BatchedExperts(list(experts), size))


def _linears(expert: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in expert.named_modules() if isinstance(module, FakeQuantLinear)}


def skip_product(linear: Any) -> None:
    """For a linear whose input is needed, and whose output nothing reads."""
    width = linear.out_features
    linear.forward = lambda inputs: inputs.new_zeros(*inputs.shape[:-1], width)


class RoutedInputs:
    def __init__(
        self, layer: nn.Module, layer_graph: LayerGraph, needed: StatsNeeded, like: Tensor, device: torch.device
    ) -> None:
        """Starts watching the layer's experts. They compute in the type of `like`; inputs are kept where that is."""
        self._layer_graph, self._needed, self._device, self._dtype = layer_graph, needed, device, like.dtype
        self._experts: Any = layer.get_submodule(layer_graph.experts_path)  # the rest of the layer is not needed again
        self._none = like.new_empty(
            0, next(group.channels for group in layer_graph.input_groups if group.expert_linears), dtype=_KEPT_DTYPE
        )
        self._pending: list[tuple[int, Tensor]] = []
        self._batches: list[tuple[Tensor, dict[int, Tensor]]] = []  # distinct rows, and each expert's among them
        self._tokens = [0] * layer_graph.experts
        self.maxima = {
            group: torch.zeros(layer_graph.experts, group.channels, device=device)
            for group in layer_graph.expert_groups
        }
        self._hooks = []
        if isinstance(self._experts, BatchedExperts):
            self._experts.watcher = self._watch_batch
            return
        for number, expert in enumerate(self._experts.children()):
            self._hooks.append(expert.register_forward_pre_hook(partial(self._note_rows, number)))
            for group in layer_graph.expert_groups if needed.maxima else ():
                linear, maximum = self._first_linear(group, expert), self.maxima[group][number]
                hook = linear.register_forward_pre_hook(lambda _, args, top=maximum: raise_maximum_(top, args[0]))
                self._hooks.append(hook)

    def start_batch(self) -> None:
        self._pending.clear()

    def end_batch(self) -> Tensor:
        """Returns the distinct rows that experts were given. A hash of their bits finds them under any routing."""
        if not self._pending:
            return self._none.to(self._dtype)
        numbers, parts = zip(*self._pending, strict=True)
        self._pending.clear()
        rows = torch.cat(parts)
        bits = rows[:, :_HASHED_CHANNELS].contiguous().view(torch.int16).long()
        multipliers = torch.randint(1 << 40, bits.shape[1:], generator=torch.Generator().manual_seed(0))
        hashes, places = (bits * multipliers.to(bits.device, non_blocking=True)).sum(1).unique(return_inverse=True)
        examples = places.new_empty(len(hashes)).scatter_(0, places, torch.arange(len(rows), device=places.device))
        chosen = places.to(self._none.device).split([len(part) for part in parts])
        rows = rows[examples]
        self._batches.append((rows.to(self._none), dict(zip(numbers, chosen, strict=True))))
        for number, part in zip(numbers, parts, strict=True):
            self._tokens[number] += len(part)
        return rows.to(self._dtype)

    def end_pass(self, ranks: Ranks) -> dict[int, int]:
        """Returns the experts that saw too little, each with its number of tokens."""
        for hook in self._hooks:
            hook.remove()
        self._experts.watcher = None
        for maximum in self.maxima.values():
            ranks.max_(maximum)
        self._tokens = ranks.sum_(torch.tensor(self._tokens, device=self._device)).tolist()
        return {number: count for number, count in enumerate(self._tokens) if count < FEWEST_TOKENS}

    def batches(self, sample: Tensor, ranks: Ranks, batched: bool) -> Iterator[ExpertBatch | None]:
        """This rank's batch in each round, or None in a last round that has none for it.

        `sample` [rows, H] is of all the tokens, whichever experts they went to.
        """
        batches = self._expert_batches(experts_at_once(list(self._experts)) if batched else 1, ranks)
        for first in range(0, len(batches), ranks.size):
            current, own, rows = batches[first : first + ranks.size], None, list[Tensor]()
            for rank, batch in enumerate(current):  # every rank has a part of each expert's rows
                shown = [self._rows_of(number, sample, ranks) for number in batch]
                if rank == ranks.rank:
                    own, rows = batch, shown
                del shown
            observers = self._observe(own, rows) if own else {}
            del rows  # before the factorization, which is a build's peak memory
            for number in chain(*current):  # its weights are no longer needed here
                self._experts.add_module(str(number), nn.Identity())
            yield (own, {group: seen.finish() for group, seen in observers.items()}) if own else None
            del observers

    def _expert_batches(self, size: int, ranks: Ranks) -> list[list[int]]:
        """As few batches as give every rank one, each of experts with similar numbers of tokens."""
        by_load = sorted(range(len(self._tokens)), key=self._tokens.__getitem__)
        count = min(len(by_load), -(-len(by_load) // (size * ranks.size)) * ranks.size)
        return [by_load[len(by_load) * turn // count : len(by_load) * (turn + 1) // count] for turn in range(count)]

    def _first_linear(self, group: InputGroup, expert: nn.Module) -> nn.Module:
        return expert.get_submodule(group.of_expert(0).linears[0].removeprefix(f"{self._layer_graph.experts_path}.0."))

    def _note_rows(self, number: int, expert: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].numel():
            self._pending.append((number, args[0].reshape(-1, args[0].shape[-1])))

    def _watch_batch(self, batch: nn.Module, members: Tensor, rows: dict[int, Tensor]) -> None:
        def raise_maxima(maxima: Tensor, linear: nn.Module, args: tuple[Tensor, ...]) -> None:
            raise_maximum_(own := maxima[members], args[0])
            maxima[members] = own

        self._pending += rows.items()
        for group in self._layer_graph.expert_groups if self._needed.maxima else ():
            self._first_linear(group, batch).register_forward_pre_hook(partial(raise_maxima, self.maxima[group]))

    def _rows_of(self, number: int, sample: Tensor, ranks: Ranks) -> Tensor:
        """The inputs to observe an expert on: its own, thinned if they are many, and topped up if they are few."""
        own = torch.cat([self._none, *(rows[chosen[number]] for rows, chosen in self._batches if number in chosen)])
        rows = ranks.join(own.to(self._device))
        enough = enough_rows(
            max((group.channels for group in self._layer_graph.expert_groups), default=0), self._needed
        )
        if len(rows) > enough:
            return rows[torch.arange(0, enough * len(rows), len(rows), device=rows.device) // enough]
        if len(rows) < FEWEST_TOKENS:
            return torch.cat([rows, sample[:: max(1, len(sample) // FEWEST_TOKENS)][:FEWEST_TOKENS].to(rows)])
        return rows

    def _observe(self, batch: list[int], shown: list[Tensor]) -> dict[InputGroup, ExpertObserver]:
        """Runs each expert of the batch on its rows, up to the input of its last linear."""
        sizes = torch.tensor([batch, list(map(len, shown))]).to(self._device, non_blocking=True)
        (members, counts), longest = sizes, max(map(len, shown))
        observers = {
            group: ExpertObserver(self.maxima[group][members].squeeze(0), counts[:, None].squeeze(0), self._needed)
            for group in self._layer_graph.expert_groups
        }
        if not observers or not longest:
            return observers
        rows = torch.cat(shown) if len(batch) > 1 else shown[0]
        padding = padded(counts, counts.cumsum(0) - counts, reusable_size(max(longest, EXPERT_SAMPLE_ROWS), step=128))
        with stacked([self._experts[number] for number in batch]) as module:
            inputs: dict[InputGroup, Tensor] = {}
            for group in observers:
                linear = self._first_linear(group, module)
                linear.register_forward_pre_hook(lambda _, args, group=group: inputs.update({group: args[0]}))
            skip_product(linear)
            for places, real in zip(*(each.squeeze(0).split(_EXPERT_ROWS, -1) for each in padding), strict=True):
                module(rows[places].to(self._dtype))
                for group, seen in observers.items():
                    seen.add(inputs.pop(group), real)
        return observers
