"""A sample: one sequence, as the model is called with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_TEXT_PROMPT_TOKENS = 64


@dataclass(frozen=True)
class ReplySpan:
    """The tokens of a sample that the model would write in one turn."""

    tokens: range
    parts: tuple[range, ...] = ()  # its tool calls, and its answer after any reasoning
    is_whole: bool = True


@dataclass(frozen=True)
class Sample:
    inputs: Mapping[str, Tensor]  # the model's keyword arguments for a batch of one, with `input_ids` [1, T]
    replies: tuple[ReplySpan, ...] | None = None  # None for plain text, of which every token counts
    lacks_reply: bool = False  # it ends with a prompt
    is_cut: bool = False  # it was a request longer than the served context

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def ids(self) -> Tensor:
        return self.inputs["input_ids"][0]

    @property
    def answer(self) -> Tensor:
        """A mask [T] of the replies' tokens."""
        mask = torch.zeros(len(self), dtype=torch.bool)
        for reply in self.replies or ():
            mask[reply.tokens.start : reply.tokens.stop] = True
        return mask

    @property
    def prompt(self) -> list[int]:
        """What comes before the last reply. Of plain text, a beginning to go on from."""
        if self.replies is None:
            return self.ids[: min(_TEXT_PROMPT_TOKENS, len(self) // 2 + 1)].tolist()
        return self.ids[: self.replies[-1].tokens.start if self.replies and not self.lacks_reply else None].tolist()

    @property
    def is_text(self) -> bool:
        """Only token ids can be padded, cut or batched without knowing the model."""
        return len(self.inputs) == 1


def text_sample(ids: Tensor | Sequence[int]) -> Sample:
    # A copy, since pickling a view for another process would send all the rows that it is part of.
    return Sample({"input_ids": torch.as_tensor(ids, dtype=torch.int64)[None].clone()})


def count_tokens(samples: Iterable[Sample]) -> int:
    return sum(map(len, samples))


def common_length(ids: Sequence[int], others: Sequence[int]) -> int:
    """Of the prefix that both have."""
    differing = (place for place, (one, other) in enumerate(zip(ids, others, strict=False)) if one != other)
    return next(differing, min(len(ids), len(others)))


def collate(samples: Sequence[Sample], length: int) -> Mapping[str, Tensor]:
    """The arguments for a batch. Padding goes on the right, where no token of a causal model sees it."""
    if not samples[0].is_text:
        (alone,) = samples
        return alone.inputs
    return {"input_ids": torch.stack([F.pad(sample.ids, (0, length - len(sample))) for sample in samples])}
