"""Tokenizes passages, and joins them into a stream in which EOS ends each row."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

from djl_neo.calibration.chat import Chat, ChatTemplate
from djl_neo.calibration.image_samples import ImageEncoder
from djl_neo.calibration.rows import has_images
from djl_neo.calibration.sampling import Passage
from djl_neo.model.sample import Sample

_BATCH_CHARACTERS = 8192  # small, because whatever is tokenized beyond the need is wasted


class Piece(NamedTuple):
    """A tokenized passage."""

    passage: Passage
    ids: list[int]
    text: str
    last: bool  # whether it ends its row, and so ends with EOS
    sample: Sample | None = None  # of a request with images, in place of `ids`
    counted_as: int = 0  # its tokens, or a whole sequence's if that is more

    @property
    def size(self) -> int:
        return self.counted_as or len(self.ids)


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.images: ImageEncoder | None = None  # needed if the rows have any
        self.chats = ChatTemplate(tokenizer)
        self.rejected = 0  # passages on which the tokenizer failed
        # Having a BOS token is not using one: SmolLM2 names one and never adds it.
        bos = tokenizer.bos_token_id
        self.start: list[int] = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        eos = tokenizer.eos_token_id
        self.end: list[int] = self.encode(["\n\n"])[0] if eos is None else [eos]

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Without BOS, even where a template or a logged prompt spells it out: only a sequence starts with it."""
        # JSON can hold half of a surrogate pair, which tokenizers refuse.
        whole = [text.encode(errors="replace").decode() for text in texts]
        encoded = self.tokenizer(whole, add_special_tokens=False, return_attention_mask=False, verbose=False)
        rows = (
            text.ids if isinstance(text, Chat) and text.ids is not None else ids
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        )
        unwanted = set(self.start) - {self.tokenizer.eos_token_id}
        return [[token for token in ids if token not in unwanted] for ids in rows]

    def pieces(self, passages: Iterable[Passage]) -> Iterator[Piece]:
        """Tokenizes as the caller advances."""
        for are_pictured, run in groupby(passages, lambda passage: has_images(passage.content)):
            yield from (self._image_pieces if are_pictured else self._text_pieces)(run)

    def _image_pieces(self, passages: Iterable[Passage]) -> Iterator[Piece]:
        for passage in passages:
            assert self.images and has_images(passage.content)
            if sample := self.images.sample(passage.content):
                yield Piece(passage, [], "", True, sample, max(len(sample), self.images.least))

    def _text_pieces(self, passages: Iterable[Passage]) -> Iterator[Piece]:
        for batch in self._batches(passages):
            for (passage, text), ids in zip(batch, self.encode_or_skip([text for _, text in batch]), strict=True):
                if ids and passage.last and self.end[-1] not in ids[-2:]:  # templates put a line break after their EOS
                    ids += self.end
                if ids:
                    yield Piece(passage, ids, text, passage.last)

    def encode_or_skip(self, texts: list[str]) -> list[list[int]]:
        with self.skipping_failures(count=len(texts) == 1):
            return self.encode(texts)
        return [self.encode_or_skip([text])[0] for text in texts] if len(texts) > 1 else [[]]

    @contextmanager
    def skipping_failures(self, count: bool = True) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Its message may quote the text. A panic in Rust is no Exception.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            self.rejected += count

    def _batches(self, passages: Iterable[Passage]) -> Iterator[list[tuple[Passage, str]]]:
        batch, characters = [], 0
        for passage in passages:
            text = passage.content if isinstance(passage.content, str) else self.chats.write(passage.content)
            batch.append((passage, text))
            characters += len(text)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch

    def join(self, pieces: Iterable[Piece], limit: int) -> tuple[list[int], int]:
        """Up to `limit` tokens in the data's order, so that neighbours rejoin, and the number of their rows."""
        stream: list[int] = []
        rows: set[int] = set()
        previous = None
        for piece in sorted(pieces, key=lambda piece: piece.passage[:2]):
            if (
                previous
                and not previous.last
                and piece.passage[:2] != (previous.passage.row, previous.passage.part + 1)
            ):
                stream += self.end
            if len(stream) >= limit:
                break
            stream += piece.ids
            rows.add(piece.passage.row)
            previous = piece
        return stream[:limit], len(rows)


def take(pieces: Iterable[Piece], tokens: int) -> list[Piece]:
    """The first pieces that reach `tokens`, or all."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        tokens -= piece.size
        if tokens <= 0:
            break
    return taken


def count_tokens(pieces: Iterable[Piece]) -> int:
    return sum(piece.size for piece in pieces)
