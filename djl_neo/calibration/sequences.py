"""Splits the data into equal sequences to calibrate on, and whole requests or passages to score the result on."""

import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch

from djl_neo.calibration.decoding import Warn
from djl_neo.calibration.held_out import MOST_SEQUENCES, Amount, Request, Reserve, SampleMaker, cut, distinct_requests
from djl_neo.calibration.image_samples import ImageEncoder
from djl_neo.calibration.rows import Completion, has_images
from djl_neo.calibration.sampling import Passage, request_of, sample_passages
from djl_neo.calibration.source import DataSource, builtin_data
from djl_neo.calibration.tokens import Encoder, Piece, count_tokens, take
from djl_neo.model.processor import Processor
from djl_neo.model.sample import Sample, text_sample

logger = logging.getLogger(__name__)

_HELD_OUT_ONE_IN = 8  # of plain text that falls short
_SHORTEST_SEQUENCE = 16  # that is worth making in order to hold one out
_REPEAT_TOKENS = 24  # a run this long does not recur by chance
_SLOW_BYTES = 500_000_000


@dataclass(frozen=True)
class HeldOut:
    source: str = ""  # as a report names it
    samples: list[Request] = field(default_factory=list)
    reserve: Reserve = field(default_factory=Reserve)


@dataclass(frozen=True)
class Sequences:
    calibration: torch.Tensor  # [n, L] int64
    held_out: HeldOut
    report: dict[str, Any]
    warnings: list[str]
    with_images: list[Sample] = field(default_factory=list)  # whole requests, to calibrate on as well

    @property
    def samples(self) -> list[Sample]:
        """All to calibrate on, in an order in which any run of them is a fair sample."""
        samples = [*map(text_sample, self.calibration), *self.with_images]
        return random.Random(0).sample(samples, len(samples)) if self.with_images else samples


