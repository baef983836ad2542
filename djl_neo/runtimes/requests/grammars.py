"""Gives the JSON schema that `response_format` or a forced `tool_choice` holds a reply to, and compiles it.

Both of our runtimes enforce it with llguidance, so a schema that one takes, the other takes too.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any

from djl_neo.runtimes.requests.schemas import ChatRequest, Request, bad_input

Json = dict[str, Any]

# llguidance follows references by recursion, and a chain of a few thousand overflows its stack and ends the process.
MAX_REFERRING_OBJECTS = 1000
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_schema(request: Request) -> str | None:
    """As JSON. A forced call leaves no content for `response_format` to apply to."""
    if isinstance(request, ChatRequest) and request.forces_call:
        schemas = {
            name: {"type": "object"} | _closed(each or _NO_ARGUMENTS) for name, each in request.tool_schemas.items()
        }
        named = request.named_tool
        return json.dumps(schemas[named] if named else _calls(schemas, request.parallel_tool_calls))
    wanted = request.response_format
    if wanted.type == "text":
        return None
    return json.dumps(_closed(wanted.json_schema["schema"]) if wanted.type == "json_schema" else {"type": "object"})


def _closed(schema: Json) -> Json:
    """Allows an object only the properties that it lists, unless it says otherwise. vLLM's XGrammar does the same.

    A schema that spreads an object's properties over several parts stays open, since each part would forbid the rest.
    """
    schema = copy.deepcopy(schema)
    parts = list(_subschemas(schema))
    if not any(
        "allOf" in part or ("properties" in part and part.keys() & {"$ref", "anyOf", "oneOf"}) for part in parts
    ):
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            if isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required):
                part.setdefault("additionalProperties", False)
    return schema


def _subschemas(schema: object) -> Iterator[Json]:
    if isinstance(schema, list):
        for each in schema:
            yield from _subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
                yield from _subschemas(value)


def _calls(schemas: dict[str, Json], several: bool) -> Json:
    """A list of calls, in the form in which vLLM has a model write them."""
    definitions, calls = {}, []
    for index, (name, schema) in enumerate(schemas.items()):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(schema, place)
        properties = {"name": {"const": name}, "parameters": {"$ref": place}}
        calls.append(_NO_ARGUMENTS | {"properties": properties, "required": list(properties)})
    at_most = {} if several else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **at_most, "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """A schema for use at `place` inside another. Its references start from the root, so they move with it."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = place + reference[1:]
    return moved


def check_grammar(schema: str, tokenizer: Any) -> None:
    """Refuses what could not be enforced, before the request reaches the model."""
    asked = "response_format or a forced tool_choice"
    try:
        from llguidance import LLMatcher
    except ImportError:
        raise bad_input(f"{asked} needs llguidance on the server; run `pip install llguidance` there") from None
    if not can_guide(tokenizer):
        raise bad_input(f"{asked} needs a model whose tokenizer is loaded from tokenizer.json; serve it with vLLM")
    if _referring(json.loads(schema)) > MAX_REFERRING_OBJECTS:
        raise bad_input(
            f"the schema of {asked} has more than {MAX_REFERRING_OBJECTS:,} objects that hold a $ref; simplify it"
        )
    try:
        fault = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))
    except ValueError as error:
        fault = str(error)
    if fault:
        raise bad_input(f"the schema of {asked} cannot be enforced: {fault}")


def _referring(schema: Any) -> int:
    """Counts the objects with a reference anywhere inside. No chain of references can pass through more."""
    if isinstance(schema, list):
        return sum(map(_referring, schema))
    if not isinstance(schema, dict):
        return 0
    inside = sum(map(_referring, schema.values()))
    return inside + bool(inside or "$ref" in schema)


def can_guide(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "backend_tokenizer")
