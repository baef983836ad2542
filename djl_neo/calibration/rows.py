"""Turns records of every common shape into rows, each of which is plain text or a conversation."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeGuard

from djl_neo.calibration import columns, images
from djl_neo.calibration.capture import read_capture
from djl_neo.calibration.coverage import note_unread
from djl_neo.calibration.input_limits import MAX_CAPTURED_MESSAGES, MAX_ROW_CHARACTERS, ROW_TOO_LONG, DataError
from djl_neo.calibration.messages import (
    Conversation,
    Message,
    is_chat,
    parsed,
    read_messages,
    read_replies,
    read_tools,
    text_of,
)
from djl_neo.calibration.omissions import omit
from djl_neo.model.image import Image

Row = str | Conversation
Fields = dict[str, Any]

_STRUCTURED = {*columns.CHAT, *columns.HISTORY, *columns.TOOLS, "chat_template_kwargs"}  # a table holds these as JSON
_ASKING = (*columns.CHAT, *columns.PROMPT, *columns.SPEAKER, *columns.DOCUMENT, "text", "contents")
_COMPLETIONS = ("completion", "generated_text")


class Completion(str):
    """A row of text that was a request to the completion API, and so knows its prompt and any reply."""

    prompt: str
    reply: str

    @staticmethod
    def of(prompt: str, reply: str = "") -> "Completion":
        apart = prompt[-1:].isspace() or reply[:1].isspace()
        row = Completion((prompt + ("" if apart else "\n") + reply).strip() if reply else prompt)
        row.prompt, row.reply = prompt, reply
        return row


def read_rows(record: Any, chosen: tuple[str, ...] = ()) -> Iterator[Row]:
    """The rows in one record: usually one, more for a batch. An empty row stands for a record without text."""
    if isinstance(record, str):
        yield record.strip()
    elif isinstance(record, dict) and len(record) == 1 and isinstance(record.get("text"), str) and not chosen:
        yield record["text"].strip()  # the usual shape of large files, where nothing can be left out
    elif isinstance(record, dict):
        yield from _read_object(record, chosen)
    elif record is None:
        yield ""
    elif not isinstance(record, list):
        raise DataError("it holds numbers where text should be; token ids suit one tokenizer only, so give the text")
    elif not record or is_chat(record):
        conversation = Conversation(read_messages(record))
        note_unread({"messages": record}, [conversation])
        yield conversation
    else:
        for item in record:
            yield from read_rows(item, chosen)


def _read_object(record: Fields, chosen: tuple[str, ...]) -> Iterator[Row]:
    fields = {columns.normalize(name): value for name, value in record.items()}
    filled = {
        name: parsed(value) if name in _STRUCTURED else value for name, value in fields.items() if _is_filled(value)
    }
    if isinstance(captured := filled.get("capturedata"), dict):
        yield from _read_captured(captured, chosen)
        return
    pictured = _image_columns(filled)
    beside = [image for cell in pictured.values() for image in cell]
    filled = {name: value for name, value in filled.items() if name not in pictured} if pictured else filled
    if chosen and all(name in fields for name in chosen):
        rows = _bounded(_read_chosen(filled, chosen))
        filled = {name: filled[name] for name in chosen if name in filled}
    elif wrapped := _unwrap(filled):
        inner, used = wrapped
        rows = _bounded(read_rows(inner, chosen))  # which checks each record inside
        filled = {name: value for name, value in filled.items() if name not in used and not chosen}
    elif chosen and filled:
        raise DataError(f"it lacks the column {', '.join(chosen)} ({columns.describe(record)}); correct calib_column")
    elif any(beside) and (answer := _first(filled, columns.ANSWER)) and not _first(filled, _ASKING):
        rows = _bounded(_answered([{"role": "user", "content": ""}], filled[answer], filled))  # to the image alone
    else:
        rows = _bounded(_read_shape(record, {k: v for k, v in fields.items() if k not in pictured}, filled))
    note_unread(filled, rows)
    yield from (with_images(row, beside) for row in rows) if beside else rows


def _image_columns(filled: Fields) -> dict[str, list[Image | None]]:
    if not images.is_reading_images():
        return {}
    return images.read_columns({k: parsed(v) if images.IMAGE_COLUMN.fullmatch(k) else v for k, v in filled.items()})


def has_images(row: Row | None) -> TypeGuard[Conversation]:
    return isinstance(row, Conversation) and bool(row.images)


def with_images(row: Row, beside: list[Image | None]) -> Row:
    """With the images of its record's columns. Text beside an image becomes a user's message."""
    if isinstance(row, str) or not row.messages:
        if not any(beside):
            return row
        turns = [row.prompt, row.reply] if isinstance(row, Completion) and row.reply else [row or ""]
        spoken = zip(("user", "assistant"), turns, strict=False)
        row = Conversation([{"role": role, "content": str(text).strip()} for role, text in spoken])
    return replace(row, messages=images.place_images(row.messages, beside))


def _read_captured(captured: Fields, chosen: tuple[str, ...]) -> list[Row]:
    """Reads a captured request. Any client can send one and the owner cannot mend it, so a bad one is only skipped."""
    try:
        # No path that a client names is followed.
        with images.reading_images(None, place="") if images.is_reading_images() else nullcontext():
            rows = _bounded(row for record in read_capture(captured) for row in read_rows(record, chosen))
        rows = [with_images(row, []) for row in rows] if images.is_reading_images() else rows
    except Exception as error:
        omit("requests with a broken image" if str(error).startswith("its image") else "requests of no known shape")
        return [""]
    if any(isinstance(row, Conversation) and len(row.messages) > MAX_CAPTURED_MESSAGES for row in rows):
        omit("requests with too many messages")
        return [""]
    return rows or [""]


def _bounded(rows: Iterator[Row]) -> list[Row]:
    """Collects rows up to the size limit. A batch's rows repeat what they share, so they can outgrow their record."""
    taken, characters = [], 0
    for row in rows:
        taken.append(row)
        if (characters := characters + len(row)) > MAX_ROW_CHARACTERS:
            raise DataError(ROW_TOO_LONG)
    return taken


