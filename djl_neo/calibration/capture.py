"""A record of SageMaker Data Capture: one request to an endpoint and its reply, as a record of the usual shapes."""

import base64
import json
from contextlib import suppress
from typing import Any

from djl_neo.calibration.omissions import omit

_SPOKEN = ("content", "reasoning_content", "reasoning")


def read_capture(captured: dict[str, Any]) -> Any:
    body = _body(captured.get("endpointInput"))
    requests, replies = _values(body), _values(_body(captured.get("endpointOutput")))
    if not requests:
        if body.lstrip().startswith("{") or not body:  # absent, binary, or cut at the limit of a capture's size
            omit("requests that are not whole text")
            return None
        requests = [body]
    request = requests[0]
    texts, message = _generated(replies), _message(replies)
    if captured.get("endpointOutput") and not (texts or message):
        omit("replies without generated text")
    match request:
        case {"messages": list(messages)}:
            return request | {"messages": messages + [message] * bool(message)}
        case {"inputs": str(prompt)} | {"prompt": str(prompt)} | str(prompt):
            return _continued(prompt, "".join(texts))
        case {"inputs": list(prompts)} | {"prompt": list(prompts)} if all(isinstance(each, str) for each in prompts):
            if len(texts) == len(prompts):
                return list(map(_continued, prompts, texts))
    if texts or message:
        omit("replies that fit no prompt")
    return request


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
    with suppress(ValueError):
        return [json.loads(body)]
    values = []
    for line in body.split("\n"):
        with suppress(ValueError):
            values.append(json.loads(line.removeprefix("data:")))
    return [value for value in values if isinstance(value, dict)]


def _generated(replies: list[Any]) -> list[str]:
    """The text for each prompt of a batch, or the pieces of one stream."""
    texts = []
    for reply in (each for value in replies for each in (value if isinstance(value, list) else [value])):
        match reply:
            case {"token": {"text": str(text)}} | {"generated_text": str(text)}:
                texts.append(text)
            case {"choices": list(choices)}:
                texts += [
                    each["text"] for each in choices if isinstance(each, dict) and isinstance(each.get("text"), str)
                ]
    return texts


def _message(replies: list[Any]) -> dict[str, Any]:
    spoken, calls = dict.fromkeys(_SPOKEN, ""), dict[Any, dict[str, Any]]()
    for reply in replies:
        match reply:
            case {"choices": [{"message": dict(message)}, *_]}:
                return {"role": "assistant", "content": ""} | message
            case {"choices": [{"delta": dict(delta)}, *_]}:
                spoken = {name: text + str(delta.get(name) or "") for name, text in spoken.items()}
                for piece in delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else ():
                    _add_to_call(calls, piece)
    whole: dict[str, Any] = {"role": "assistant", **spoken, "tool_calls": list(calls.values())}
    return whole if calls or any(spoken.values()) else {}


def _add_to_call(calls: dict[Any, dict[str, Any]], piece: Any) -> None:
    match piece:
        case {"index": int(index), "function": dict(function)}:
            begun = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
            so_far = calls.setdefault(index, begun)["function"]
            for name in so_far:
                so_far[name] += str(function.get(name) or "")
