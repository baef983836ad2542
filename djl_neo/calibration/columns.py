"""Tells which columns of a record hold its text, going by their names."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

CHAT = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
DOCUMENT = (
    *("content", "contents", "body", "document", "doc", "article", "passage", "paragraph", "sentence", "story"),
    *("review", "comment", "message", "code", "raw_content", "raw_text", "full_text", "page_content", "txt", "texts"),
)
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
HISTORY = ("history", "chat_history")  # the turns before a prompt
TOOLS = ("tools", "toolconfig", "tool_config", "functions")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "inputs", "input", "input_text", "prompts")
SPEAKER = ("user", "human")  # a prompt if the record also has an answer; otherwise somebody's name
CONTEXT = ("input", "context")
ANSWER = (
    *("completion", "generated_text", "response", "output", "outputs", "output_text", "answer", "solution"),
    *("chosen", "assistant", "target", "targets", "preferred_output", "chosen_response", "modeloutput"),
)
REQUEST = ("body", "request", "payload", "modelinput")  # a request body inside a line of a log or a batch
TABLE = ("data", "rows", "records", "examples", "samples", "instances", "items")  # {"data": [rows]}
NOT_TEXT = re.compile(r"(.*_)?(id|ids|index|label|url|path|file|name|source|image|audio)")

MAIN = frozenset(("text", *CHAT, *DOCUMENT, *PROMPT))  # each makes a row by itself
KNOWN = MAIN | {"tools", "chat_template_kwargs", "capturedata", *SYSTEM, *SPEAKER, *CONTEXT, *ANSWER, *REQUEST}

_NAME = re.compile(r"[^\W\d][\w.-]{0,31}( [\w.-]{1,12})?")
_MAX_NAMES = 20


@lru_cache(maxsize=1024)
def _normalize(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def normalize(name: object) -> str:
    """`System Prompt ` and `system_prompt` are one column."""
    text = str(name)
    return _normalize(text) if len(text) <= 200 else text


def chosen_columns(column: str | None) -> tuple[str, ...]:
    """The names in `calib_column`, which may list several."""
    return tuple(normalize(name) for name in (column or "").split(",") if name.strip())


def useful(schema: Any, chosen: tuple[str, ...], images: bool, warn: Callable[[str], None]) -> list[str]:
    """The columns of an Arrow schema that are worth decoding: all that hold text at any depth, and maybe images."""
    types = {field.name: str(field.type) for field in schema}
    names = set(map(normalize, types))
    if not (names.issuperset(chosen) if chosen else names & MAIN):
        return list(types)  # none is known, so keep all for the error message to list
    textual = {name for name, kind in types.items() if re.search("string|json", kind) and "binary" not in kind}
    kept = textual | {name for name in types if normalize(name) in KNOWN.union(chosen)}
    for name in (name for name in types if name not in kept and "binary" in types[name]):
        if images and not re.search("audio|video", normalize(name)):
            kept.add(name)
        elif is_name(name):
            warn(f"the column {name} is left out, since it holds {'no images' if images else 'no text'}")
    return [name for name in types if name in kept]


def is_name(cell: str) -> bool:
    # Chinese and Japanese fit a sentence in the length of an English name.
    """Whether a cell looks like a column's name, as opposed to the user's text."""
    return bool(_NAME.fullmatch(cell)) and (cell.isascii() or len(cell) <= 8)


def describe(names: Iterable[object]) -> str:
    """Lists column names for a message. Cells that do not look like names may be the user's text, and are hidden."""
    found = [name for name in (str(name).strip() for name in names) if name]
    shown = [name for name in found if is_name(name)]
    if not shown:
        return f"found {len(found)} without a plain name"
    shown = shown[:_MAX_NAMES]
    return "found " + ", ".join(shown) + (f" and {len(found) - len(shown)} more" if len(found) > len(shown) else "")
