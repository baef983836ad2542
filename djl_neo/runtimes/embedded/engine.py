"""Generates tokens for one job at a time, with a model, its tokenizer and its KV cache."""

import logging
import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.errors import InputError, NeoError
from djl_neo.host.cores import allowed_cores
from djl_neo.model.processor import Processor
from djl_neo.model.sample import fitted
from djl_neo.model.tower import map_tensors, moved
from djl_neo.model.weights import is_finite
from djl_neo.runtimes import TORCH_DTYPES
from djl_neo.runtimes.embedded import LONGEST_DEFAULT_SEQUENCE
from djl_neo.runtimes.embedded.grammar import Grammar
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.embedded.sampling import Sampler
from djl_neo.runtimes.limits import context_length, rope_settings, rope_type, sequence_length
from djl_neo.runtimes.requests.job import Job, Score, Token
from djl_neo.runtimes.requests.served import ServedModel
from djl_neo.runtimes.requests.text import Transcript
from djl_neo.runtimes.serving import ServingOptions

logger = logging.getLogger(__name__)

# A prompt passes through the layers in pieces, so that its length does not decide the memory for activations.
PREFILL_TOKENS = 256


class Engine(ServedModel):
    def __init__(self, folder: Path, options: ServingOptions) -> None:
        torch.set_num_threads(allowed_cores())
        super().__init__(Path(folder), options)
        dtype = getattr(torch, TORCH_DTYPES[options.dtype]) if options.dtype in TORCH_DTYPES else None
        self.model = model = load_model(folder, dtype, trust_remote_code=options.trust_remote_code)

        self.vocab_size = model.config.shape.vocab_size
        context = context_length(model.config)
        self.max_seq_len = sequence_length(options, min(context, LONGEST_DEFAULT_SEQUENCE), context)
        self.max_input_len = options.max_input_len or max(self.max_seq_len - (options.max_output_len or 1), 1)
        cache_bytes = self.max_seq_len * model.config.shape.kv_values * model.dtype.itemsize
        logger.info("The KV cache holds %d tokens in %.1f MiB.", self.max_seq_len, cache_bytes / 2**20)
        try:
            self.sequence = model.sequence(self.max_seq_len, options.bucket_size, options.bucket_internal)
        except RuntimeError as error:
            raise InputError(
                f"A KV cache of {self.max_seq_len} tokens takes {cache_bytes / 2**30:.1f} GiB, which is not free; "
                "lower option.max_seq_len."
            ) from error

        # Under these kinds of RoPE, a position's rotation depends on the length of the whole sequence.
        rope = rope_settings(model.config)
        self._short_rope_length = None
        if "long_factor" in rope:
            self._short_rope_length = (rope | model.config.text).get("original_max_position_embeddings")
        self._rope_varies_beyond = self._short_rope_length or math.inf
        if rope_type(model.config) == "dynamic":
            self._rope_varies_beyond = model.config.shape.max_positions

    @cached_property
    def processor(self) -> Processor | None:
        config = self.model.config
        return Processor(config.path.parent, config.trust_remote_code) if config.takes_images else None

    def generate(self, job: Job) -> Generator[Token, None, None]:
        with self.adapters[job.adapter].applied(self.model) if job.adapter else nullcontext():
            yield from self._generate(job)

    @torch.inference_mode()
    def _generate(self, job: Job) -> Iterator[Token]:
        sampler, transcript = Sampler(job.sampling, job.prompt_ids), Transcript(job, self.tokenizer, self.eos_ids)
        images = self._image_inputs(job)
        logits, prompt_scores = self.prefill(job.prompt_ids, job.alternatives if job.score_prompt else None, images)
        grammar = Grammar(job.schema, self.tokenizer, len(logits), self.eos_ids) if job.schema else None
        while True:
            if grammar and transcript.is_guided:
                chosen = sampler.choose(grammar.masked(logits))
                grammar.advance(chosen)
            else:
                chosen = sampler.choose(logits)
            score = None if job.alternatives is None else scores(logits[None], [chosen], job.alternatives)[0]
            token = transcript.add(chosen, score, prompt_scores)
            yield token
            if token.finish_reason:
                return
            prompt_scores = []
            if len(job.prompt_ids) + transcript.count - 1 == self._short_rope_length:
                logits, _ = self.prefill(job.prompt_ids + sampler.chosen, None, images)  # the cached keys no longer fit
            else:
                logits = self.decode(chosen)

    def _image_inputs(self, job: Job) -> dict[str, Any]:
        if not job.images:
            return {}
        self.model.load_tower()
        inputs = fitted(job.images(), torch.tensor(job.prompt_ids))
        return map_tensors(partial(moved, self.model.device, self.model.dtype), inputs)

    def prefill(
        self, prompt_ids: list[int], alternatives: int | None, images: Mapping[str, Any] | None = None
    ) -> tuple[Tensor, list[Score]]:
        """Fills the cache afresh. Gives the logits [V] after the prompt, and the prompt's own scores if asked to."""
        self.sequence.begin(images or {})
        in_pieces = self.sequence.takes_pieces and not images and len(prompt_ids) <= self._rope_varies_beyond
        size, prompt_scores = PREFILL_TOKENS if in_pieces else len(prompt_ids), []
        for start in range(0, len(prompt_ids), size):
            piece = prompt_ids[start : start + size]
            logits = self._extend(piece, 1 if alternatives is None else len(piece))
            if alternatives is not None and (following := prompt_ids[start + 1 : start + size + 1]):
                prompt_scores += scores(logits[: len(following)], following, alternatives)
        return self._checked(logits[-1]), prompt_scores

    def decode(self, token: int) -> Tensor:
        """Appends one token."""
        return self._checked(self._extend([token], 1)[0])

    def _extend(self, ids: list[int], keep: int) -> Tensor:
        return self.sequence.extend(torch.tensor([ids], device=self.model.device), keep)[0].float().cpu()

    def _checked(self, logits: Tensor) -> Tensor:
        if not is_finite(logits):
            raise NeoError(f"The model's output is not finite in {self.model.dtype}; try option.dtype=bf16 or fp32.")
        return logits


def scores(logits: Tensor, ids: list[int], alternatives: int) -> list[Score]:
    """The scores of `ids` under logits [T, V]."""
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(ids)[:, None])[:, 0].tolist()
    best, best_ids = logprobs.topk(alternatives)
    return [
        Score(token, logprob, list(map(Score, others, values)))
        for token, logprob, others, values in zip(ids, own, best_ids.tolist(), best.tolist(), strict=True)
    ]
