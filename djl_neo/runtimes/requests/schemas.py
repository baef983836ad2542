"""Parses LMI's three request schemas: `inputs`, `messages` and `prompt`. A known field is obeyed or refused."""

import codecs
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from djl_neo.errors import NeoError
from djl_neo.runtimes.protocol import FAILED
from djl_neo.runtimes.requests.fields import UNSUPPORTED

DEFAULT_MODEL = "lmi"
MAX_REQUEST_BYTES = 4 * 2**20
MAX_NESTING = 64
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
EMPTY: tuple[object, ...] = (None, "", [], {})


class SamplingFields(BaseModel):
    """The fields that vLLM takes from the model where a request leaves them out."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class RequestError(NeoError):
    """One request's failure, which reaches the client as `{"code", "error"}`."""

    def __init__(self, code: int, message: str) -> None:
        self.code = code
        self.message = " ".join(message.split())[:500]  # it also becomes the HTTP reason phrase
        super().__init__(self.message)


def either(*names: str, default: object = None, **constraints: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*names), **constraints)


def as_list(stops: object) -> object:
    return [stops] if isinstance(stops, str) else stops


def only_prompt(prompt: object) -> object:
    """OpenAI's schema allows a list of prompts."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return prompt
    if len(prompt) > 1:
        raise ValueError(f"this runtime takes one prompt, not {len(prompt)}; send a request for each")
    return prompt[0]


def only_adapter(adapters: object) -> object:
    """LMI's schema allows a list, with one for each prompt."""
    return next(iter(adapters), "") if isinstance(adapters, list) and len(adapters) < 2 else adapters


def parsed_arguments(calls: object) -> object:
    """OpenAI's API sends a call's arguments as a string of JSON, and templates expect the object."""
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                function["arguments"] = from_json(arguments or "{}")
    return calls


def joined_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = [part for part in content if not is_image_part(part)]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in texts):
        raise ValueError('every part must be {"type": "text", "text": ...} or an image_url, and not audio or video')
    return "\n".join(part["text"] for part in texts)


def is_image_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


Text = Annotated[str, Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
# Failing fast, a list of a million wrong items is one error and not a million.
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(as_list)]
Ids = Annotated[list[int], Field(fail_fast=True)]


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    passed_on: ClassVar[tuple[str, ...]] = ()  # fields of a request that mean something else here

    @model_validator(mode="before")
    @classmethod
    def obeyed_or_refused(cls, fields: object) -> object:
        """Null stands for the default. A field that nobody's schema has is ignored, as in LMI."""
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        own = spellings(cls)
        for name, value in given.items():
            if name in UNSUPPORTED:
                if value not in (*EMPTY, *UNSUPPORTED[name]):
                    raise ValueError(f"this runtime does not support {name}; leave it out, or serve with vLLM")
            elif name not in own and name not in cls.passed_on and (place := place_of(name, value)):
                raise ValueError(f"{name} has no meaning here; it belongs in {place}")
        chosen: dict[str, str] = {}  # by field, the spelling that sets it
        for name in [name for name in given if name in own and len(names_of(cls, own[name])) > 1]:
            if given[name] in EMPTY:
                del given[name]
            elif as_list(given[name]) != as_list(given[first := chosen.setdefault(own[name], name)]):
                raise ValueError(f"{first} and {name} are one field, and disagree; send one of them")
        return given


def names_of(schema: type[Schema], field: str) -> list[str]:
    alias = schema.model_fields[field].validation_alias
    return list(map(str, alias.choices)) if isinstance(alias, AliasChoices) else [field]


@cache
def spellings(schema: type[Schema]) -> dict[str, str]:
    """The field that each name sets."""
    return {name: field for field in schema.model_fields for name in names_of(schema, field)}


