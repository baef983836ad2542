"""Detokenizes incrementally, into text that can be sent at once: whole characters, and no part of a stop string."""

import re
from collections.abc import Sequence
from typing import Any

from djl_neo.runtimes.requests.job import Job, Score, Token

# What a tokenizer decodes part of a character to.
BROKEN = "\N{REPLACEMENT CHARACTER}"
# Enough tokens to reach back to the start of a character, with special tokens in between.
CONTEXT_TOKENS = 8
# Enough characters for a job's `schema_after` to match in.
RECENT_CHARACTERS = 256


class Transcript:
    """Turns the ids that a runtime chooses for a job into tokens with their text, and says which one is the last."""

    def __init__(self, job: Job, tokenizer: Any, eos_ids: frozenset[int]) -> None:
        self.job, self.eos_ids, self.count = job, eos_ids, 0
        self.detokenizer, self.stops = Detokenizer(tokenizer, job.prompt_ids), StopFilter(job.stops)
        self.recent = ""
        self.is_guided = bool(job.schema) and not job.schema_after  # the next token must follow the job's schema

    def add(self, token: int, score: Score | None, prompt_scores: Sequence[Score] = ()) -> Token:
        self.count += 1
        stopped = token in self.job.stop_ids
        last = stopped or self.count == self.job.max_new_tokens
        text = "" if stopped else self._text_of(token)
        text = self.stops.add(text + self.detokenizer.rest() if last else text)
        if self.stops.matched:
            text += self.stops.matched if self.job.keeps_stop else ""
            return Token(token, text, score, prompt_scores, "stop", self.stops.matched)
        if last:
            cause = token if stopped and token not in self.eos_ids else None
            return Token(token, text + self.stops.held, score, prompt_scores, "stop" if stopped else "length", cause)
        return Token(token, text, score, prompt_scores, None, None)

    def _text_of(self, token: int) -> str:
        job = self.job
        text = self.detokenizer.flush() + job.shown[token] if token in job.shown else self.detokenizer.add(token)
        if job.schema and job.schema_after and not self.is_guided:
            self.recent = self.recent[-RECENT_CHARACTERS:] + text
            self.is_guided = bool(re.search(job.schema_after, self.recent))
        return text


class Detokenizer:
    """Decodes new tokens behind a few earlier ones, since a token's leading space depends on what precedes it.

    `tokenizers`' DecodeStream cannot take its place: it gives no way to the bytes left at a reply's end, and some
    models' tokenizers, such as Mistral's own, are not of that library.
    """

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        tails = (list(prompt_ids[-length:]) for length in range(1, CONTEXT_TOKENS + 1))
        self.context = next((tail for tail in tails if (text := self.decode(tail)) and BROKEN not in text), [])
        self.pending: list[int] = []

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int) -> str:
        """The text that `token` completes, which is empty in the middle of a character."""
        self.pending.append(token)
        text = self.rest()
        if not text or text.endswith(BROKEN):
            return ""
        self.context, self.pending = self.pending, []
        return text

    def flush(self) -> str:
        """Gives out the rest, though it be part of a character."""
        text, self.pending = self.rest(), []
        return text

    def rest(self) -> str:
        """The text that has not been given out."""
        before, text = self.decode(self.context), self.decode(self.context + self.pending)
        # SentencePiece spoils a whole run of byte tokens, the context's too, when one byte of it is invalid.
        return text[len(before) :] if text.startswith(before) else self.decode(self.pending)


class StopFilter:
    """Passes text on up to the first stop sequence, and holds back an ending that may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.matched: str | None = None
        self.following = ""  # the text that came with the match, after it

    def add(self, text: str) -> str:
        text, self.held = self.held + text, ""
        # The sequence that ends first wins, so the result does not depend on where tokens divide the text.
        found = [(start + len(stop), start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]
        if found:
            end, start, self.matched = min(found)
            self.following = text[end:]
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stops):
                self.held = text[start:]
                return text[:start]
        return text
