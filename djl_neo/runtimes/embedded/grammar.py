"""Masks the logits of tokens that would take a reply out of its JSON schema, with llguidance."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from djl_neo.errors import NeoError


@lru_cache(maxsize=1)
def _vocabulary(tokenizer: Any, size: int) -> Any:
    """It takes about a second to build, so the first request that needs it pays for all."""
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer, max(size, len(tokenizer)))


class Grammar:
    """One reply's place in its schema."""

    def __init__(self, schema: str, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        from llguidance import LLMatcher

        grammar = LLMatcher.grammar_from_json_schema(schema)
        self.matcher = LLMatcher(_vocabulary(tokenizer, vocab_size), grammar, log_level=0)
        self.eos_ids = [token for token in eos_ids if token < vocab_size]

    def masked(self, logits: Tensor) -> Tensor:
        """logits: [V]. Any of the model's EOS tokens may end the JSON, though llguidance knows only one."""
        allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)] > 0
        if self.matcher.is_error():
            raise NeoError(f"The schema could not be followed: {self.matcher.get_error().splitlines()[0]}")
        allowed[self.eos_ids] = self.matcher.is_accepting()
        return logits.masked_fill(~allowed, -torch.inf)

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
