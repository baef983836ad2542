"""Tokenizes a conversation as a server would, and finds the tokens that the model would write.

Chat templates do not mark replies. So the template is asked for each turn's prompt, and for the turn cut short before
each of its parts. Where those stop agreeing with the whole conversation, the reply or the part begins.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from djl_neo.calibration.chat import ChatTemplate
from djl_neo.calibration.messages import Conversation, Message
from djl_neo.calibration.rows import Completion
from djl_neo.model.sample import ReplySpan, common_length

_MOST_REPLIES = 16  # the last ones of a conversation: each costs a pass of the template over all that precedes it
_PART_STARTS = re.compile(r"(?=<tool_call>)|(?<=</think>)")  # in a reply that was logged as raw text


class TurnFinder:
    def __init__(self, tokenizer: Any, template: ChatTemplate, start: list[int]) -> None:
        """`start` goes before text that no template wrote."""
        self._tokenizer, self._template, self._start = tokenizer, template, start

    def tokenize(self, conversation: Conversation) -> tuple[list[int], tuple[ReplySpan, ...]]:
        """The tokens end with the last reply, or with the prompt for one if the assistant has yet to speak."""
        form = self._template.write(conversation).form
        messages = (form or conversation).messages

        def ids_of(turns: list[Message], prompt: bool = False) -> list[int]:
            if form is None:
                return self._start + self._encode(self._template.write_plainly(turns, prompt))
            chat = self._template.apply(replace(form, messages=turns), prompt)
            return [] if chat is None else list(chat.ids or self._encode(chat))

        def agreed(other: list[int]) -> int:
            return common_length(ids, other)

        is_open = messages[-1]["role"] != "assistant"
        ids, starts = ids_of(messages, prompt=is_open), {}
        numbers = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
        for number in numbers[-_MOST_REPLIES:]:
            start = agreed(prompt := ids_of(messages[:number], prompt=True))
            # Some templates rewrite the history, as by moving the system prompt. That turn was not served like this.
            if start and (start == len(prompt) or start >= len(ids_of(messages[:number]) or prompt) - 1):
                starts[number] = start

        replies = []
        for (number, start), (_, limit) in pairwise([*starts.items(), (0, len(ids))]):
            history, message = messages[:number], messages[number]
            turn = ids_of([*history, message])
            end = self._end(ids, start, min(limit, len(turn)), is_whole=agreed(turn) == len(turn))
            if end > start:
                cuts = {agreed(ids_of([*history, shorter])) for shorter in _cut_short(message)}
                edges = [*sorted(max(cut, start) for cut in cuts if cut < end), end]
                parts = (range(*pair) for pair in pairwise(edges) if self._tokenizer.decode(ids[slice(*pair)]).strip())
                replies.append(ReplySpan(range(start, end), tuple(parts)))
        return ids[: replies[-1].tokens.stop] if replies and not is_open else ids, tuple(replies)

    def complete(self, row: Completion) -> tuple[list[int], tuple[ReplySpan, ...]]:
        """A logged completion may have been cut short, so it gets no EOS."""
        prompt, ids = (self._encode(text) for text in (row.prompt, row.prompt + row.reply))
        start = [] if prompt[:1] == self._start else self._start
        first = max(len(start) + common_length(prompt, ids), 1)
        ids = start + ids
        return ids, (reply_in_text(self._tokenizer, first, ids[first:]),) if row.reply and first < len(ids) else ()

    def _end(self, ids: list[int], start: int, limit: int, is_whole: bool) -> int:
        """After the token that ends the turn. Without one, the turn must be as the template writes a final one."""
        if self._end_of_turn in ids[start:limit]:
            return ids.index(self._end_of_turn, start) + 1
        while is_whole and limit > start and not self._tokenizer.decode(ids[limit - 1 : limit]).strip():
            limit -= 1  # a line break that the template adds
        return limit if is_whole else start

    @cached_property
    def _end_of_turn(self) -> int | None:
        """The first special token after a reply, which need not be the tokenizer's EOS."""
        turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "Reply"}]
        chat = self._template.apply(Conversation(turns), prompt=False)
        if chat is None or chat.ids:
            return self._tokenizer.eos_token_id
        special = self._tokenizer.added_tokens_decoder
        after = self._encode(chat.rpartition("Reply")[2])
        return next((token for token in after if token in special and str(special[token]).strip()), None)

    def _encode(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return self._tokenizer(whole, add_special_tokens=False, verbose=False)["input_ids"]


def reply_in_text(tokenizer: Any, start: int, ids: list[int]) -> ReplySpan:
    """For a reply in raw text, which has no message to name its parts."""
    texts = tokenizer.batch_decode([[token] for token in ids])
    ends, end = list(accumulate(map(len, texts))), start + len(ids)
    edges = sorted(
        {start + bisect_right(ends, match.start()) for match in _PART_STARTS.finditer("".join(texts))} | {end}
    )
    return ReplySpan(range(start, end), tuple(range(*pair) for pair in pairwise(edges)))


def _cut_short(message: Message) -> Iterator[Message]:
    """The message up to each part that may be sure by itself: the answer after any reasoning, and each tool call."""
    calls, content = message.get("tool_calls", []), message["content"]
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    if isinstance(content, str):
        places = [0] * bool(content and "reasoning" in message) + [
            each.start() for each in _PART_STARTS.finditer(content)
        ]
        yield from (without_calls | {"content": content[:place]} for place in places[:_MOST_REPLIES])
    for count in range(min(len(calls), _MOST_REPLIES)):
        yield without_calls | ({"tool_calls": calls[:count]} if count else {})
