"""Equal windows of tokens without padding: some to calibrate on, others to score the result on."""

import logging
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from djl_neo.calibration.decoding import Warn
from djl_neo.calibration.sampling import sample_passages
from djl_neo.calibration.source import DataSource, builtin_data
from djl_neo.calibration.tokens import Answer, Encoder, Piece, count_tokens, take

logger = logging.getLogger(__name__)

_HELD_OUT_ONE_IN = 8  # of text that falls short
_SHORTEST_WINDOW = 16  # that is worth making in order to hold one out
_REPEAT_TOKENS = 24  # a run this long does not recur by chance
_SLOW_BYTES = 500_000_000


@dataclass(frozen=True)
class Sequences:
    calibration: torch.Tensor  # [n, L] int64
    held_out: torch.Tensor  # [m, L] int64; m may be 0, and L may differ when the text is from other data
    answers: torch.Tensor  # [m, L] bool: the held-out tokens that an assistant spoke
    report: dict[str, Any]
    warnings: list[str] = field(default_factory=list)  # already logged


def make_sequences(
    data: DataSource,
    tokenizer: Any,
    size: int,
    length: int,
    seed: int,
    eval_size: int,
    eval_data: DataSource | None = None,
    held_first: int | None = None,
) -> Sequences:
    """`size` and `eval_size` windows of `length` tokens; fewer, and then shorter ones, if the text falls short.

    With `held_first`, calibration has the windows that it had when so many were to be held out of `data`, and those to
    score on are text that it did not see.
    """
    warnings: list[str] = []
    cutter = _Cutter(tokenizer, seed, warnings.append)
    if eval_data is not None and (not eval_size or eval_data.key() == data.key()):
        eval_data = None
    usual = 0 if eval_data else eval_size
    to_hold = usual if held_first is None else held_first
    reshaped, sampled = to_hold != usual, size + to_hold
    full_body = max(length - len(cutter.encoder.start), 1)  # the tokens of a window that come from the text

    pieces, total_rows = cutter.sample(data, size + to_hold, full_body)
    body, to_hold = _fit(count_tokens(pieces), size, to_hold, full_body)
    if count_tokens(pieces) < 2:
        raise data.error("the model's tokenizer makes no tokens of it; add text, or check the tokenizer files")
    held_pieces, pieces = _hold_out(pieces, to_hold, body)
    calibration, _, rows = cutter.cut(pieces, size, body)
    seen = {piece.text for piece in pieces}
    if reshaped:
        further = (
            cutter.sample(data, usual, body, seen | {piece.text for piece in held_pieces}, sampled)[0] if usual else []
        )
        held_pieces, to_hold = held_pieces + further, usual
    held_out, answers, _ = cutter.cut(held_pieces, to_hold, body)

    if eval_size and not eval_data and not len(held_out):
        eval_data = builtin_data()
        warnings.append(f"{data.label} has too little distinct text to hold any out; the built-in text scores quality")
    if eval_data:
        held_out, answers = cutter.cut_unseen(eval_data, eval_size, full_body, seen)
    if calibration.numel() < size * length and data.kind == "builtin":
        logger.info(f"The built-in text is shorter than the {size * length:,} tokens asked for; none is repeated")
    elif calibration.numel() < size * length:
        warnings.append(
            f"Too little calibration text: {data.label} gives {calibration.numel():,} of the {size * length:,} tokens "
            "asked for (calib_size x calib_max_seq_length); none is repeated, so add text for the best quality"
        )
    if (share := _repeated_share(calibration)) > 0.5:
        warnings.append(
            f"{share:.0%} of the calibration tokens repeat earlier ones, as when one system prompt makes up most of "
            "each row; add rows with longer questions and answers, or keep the system prompt in only some"
        )

    report = {"source": data.label, "sha256": data.digest(), "rows": rows, "tokens": calibration.numel()}
    logger.info(
        f"Calibration data: {data.label} (sha256 {data.digest()}), {rows:,} of {total_rows:,} rows, "
        f"{calibration.numel():,} tokens ({len(calibration)} x {calibration.shape[1]}); "
        f"{held_out.numel():,} tokens held out from {(eval_data or data).label}"
    )
    warnings = list(dict.fromkeys(warnings))
    for warning in warnings:
        logger.warning(warning)
    return Sequences(calibration, held_out, answers, report, warnings)


