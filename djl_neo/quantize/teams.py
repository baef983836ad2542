"""Teams of experts. One expert gives a GPU too little to do in each launch, so many take every step together.

A team's tensors are stacks, with a leading axis for its members. A team of one has no such axis, and copies nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.model.experts import RoutedExperts
from djl_neo.model.layer_graph import expert_lists
from djl_neo.model.skeleton import put
from djl_neo.quantize.recipe import CUDA_SOLVE_ELEMENTS, EXPERT_ROWS, TEAM_ELEMENTS
from djl_neo.quantize.simulated_linear import FakeQuantLinear

_CUDA_TEAM_ELEMENTS = 2 * CUDA_SOLVE_ELEMENTS  # of which gate and up are under half
_ROUTED_ROWS = 1 << 16  # that a team of several is given at once


def team_size(experts: Sequence[nn.Module]) -> int:
    """How many fit in the memory of one solve. Experts that are unlike, or more than their linears, go alone."""
    linears = [_linears(expert) for expert in experts]
    kinds = {tuple((linear.scheme, linear.stored.weight.shape) for linear in own.values()) for own in linears}
    if len(kinds) > 1 or not linears[0] or any(True for _ in (*experts[0].parameters(), *experts[0].buffers())):
        return 1
    weights = [linear.stored.weight for linear in linears[0].values()]
    # A last linear has the Gram matrix, and the rows in flight have both its widths.
    hidden, inner = weights[-1].shape
    elements = sum(weight.numel() for weight in weights) + inner**2 + EXPERT_ROWS * (hidden + inner)
    return max(1, (_CUDA_TEAM_ELEMENTS if weights[0].is_cuda else TEAM_ELEMENTS) // elements)


@contextmanager
def as_team(experts: Sequence[Any]) -> Iterator[nn.Module]:
    """The first expert, while stacks stand in for its linears. Hooks on those end with the block."""
    first, own = experts[0], _linears(experts[0])
    for name in own:
        put(first, name, FakeQuantLinear.stack([expert.get_submodule(name) for expert in experts]))
    try:
        yield first
    finally:
        for name, linear in own.items():
            put(first, name, linear)


def padded(counts: Tensor, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Places [E, length] in runs of rows, where a short run begins again, and which of them are no such repeats."""
    steps = torch.arange(length, device=counts.device)
    return starts[:, None] + steps % counts[:, None], steps < counts[:, None]


class TeamedExperts(RoutedExperts):
    """Experts of like load run together, so that little of the work is padding."""

    def __init__(self, experts: Sequence[nn.Module], size: int) -> None:
        super().__init__(experts)
        self._size = size
        # Told of each team before it runs: its module, its members' numbers [E], and each one's rows by its number.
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
            with as_team([self[number] for number in numbers[now]]) as team:
                if self.watcher:
                    parts = zip(numbers[now], rows, loads[now], strict=True)
                    self.watcher(team, members, {number: part[:load] for number, part, load in parts})
                outputs = team(rows) * (shares[own] * real)[..., None]
            output.index_add_(0, tokens.flatten(), outputs.flatten(0, 1).to(output.dtype))
            done = now.stop
        return output


def team_up(layer: nn.Module) -> None:
    """Experts whose loop is the model's own code, as in transformers 4, go on running one by one."""
    for path, experts in expert_lists(layer).items():
        if isinstance(experts, RoutedExperts) and (size := team_size(list(experts))) > 1:
            put(layer, path, TeamedExperts(list(experts), size))


def _linears(expert: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in expert.named_modules() if isinstance(module, FakeQuantLinear)}
