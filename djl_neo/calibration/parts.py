"""Parts of a message's content, and tools, from each vendor's layout to OpenAI's, which templates take."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from djl_neo.calibration.input_limits import MAX_DEPTH, depth_of
from djl_neo.calibration.omissions import omit

Part = tuple[Literal["text", "reasoning", "call", "result"], Any]

_MAX_LITERAL_CHARACTERS = 1_000_000  # Python's parser needs hundreds of bytes for each
_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_MEDIA = re.compile("image(url)?|audio|video|document|file(data)?|inlinedata")


def parse_cell(cell: str) -> Any:
    """The list or object that a table holds as text, in JSON or as pandas prints it; None if it is neither."""
    if not cell.lstrip().startswith(("[", "{")):
        return None
    try:
        value = json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        if len(cell) > _MAX_LITERAL_CHARACTERS:
            return None
        try:
            value = json.loads(json.dumps(ast.literal_eval(cell.strip())))  # a literal may hold what JSON cannot
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            return None
    return value if depth_of(value) <= MAX_DEPTH else None


def parsed(value: Any) -> Any:
    """The list or object that a string spells, and anything else as it is."""
    found = parse_cell(value) if isinstance(value, str) else None
    return value if found is None else found


def folded(value: dict[Any, Any]) -> dict[str, Any]:
    """One spelling for `toolUse` and `tool_use`, without the nulls that a table adds for other rows' keys."""
    return {str(key).lower().replace("_", ""): item for key, item in value.items() if item is not None}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def text_of(content: Any) -> str:
    """The text of a cell or of a tool's result, which may be a list of parts, or data."""
    return "\n".join(text.strip() for kind, text in read_parts(content, data=True) if kind == "text")


def read_parts(content: Any, data: bool = False) -> Iterator[Part]:
    """With `data`, as in a tool's result, an object that looks like a part of an unknown type is written as JSON."""
    if isinstance(content, list):
        for part in content:
            yield from _read_part(part, data) if isinstance(part, dict) else read_parts(part, data)
    elif isinstance(content, dict):
        yield from _read_part(content, data=True)
    elif content is not None and (text := str(content)).strip():
        yield "text", text  # with the spaces at its ends, which a server keeps too


def _read_part(part: dict[Any, Any], data: bool) -> Iterator[Part]:
    fields = folded(part)
    match fields:
        case {"type": "thinking" | "reasoning"} | {"thought": True}:
            thought = first_of(fields, "thinking", "reasoning", "text", "value", "content", "summary")
            yield from (("reasoning", text) for kind, text in read_parts(thought) if kind == "text")
        case {"reasoningcontent": {"reasoningText": {"text": str(thought)}}}:
            yield "reasoning", thought
        case {"type": "tool_use" | "tool_call" | "function_call"} if calls := read_calls(fields.get("value", part)):
            yield from (("call", call) for call in calls)
        case {"tooluse": dict(call)} | {"functioncall": dict(call)}:
            yield from (("call", each) for each in read_calls(call))
        case {"type": "tool_result" | "function_call_output"}:
            yield "result", _read_result(fields)
        case {"toolresult": dict(result)} | {"functionresponse": dict(result)}:
            yield "result", _read_result(folded(result))
        case {"text": {"value": str(inner)}} | {"parts": list(inner)}:
            yield from read_parts(inner)
        case {"json": value} if len(fields) == 1:
            yield "text", as_json(value)
        case {"type": _} | {"text": _}:
            is_text = fields.get("type") in _TEXT_TYPES
            if text := first_of(fields, "text", "content", *(("value", "refusal") if is_text else ())):
                yield from read_parts(text, data)
            elif not is_text and data and not _MEDIA.search(str(fields["type"])):
                yield "text", as_json(part)
            elif not is_text:
                omit("parts of the type", fields["type"])
        case _ if _is_block(fields, data):
            omit("parts of the type", next(key for key, value in part.items() if value is not None))
        case _:
            yield "text", as_json(part)


def _is_block(fields: dict[str, Any], data: bool) -> bool:
    """Bedrock and Gemini give a part no `type`, but one key that names it."""
    return any(_MEDIA.fullmatch(key) for key in fields if len(fields) == 1 or not data) or (
        not data and len(fields) == 1 and isinstance(next(iter(fields.values())), dict)
    )


def first_of(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def read_calls(value: Any) -> list[dict[str, Any]]:
    """The calls that an object, a list of them or their JSON spells; none if it spells anything else."""
    value, calls = parsed(value), []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or "name" not in (fields := folded(each)):
            return []
        arguments = parsed(first_of(fields, "arguments", "input", "args", "parameters") or {})
        function = {"name": fields["name"], "arguments": arguments}
        calls.append({"id": first_of(fields, "callid", "tooluseid", "id"), "type": "function", "function": function})
    return calls


def _read_result(fields: dict[str, Any]) -> dict[str, Any]:
    result = first_of(fields, "content", "output", "response", "value")
    content = result if isinstance(result, str) else as_json(result) if isinstance(result, dict) else text_of(result)
    labels = {"name": fields.get("name"), "tool_call_id": first_of(fields, "callid", "tooluseid", "id")}
    return {"role": "tool", "content": content} | {key: value for key, value in labels.items() if value}


def read_tools(tools: Any) -> Iterator[Any]:
    match folded(tools) if isinstance(tools, dict) else tools:
        case list(inner) | {"tools": list(inner)} | {"functiondeclarations": list(inner)} | {"toolspec": dict(inner)}:
            for tool in inner if isinstance(inner, list) else [inner]:
                yield from read_tools(parsed(tool))
        case {"name": name} as fields if "function" not in fields:
            schema = first_of(fields, "parameters", "inputschema", "parametersjsonschema")
            schema = schema.get("json", schema) if isinstance(schema, dict) else schema
            function = {"name": name, "description": fields.get("description"), "parameters": schema}
            yield {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
        case dict():
            yield tools