def _read_shape(record: Fields, fields: Fields, filled: Fields) -> Iterator[Row]:
    if name := _first(filled, columns.CHAT) or ("contents" if is_chat(filled.get("contents")) else None):
        yield from _read_chat(filled[name], filled)
    elif "text" in filled:
        yield from _read_cell(filled["text"])
    elif name := _first(filled, columns.PROMPT + (columns.SPEAKER if _first(fields, columns.ANSWER) else ())):
        yield from _read_exchange(name, filled)
    elif len(names := _text_columns(fields, filled)) == 1:
        yield from _read_cell(filled[names[0]])
    elif not names and "chosen" in filled and "rejected" in fields:  # a preference pair, each side with its prompt
        yield from _read_chat(parsed(filled["chosen"]), {**filled, "chosen": None})
    elif not filled or (not names and not columns.MAIN.isdisjoint(fields)):
        yield ""
    else:
        found = columns.describe(record)
        raise DataError(f"cannot tell which column holds the text ({found}); call it `text`, or set calib_column")


def _text_columns(fields: Fields, filled: Fields) -> list[str]:
    """The candidates in a record that has no messages, no `text` and no prompt."""
    if len(fields) == 1:
        return [name for name in filled if not columns.NOT_TEXT.fullmatch(name)]
    if _first(fields, columns.PROMPT + columns.SPEAKER) and (answer := _first(filled, columns.ANSWER)):
        return [answer]
    return [] if "text" in fields else [name for name in columns.DOCUMENT if name in filled]


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and value == value and value != []  # pandas writes a missing cell as NaN


def _first(filled: Fields, names: tuple[str, ...]) -> str | None:
    return next(filter(filled.__contains__, names), None)