def place_of(name: str, value: object) -> str | None:
    """Where a field has a meaning, if any schema knows it and this value asks for something."""
    places = {f"a request with {key}": schema for key, schema in SCHEMAS.items()} | {"stream_options": StreamOptions}
    defaults = {
        place: schema.model_fields[spellings(schema)[name]].default
        for place, schema in places.items()
        if name in spellings(schema)
    }
    asks_for_nothing = value in (*EMPTY, *defaults.values()) or (name, value) == ("tool_choice", "none")
    return None if asks_for_nothing else " or ".join(defaults)


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = {}

    @model_validator(mode="after")
    def has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and not isinstance(self.json_schema.get("schema"), dict):
            raise ValueError('json_schema must be {"name": ..., "schema": {...}}')
        if self.json_schema and self.type != "json_schema":
            raise ValueError('json_schema needs "type": "json_schema" beside it')
        return self


class Parameters(Schema, SamplingFields):
    """What the schemas share. Where a sampling field is None, the model's generation_config.json decides."""

    max_tokens: int | None = either("max_completion_tokens", "max_tokens", "max_new_tokens", ge=0)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = either("stop", "stop_sequences", default=[])
    stop_token_ids: Ids = []
    ignore_eos: bool = either("ignore_eos", "ignore_eos_token", default=False)
    truncate: int | None = either("truncate_prompt_tokens", "truncate", ge=-1)  # -1 for as many as fit
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat()
    do_sample: bool | None = None
    add_special_tokens: bool = True
    stream: bool = False
    model: str = DEFAULT_MODEL
    adapters: Annotated[str, BeforeValidator(only_adapter)] = either("adapters", "adapter", "adapter_id", default="")

    @model_validator(mode="after")
    def leaves_something(self) -> "Parameters":
        if self.max_tokens == 0 and not getattr(self, "echo", False):
            raise ValueError("max_tokens or max_new_tokens must be 1 or more, unless a prompt is sent with echo")
        if self.truncate == 0:
            raise ValueError("truncate or truncate_prompt_tokens must be 1 or more, or -1 for as many as fit")
        return self

    @property
    def greedy(self) -> bool:
        return self.do_sample is False


