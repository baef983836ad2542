"""Samples the next token from logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from djl_neo.runtimes.requests.job import Sampling


class Sampler:
    """One request's choices. It has a generator of its own, so a seed means the same whatever else is served."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int]) -> None:
        self.sampling = sampling
        self.prompt_ids = list(prompt_ids)
        self.chosen: list[int] = []
        self.generator = torch.Generator()
        if sampling.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(sampling.seed)

    def choose(self, logits: Tensor) -> int:
        """logits: [V], float32, on the CPU."""
        logits = self.penalized(logits)
        if self.sampling.temperature == 0:
            token = int(logits.numpy().argmax())  # several times quicker than torch's
        else:
            token = int(torch.multinomial(probabilities(logits, self.sampling), 1, generator=self.generator))
        self.chosen.append(token)
        return token

    def penalized(self, logits: Tensor) -> Tensor:
        """As in vLLM, the repetition penalty counts the prompt, and the other two count only the reply."""
        sampling = self.sampling
        if sampling.repetition_penalty != 1:
            seen = torch.tensor(self.prompt_ids + self.chosen)
            scores, penalty = logits[seen], sampling.repetition_penalty
            logits = logits.scatter(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        if self.chosen and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.bincount(torch.tensor(self.chosen), minlength=len(logits))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        return logits


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The distribution [V] that temperature, top_k, top_p and min_p leave, applied in that order."""
    # In float64 and from the maximum down, so that no temperature above zero overflows.
    logits = (logits.double() - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    shares = logits.softmax(-1)
    if sampling.top_p < 1:
        falling, order = shares.sort(descending=True)
        shares[order[falling.cumsum(-1) - falling >= sampling.top_p]] = 0
    shares[shares < sampling.min_p * shares.max()] = 0
    return shares / shares.sum()