def _unwrap(filled: Fields) -> tuple[Any, Collection[str]] | None:
    """The records inside a wrapper and the columns that they are from, or None if this is a record itself."""
    if "text" in filled and isinstance(filled["text"], str):
        return None
    name = _first(filled, columns.REQUEST)
    if isinstance(filled.get("input"), dict) and "messages" in filled["input"]:  # OpenAI's preference pairs
        name = "input"
    if name and isinstance(filled[name], dict):
        if (answer := _first(filled, columns.ANSWER)) and read_replies(filled[answer]) and answer not in filled[name]:
            return filled[name] | {answer: filled[answer]}, (name, answer)
        return filled[name], (name,)
    if columns.KNOWN.isdisjoint(filled) and (name := _first(filled, columns.TABLE)) and isinstance(filled[name], list):
        rows, header = filled[name], filled.get("columns")
        if isinstance(header, list) and all(isinstance(row, list) for row in rows):  # pandas' orient="split"
            return [dict(zip(map(str, header), row, strict=False)) for row in rows], (name, "columns")
        return rows, (name,)
    if filled and all(isinstance(cells, dict) and all(str(i).isdigit() for i in cells) for cells in filled.values()):
        records = defaultdict[Any, Fields](dict)  # pandas' default layout: {column: {index: cell}}
        for column, cells in filled.items():
            for index, cell in cells.items():
                records[index][column] = cell
        return list(records.values()), filled.keys()
    return None


def _read_chosen(filled: Fields, chosen: tuple[str, ...]) -> Iterator[Row]:
    if len(chosen) > 1:
        yield "\n\n".join(text_of(filled[name]) for name in chosen if name in filled)
        return
    cell = filled.get(chosen[0])
    turns = cell if chosen[0] in _STRUCTURED else parsed(cell)
    if cell is not None and (chosen[0] in columns.CHAT or is_chat(turns)):
        beside = {name: value for name, value in filled.items() if name not in (*columns.ANSWER, *columns.HISTORY)}
        yield from _read_chat(turns, beside)
    else:
        yield from _read_cell(cell)


def _read_cell(cell: Any) -> Iterator[Row]:
    if cell is None or isinstance(cell, str | list | dict):
        yield from read_rows(cell)
    elif isinstance(cell, bytes):
        try:
            yield cell.decode().strip()
        except UnicodeDecodeError:
            raise DataError("its text column holds binary data; set calib_column to a column of text") from None
    else:
        yield str(cell)  # as the same cell would read in a CSV file


def _read_chat(turns: Any, filled: Fields) -> Iterator[Row]:
    if isinstance(turns, dict) and all(isinstance(values, list) for values in turns.values()):
        # `datasets` stores a sequence of objects as an object of sequences.
        turns = [dict(zip(turns, values, strict=True)) for values in zip_longest(*turns.values())]
    if isinstance(turns, list | dict):
        messages = read_messages(turns if isinstance(turns, list) else [turns])
        answer = filled.get(_first(filled, columns.ANSWER) or "")
        unanswered = messages and messages[-1]["role"] != "assistant" and isinstance(answer, str | list | dict)
        yield from _answered(messages, answer if unanswered else None, filled)
    elif isinstance(turns, str) and not turns.lstrip().startswith("[{"):
        yield turns.strip()  # a transcript
    else:
        raise DataError("its messages are not a valid JSON list; mend or remove the row")


def _answered(asked: list[Message], answer: Any, filled: Fields) -> Iterator[Conversation]:
    """A conversation for each reply that `answer` holds."""
    if is_chat(answer):
        replies = [read_messages(answer)]
    else:
        replies = _conversations_in(answer, "assistant") or [
            [{"role": "assistant", "content": text_of(each)}] for each in _alternatives(answer)
        ]
    for reply in replies or [[]]:
        # Preference data may repeat the prompt before each answer.
        users = [[turn["content"].strip() for turn in turns if turn["role"] == "user"] for turns in (asked, reply)]
        repeated = users[1] and (len(asked) == 1 or users[1][: len(users[0])] == users[0])
        system = [turn for turn in asked[:1] if turn["role"] == "system" and repeated and reply[0]["role"] != "system"]
        yield _conversation(system + reply if repeated else asked + reply, filled)


