"""Presents the experts of a mixture-of-experts (MoE) layer as a list of modules made of plain linears.

transformers 4 has such lists. Version 5 stacks all experts' weights in two parameters, which are taken apart here.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_STACKS = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"}


@dataclass(frozen=True)
class Stacking:
    """How experts are stacked: `first` is [E, 2I, H], or [E, I, H] without a gate, and `down_proj` [E, H, I]."""

    count: int
    hidden: int
    inner: int
    gated: bool
    biased: bool
    transposed: bool  # the last two axes are swapped
    interleaved: bool  # the rows of gate and up alternate
    routed: bool  # forward gets each token's experts; otherwise it gets [E x T, H], zero where not routed
    activate: Callable[[Tensor], Tensor]

    @property
    def first(self) -> str:
        return "gate_up_proj" if self.gated else "up_proj"

    def rows(self, part: int, parts: int) -> slice:
        """The rows of `first` that make up one of `parts` linears."""
        size = self.inner * (1 + self.gated) // parts
        return slice(part, None, parts) if self.interleaved else slice(part * size, (part + 1) * size)


def stacking_of(module: Any) -> Stacking | None:
    """How a module stacks its experts; None unless it holds stacked experts and nothing more."""
    names = set(module.state_dict()) if isinstance(module._parameters.get("down_proj"), Tensor) else set()
    if not names or not names <= _STACKS or module.down_proj.dim() != 3:
        return None
    count, hidden, inner = module.down_proj.shape
    if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):  # transformers' interface for experts
        if getattr(module, "has_post_expert_norm", False):
            return None
        gated, transposed = getattr(module, "has_gate", True), module.is_transposed
        hidden, inner = (inner, hidden) if transposed else (hidden, inner)
        interleaved = not getattr(module, "is_concatenated", True)
        activate = module._apply_gate if gated else module.act_fn
        return Stacking(count, hidden, inner, gated, module.has_bias, transposed, interleaved, True, activate)
    if len(inspect.signature(module.forward).parameters) == 1 and names == {"gate_up_proj", "down_proj"}:
        # Llama 4's, which the interface leaves out.
        def glu(gate_up: Tensor) -> Tensor:
            gate, up = gate_up.chunk(2, -1)
            return module.act_fn(gate) * up

        return Stacking(count, inner, hidden, True, False, True, False, False, glu)
    return None


def is_expert_list(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and "expert" in name.rpartition(".")[2] and len(module) > 0


class Expert(nn.Module):
    def __init__(self, stacking: Stacking, names: Sequence[str]) -> None:
        """`names` are those of its linears: gate and up, or one for both, and then down."""
        super().__init__()
        self.stacking, self.first_names, self.down_name = stacking, names[:-1], names[-1]
        outputs = stacking.inner * (1 + stacking.gated) // len(self.first_names)
        for name in self.first_names:
            self.add_module(name, empty_linear(stacking.hidden, outputs, stacking.biased))
        self.add_module(self.down_name, empty_linear(stacking.inner, stacking.hidden, stacking.biased))

    def forward(self, rows: Tensor) -> Tensor:
        parts = [getattr(self, name)(rows) for name in self.first_names]
        joined = torch.stack(parts, -1).flatten(-2) if self.stacking.interleaved else torch.cat(parts, -1)
        return getattr(self, self.down_name)(self.stacking.activate(joined))


class RoutedExperts(nn.ModuleList):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes tokens [T, H], with their experts' indices and routing weights, each [T, k]."""
        chosen, shares = top_k_index.flatten(), top_k_weights.reshape(-1, 1)
        counts = torch.bincount(chosen, minlength=len(self)).tolist()
        output = torch.zeros_like(hidden_states)
        for expert, slots in zip(self, chosen.argsort(stable=True).split(counts), strict=True):
            if len(slots):
                tokens = slots // top_k_index.shape[-1]
                output.index_add_(0, tokens, (expert(hidden_states[tokens]) * shares[slots]).to(output.dtype))
        return output


class BroadcastExperts(nn.ModuleList):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """Rows [E x T, H], which are zero where an expert was not chosen."""
        inputs = hidden_states.view(len(self), -1, hidden_states.shape[-1])
        output = torch.zeros_like(inputs)
        for number, (expert, rows) in enumerate(zip(self, inputs, strict=True)):
            if len(tokens := rows.any(1).nonzero()[:, 0]):
                output[number, tokens] = expert(rows[tokens])
        return output.flatten(0, 1)


def expert_list(stacking: Stacking, experts: Sequence[nn.Module]) -> nn.ModuleList:
    return (RoutedExperts if stacking.routed else BroadcastExperts)(experts)


def empty_linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return _EmptyLinear(inputs, outputs, bias, device="meta").requires_grad_(False)


class _EmptyLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Does nothing. Initializing is slow even on the meta device, and a model may have 50,000 of these."""
