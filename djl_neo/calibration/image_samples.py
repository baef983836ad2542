"""Makes a sample of a conversation with images: whole, and through the model's own processor, as a server does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from djl_neo.calibration.chat import ChatTemplate
from djl_neo.calibration.messages import Conversation
from djl_neo.calibration.turns import TurnFinder
from djl_neo.errors import InputError
from djl_neo.model.image import ImageError
from djl_neo.model.processor import Processor
from djl_neo.model.sample import ReplySpan, Sample, with_ids

MAX_TOKENS = 32_768  # of a request with images, which cannot be cut into sequences
_TOKENS_BEFORE_REPLY = 4  # the end of its generation prompt, by which a reply is told from a quotation of it


class _Rejected(Exception):
    """What is wrong with a row, and its remedy."""


class ImageEncoder:
    def __init__(self, load: Callable[[], Processor], error: Callable[[str, str], InputError], least: int) -> None:
        """`error` makes one of a problem and a row's place. A sample counts as `least` tokens at least."""
        self._load, self._error, self.least = load, error, least
        self._made: dict[int, tuple[Conversation, Sample | None]] = {}  # by the row's id, which keeping the row holds
        self.skipped = 0  # captured requests: any client can send one, and the owner cannot mend it

    def sample(self, row: Conversation) -> Sample | None:
        if id(row) not in self._made:
            try:
                self._made[id(row)] = row, self._make(row)
            except (ImageError, _Rejected) as problem:
                if place := row.images[0].place:
                    raise self._error("its image " * isinstance(problem, ImageError) + str(problem), place) from None
                self._made[id(row)] = row, None
                self.skipped += 1
        return self._made[id(row)][1]

    @cached_property
    def _processor(self) -> Processor:
        return self._load()

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._processor.tokenizer, self._processor.chat_template)

    @cached_property
    def _turns(self) -> TurnFinder:
        return TurnFinder(self._processor.tokenizer, self._template, [])

    def _make(self, row: Conversation) -> Sample:
        chat = self._template.write(row)
        if chat.form is None:
            raise _Rejected("the model's chat template rejects this conversation with images; mend or remove the row")
        sample = self._processor.sample(chat, row.images)
        if len(sample) > MAX_TOKENS:
            raise _Rejected(f"it takes {len(sample):,} tokens, and the limit is {MAX_TOKENS:,}; scale its images down")
        ids, replies = self._turns.tokenize(row)
        moved = tuple(_moved(replies, ids, sample.ids.tolist()))[::-1]
        if row.is_answered and moved and not sample.in_image[moved[-1].tokens.stop :].any():
            sample = with_ids(sample, sample.ids[: moved[-1].tokens.stop])
        return replace(sample, replies=moved, lacks_reply=not row.is_answered)


def _moved(replies: Sequence[ReplySpan], ids: list[int], expanded: list[int]) -> Iterator[ReplySpan]:
    """From the last to the first: where the replies in `ids` lie once each placeholder has become an image's tokens."""
    end = len(expanded)
    for reply in reversed(replies):
        # An image may come just before the generation prompt, and then fewer of those tokens have stayed the same.
        for before in range(min(_TOKENS_BEFORE_REPLY, reply.tokens.start), -1, -1):
            run = ids[reply.tokens.start - before : reply.tokens.stop]
            starts = (at for at in range(end - len(run), -1, -1) if expanded[at : at + len(run)] == run)
            if (found := next(starts, None)) is not None:
                end, shift = found, found + before - reply.tokens.start
                whole, *parts = (range(span.start + shift, span.stop + shift) for span in (reply.tokens, *reply.parts))
                yield ReplySpan(whole, tuple(parts))
                break
