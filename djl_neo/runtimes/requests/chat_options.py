"""Reads the options of LMI's vLLM handler that shape a chat: its template, and the parsers of its replies."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from djl_neo.errors import InputError
from djl_neo.runtimes.requests import parsers
from djl_neo.settings.names import PREFIX

T = TypeVar("T")

CHAT_OPTIONS = frozenset(
    {"chat_template", "enable_auto_tool_choice", "enable_reasoning", "reasoning_parser", "tool_call_parser"}
)


@dataclass(frozen=True)
class ToolParser:
    layout: parsers.Layout
    markers: tuple[str, ...]  # which a tokenizer may have as special tokens, and would then leave out of the text


@dataclass(frozen=True)
class ReasoningParser:
    opening: str
    closing: str
    by_default: bool  # a reply is reasoning from its start, with or without the opening tag
    or_until: str = ""  # a mark of the answer that ends reasoning too


_LLAMA = ToolParser(parsers.llama, ("<|python_tag|>",))
# gpt-oss has one format for reasoning and calls, which `parsers.harmony` reads.
HARMONY = ToolParser(parsers.plain, ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"))

# By vLLM's names.
TOOL_PARSERS = {
    "hermes": ToolParser(parsers.hermes, ("<tool_call>", "</tool_call>")),
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": ToolParser(parsers.mistral, ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")),
    "openai": HARMONY,
}
REASONING_PARSERS = {
    "deepseek_r1": ReasoningParser("<think>", "</think>", by_default=True),
    "mistral": ReasoningParser("[THINK]", "[/THINK]", by_default=False),
    "openai_gptoss": None,  # as in vLLM, that model's channels are read with or without the option
    "qwen3": ReasoningParser("<think>", "</think>", by_default=True, or_until="<tool_call>"),
}


@dataclass(frozen=True)
class ChatOptions:
    template: str | None
    tools: ToolParser | None
    reasoning: ReasoningParser | None
    needs_harmony: bool


def read_chat_options(lines: Mapping[str, str], home: Path | None) -> ChatOptions:
    """`lines` are the passed-through options, and `home` is the folder of serving.properties."""
    given = {name: text for name in CHAT_OPTIONS if (text := lines.get(PREFIX + name, "").strip())}
    tools, reasoning = (
        _parser(given, "tool_call_parser", TOOL_PARSERS),
        _parser(given, "reasoning_parser", REASONING_PARSERS),
    )
    for switch, parser in (("enable_auto_tool_choice", "tool_call_parser"), ("enable_reasoning", "reasoning_parser")):
        if _is_on(given, switch) and parser not in given:
            raise InputError(f"{PREFIX}{switch} needs {PREFIX}{parser}; set it to the name of the model's layout.")
    if tools and not _is_on(given, "enable_auto_tool_choice"):
        raise InputError(f"{PREFIX}tool_call_parser has no effect by itself; add {PREFIX}enable_auto_tool_choice=true.")
    template = _template(given["chat_template"], home) if "chat_template" in given else None
    return ChatOptions(template, tools, reasoning, tools is HARMONY or given.get("reasoning_parser") == "openai_gptoss")


def chat_option_faults(lines: Mapping[str, str], home: Path | None) -> Iterator[str]:
    try:
        read_chat_options(lines, home)
    except InputError as error:
        yield str(error)


def _is_on(given: Mapping[str, str], name: str) -> bool:
    if (word := given.get(name, "false").lower()) not in ("true", "false"):
        raise InputError(f"{PREFIX}{name}={given[name]} is not valid; set true or false.")
    return word == "true"


def _parser(given: Mapping[str, str], name: str, known: Mapping[str, T]) -> T | None:
    if name in given and given[name] not in known:
        raise InputError(
            f"{PREFIX}{name}={given[name]} is not among this runtime's parsers, which are {', '.join(known)}; "
            "choose one of those, or set option.runtime=vllm."
        )
    return known.get(given.get(name, ""))


def _template(value: str, home: Path | None) -> str:
    """As in vLLM, the value is a file's name or the template itself."""
    import jinja2

    beside = (home or Path()) / value.removeprefix("/opt/ml/model/")  # which is `home`, once it is in the container
    file = next(filter(os.path.isfile, (beside, Path(value))), None)
    if file is None and "{" not in value:
        raise InputError(f"{PREFIX}chat_template={value} names no file; put the template at {beside}.")
    try:
        template = file.read_text(encoding="utf-8") if file else value
        list(jinja2.Environment().lex(template))  # no more than that, since transformers adds tags of its own
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{PREFIX}chat_template is not a Jinja template in UTF-8 ({reason}); mend it.") from None
    return template
