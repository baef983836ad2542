"""Writes replies as LMI's async handlers do: one JSON object, or a stream of them."""

import json
import random
import string
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from djl_neo.model.mistral_chat import formats_chats_itself
from djl_neo.runtimes.requests.chat_options import TOOL_PARSERS
from djl_neo.runtimes.requests.formatters import Formatters
from djl_neo.runtimes.requests.job import Job, Score, Token
from djl_neo.runtimes.requests.layouts import reply_layout
from djl_neo.runtimes.requests.parsers import Call, Parser
from djl_neo.runtimes.requests.schemas import (
    DEFAULT_MODEL,
    ChatRequest,
    CompletionRequest,
    InputsRequest,
    Request,
    StreamOptions,
)
from djl_neo.runtimes.requests.served import ServedModel

Json = dict[str, Any]

EVENTS = "text/event-stream"
# JSON may hold these unescaped, but many clients split lines at them.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Writer(ABC):
    """One reply, which is given the tokens as they come."""

    def __init__(self, request: Request, job: Job, tokenizer: Any) -> None:
        self.streaming, self.job, self.tokenizer = request.stream, job, tokenizer
        self.as_events, self.formatters = False, Formatters()
        self.tokens: list[Token] = []

    @property
    def content_type(self) -> str:
        as_events = self.as_events and not self.formatters.output
        return EVENTS if as_events else "application/jsonlines" if self.streaming else "application/json"

    def add(self, token: Token) -> list[str]:
        """The lines that can be sent now."""
        self.tokens.append(token)
        objects = self.pieces(token) if self.streaming else [self.whole(self.tokens)] if token.finish_reason else []
        if self.formatters.output and not self.streaming:
            return list(map(self.formatters.line, objects))
        lines = [json.dumps(each, ensure_ascii=False).translate(LINE_BREAKS) for each in objects]
        if not self.as_events:
            return [f"{line}\n" for line in lines]
        events = [event(line) for line in lines + ["[DONE]"] * bool(token.finish_reason)]
        return list(map(self.formatters.line, events)) if self.formatters.output else events

    @abstractmethod
    def whole(self, tokens: list[Token]) -> Json:
        """The reply in one object."""

    @abstractmethod
    def pieces(self, token: Token) -> Iterator[Json]:
        """What the latest token adds to a stream."""


def writer_for(request: Request, job: Job, model: ServedModel, wants_events: bool = False) -> Writer:
    """Only OpenAI's schemas are streamed as server-sent events, and only to a client or a formatter that wants them."""
    is_formatted = bool(model.formatters.output)
    if isinstance(request, InputsRequest):
        if not is_formatted:
            return InputsWriter(request, job, model.tokenizer)
        request = as_completion(request)
    writer: Writer
    if isinstance(request, CompletionRequest):
        writer = CompletionWriter(request, job, model.tokenizer)
    else:
        writer = ChatWriter(request, job, model)
    writer.as_events, writer.formatters = request.stream and (wants_events or is_formatted), model.formatters
    return writer


def as_completion(request: InputsRequest) -> CompletionRequest:
    """LMI has vLLM answer `inputs` as a text completion, and an output formatter gets that completion."""
    usage = StreamOptions(include_usage=True, continuous_usage_stats=True)
    echo = request.return_full_text and not request.stream
    return CompletionRequest.model_construct(
        prompt=request.inputs, model=request.model, stream=request.stream, stream_options=usage, echo=echo
    )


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
        return {"index": 0} | self.content(tokens, first, streaming) | self.ending(tokens[-1])

    def ending(self, token: Token) -> Json:
        return {"finish_reason": token.finish_reason, "stop_reason": token.stop_reason}

    def usage(self, generated: int) -> Json:
        prompt = len(self.job.prompt_ids)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


class ChatWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, job: Job, model: ServedModel) -> None:
        super().__init__(request, job, model.tokenizer)
        self.request, self.calls_sent = request, 0
        self.parser = Parser(reply_layout(request, model, job.prompt_ids).read)
        self.is_mistrals = model.chat.tools is TOOL_PARSERS["mistral"] or formats_chats_itself(model.tokenizer)

    def content(self, tokens: list[Token], first: bool, streaming: bool) -> Json:
        request, parts = self.request, self.parser.add(text_of(tokens), last=bool(tokens[-1].finish_reason))
        calls = parts.calls if request.parallel_tool_calls else parts.calls[: 1 - self.calls_sent]
        further = {
            "tool_calls": [self.tool_call(call, streaming) for call in calls],
            "reasoning": parts.reasoning or None if request.include_reasoning else None,
        }
        message: Json = ({"role": "assistant"} if first else {}) | {"content": parts.content}
        if streaming:
            message |= {name: value for name, value in further.items() if value}
        else:
            message |= further
            if not parts.content and (calls or parts.reasoning) and not request.forces_call:  # as vLLM has it
                message["content"] = None
        scored = [
            self.entry(score) | {"top_logprobs": [self.entry(other) for other in score.alternatives]}
            for score in scores_of(tokens)
        ]
        return {"delta" if streaming else "message": message, "logprobs": {"content": scored} if scored else None}

    def tool_call(self, call: Call, streaming: bool) -> Json:
        # Mistral's templates refuse a later request in which a call's id is not nine letters or digits.
        short = "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))
        fields = {
            "id": short if self.is_mistrals else f"chatcmpl-tool-{uuid.uuid4().hex[:16]}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        self.calls_sent += 1
        return fields | {"index": self.calls_sent - 1} if streaming else fields

    def ending(self, token: Token) -> Json:
        """As with OpenAI, a call of the tool that the request named ends in "stop"."""
        chose_calls = self.calls_sent and token.finish_reason == "stop" and not self.request.named_tool
        return super().ending(token) | ({"finish_reason": "tool_calls"} if chose_calls else {})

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
        self.offset, self.only_echoes = 0, request.max_tokens == 0

    def add(self, token: Token) -> list[str]:
        if self.only_echoes:  # a job scores its prompt along with its first token
            token = replace(token, text="", score=None, finish_reason="length", stop_reason=None)
        return super().add(token)

    def content(self, tokens: list[Token], first: bool, streaming: bool) -> Json:
        text = (self.echo if first else "") + text_of(tokens)
        scores = [*tokens[0].prompt_scores, *scores_of(tokens)]
        if self.job.alternatives is None or not (scores or self.only_echoes):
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
