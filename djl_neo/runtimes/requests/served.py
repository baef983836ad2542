"""Describes a loaded model to requests: its names, tokenizer, limits and generation defaults."""

from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from djl_neo.errors import InputError
from djl_neo.model.files import read_json
from djl_neo.model.mistral_chat import formats_chats_itself
from djl_neo.model.source import ModelSource
from djl_neo.runtimes.requests.chat_options import HARMONY, read_chat_options
from djl_neo.runtimes.requests.formatters import Formatters
from djl_neo.runtimes.requests.schemas import DEFAULT_MODEL, SamplingFields
from djl_neo.runtimes.serving import ServingOptions

# What clients send for a server's only model: LMI's name, SageMaker's, TGI's, and other placeholders.
USUAL_NAMES = (DEFAULT_MODEL, "model", "tgi", "default", "base", "")


class GenerationConfig(SamplingFields):
    eos_token_id: int | list[int] | None = None

    @property
    def eos_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def read_defaults(folder: Path) -> GenerationConfig:
    """An older model has these fields in its config.json."""
    path = folder / "generation_config.json"
    path = path if path.is_file() else folder / "config.json"
    try:
        return GenerationConfig.model_validate(read_json(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{path} gives {fault['loc'][0]} as {fault['input']!r:.80} ({fault['msg']}); correct it, or remove it."
        ) from None


class ServedModel:
    """A runtime's own class adds the weights, and states the limits."""

    vocab_size: int
    max_input_len: int
    max_seq_len: int

    def __init__(self, folder: Path, options: ServingOptions) -> None:
        self.adapters: dict[str, Any] = {}  # by name
        self.takes_adapters = options.enable_lora  # or once had one, which clients may go on asking for
        self.base_names: set[str] = set()
        self.answer_to(*USUAL_NAMES, folder, options.model_id)
        self.defaults = read_defaults(folder)
        self.tokenizer = ModelSource(str(folder), trust_remote_code=options.trust_remote_code).tokenizer()
        self.eos_ids = frozenset([*self.defaults.eos_ids, self.tokenizer.eos_token_id]) - {None}
        self.formatters = Formatters()  # a worker loads them, since model.py may import djl_python
        self.chat = read_chat_options(options.passthrough, options.home)
        if self.chat.template:
            if formats_chats_itself(self.tokenizer):
                raise InputError(
                    "This model's tokenizer formats chats without a template; remove option.chat_template."
                )
            self.tokenizer.chat_template = self.chat.template
        self.speaks_harmony = {*HARMONY.markers} <= {*self.special_tokens.values()}
        if self.speaks_harmony:  # the first generation_config.json of gpt-oss lacks the token that ends a call
            self.eos_ids |= {token for token, text in self.special_tokens.items() if text == "<|call|>"}
        elif self.chat.needs_harmony:
            raise InputError(
                "The parsers openai and openai_gptoss read gpt-oss's channels, and this model has no tokens for them; "
                "set option.tool_call_parser and option.reasoning_parser to the model's own layout."
            )

    @property
    def processor(self) -> Any:
        """For images, where both the model and the runtime take them."""
        return None

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that decoding leaves out, by id."""
        added = {} if formats_chats_itself(self.tokenizer) else self.tokenizer.added_tokens_decoder
        ids = sorted({*self.tokenizer.all_special_ids, *(token for token, each in added.items() if each.special)})
        return dict(zip(ids, self.tokenizer.convert_ids_to_tokens(ids), strict=True))

    def answer_to(self, *names: object) -> None:
        """Adds names for the base model. A path or a Hub id counts whole and by its last part."""
        texts = [str(name).strip().lower() for name in names if name is not None]
        self.base_names |= {*texts, *(Path(text).name for text in texts)}

    @property
    def longest_prompt(self) -> int:
        return min(self.max_input_len, self.max_seq_len - 1)
