"""A client for an OpenAI-compatible endpoint, which asks for greedy replies with their log-probabilities."""

import json
import os
import re
import urllib.error
import urllib.request
from functools import cached_property
from http.client import HTTPException
from operator import itemgetter
from typing import Any
from urllib.parse import urlsplit

from djl_neo.calibration.messages import Conversation, Message, with_data_addresses
from djl_neo.errors import InputError, NeoError
from djl_neo.evaluate.replies import Generated

API_KEY = "DJL_NEO_API_KEY"  # not OPENAI_API_KEY, which is meant for another host
_TIMEOUT_SECONDS = 600
_MOST_BYTES = 256 << 20
_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
# Tried in turn until the endpoint takes one. With tool_choice=none, vLLM shows the model its tools but parses no call.
_DIALECTS: tuple[tuple[int, dict[str, Any]], ...] = (
    (20, {"return_tokens_as_token_ids": True}),
    (20, {"return_tokens_as_token_ids": True, "tool_choice": "none"}),
    (20, {}),
    (5, {}),
)


class Refused(InputError):
    """The endpoint found fault with a request."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The user's text and key go to the address that was named, and to no other."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class EndpointClient:
    def __init__(self, url: str, tokenizer: Any, model: str | None = None) -> None:
        """`url` is the server's, its `/v1`, or that of one route. `tokenizer` is the original model's."""
        try:
            parts = urlsplit(url)
            is_plain = bool(parts.hostname) and parts.port != 0 and not (parts.username or parts.query)
        except ValueError:
            is_plain = False
        if not is_plain:
            raise InputError(f"Give the endpoint as http://HOST:PORT/v1, and any key in {API_KEY}")
        path = parts.path.rstrip("/")
        self.label = f"{parts.scheme}://{parts.netloc}{path}"
        base = re.sub(f"({_CHAT}|{_COMPLETIONS})$", "", path) or "/v1"
        self._base = f"{parts.scheme}://{parts.netloc}{base}"
        self._routes = {route: self._base + route for route in (_CHAT, _COMPLETIONS)}
        if re.search("/invocations$|/predictions/", path):  # DJL Serving's own routes take both kinds of request
            self._routes = dict.fromkeys(self._routes, self.label)
        self._takes_chats = not path.endswith(_COMPLETIONS) or path.endswith(_CHAT)
        self._tokenizer, self._dialect = tokenizer, 0
        self._model = model or self._first_model()
        self.other_prompts = 0  # requests of which the endpoint made another number of tokens than we did

    def reply(self, conversation: Conversation | None, prompt: list[int], most_tokens: int) -> Generated:
        """To the conversation as a chat. Without one, or without a route for chats, to its tokens."""
        if conversation and conversation.images and not self._takes_chats:
            raise InputError(f"{self.label} takes no images, and the data has some; name the server's /v1")
        if conversation and self._takes_chats:
            request = {"messages": list(map(_as_sent, conversation.messages)), "logprobs": True}
            request |= {name: value for name, value in vars(conversation).items() if value and name != "messages"}
            answer = self._ask(_CHAT, request | {"max_tokens": most_tokens}, "top_logprobs")
        else:
            answer = self._ask(_COMPLETIONS, {"prompt": prompt, "max_tokens": most_tokens}, "logprobs")
        try:
            counted = (answer.get("usage") or {}).get("prompt_tokens")
            self.other_prompts += counted not in (None, 0, len(prompt))
            return self._read(answer["choices"][0])
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise InputError(
                f"{self.label} answers without log-probabilities in OpenAI's form; turn them on there, or name its "
                "checkpoint in place of its address"
            ) from None

    def _read(self, choice: dict[str, Any]) -> Generated:
        given = choice["logprobs"]
        if "content" in given:
            steps = [
                (each["token"], {other["token"]: other["logprob"] for other in (*each["top_logprobs"], each)})
                for each in given["content"]
            ]
        else:
            rows = zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True)
            steps = [(token, others | {token: logprob}) for token, logprob, others in rows]
        ids, top = [], []
        for token, others in steps:
            chosen = self._id_of(token) if token else self._tokenizer.eos_token_id  # which some servers do not spell
            if chosen is None:  # a part of a character. What follows cannot be scored
                break
            known = {self._id_of(text): float(logprob) for text, logprob in sorted(others.items(), key=itemgetter(1))}
            ids.append(chosen)
            top.append({id_: logprob for id_, logprob in known.items() if id_ is not None} | {chosen: others[token]})
        message = choice.get("message") or {}
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        if len(ids) < len(steps):
            text = choice.get("text") or message.get("content") or text
        return Generated(ids, text, choice.get("finish_reason") != "length", top)

    def _id_of(self, token: str) -> int | None:
        if match := re.fullmatch(r"token_id:(\d+)", token):
            return int(match[1]) if int(match[1]) < len(self._tokenizer) else None
        return self._ids_by_text.get(token)

    @cached_property
    def _ids_by_text(self) -> dict[str, int | None]:
        """Servers spell a token as it reads after another, or as the vocabulary does. None where that is ambiguous."""
        tokenizer, found = self._tokenizer, dict[str, int | None]()
        anchor, every = tokenizer.encode("a", add_special_tokens=False), range(len(tokenizer))
        texts = tokenizer.batch_decode([[*anchor, each] for each in every], clean_up_tokenization_spaces=False)
        skipped = len(tokenizer.decode(anchor))
        for token, text in enumerate(texts):
            found[text[skipped:]] = None if text[skipped:] in found else token
        return tokenizer.get_vocab() | found | {"": None}

    def _ask(self, route: str, request: dict[str, Any], top_field: str) -> Any:
        request |= {"temperature": 0} | ({"model": self._model} if self._model else {})
        refusals = []
        for number in range(self._dialect, len(_DIALECTS)):
            top, fields = _DIALECTS[number]
            fields = {name: value for name, value in fields.items() if name != "tool_choice" or "tools" in request}
            try:
                answer = self._call(self._routes[route], request | fields | {top_field: top})
            except Refused as refusal:
                refusals.append(refusal)
                continue
            self._dialect = number
            return answer
        raise refusals[0]

    def _first_model(self) -> str | None:
        """vLLM wants its model's name. DJL Serving has no such list, and needs none."""
        try:
            return str(self._call(f"{self._base}/models")["data"][0]["id"])
        except (Refused, KeyError, IndexError, TypeError):
            return None

    def _call(self, url: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if key := os.environ.get(API_KEY, "").strip():
            request.add_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read(_MOST_BYTES))
        except urllib.error.HTTPError as error:
            # Its body may quote the request, and the user's text stays out of logs.
            remedy = f"set {API_KEY}" if error.code in (401, 403) else "check the address and --model, and see its log"
            kind = NeoError if error.code >= 500 and body else Refused
            raise kind(f"{url} answers with HTTP status {error.code}; {remedy}") from None
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise InputError(f"{self.label} cannot be reached ({reason}); check that it is running") from None
        except ValueError:
            raise Refused(f"{url} does not answer in JSON; give the address of an OpenAI-compatible API") from None


def _as_sent(message: Message) -> Message:
    """Templates take a call's arguments as an object, and the API takes them as JSON text."""

    def sent(call: Any) -> Any:
        match call:
            case {"function": {"arguments": dict(arguments)} as function}:
                function = {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}
                return {"id": "call", "type": "function", **call, "function": function}
        return call

    message = with_data_addresses(message)
    return message | ({"tool_calls": list(map(sent, message["tool_calls"]))} if "tool_calls" in message else {})
