"""Writes replies as LMI's async handlers do: one JSON object, or a stream of them."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from djl_neo.runtimes.requests.job import Job, Score, Token
from djl_neo.runtimes.requests.schemas import DEFAULT_MODEL, ChatRequest, CompletionRequest, InputsRequest, Request
from djl_neo.runtimes.requests.served import ServedModel

Json = dict[str, Any]

EVENTS = "text/event-stream"
# JSON may hold these unescaped, but many clients split lines at them.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Writer(ABC):
    """One reply, which is given the tokens as they come."""

    def __init__(self, request: Request, job: Job, tokenizer: Any) -> None:
        self.streaming, self.job, self.tokenizer = request.stream, job, tokenizer
        self.as_events = False
        self.tokens: list[Token] = []

    @property
    def content_type(self) -> str:
        return EVENTS if self.as_events else "application/jsonlines" if self.streaming else "application/json"

    def add(self, token: Token) -> list[str]:
        """The lines that can be sent now."""
        self.tokens.append(token)
        objects = self.pieces(token) if self.streaming else [self.whole(self.tokens)] if token.finish_reason else []
        lines = [json.dumps(each, ensure_ascii=False).translate(LINE_BREAKS) for each in objects]
        if not self.as_events:
            return [f"{line}\n" for line in lines]
        return [event(line) for line in lines + ["[DONE]"] * bool(token.finish_reason)]

    @abstractmethod
    def whole(self, tokens: list[Token]) -> Json:
        """The reply in one object."""

    @abstractmethod
    def pieces(self, token: Token) -> Iterator[Json]:
        """What the latest token adds to a stream."""


def writer_for(request: Request, job: Job, tokenizer: Any, wants_events: bool = False) -> Writer:
    """Only OpenAI's schemas are streamed as server-sent events, and only to a client that wants them."""
    if isinstance(request, InputsRequest):
        return InputsWriter(request, job, tokenizer)
    writer: Writer
    if isinstance(request, CompletionRequest):
        writer = CompletionWriter(request, job, tokenizer)
    else:
        writer = ChatWriter(request, job, tokenizer)
    writer.as_events = request.stream and wants_events
    return writer


def event(data: str) -> str:
    return f"data: {data}\n\n"


def model_list(model: ServedModel) -> str:
    names = (DEFAULT_MODEL, *model.adapters)
    cards = [{"id": name, "object": "model", "created": 0, "owned_by": "djl_neo"} for name in names]
    return json.dumps({"object": "list", "data": cards})


def text_of(tokens: Iterable[Token]) -> str:
    return "".join(token.text for token in tokens)


def scores_of(tokens: Iterable[Token]) -> list[Score]:
    return [token.score for token in tokens if token.score]


class InputsWriter(Writer):
    def __init__(self, request: InputsRequest, job: Job, tokenizer: Any) -> None:
        super().__init__(request, job, tokenizer)
        self.parameters = request
        self.echo = request.inputs if request.return_full_text else ""

    def whole(self, tokens: list[Token]) -> Json:
        reply: Json = {"generated_text": self.echo + text_of(tokens)}
        if self.parameters.details:
            listed = {"prefill": self.listed(tokens[0].prompt_scores), "tokens": self.listed(scores_of(tokens))}
            reply["details"] = self.details(tokens) | listed
        return reply

    def pieces(self, token: Token) -> Iterator[Json]:
        piece = {"id": token.id, "text": token.text, "logprob": token.score and token.score.logprob}
        line: Json = {"index": 0, "token": piece, "generated_text": None, "details": None}
        if token.finish_reason:
            line["generated_text"] = self.echo + text_of(self.tokens)
            if self.parameters.details:
                line["details"] = self.details(self.tokens) | {"input_length": len(self.job.prompt_ids)}
        yield line

    def details(self, tokens: list[Token]) -> Json:
        return {
            "finish_reason": tokens[-1].finish_reason,
            "generated_tokens": len(tokens),
            "seed": self.parameters.seed,
        }

    def listed(self, scores: Sequence[Score]) -> list[Json]:
        return [{"id": each.id, "text": self.tokenizer.decode([each.id]), "logprob": each.logprob} for each in scores]


class OpenAIWriter(Writer):
    """The envelope that chat and text completions share."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: ChatRequest | CompletionRequest, job: Job, tokenizer: Any) -> None:
        super().__init__(request, job, tokenizer)
        self.options = request.stream_options
        self.head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}

    @abstractmethod
    def content(self, tokens: list[Token], first: bool, streaming: bool) -> Json:
        """A choice's text and log-probabilities."""

    def whole(self, tokens: list[Token]) -> Json:
        choices = [self.choice(tokens, first=True, streaming=False)]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self.usage(len(tokens))}

    def pieces(self, token: Token) -> Iterator[Json]:
        head, count = self.head | {"object": self.chunk_object}, len(self.tokens)
        chunk = head | {"choices": [self.choice([token], first=count == 1, streaming=True)]}
        if self.options.include_usage and self.options.continuous_usage_stats:
            chunk["usage"] = self.usage(count)
        yield chunk
        if self.options.include_usage and token.finish_reason:
            yield head | {"choices": [], "usage": self.usage(count)}

    def choice(self, tokens: list[Token], first: bool, streaming: bool) -> Json:
        ending = {"finish_reason": tokens[-1].finish_reason, "stop_reason": tokens[-1].stop_reason}
        return {"index": 0} | self.content(tokens, first, streaming) | ending

    def usage(self, generated: int) -> Json:
        prompt = len(self.job.prompt_ids)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


class ChatWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def content(self, tokens: list[Token], first: bool, streaming: bool) -> Json:
        message = ({"role": "assistant"} if first else {}) | {"content": text_of(tokens)}
        scored = [
            self.entry(score) | {"top_logprobs": [self.entry(other) for other in score.alternatives]}
            for score in scores_of(tokens)
        ]
        return {"delta" if streaming else "message": message, "logprobs": {"content": scored} if scored else None}

    def entry(self, score: Score) -> Json:
        text = self.tokenizer.decode([score.id])
        return {"token": text, "logprob": score.logprob, "bytes": list(text.encode())}


class CompletionWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, job: Job, tokenizer: Any) -> None:
        super().__init__(request, job, tokenizer)
        self.echo = ""
        if request.echo:
            self.echo = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(job.prompt_ids)
        self.offset = 0

    def content(self, tokens: list[Token], first: bool, streaming: bool) -> Json:
        text = (self.echo if first else "") + text_of(tokens)
        scores = [*tokens[0].prompt_scores, *scores_of(tokens)]
        if not scores:
            return {"text": text, "logprobs": None}
        unscored = self.job.prompt_ids[:1] if first and self.job.score_prompt else []  # nothing predicts the first
        pieces = [self.tokenizer.decode([token]) for token in unscored + [score.id for score in scores]]
        *offsets, self.offset = accumulate(map(len, pieces), initial=self.offset)
        logprobs = {
            "text_offset": offsets,
            "tokens": pieces,
            "token_logprobs": [None] * len(unscored) + [score.logprob for score in scores],
            "top_logprobs": [None] * len(unscored) + list(map(self.by_text, scores)),
        }
        return {"text": text, "logprobs": logprobs}

    def by_text(self, score: Score) -> dict[str, float]:
        """Parts of characters all decode alike. The likeliest keeps the place, as clients look for the maximum."""
        listed: dict[str, float] = {}
        for each in (*score.alternatives, score):
            listed.setdefault(self.tokenizer.decode([each.id]), each.logprob)
        return listed
