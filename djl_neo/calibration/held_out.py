"""Held-out samples: whole requests, each alone in its sequence and from its first token, and how many to take."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from djl_neo.calibration.messages import Conversation
from djl_neo.calibration.rows import Completion, has_images
from djl_neo.calibration.sampling import Passage
from djl_neo.calibration.tokens import Encoder, Piece
from djl_neo.calibration.turns import TurnFinder
from djl_neo.model.sample import ReplySpan, Sample, text_sample, with_ids

_REQUESTS_PER_SEQUENCE = 8  # so that the default holds out 64, which can tell one changed reply in 8 from one in 20
_USUAL_SIZE = 8
MOST_SEQUENCES = 16  # times `eval_size`: where long requests, or the wish for a tight margin, must stop


@dataclass(frozen=True)
class Request(Sample):
    row: Conversation | Completion | None = None  # None for plain text

    @property
    def history(self) -> Conversation | None:
        """The chat that a client sends to get the last reply."""
        if not isinstance(self.row, Conversation):
            return None
        return replace(self.row, messages=self.row.messages[:-1]) if self.row.is_answered else self.row


@dataclass(frozen=True)
class Reserve:
    """Further samples, in case the held-out ones leave the verdict unclear. They are tokenized as they are read."""

    unseen: Iterable[Request] = ()
    seen: Iterable[Request] = ()  # by calibration
    held_out_too_few: bool = False  # to count replies on, as release 0.1.0 did


@dataclass(frozen=True)
class Amount:
    """How much to hold out, by option.eval_size."""

    sequences: int
    length: int
    context: int  # that is served

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def requests(self) -> int:
        return self.sequences * _REQUESTS_PER_SEQUENCE

    @property
    def most_tokens(self) -> int:
        return self.tokens * MOST_SEQUENCES

    @property
    def may_grow(self) -> bool:
        """Whether more may be scored for a tighter margin. Less than the default asks for a quick check."""
        return self.sequences >= _USUAL_SIZE

    def share_of(self, requests: int) -> int:
        """The most that calibration can spare: a third, or up to half where that is too few to judge replies."""
        return max(requests // 3, min(requests // 2, 3 * self.sequences))

    def take_requests(self, requests: Iterable[Request], tokens: int | None = None) -> list[Request]:
        taken, total = [], 0
        for request in requests if self.sequences else ():
            taken.append(request)
            total += len(request)
            if (len(taken) >= self.requests and total >= (tokens or self.tokens)) or total >= self.most_tokens:
                break
        return taken

    def take_text(self, samples: Iterator[Request]) -> list[Request]:
        taken, room = [], self.tokens
        while room > 0 and (sample := next(samples, None)):
            taken.append(cut(sample, max(room, 2)))
            room -= len(sample)
        return taken


def cut(request: Request, length: int) -> Request:
    """A reply that loses its end still counts for the KL, but no longer as a reply."""
    if len(request) <= length:
        return request
    replies = request.replies and tuple(
        reply if reply.tokens.stop <= length else ReplySpan(range(reply.tokens.start, length), is_whole=False)
        for reply in request.replies
        if reply.tokens.start < length
    )
    return replace(with_ids(request, request.ids[:length]), replies=replies, is_cut=request.replies is not None)


def distinct_requests(passages: Sequence[Passage], keep_prompts: bool = False) -> list[Passage]:
    """A passage for each request. Where some have replies, those without say less, and are left out unless kept.

    That goes for requests with images and for the others apart, so that both kinds are scored.
    """
    found: dict[int | None, Passage] = {}
    answered: dict[int | None, Passage] = {}
    for passage in passages:
        if passage.request is not None and (row := passage.whole):
            found.setdefault(passage.request, passage)
            if isinstance(row, str) or any(message["role"] == "assistant" for message in row.messages[1:]):
                answered.setdefault(passage.request, passage)
    has_replies = {has_images(each.whole) for each in answered.values() if not keep_prompts}
    unanswered = [each for each in found.values() if has_images(each.whole) not in has_replies]
    chosen = {id(each) for each in (*(() if keep_prompts else answered.values()), *unanswered)}
    return [each for each in passages if id(each) in chosen]


class SampleMaker:
    """Tokenizes as the caller advances."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._turns = TurnFinder(encoder.tokenizer, encoder.chats, encoder.start)

    def requests(self, passages: Iterable[Passage]) -> Iterator[Request]:
        for passage in passages:
            row = passage.whole
            if self._encoder.images and has_images(row):
                if sample := self._encoder.images.sample(row):
                    yield Request(**vars(sample), row=row)
                continue
            assert isinstance(row, Conversation | Completion)
            ids, replies = list[int](), tuple[ReplySpan, ...]()
            with self._encoder.skipping_failures():
                ids, replies = self._turns.complete(row) if isinstance(row, Completion) else self._turns.tokenize(row)
            if len(ids) > 1:
                lacks_reply = not (row.reply if isinstance(row, Completion) else row.is_answered)
                yield Request(text_sample(ids).inputs, replies, lacks_reply, row=row)

    def texts(self, pieces: Iterable[Piece], longest: int, seen_rows: Collection[int] = ()) -> Iterator[Request]:
        """A short row that calibration has no part of comes whole. Of any other, each passage comes by itself."""
        whole_rows, texts, begun = set(), set(), set(seen_rows)
        for piece in pieces:
            ids, passage = piece.ids, piece.passage
            if passage.row in whole_rows or piece.text in texts:
                continue
            texts.add(piece.text)
            if isinstance(passage.whole, str) and not passage.last and passage.row not in begun:
                whole_rows.add(passage.row)
                ids = self._encoder.encode_or_skip([passage.whole])[0]
            begun.add(passage.row)
            if len(ids := (self._encoder.start + ids)[:longest]) > 1:
                yield Request(text_sample(ids).inputs)