def make_sequences(
    data: DataSource,
    tokenizer: Any,
    size: int,
    length: int,
    seed: int,
    eval_size: int,
    eval_data: DataSource | None = None,
    context: int | None = None,
    held_first: int | None = None,
    by_request: bool = True,
    processor: Callable[[], Processor] | None = None,
) -> Sequences:
    """`size` sequences of `length` tokens: fewer, and then shorter ones, if the text falls short.

    For weights that exist, `held_first` is the `eval_size` that they were calibrated under, and `by_request` is false
    if requests were then held out as plain text is. That gives the calibration text that those weights saw.

    `processor` loads the model's, for data that reads images. A request with images stays whole, and takes the place of
    one sequence, or of as many as it is long.
    """
    warnings: list[str] = []
    if eval_data is not None and (not eval_size or eval_data.key() == data.key()):
        eval_data = None
    amount = Amount(eval_size, length, context or 1 << 62)
    to_hold = (0 if eval_data else eval_size) if held_first is None else held_first
    text = _Text(data, tokenizer, size + to_hold + MOST_SEQUENCES * eval_size, length, seed, processor)

    if len(distinct_requests(text.passages)) < 2 and (to_hold or not eval_data):
        text.as_plain()  # one long conversation can still spare some passages
    requests = distinct_requests(text.passages) if by_request else []
    first = replace(amount, sequences=to_hold)
    reserved = first.take_requests(text.maker.requests(requests[: first.share_of(len(requests))]))
    last = next((n for n, each in enumerate(requests, 1) if reserved and each.whole is reserved[-1].row), 0)
    held_requests = {each.request for each in requests[:last]}
    if requests and all(passage.request is not None for passage in text.passages):
        to_hold = 0

    others = text.encoder.pieces(passage for passage in text.passages if passage.request not in held_requests)
    pieces = take(others, (size + to_hold) * text.body)
    if count_tokens(pieces) < 2:
        raise data.error("the model's tokenizer makes no tokens of it; add text, or check the tokenizer files")
    text.warn_of_losses(warnings.append)
    pictured = take((piece for piece in pieces if piece.sample), size * text.body)
    with_images, pieces = [each.sample for each in pictured if each.sample], [p for p in pieces if not p.sample]
    of_text = max(size - math.ceil(count_tokens(pictured) / text.body), 0)  # the sequences that the images leave
    body, to_hold = _fit(count_tokens(pieces), max(of_text, 1), to_hold, text.body)
    held_pieces, pieces = _hold_out(pieces, to_hold, body, requests_too=not requests)
    calibration, rows = text.pack(pieces, max(of_text, 1), body)
    pieces, rows, tokens = pieces + pictured, rows + len(pictured), calibration.numel() + sum(map(len, with_images))
    images = sum(each.images.count for each in with_images if each.images)

    held_out = HeldOut()
    if eval_size and not eval_data:
        held_out = text.unseen(amount, pieces, held_pieces)
        held_out = replace(held_out, source="held out from the calibration data")
        text.warn_of_long_requests(amount, warnings.append)
        if not held_out.samples:
            eval_data = builtin_data()
            warnings.append(
                f"{data.label} has too little distinct text to hold any out; the built-in text scores quality"
            )
    if eval_data:
        held_out = evaluation_samples(eval_data, tokenizer, amount, seed, warnings.append, pieces, processor=processor)

    if with_images and calibration.numel() < of_text * length:
        warnings.append(
            f"Too little calibration data: {data.label} fills {size - of_text + len(calibration):,} of the {size:,} "
            "sequences asked for (calib_size); none is repeated, so add requests for the best quality"
        )
    elif calibration.numel() < of_text * length and data.kind != "builtin":
        warnings.append(
            f"Too little calibration text: {data.label} gives {calibration.numel():,} of the {size * length:,} tokens "
            "asked for (calib_size x calib_max_seq_length); none is repeated, so add text for the best quality"
        )
    if (share := _repeated_share(calibration)) > 0.5:
        warnings.append(
            f"{share:.0%} of the calibration tokens repeat earlier ones, as when one system prompt makes up most of "
            "each row; add rows with longer questions and answers, or keep the system prompt in only some"
        )
    if not eval_data or eval_data.kind == "builtin":
        used = {piece.passage.request for piece in pieces}
        seen = text.requests((each for each in distinct_requests(text.passages) if each.request in used), amount)
        seen = _up_to(amount.most_tokens * amount.may_grow, islice(seen, 2 * amount.requests))
        held_out = replace(held_out, reserve=replace(held_out.reserve, seen=seen, held_out_too_few=not by_request))
    report = {"source": data.label, "sha256": data.digest(), "rows": rows, "tokens": tokens}
    report |= {"images": images} if processor else {}
    shapes = [f"{len(calibration)} x {calibration.shape[1]}"] * bool(len(calibration))
    shapes += [f"{images:,} images"] * bool(images)
    logger.info(
        f"Calibration data: {data.label} (sha256 {data.digest()}), {rows:,} of {text.rows:,} rows, "
        f"{tokens:,} tokens ({' and '.join(shapes)}); "
        f"{sum(map(len, held_out.samples)):,} tokens held out from {(eval_data or data).label}"
    )
    warnings = list(dict.fromkeys(warnings))
    for warning in warnings:
        logger.warning(warning)
    return Sequences(calibration, held_out, report, warnings, with_images)


def evaluation_samples(
    data: DataSource,
    tokenizer: Any,
    amount: Amount,
    seed: int,
    warn: Warn,
    seen: Iterable[Piece] = (),
    keep_prompts: bool = False,
    processor: Callable[[], Processor] | None = None,
) -> HeldOut:
    """From data that is only for scoring, less whatever calibration has `seen`."""
    seen = list(seen)
    sequences = MOST_SEQUENCES * amount.sequences + count_tokens(seen) // amount.length
    text = _Text(data, tokenizer, sequences, amount.length, seed, processor)
    held_out = text.unseen(amount, seen, keep_prompts=keep_prompts, is_apart=True)
    text.warn_of_losses(warn)
    text.warn_of_long_requests(amount, warn)
    if not held_out.samples:
        raise data.error("it has no text that the calibration data lacks; name other text, or set eval_size=0")
    if (tokens := sum(map(len, held_out.samples))) < amount.tokens and len(held_out.samples) < amount.requests / 2:
        warn(f"{data.option}: {data.label} gives only {tokens:,} tokens, so the quality figures are rough")
    return held_out


