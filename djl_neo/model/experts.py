"""Mixtral's experts as plain linears under their stored names. transformers 5 fuses them into one parameter."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN


class Expert(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.w3 = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.w2 = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.activation = ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.w2(self.activation(self.w1(hidden)) * self.w3(hidden))


class SparseExperts(nn.Module):
    def __init__(self, config: Any, returns_router_logits: bool) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.num_local_experts, bias=False)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.num_local_experts))
        self.top_k = config.num_experts_per_tok
        self.returns_router_logits = returns_router_logits

    def forward(self, hidden: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        router_logits = self.gate(hidden).flatten(0, -2)  # [tokens, experts]
        tokens = hidden.flatten(0, -2)
        top_logits, chosen = router_logits.float().topk(self.top_k)  # [tokens, top_k]
        shares = top_logits.softmax(-1).to(hidden.dtype)
        output = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            rows, slots = torch.where(chosen == number)
            output.index_add_(0, rows, self.experts[number](tokens[rows]) * shares[rows, slots, None])
        output = output.view_as(hidden)
        return (output, router_logits) if self.returns_router_logits else output
