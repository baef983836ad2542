"""Translates a job for the installed release's `TorchSampler`, which takes every field and ignores those it lacks."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from djl_neo.runtimes.requests.job import Job, Sampling, Score
from djl_neo.runtimes.requests.schemas import bad_input
from djl_neo.runtimes.trtllm.version import Release, is_at_least

WITH_TEMPERATURE: Release = (1, 1, math.inf)
WITH_TOP_LOGPROBS: Release = (1, 2, math.inf)
WITH_PENALTIES: Release = (1, 3, 26)  # and with min_p, and a seed for each request
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True)
class SamplingTranslator:
    version: str  # such as 1.3.0rc26

    def has(self, release: Release) -> bool:
        return is_at_least(self.version, release)

    @property
    def llm_keywords(self) -> dict[str, Any]:
        return {} if self.has(WITH_TEMPERATURE) else {"enable_mixed_sampler": True}  # or every request is greedy

    def can_stream(self, job: Job) -> bool:
        """The first releases fail at random when they stream log-probabilities, whose list runs ahead of the tokens."""
        return job.alternatives is None or self.has(WITH_TEMPERATURE)

    def check(self, job: Job) -> None:
        for name, remedy in self._ignored(job.sampling):
            raise bad_input(f"TensorRT-LLM {self.version} ignores {name}; {remedy}")
        most = 0 if job.sampling.temperature else 1
        if (job.alternatives or 0) > most and not self.has(WITH_TOP_LOGPROBS):
            raise bad_input(
                f"TensorRT-LLM {self.version} scores only the token that it chose; "
                f"send {most} for top_logprobs, or for a completion's logprobs"
            )

    def _ignored(self, sampling: Sampling) -> Iterator[tuple[str, str]]:
        overruling = "which also overrules the model's own"
        if not self.has(WITH_PENALTIES):
            for name in (*_PENALTIES, *(("min_p", "seed") if sampling.temperature else ())):
                if getattr(sampling, name) != (neutral := getattr(Sampling(), name)):
                    yield name, "leave it out" if neutral is None else f"send {neutral}, {overruling}"
        if sampling.temperature and not self.has(WITH_TEMPERATURE):
            if sampling.temperature != 1:
                yield "temperature", f"send 1, or 0 to choose greedily, {overruling}"
            if sampling.top_k > 0 and sampling.top_p < 1:
                yield "top_k beside top_p", f"send top_k=-1 or top_p=1, {overruling}"

    def keywords(self, job: Job) -> dict[str, Any]:
        """For `SamplingParams`, all but the number of tokens."""
        sampling = job.sampling
        keywords: dict[str, Any] = {name: getattr(sampling, name) for name in _PENALTIES}
        keywords |= {"ignore_eos": True, "detokenize": False}  # or it would drop the token that stopped it
        if sampling.frequency_penalty or sampling.presence_penalty:
            keywords["prompt_ignore_length"] = len(job.prompt_ids)  # OpenAI's penalties count only the reply
        if job.alternatives is not None:
            keywords["logprobs"] = max(job.alternatives, 1) if self.has(WITH_TOP_LOGPROBS) else 1
        if not sampling.temperature:
            # The first releases score what top_k has left, so that the greedy token would always be certain.
            return keywords | ({"top_k": 1} if self.has(WITH_TEMPERATURE) else {})
        top_k = sampling.top_k if sampling.top_k > 0 else None
        return keywords | {
            "temperature": sampling.temperature,
            "top_k": top_k,
            # With neither filter it may be greedy, and in the first releases any top_p turns top_k off.
            "top_p": None if top_k and not self.has(WITH_TEMPERATURE) else sampling.top_p,
            "min_p": sampling.min_p or None,
            "seed": secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63,  # its default is fixed
        }

    def score(self, job: Job, chosen: int, listed: dict[int, Any]) -> Score | None:
        """None if the library has not listed the chosen token, or has scored it only among those that a filter left."""
        sampling = job.sampling
        is_filtered = sampling.temperature and (sampling.top_k > 0 or sampling.top_p < 1)
        if chosen not in listed or (is_filtered and not self.has(WITH_TEMPERATURE)):
            return None
        # A token that a grammar rules out has minus infinity, which JSON cannot hold.
        possible = (Score(token, each.logprob) for token, each in listed.items() if math.isfinite(each.logprob))
        scores = sorted(possible, key=lambda each: -each.logprob)
        return Score(chosen, listed[chosen].logprob, scores[: job.alternatives])