class _Text:
    """A random sample of one source's passages, enough for so many sequences."""

    def __init__(
        self,
        data: DataSource,
        tokenizer: Any,
        sequences: int,
        length: int,
        seed: int,
        processor: Callable[[], Processor] | None,
    ) -> None:
        self._data, self._seed, self._warnings = data, seed, list[str]()
        self.encoder = Encoder(tokenizer)
        self.maker = SampleMaker(self.encoder)
        self.body = max(length - len(self.encoder.start), 1)  # the tokens of a sequence that come from the text
        self.encoder.images = ImageEncoder(processor, data.error, self.body) if processor else None
        self._beyond_context = 0  # requests whose images end there
        if (size := sum(file.stat().st_size for file in data.files)) > _SLOW_BYTES:
            logger.info(f"Sampling {data.label}: all {size / 1e9:.1f} GB are read once, so a smaller file is quicker")
        rows = data.rows(self._warnings.append)
        self.passages, self.rows = sample_passages(rows, sequences, self.body, seed, self.encoder.chats.write)
        if data.kind == "builtin":  # its replies say nothing of the user's
            self.as_plain()

    def as_plain(self) -> None:
        self.passages = [
            each._replace(whole=None, request=None) if each.request and not has_images(each.whole) else each
            for each in self.passages
        ]

    def pack(self, pieces: list[Piece], most: int, body: int) -> tuple[torch.Tensor, int]:
        """Up to `most` sequences without padding, and the number of rows in them."""
        count = min(most, count_tokens(pieces) // body)
        stream, rows = self.encoder.join(take(pieces, count * body), count * body)
        sequences = [self.encoder.start + stream[start : start + body] for start in range(0, len(stream), body)]
        random.Random(self._seed).shuffle(sequences)  # so that any batch is a fair sample
        return torch.tensor(sequences, dtype=torch.int64).reshape(count, len(self.encoder.start) + body), rows

    def requests(self, passages: Iterable[Passage], amount: Amount) -> Iterator[Request]:
        for request in self.maker.requests(passages):
            is_too_long = bool(request.images and request.in_image[amount.context - 1 :].any())
            self._beyond_context += is_too_long
            yield request if is_too_long else cut(request, amount.context)  # an image cannot be cut

    def unseen(
        self,
        amount: Amount,
        seen: list[Piece],
        held: Iterable[Piece] = (),
        keep_prompts: bool = False,
        is_apart: bool = False,
    ) -> HeldOut:
        """`held` was set aside from the `seen` pieces, which are of other data if this `is_apart`."""
        seen_requests, seen_texts = {piece.passage.request for piece in seen}, {piece.text for piece in seen}
        seen_rows = set() if is_apart else {piece.passage.row for piece in seen}
        if keep_prompts:  # bare ones are otherwise plain text
            rows = {each.row: request_of(each.whole) for each in self.passages if isinstance(each.whole, Completion)}
            self.passages = [each._replace(request=rows.get(each.row, each.request)) for each in self.passages]
        distinct = distinct_requests(self.passages, keep_prompts)
        requests = self.requests((each for each in distinct if each.request not in seen_requests), amount)
        plain = self.encoder.pieces(passage for passage in self.passages if passage.request is None)
        pieces = chain(
            (piece for piece in held if piece.passage.request is None),
            (piece for piece in plain if piece.text not in seen_texts),
        )
        texts = self.maker.texts(pieces, max(amount.context, amount.length), seen_rows)
        # A small file of requests that is meant for scoring is scored whole.
        taken = amount.take_requests(requests, 4 * amount.tokens if is_apart and amount.may_grow else None)
        samples = taken + amount.take_text(texts)
        room = (amount.most_tokens - sum(map(len, samples))) * amount.may_grow
        return HeldOut(self._data.label, samples, Reserve(_up_to(room, requests if taken else texts)))

    def warn_of_long_requests(self, amount: Amount, warn: Warn) -> None:
        if self._beyond_context:
            warn(
                f"{self._data.option}: {self._data.label}: the images of {self._beyond_context:,} scored requests "
                f"pass the served context of {amount.context:,} tokens, so they would be refused; "
                "raise option.max_seq_len"
            )

    def warn_of_losses(self, warn: Warn) -> None:
        data, chats = self._data, self.encoder.chats
        for warning in self._warnings:
            warn(warning)
        if rejected := self.encoder.rejected:
            warn(f"{data.option}: {data.label}: skipped {rejected:,} passages on which the tokenizer fails")
        if skipped := self.encoder.images and self.encoder.images.skipped:
            warn(f"{data.option}: {data.label}: skipped {skipped:,} captured requests whose images cannot be used")
        if chats.written_plainly and data.kind != "builtin":
            reason = (
                "the model's chat template rejects them" if chats.has_template else "the model has no chat template"
            )
            warn(
                f"{data.option}: {chats.written_plainly:,} sampled conversations of {data.label} were written as "
                f'"User: ... Assistant: ...", since {reason}; for another form, give them as text rows'
            )
        if chats.left_out and data.kind != "builtin":
            listed = ", ".join(f"{what} in {count:,}" for what, count in chats.left_out.most_common())
            warn(
                f"{data.option}: of the conversations sampled from {data.label}, the model's chat template leaves "
                f"out, as it will in service: {listed}"
            )


def _up_to(tokens: int, samples: Iterator[Request]) -> Iterator[Request]:
    while tokens > 0 and (sample := next(samples, None)):
        tokens -= len(sample)
        yield sample


def _fit(tokens: int, size: int, to_hold: int, body: int) -> tuple[int, int]:
    """The tokens per sequence, and the number of sequences to hold out, that `tokens` allow."""
    if tokens >= (size + to_hold) * body or not tokens:
        return body, to_hold
    if tokens // body < min(_HELD_OUT_ONE_IN, size + 1):
        # So few sequences would waste much of the text in the remainder, and leave none to hold out.
        count = -(-tokens // body)
        if to_hold and tokens >= _HELD_OUT_ONE_IN * min(_SHORTEST_SEQUENCE, body):
            count = max(count, min(_HELD_OUT_ONE_IN, size + 1))
        body = tokens // count
    count = tokens // body
    return body, min(to_hold, max(count // _HELD_OUT_ONE_IN, count - size))


def _hold_out(pieces: list[Piece], sequences: int, body: int, requests_too: bool) -> tuple[list[Piece], list[Piece]]:
    """Pieces for up to so many sequences, and the others. Text that occurs twice would be on both sides."""
    copies = Counter(piece.text for piece in pieces)

    def is_eligible(piece: Piece) -> bool:
        return copies[piece.text] == 1 and (requests_too or piece.passage.request is None)

    wanted = min(sequences, count_tokens(filter(is_eligible, pieces)) // body) * body
    held, others = [], []
    for piece in pieces:
        share = min(wanted, len(piece.ids)) if is_eligible(piece) else 0
        wanted -= share
        if share:
            held.append(piece._replace(ids=piece.ids[:share], last=piece.last and share == len(piece.ids)))
        if share < len(piece.ids):
            others.append(piece._replace(ids=piece.ids[share:]))
    return held, others


def _repeated_share(sequences: torch.Tensor) -> float:
    """The share of tokens inside a long run that has occurred before."""
    seen: set[int] = set()
    repeated = 0
    for sequence in sequences.tolist():
        covered = 0
        runs = zip(*(sequence[offset:] for offset in range(_REPEAT_TOKENS)), strict=False)
        for end, run in enumerate(map(hash, runs), _REPEAT_TOKENS):
            if run in seen:
                repeated += min(end - covered, _REPEAT_TOKENS)
                covered = end
            seen.add(run)
    return repeated / max(sequences.numel(), 1)
