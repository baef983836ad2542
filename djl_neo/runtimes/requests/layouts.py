"""Works out how the reply to one chat request is laid out, from the model's parsers and what the request asks."""

import re
from dataclasses import dataclass

from djl_neo.runtimes.requests import parsers
from djl_neo.runtimes.requests.chat_options import HARMONY, ReasoningParser
from djl_neo.runtimes.requests.schemas import ChatRequest
from djl_neo.runtimes.requests.served import ServedModel

_PROMPT_END_TOKENS = 16  # enough for a closing tag that is spelled byte by byte, and the whitespace after it


@dataclass(frozen=True)
class ReplyLayout:
    read: parsers.Layout
    markers: tuple[str, ...] = ()  # the special tokens that `read` must see
    answer_after: str | None = None  # a pattern for the text at which reasoning gives way to the answer


def reply_layout(request: ChatRequest, model: ServedModel, prompt_ids: list[int]) -> ReplyLayout:
    tools = model.chat.tools if request.tools and request.tool_choice == "auto" else None
    answer = ReplyLayout(tools.layout, tools.markers) if tools else ReplyLayout(parsers.plain)
    if request.forces_call:
        answer = ReplyLayout(parsers.forced(request.named_tool))
    if request.continue_final_message:  # the model is already in its answer
        return answer
    if model.speaks_harmony:
        if request.forces_call:
            not_analysis = r"<\|channel\|>(?!analysis)(?:[^<]|<\|constrain\|>)*<\|message\|>"
            return ReplyLayout(parsers.harmony(False, answer.read), HARMONY.markers, not_analysis)
        final = r"<\|channel\|>final.*<\|message\|>"
        return ReplyLayout(parsers.harmony(takes_calls=bool(tools)), HARMONY.markers, final)
    if not (tags := model.chat.reasoning):
        return answer
    has_begun = _is_reasoning(tags, request, model.tokenizer.decode(prompt_ids[-_PROMPT_END_TOKENS:]))
    or_until = tags.or_until if tools else ""
    return ReplyLayout(
        parsers.reasoning_first(tags.opening, tags.closing, answer.read, has_begun, or_until),
        (tags.opening, tags.closing, *answer.markers),
        re.escape(tags.closing) if has_begun else None,
    )


def _is_reasoning(tags: ReasoningParser, request: ChatRequest, prompt_end: str) -> bool:
    """A template may open the reasoning for the model, or close it so that there is none."""
    if prompt_end.rstrip().endswith((tags.opening, tags.closing)):
        return prompt_end.rstrip().endswith(tags.opening)
    # Of these families only Qwen's, whose parser has `or_until`, can be told not to think.
    return tags.by_default and not (tags.or_until and request.template_arguments.get("enable_thinking") is False)
