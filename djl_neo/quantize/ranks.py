"""The processes that calibrate together, one a device. With one rank, every operation here is a no-op."""

import io
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def share(self, rows: Tensor) -> Tensor:
        """This process's part of the rows."""
        return rows.tensor_split(self.size)[self.rank]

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

    def agree_(self, tensor: Tensor) -> Tensor:
        """The first process's value, for a choice that a last-bit difference between devices must not split."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def join(self, rows: Tensor) -> Tensor:
        """Every process's rows, in order; the inverse of `share`."""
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

    def collect(self, tensors: Any) -> list[Any]:
        """In the first process, every process's dicts and lists of tensors, on the CPU. Nothing in the others."""
        message = io.BytesIO()
        torch.save(tensors, message)
        messages: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(message.getvalue(), messages)
        return [torch.load(io.BytesIO(message), map_location="cpu", weights_only=True) for message in messages or ()]


ONE_RANK = Ranks()
