"""What the stand-ins for the `vllm` and `tensorrt_llm` packages share. LMI's real handlers run on top of them.

They decode greedily from the real weights, one whole forward pass a token. Each appends what it was asked to do to
the file in STANDIN_EVENTS. STANDIN_RUNTIME picks a fault: `garbage` answers wrong tokens, `broken-stream` fails
after a stream's first token.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from pydantic import BaseModel, ConfigDict


def install(folder, package, stand_in=None):
    """Make `import package` find the stand-in, wherever `folder` and the repository are on the path."""
    (Path(folder) / package).mkdir(parents=True, exist_ok=True)
    (Path(folder) / package / "__init__.py").symlink_to(Path(__file__).with_name(f"{stand_in or package}_package.py"))


def alias_submodules(package, names):
    """Let one module answer for all of a package's submodules that the handlers import from."""
    for name in names.split():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            sys.modules[".".join([package, *parts[:depth]])] = sys.modules[package]


def record(event, **details):
    with open(os.environ["STANDIN_EVENTS"], "a") as log:
        print(json.dumps({"event": event, **details}, default=str), file=log)


def events(path, event):
    entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [entry for entry in entries if entry["event"] == event]


def greedy(last_logits, prompt_ids, count):
    """Yields `count` new tokens."""
    ids, fault = list(prompt_ids), os.environ.get("STANDIN_RUNTIME")
    for step in range(count):
        if step and fault == "broken-stream" and len(prompt_ids) < 16:  # the self-test decodes from longer ones
            raise RuntimeError("the device\nwas lost")
        logits = last_logits(ids)
        ids.append(int(logits.roll(7).argmax() if fault == "garbage" else logits.argmax()))
        yield ids[-1]


def with_prefix_cache(logits):
    """From a function that gives a sequence's logits [T, V], one that gives its last and computes no prefix twice."""
    known = {}

    def last_logits(ids):
        if tuple(ids) not in known:
            known.update((tuple(ids[:end]), row) for end, row in enumerate(logits(ids).detach(), 1))
        return known[tuple(ids)]

    return last_logits


def likeliest(logits, count):
    """As both libraries list the log-probabilities of one step."""
    values, ids = logits.float().log_softmax(-1).topk(count)
    return {token: SimpleNamespace(logprob=value) for token, value in zip(ids.tolist(), values.tolist(), strict=True)}


class Message(BaseModel):
    """The OpenAI objects, with only the fields that the handlers read."""

    model_config = ConfigDict(extra="allow")


class CompletionRequest(Message):
    model: str | None = None
    prompt: str
    max_tokens: int = 16
    stream: bool = False
    echo: bool = False


class CompletionResponse(Message):
    pass


class ErrorResponse(Message):
    pass


def completion(text, prompt_tokens, new_tokens, finished):
    choice = Message(index=0, text=text, finish_reason="length" if finished else None, stop_reason=None, logprobs=None)
    return CompletionResponse(
        choices=[choice], usage=Message(prompt_tokens=prompt_tokens, completion_tokens=new_tokens)
    )


def load_tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
