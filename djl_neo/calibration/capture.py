"""Reads SageMaker Data Capture: each captured request, with its replies, becomes ordinary records."""

import base64
import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from djl_neo.calibration.coverage import note_unread
from djl_neo.calibration.input_limits import (
    MAX_ROW_CHARACTERS,
    ROW_TOO_DEEP,
    ROW_TOO_LONG,
    DataError,
    is_too_deep,
)
from djl_neo.calibration.messages import read_replies
from djl_neo.calibration.omissions import omit

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


def read_capture(captured: dict[str, Any]) -> list[Any]:
    """A record for each reply, so that several replies to one request stay apart."""
    body = _body(captured.get("endpointInput"))
    requests, replies = _values(body), _values(_body(captured.get("endpointOutput")))
    if not requests and (not body or body.lstrip().startswith(("{", "[{", '["'))):
        omit("requests that are not whole text")  # absent, binary, or cut at the limit of a capture's size
        return []
    if not requests or not body.lstrip().startswith(("{", "[", '"')):
        requests = [body]
    texts, turns = _generated(replies), _turns(replies)
    if captured.get("endpointOutput") and not (texts or turns):
        omit("replies without generated text")
    match requests:
        case [{"messages": list(messages)} as request] if turns:
            return [request | {"messages": messages + reply} for reply in turns]
        case [dict(request)] if turns and not isinstance(request.get("inputs", request.get("prompt")), str):
            return [request | {"response": reply} for reply in turns]
        case [{"inputs": prompts} | {"prompt": prompts} | (str() as prompts)] if texts:
            prompts = prompts if isinstance(prompts, list) else [prompts]
            if prompts and all(isinstance(each, str) for each in prompts) and len(texts) % len(prompts) == 0:
                if len(texts) * max(map(len, prompts)) > MAX_ROW_CHARACTERS:
                    raise DataError(ROW_TOO_LONG)
                each = len(texts) // len(prompts)  # with `n`, the replies to one prompt are neighbours
                if isinstance(requests[0], dict):
                    note_unread(requests[0], prompts)
                return [_continued(prompts[number // each], text) for number, text in enumerate(texts)]
    if texts or turns:
        omit("replies that fit no prompt")
    return requests


def _continued(prompt: str, reply: str) -> str:
    return reply if reply.startswith(prompt) else prompt + reply  # `return_full_text` and `echo` repeat it


def _body(side: Any) -> str:
    with suppress(ValueError):
        match side:
            case {"encoding": "BASE64", "data": str(data)}:
                return base64.b64decode(data).decode()
            case {"data": str(data)}:
                return data
    return ""


def _values(body: str) -> list[Any]:
    """One JSON value, or those of a stream's lines or events."""
    try:
        values = [json.loads(body)]
    except ValueError:
        values = []
        for line in body.split("\n"):
            with suppress(ValueError):
                values.append(json.loads(line.removeprefix("data:")))
        values = [value for value in values if isinstance(value, dict)]
    if is_too_deep(values):
        raise DataError(ROW_TOO_DEEP)
    return values


def _choices(reply: Any) -> list[tuple[int, dict[str, Any]]]:
    """A reply's choices, each with its index, by which a stream interleaves them."""
    choices = reply.get("choices") if isinstance(reply, dict) else None
    return [
        (choice["index"] if isinstance(choice.get("index"), int) else place, choice)
        for place, choice in enumerate(choices if isinstance(choices, list) else ())
        if isinstance(choice, dict)
    ]


def _generated(replies: list[Any]) -> list[str]:
    """The whole text of each reply to a prompt."""
    pieces = defaultdict[int, list[str]](list)
    streamed = any(
        isinstance(value, dict) and "token" in value for value in replies
    )  # a stream ends with the whole text
    for value in replies:
        for place, reply in enumerate(value if isinstance(value, list) else [value]):
            match reply:
                case {"token": {"text": str(text)}}:
                    pieces[place].append(text)
                case {"generated_text": str(text)} if not (streamed and pieces):
                    pieces[len(pieces)].append(text)
            for index, choice in _choices(reply):
                if isinstance(choice.get("text"), str):
                    pieces[index].append(choice["text"])
    return ["".join(pieces[index]) for index in sorted(pieces)]


def _turns(replies: list[Any]) -> list[list[Any]]:
    """The turns of each reply to a conversation."""
    deltas = defaultdict[int, list[dict[str, Any]]](list)
    for reply in replies:
        for index, choice in _choices(reply):
            if isinstance(choice.get("delta"), dict):
                deltas[index].append(choice["delta"])
    streamed = [[message] for index in sorted(deltas) if (message := _joined(deltas[index]))]
    return streamed or [turns for reply in replies for turns in read_replies(reply)]


def _joined(deltas: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The assistant's message that a stream's deltas add up to, or None if it is empty."""
    texts = {name: "".join(str(delta.get(name) or "") for delta in deltas) for name in _TEXT_FIELDS}
    calls: dict[int, dict[str, Any]] = {}
    for delta in deltas:
        for piece in delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else ():
            _add_to_call(calls, piece)
    whole = {"role": "assistant", **texts, "tool_calls": list(calls.values())}
    return whole if calls or any(texts.values()) else None


def _add_to_call(calls: dict[int, dict[str, Any]], piece: Any) -> None:
    match piece:
        case {"index": int(index), "function": dict(function)}:
            begun = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
            so_far = calls.setdefault(index, begun)["function"]
            for name in so_far:
                so_far[name] += str(function.get(name) or "")
