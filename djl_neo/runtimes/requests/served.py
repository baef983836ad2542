"""A loaded model, as requests see it."""

from pathlib import Path
from typing import Any

from djl_neo.model.source import ModelSource
from djl_neo.runtimes.requests.defaults import read_defaults


class ServedModel:
    """A runtime's own class adds the weights, and states the limits."""

    vocab_size: int
    max_input_len: int
    max_seq_len: int

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.adapters: dict[str, Any] = {}  # by name
        self.defaults = read_defaults(folder)
        self.tokenizer = ModelSource(str(folder), trust_remote_code=trust_remote_code).tokenizer()
        self.eos_ids = frozenset([*self.defaults.eos_ids, self.tokenizer.eos_token_id]) - {None}

    @property
    def longest_prompt(self) -> int:
        return min(self.max_input_len, self.max_seq_len - 1)
