"""Defines what a runtime is asked to generate, and the tokens that it answers with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from djl_neo.evaluate.distance import Prediction


@dataclass(frozen=True)
class Sampling:
    """The defaults choose greedily."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None


@dataclass(frozen=True)
class Job:
    prompt_ids: list[int]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    stops: Sequence[str] = ()
    stop_ids: frozenset[int] = frozenset()
    alternatives: int | None = None  # how many of the likeliest tokens a Score lists; None for no scores
    score_prompt: bool = False
    adapter: str | None = None
    shown: Mapping[int, str] = field(default_factory=dict)  # the special tokens that stay in the text
    keeps_stop: bool = False  # the stop sequence stays in the text
    schema: str | None = None  # the JSON schema that the reply must follow
    schema_after: str | None = None  # a pattern for the text up to which it need not, such as the end of reasoning
    images: Callable[[], Mapping[str, Any]] | None = None  # makes the model's keyword arguments for the prompt's


@dataclass(frozen=True)
class Score:
    """A token's log-probability under the model, before penalties and temperature."""

    id: int
    logprob: float
    alternatives: Sequence["Score"] = ()

    @property
    def logprobs(self) -> dict[int, float]:
        return {each.id: each.logprob for each in self.alternatives}


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # what can be sent now, which need not be this token's own
    score: Score | None
    prompt_scores: Sequence[Score]  # on the first token, of all the prompt's but its first
    finish_reason: str | None  # on the last token: "stop" or "length"
    stop_reason: str | int | None  # the stop sequence, or the id if it is not an EOS

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.id, self.score.logprobs if self.score else {})
