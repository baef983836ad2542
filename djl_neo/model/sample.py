"""A sample: one sequence, as the model is called with it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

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


@dataclass(frozen=True, eq=False)
class ImageInputs:
    """A sample's images. Of their pixels, its `inputs` have only the shapes."""

    count: int
    tokens: tuple[int, ...]  # the ids that stand for them
    process: Callable[[], Mapping[str, Any]] | None  # gives the arguments with the pixels; None once the tower has run
    features: tuple[Any, ...] = ()  # what the tower then returned


@dataclass(frozen=True)
class Sample:
    inputs: Mapping[str, Tensor]  # the model's keyword arguments for a batch of one, with `input_ids` [1, T]
    replies: tuple[ReplySpan, ...] | None = None  # None for plain text, of which every token counts
    lacks_reply: bool = False  # it ends with a prompt
    is_cut: bool = False  # it was a request longer than the served context
    images: ImageInputs | None = None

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
    def in_image(self) -> Tensor:
        """A mask [T] of the tokens that stand for images."""
        return torch.isin(self.ids, torch.tensor(self.images.tokens if self.images else (), dtype=torch.int64))

    @property
    def predicts_text(self) -> Tensor:
        """A mask [T] of the positions whose next token is no image's. No model is trained on the others."""
        return ~F.pad(self.in_image[1:], (0, 1))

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


AnySample = TypeVar("AnySample", bound=Sample)


def with_ids(sample: AnySample, ids: Tensor | Sequence[int]) -> AnySample:
    """The sample with other text after its last image."""
    return replace(sample, inputs=fitted(sample.inputs, text_sample(ids).ids))


def fitted(inputs: Mapping[str, Any], ids: Tensor) -> dict[str, Any]:
    """The arguments for `ids` [T]. Those with a value for each token are cut, or go on with 0, which means text."""
    shape = inputs["input_ids"].shape
    per_token = {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.shape == shape}
    resized = {name: F.pad(value, (0, len(ids) - shape[1])) for name, value in per_token.items()}
    return {**inputs, **resized, "input_ids": ids[None]}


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
