"""Calls the input and output formatters of the user's model.py, with what LMI's vLLM handler gives them."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from djl_neo import logs
from djl_neo.runtimes.protocol import FAILED, Input
from djl_neo.runtimes.requests.schemas import RequestError, read_json
from djl_neo.settings.model_py import import_model_py

logger = logging.getLogger(__name__)

FORMATTERS = frozenset({"input_formatter", "output_formatter"})


class Response(BaseModel):
    """A whole reply or a part of it. As with vLLM's classes, its keys are attributes, and it has `model_dump`."""

    model_config = ConfigDict(extra="allow")


def as_response(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(as_response, value))
    if not isinstance(value, dict):
        return value
    # A completion's top_logprobs are dictionaries by token.
    kept = {"top_logprobs"} if "token_logprobs" in value else set()
    return Response(**{key: each if key in kept else as_response(each) for key, each in value.items()})


@dataclass(frozen=True)
class Formatters:
    input: Callable[..., Any] | None = None
    output: Callable[[Any], Any] | None = None

    @classmethod
    def load(cls, home: Path | None) -> "Formatters":
        module = import_model_py(home)
        functions = [each for _, each in sorted(vars(module).items()) if callable(each)] if module else []

        def marked(mark: str) -> Any:
            return next((each for each in functions if getattr(each, mark, False) is True), None)

        return cls(marked("is_input_formatter"), marked("is_output_formatter"))

    def body(self, inputs: Input, content_type: str, tokenizer: Any) -> bytes:
        """The request in one of our schemas, as JSON."""
        body = bytes(inputs.get_as_bytes() or b"")
        if not self.input:
            return body
        from djl_python.encode_decode import decode

        payload = read_json(body) if not content_type or "json" in content_type else decode(inputs, content_type)
        # LMI takes the adapter's name out first, so a formatter need not pass it on.
        adapter = {"adapters": payload.pop("adapters")} if isinstance(payload, dict) and "adapters" in payload else {}
        with _failing_the_request():
            return json.dumps({**self.input(payload, tokenizer=tokenizer), **adapter}).encode()

    def line(self, reply: dict[str, Any] | str) -> str:
        """What is sent for a whole reply, or for one server-sent event of a stream."""
        assert self.output
        with _failing_the_request():
            made = self.output(as_response(reply))
            if isinstance(made, BaseModel):
                made = made.model_dump_json()
            return (made if isinstance(made, str) else json.dumps(made, ensure_ascii=False)) + "\n"


@contextmanager
def _failing_the_request() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.exception("A formatter in model.py failed")
        raise RequestError(FAILED, logs.mask(f"Custom formatter failed: {type(error).__name__}: {error}")) from None
