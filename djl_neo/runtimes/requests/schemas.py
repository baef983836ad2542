"""LMI's three request schemas: `inputs`, `messages` and `prompt`."""

import codecs
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from djl_neo.errors import NeoError
from djl_neo.runtimes.protocol import FAILED
from djl_neo.runtimes.requests.defaults import SamplingFields

DEFAULT_MODEL = "lmi"
MAX_REQUEST_BYTES = 4 * 2**20
MAX_NESTING = 64
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


# Fields that change the reply on a GPU, with the values that change nothing. Unknown ones are ignored, as there.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "n": (1,),
    "num_beams": (1,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("auto", "none"),
    "top_n_tokens": (0, 1),
    "use_beam_search": (False,),
}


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
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError('every part must be {"type": "text", "text": ...}, since this model reads text only')
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
# Failing fast, a list of a million wrong items is one error and not a million.
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(as_list)]
Ids = Annotated[list[int], Field(fail_fast=True)]


class Schema(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def supported_fields(cls, fields: object) -> object:
        """Null stands for the default."""
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in UNSUPPORTED.items():
            if name in given and given[name] not in harmless:
                raise ValueError(f"this runtime does not support {name}; leave it out, or serve with vLLM")
        return given


class Parameters(Schema, SamplingFields):
    """What the schemas share. Where a sampling field is None, the model's generation_config.json decides."""

    max_tokens: int | None = either("max_completion_tokens", "max_tokens", "max_new_tokens", ge=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = either("stop", "stop_sequences", default=[])
    stop_token_ids: Ids = []
    ignore_eos: bool = either("ignore_eos", "ignore_eos_token", default=False)
    truncate: int | None = either("truncate_prompt_tokens", "truncate", ge=1)


class InputsParameters(Parameters):
    do_sample: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    return_full_text: bool = False

    @property
    def greedy(self) -> bool:
        if self.do_sample is None:
            return all(value is None for value in (self.temperature, self.top_k, self.top_p, self.min_p))
        return not self.do_sample


class Addressed(Schema):
    adapters: Annotated[str, BeforeValidator(only_adapter)] = ""


class InputsRequest(Addressed):
    inputs: Text
    parameters: InputsParameters = Field(default_factory=lambda: InputsParameters.model_validate({}))
    stream: bool = False


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Parameters, Addressed):
    model: str = DEFAULT_MODEL
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[Text | Ids, BeforeValidator(only_prompt)]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # a template may read `name` and the like

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(joined_parts)]
    tool_calls: Annotated[list[dict[str, Any]], BeforeValidator(parsed_arguments)] = []

    @model_validator(mode="before")
    @classmethod
    def may_only_call(cls, fields: object) -> object:
        """vLLM gives a template an empty text for the null content of such a message."""
        only_calls = isinstance(fields, dict) and fields.get("tool_calls") and fields.get("content") is None
        return {**fields, "content": ""} if only_calls and isinstance(fields, dict) else fields


class ChatRequest(OpenAIRequest):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


Request = InputsRequest | CompletionRequest | ChatRequest

# In the order in which the stock handlers look for them.
SCHEMAS: dict[str, type[Request]] = {"prompt": CompletionRequest, "inputs": InputsRequest, "messages": ChatRequest}


def parse_request(body: bytes) -> Request:
    fields = read_json(body)
    schema = next((SCHEMAS[key] for key in SCHEMAS if isinstance(fields, dict) and key in fields), None)
    if schema is None:
        raise bad_input("the body must be a JSON object with inputs, messages or prompt")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        # Besides fields and indices, a location names the member of a union that was tried.
        place = ".".join(str(part) for part in fault["loc"] if isinstance(part, int) or part.isidentifier())
        reason = fault["msg"].removeprefix("Value error, ")
        raise bad_input(f"{place}: {reason}" if place else reason) from None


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
