"""A sample: one sequence, as the model is called with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Sample:
    inputs: Mapping[str, Tensor]  # the model's keyword arguments for a batch of one, with `input_ids` [1, T]
    answer: Tensor | None = None  # bool [T]: the tokens that the model would write. Plain text has none

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    @property
    def is_text(self) -> bool:
        """Only token ids can be padded, cut or batched without knowing the model."""
        return len(self.inputs) == 1


def text_sample(ids: Tensor | Sequence[int], answer: Tensor | None = None) -> Sample:
    # A copy, since pickling a view for another process would send all the rows that it is part of.
    return Sample({"input_ids": torch.as_tensor(ids, dtype=torch.int64)[None].clone()}, answer)


def count_tokens(samples: Iterable[Sample]) -> int:
    return sum(map(len, samples))


def collate(samples: Sequence[Sample], length: int) -> Mapping[str, Tensor]:
    """The arguments for a batch. Padding goes on the right, where no token of a causal model sees it."""
    if not samples[0].is_text:
        (alone,) = samples
        return alone.inputs
    return {"input_ids": torch.stack([F.pad(sample.ids, (0, length - len(sample))) for sample in samples])}