class _Cutter:
    def __init__(self, tokenizer: Any, seed: int, warn: Warn) -> None:
        self.encoder = Encoder(tokenizer)
        self._seed = seed
        self._warn = warn

    def sample(
        self, data: DataSource, sequences: int, body: int, seen: set[str] | None = None, passed: int = 0
    ) -> tuple[list[Piece], int]:
        """Enough pieces for the windows, in random order, and the number of rows in the data.

        `seen` is left out, and may fill as many windows as `passed` says.
        """
        if (size := sum(file.stat().st_size for file in data.files)) > _SLOW_BYTES:
            logger.info(f"Sampling {data.label}: all {size / 1e9:.1f} GB are read once, so a smaller file is quicker")
        chats = self.encoder.chats
        chats.written_plainly, chats.left_out, self.encoder.rejected = 0, Counter(), 0
        passages, rows = sample_passages(data.rows(self._warn), passed + sequences, body, self._seed, chats.write)
        unseen = (piece for piece in self.encoder.pieces(passages) if not seen or piece.text not in seen)
        pieces = take(unseen, sequences * body)
        if rejected := self.encoder.rejected:
            self._warn(f"{data.option}: {data.label}: skipped {rejected:,} passages on which the tokenizer fails")
        if chats.written_plainly and data.kind != "builtin":
            reason = (
                "the model's chat template rejects them" if chats.has_template else "the model has no chat template"
            )
            self._warn(
                f"{data.option}: {chats.written_plainly:,} sampled conversations of {data.label} were written as "
                f'"User: ... Assistant: ...", since {reason}; for another form, give them as text rows'
            )
        if chats.left_out and data.kind != "builtin":
            listed = ", ".join(f"{what} in {count:,}" for what, count in chats.left_out.most_common())
            self._warn(
                f"{data.option}: of the conversations sampled from {data.label}, the model's chat template leaves "
                f"out, as it will in service: {listed}"
            )
        return pieces, rows

    def cut(self, pieces: list[Piece], most: int, body: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Up to `most` windows, which of their tokens an assistant spoke, and the number of rows in them."""
        count = min(most, count_tokens(pieces) // body)
        stream, rows = self.encoder.join(take(pieces, count * body), count * body)
        sequences = [self.encoder.start + stream[start : start + body] for start in range(0, len(stream), body)]
        random.Random(self._seed).shuffle(sequences)  # so that any batch is a fair sample
        shape = count, len(self.encoder.start) + body
        answers = torch.tensor(
            [[isinstance(token, Answer) for token in sequence] for sequence in sequences], dtype=torch.bool
        )
        return torch.tensor(sequences, dtype=torch.int64).reshape(shape), answers.reshape(shape), rows

    def cut_unseen(self, data: DataSource, most: int, body: int, seen: set[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Windows of evaluation data, less any passage that calibration uses."""
        pieces, _ = self.sample(data, most, body, seen)
        if (tokens := count_tokens(pieces)) < 2:
            raise data.error("it has no text that the calibration data lacks; name other text, or set eval_size=0")
        if tokens < most * body:
            self._warn(f"{data.option}: {data.label} gives only {tokens:,} tokens, so the quality figures are rough")
        return self.cut(pieces, most, min(body, tokens))[:2]


def _fit(tokens: int, size: int, to_hold: int, body: int) -> tuple[int, int]:
    """The tokens per window, and the number of windows to hold out, that `tokens` allow."""
    if tokens >= (size + to_hold) * body or not tokens:
        return body, to_hold
    if tokens // body < min(_HELD_OUT_ONE_IN, size + 1):
        # So few windows would waste much of the text in the remainder, and leave none to hold out.
        count = -(-tokens // body)
        if to_hold and tokens >= _HELD_OUT_ONE_IN * min(_SHORTEST_WINDOW, body):
            count = max(count, min(_HELD_OUT_ONE_IN, size + 1))
        body = tokens // count
    count = tokens // body
    return body, min(to_hold, max(count // _HELD_OUT_ONE_IN, count - size))


def _hold_out(pieces: list[Piece], sequences: int, body: int) -> tuple[list[Piece], list[Piece]]:
    """Pieces for up to `windows` windows, and the others. Text that occurs twice would be on both sides."""
    copies = Counter(piece.text for piece in pieces)
    wanted = min(sequences, count_tokens(piece for piece in pieces if copies[piece.text] == 1) // body) * body
    held, others = [], []
    for piece in pieces:
        share = min(wanted, len(piece.ids)) if copies[piece.text] == 1 else 0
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
    return repeated / sequences.numel()
