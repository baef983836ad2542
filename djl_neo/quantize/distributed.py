"""Collective operations between the processes that calibrate together, one a device. With one rank they are no-ops."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def share(self, samples: Sequence[Item]) -> Sequence[Item]:
        """This process's part of the samples."""
        each, spare = divmod(len(samples), self.size)
        start, end = (rank * each + min(rank, spare) for rank in (self.rank, self.rank + 1))
        return samples[start:end]

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def total(self, count: int, device: torch.device) -> int:
        return int(self.sum_(torch.tensor(count, device=device))) if self.size > 1 else count

    def max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, for a choice that must not differ with the last bits of each device's arithmetic."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def join(self, rows: Tensor) -> Tensor:
        """Every process's rows, in order."""
        if self.size == 1:
            return rows
        counts = torch.zeros(self.size, dtype=torch.int64, device=rows.device)
        counts[self.rank] = len(rows)
        sizes = self.sum_(counts).tolist()
        padded = rows.new_empty(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        # As bytes, because neither NCCL nor gloo carries every type.
        dist.all_gather([part.view(torch.uint8) for part in parts], padded.view(torch.uint8))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def gather(self, tensors: Any, everywhere: bool = False) -> list[Any]:
        """Every process's dicts and lists of tensors, on the CPU: on rank 0 alone, unless `everywhere`."""
        message = io.BytesIO()
        torch.save(tensors, message)
        messages: list[Any] = [None] * self.size if everywhere or self.rank == 0 else []
        if everywhere:
            dist.all_gather_object(messages, message.getvalue())
        else:
            dist.gather_object(message.getvalue(), messages or None)
        return [torch.load(io.BytesIO(message), map_location="cpu", weights_only=True) for message in messages]


ONE_RANK = Ranks()