def _conversations_in(cell: Any, role: str) -> list[list[Message]]:
    """The conversations in a cell, if `role` speaks in each: an answer may be mere JSON with a key `role`."""
    try:
        found = [read_messages(turns) for turns in read_replies(parsed(cell))]
    except DataError:
        return []
    return found if all(any(turn["role"] == role for turn in turns) for turns in found) else []


def _alternatives(answer: Any) -> list[Any]:
    """A list of strings is several answers; a list of parts is one."""
    if isinstance(answer, list) and all(isinstance(each, str) for each in answer):
        return answer
    return [] if answer is None else [answer]


def _history(filled: Fields) -> list[Message]:
    turns = filled.get(_first(filled, columns.HISTORY) or "")
    try:
        return read_messages(turns) if isinstance(turns, list) else []
    except DataError:  # The column has other meanings, such as a page's edits. It is named as unread.
        return []


def _conversation(messages: list[Message], filled: Fields) -> Conversation:
    start = int(bool(messages) and messages[0]["role"] == "system")
    history = _history(filled)
    if messages[: len(history)] != history and messages[start : start + len(history)] != history:
        messages = [*messages[:start], *history, *messages[start:]]
    if messages and messages[0]["role"] != "system" and (name := _first(filled, columns.SYSTEM)):
        messages = [{"role": "system", "content": text_of(filled[name])}, *messages]
    offered = filled.get(_first(filled, columns.TOOLS) or "") if filled.get("tool_choice") != "none" else None
    template_kwargs = filled.get("chat_template_kwargs")
    return Conversation(
        messages, list(read_tools(offered)) or None, template_kwargs if isinstance(template_kwargs, dict) else None
    )


def _read_exchange(prompt_name: str, filled: Fields) -> Iterator[Row]:
    """Reads a prompt, with or without its answer."""
    answer_name = _first(filled, columns.ANSWER) or ""
    prompt, answer = filled[prompt_name], filled.get(answer_name)
    if chats := [read_messages(prompt)] if is_chat(prompt) else _conversations_in(prompt, "user"):
        yield from _answered(chats[0], answer, filled)
    elif is_chat(answer):
        yield from _answered(read_messages([text_of(prompt)]), answer, filled)
    elif isinstance(prompt, list) and isinstance(answer, list) and len(prompt) == len(answer):
        shared = {name: value for name, value in filled.items() if name in columns.KNOWN}
        for one_prompt, one_answer in zip(prompt, answer, strict=True):
            one = {**shared, prompt_name: one_prompt, answer_name: one_answer}
            yield from _read_shape(one, one, {name: value for name, value in one.items() if _is_filled(value)})
    elif isinstance(prompt, list | dict):
        yield from read_rows([prompt] if answer is None else [prompt, answer])
    elif answer_name in _COMPLETIONS and not _history(filled):
        # The completion API applies no template, so these are the very characters that the model sees.
        for each in _alternatives(answer):
            rest = each if isinstance(each, str) else text_of(each)
            yield Completion.of(str(prompt) if rest else str(prompt).strip(), rest)
    else:
        extras = [name for name in (*columns.CONTEXT, *columns.DOCUMENT) if name in filled and name != prompt_name]
        question = "\n\n".join(text_of(part) for part in (prompt, *(filled[name] for name in extras)))
        if answer is None and not _first(filled, columns.SYSTEM) and not _history(filled):
            yield Completion.of(question)
        else:
            yield from _answered([{"role": "user", "content": question.strip()}], answer, filled)
