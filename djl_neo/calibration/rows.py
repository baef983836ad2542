"""Records of every common shape become rows: plain text, or a conversation."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from djl_neo.calibration import columns
from djl_neo.calibration.capture import read_capture
from djl_neo.calibration.limits import DataError
from djl_neo.calibration.messages import Conversation, Message, is_message, parse_cell, parsed, read_messages, text_of

Row = str | Conversation
Fields = dict[str, Any]


def read_rows(record: Any, chosen: tuple[str, ...] = ()) -> Iterator[Row]:
    """The rows in one record: usually one, more for a batch. An empty row stands for a record without text."""
    if isinstance(record, str):
        yield record.strip()
    elif isinstance(record, dict):
        yield from _read_object(record, chosen)
    elif record is None:
        yield ""
    elif not isinstance(record, list):
        raise DataError("it holds numbers where text should be; token ids suit one tokenizer only, so give the text")
    elif not record or _is_chat(record):
        yield Conversation(read_messages(record))
    else:
        for item in record:
            yield from read_rows(item, chosen)


def _read_object(record: Fields, chosen: tuple[str, ...]) -> Iterator[Row]:
    fields = {columns.normalize(name): value for name, value in record.items()}
    filled = {name: value for name, value in fields.items() if _is_filled(value)}
    if isinstance(captured := filled.get("capturedata"), dict):
        yield from read_rows(read_capture(captured), chosen)
    elif chosen and all(name in fields for name in chosen):
        yield from _read_chosen(filled, chosen)
    elif (inner := _unwrap(filled)) is not None:
        yield from read_rows(inner, chosen)
    elif chosen and filled:
        raise DataError(f"it lacks the column {', '.join(chosen)} ({columns.describe(record)}); correct calib_column")
    elif name := _first(filled, columns.CHAT):
        yield _read_chat(filled[name], filled)
    elif "text" in filled:
        yield from _read_cell(filled["text"])
    elif name := _first(filled, columns.PROMPT + (columns.SPEAKER if _first(fields, columns.ANSWER) else ())):
        yield from _read_exchange(name, filled)
    elif len(names := _text_columns(fields, filled)) == 1:
        yield from _read_cell(filled[names[0]])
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
    for name in names:
        if name in filled:
            return name
    return None


def _unwrap(filled: Fields) -> Any:
    """The records inside a wrapper, or None if this is a record itself."""
    if "text" in filled and isinstance(filled["text"], str):
        return None
    if (name := _first(filled, columns.REQUEST)) and isinstance(filled[name], dict):
        return filled[name]
    if columns.KNOWN.isdisjoint(filled) and (name := _first(filled, columns.TABLE)) and isinstance(filled[name], list):
        rows, header = filled[name], filled.get("columns")
        if isinstance(header, list) and all(isinstance(row, list) for row in rows):  # pandas' orient="split"
            return [dict(zip(map(str, header), row, strict=False)) for row in rows]
        return rows
    if filled and all(isinstance(cells, dict) and all(map(_is_index, cells)) for cells in filled.values()):
        # pandas' default layout: {column: {index: cell}}
        indices = dict.fromkeys(index for cells in filled.values() for index in cells)
        return [{name: cells.get(index) for name, cells in filled.items()} for index in indices]
    return None


def _is_index(key: Any) -> bool:
    return str(key).isdigit()


def _read_chosen(filled: Fields, chosen: tuple[str, ...]) -> Iterator[Row]:
    if len(chosen) > 1:
        yield "\n\n".join(text_of(filled[name]) for name in chosen if name in filled)
        return
    cell = filled.get(chosen[0])
    if cell is not None and (chosen[0] in columns.CHAT or _is_chat(parsed(cell))):
        yield _read_chat(cell, filled)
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


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(map(is_message, cell))


def _read_chat(cell: Any, filled: Fields) -> Row:
    turns = parse_cell(cell) if isinstance(cell, str) else cell
    if isinstance(turns, dict) and all(isinstance(values, list) for values in turns.values()):
        # `datasets` stores a sequence of objects as an object of sequences.
        turns = [dict(zip(turns, values, strict=True)) for values in zip_longest(*turns.values())]
    if isinstance(turns, list | dict):
        return _conversation(read_messages(turns if isinstance(turns, list) else [turns]), filled)
    if isinstance(cell, str) and not cell.lstrip().startswith("[{"):
        return cell.strip()  # a transcript
    raise DataError("its messages are not a valid JSON list; mend or remove the row")


def _conversation(messages: list[Message], filled: Fields) -> Conversation:
    if messages and messages[0]["role"] != "system" and (name := _first(filled, columns.SYSTEM)):
        messages = [{"role": "system", "content": text_of(filled[name])}, *messages]
    tools, switches = (parsed(filled.get(name)) for name in ("tools", "chat_template_kwargs"))
    offered = isinstance(tools, list) and tools and filled.get("tool_choice") != "none"
    return Conversation(
        messages, list(map(parsed, tools)) if offered else None, switches if isinstance(switches, dict) else None
    )


def _read_exchange(prompt_name: str, filled: Fields) -> Iterator[Row]:
    """A prompt, with or without its answer."""
    answer_name = _first(filled, columns.ANSWER) or ""
    prompt, answer = filled[prompt_name], filled.get(answer_name)
    if _is_chat(prompt):
        reply = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}] if answer else []
        yield _conversation(read_messages([*prompt, *reply]), filled)
    elif isinstance(answer, list) and _is_chat(answer):
        messages = read_messages(answer)
        asked = any(message["role"] == "user" for message in messages)  # preference data repeats the prompt
        yield _conversation(messages if asked else read_messages([text_of(prompt), *messages]), filled)
    elif isinstance(prompt, list) and isinstance(answer, list) and len(prompt) == len(answer):
        for one_prompt, one_answer in zip(prompt, answer, strict=True):
            yield from read_rows({**filled, prompt_name: one_prompt, answer_name: one_answer})
    elif isinstance(prompt, list | dict):
        yield from read_rows([prompt] if answer is None else [prompt, answer])
    elif answer_name in ("completion", "generated_text"):
        # The completion API applies no template, so these are the very characters that the model sees.
        prompt, answer = str(prompt), answer if isinstance(answer, str) else text_of(answer)
        yield (prompt + ("" if prompt[-1].isspace() or answer[:1].isspace() else "\n") + answer).strip()
    else:
        extras = [name for name in (*columns.CONTEXT, *columns.DOCUMENT) if name in filled and name != prompt_name]
        question = "\n\n".join(text_of(part) for part in (prompt, *(filled[name] for name in extras)))
        if answer is None and not _first(filled, columns.SYSTEM):
            yield question
        else:
            yield _conversation(read_messages([question, *([] if answer is None else [text_of(answer)])]), filled)