class InputsRequest(Parameters):
    inputs: Text
    details: bool = False
    decoder_input_details: bool = False
    return_full_text: bool = False

    @model_validator(mode="after")
    def details_have_a_place(self) -> "InputsRequest":
        if self.decoder_input_details and self.stream:
            raise ValueError("a stream has no place for decoder_input_details; leave out one of the two")
        self.details |= self.decoder_input_details
        return self

    @property
    def greedy(self) -> bool:
        if self.do_sample is None:
            return all(value is None for value in (self.temperature, self.top_k, self.top_p, self.min_p))
        return not self.do_sample


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Parameters):
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[Text | Ids, BeforeValidator(only_prompt)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # a template may read `name` and the like
    passed_on = ("tools", "model")  # some templates look for tools in a system message, and a reply names its model

    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: Annotated[str, BeforeValidator(joined_parts)]
    tool_calls: Annotated[list[dict[str, Any]], BeforeValidator(parsed_arguments)] = []
    _parts: list[dict[str, Any]] = []

    @model_validator(mode="before")
    @classmethod
    def as_templates_expect(cls, fields: object) -> object:
        """As vLLM does, gives an assistant's null content as an empty text, and its reasoning under both names."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        reasoning = fields.get("reasoning") or fields.get("reasoning_content")
        content = {"content": ""} if fields.get("content") is None else {}
        return fields | content | ({"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {})

    @model_validator(mode="wrap")
    @classmethod
    def keeping_images(cls, fields: Any, validate: Callable[[Any], "Message"]) -> "Message":
        message = validate(fields)
        if isinstance(fields, dict) and isinstance(parts := fields.get("content"), list):
            message._parts = parts if any(map(is_image_part, parts)) else []
        return message

    @property
    def parts(self) -> list[dict[str, Any]]:
        """Its content as it was sent, if that has an image."""
        return self._parts


class ChatRequest(OpenAIRequest):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] = Field([], fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    add_special_tokens: bool = False  # the template has added them

    @model_validator(mode="after")
    def alternatives_have_a_place(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @model_validator(mode="after")
    def forced_tool_is_offered(self) -> "ChatRequest":
        if self.forces_call and not self.tool_schemas:
            raise ValueError("tool_choice forces a call, and there are no tools")
        if isinstance(self.tool_choice, dict) and self.named_tool not in self.tool_schemas:
            raise ValueError(
                'tool_choice must be {"type": "function", "function": {"name": ...}}, '
                f"with one of these names: {', '.join(self.tool_schemas)}"
            )
        return self

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def named_tool(self) -> str | None:
        match self.tool_choice:
            case {"function": {"name": str(name)}}:
                return name
        return None

    @property
    def tool_schemas(self) -> dict[str, dict[str, Any] | None]:
        """The schema of each tool's arguments, by its name."""
        schemas = {}
        for tool in self.tools:
            match tool:
                case {"function": {"name": str(name)} as function} if name and isinstance(
                    function.get("parameters") or {}, dict
                ):
                    schemas[name] = function.get("parameters")
                case _:
                    raise ValueError('each of tools must be {"type": "function", "function": {"name", "parameters"}}')
        return schemas

    @property
    def template_arguments(self) -> dict[str, Any]:
        """As in vLLM, an effort also turns thinking on or off, for the templates that know only that."""
        effort = self.reasoning_effort
        arguments = ({"enable_thinking": effort != "none"} if effort else {}) | self.chat_template_kwargs
        given = {"reasoning_effort": effort, "documents": self.documents}
        return arguments | {name: value for name, value in given.items() if value}


Request = InputsRequest | CompletionRequest | ChatRequest

# In the order in which the stock handlers look for them.
SCHEMAS: dict[str, type[Request]] = {"prompt": CompletionRequest, "inputs": InputsRequest, "messages": ChatRequest}


def parse_request(body: bytes) -> Request:
    fields = read_json(body)
    schema = next((SCHEMAS[key] for key in SCHEMAS if isinstance(fields, dict) and key in fields), None)
    if schema is None or not isinstance(fields, dict):
        raise bad_input("the body must be a JSON object with inputs, messages or prompt")
    inner = fields.get("parameters")
    try:
        return schema.model_validate(flattened(fields))
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        # Besides fields and indices, a location names the member of a union that was tried.
        place = ".".join(str(part) for part in fault["loc"] if isinstance(part, int) or part.isidentifier())
        place = f"parameters.{place}" if place and place.partition(".")[0] in (inner or ()) else place
        reason = fault["msg"].removeprefix("Value error, ")
        raise bad_input(f"{place}: {reason}" if place else reason) from None


def flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """LMI's schema has most fields in `parameters` and OpenAI's beside the prompt. Either place will do for both."""
    inner = fields.pop("parameters", None)
    if inner is None:
        return fields
    if not isinstance(inner, dict):
        raise bad_input("parameters must be an object")
    for name, value in flattened(inner).items():
        if fields.get(name) in EMPTY:
            fields[name] = value
        elif value not in (*EMPTY, fields[name]):
            raise bad_input(f"{name} has one value in parameters and another beside them; send one")
    return fields


def read_json(body: bytes) -> object:
    if len(body) > MAX_REQUEST_BYTES:
        raise bad_input(f"the body has {len(body):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}")
    too_deep = f"the body nests more than {MAX_NESTING} levels deep"
    try:
        # Unlike `json`, this parser refuses half a surrogate pair, which no tokenizer or reply could encode.
        fields = from_json(bytes(body).removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        invalid = f"the body is not JSON in UTF-8 ({error})"
        raise bad_input(too_deep if "recursion limit" in str(error) else invalid) from None
    level = [fields]
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return fields
        level = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
    raise bad_input(too_deep)


def bad_input(reason: str) -> RequestError:
    return RequestError(FAILED, f"Input parsing failed: {reason}")
