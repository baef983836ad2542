"""Probes: a checkpoint's likeliest next tokens after a few dozen prefixes, to which a runtime's self-test is held."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from djl_neo.calibration.source import builtin_data
from djl_neo.calibration.tokens import Encoder
from djl_neo.evaluate.scores import replay
from djl_neo.host.compute import release_gpu_memory
from djl_neo.model.sample import Sample, text_sample
from djl_neo.quantize.walk import Stream

_PROBES, _PROBE_TOKENS = 4, 48
_SHORTEST_PREFIX = 8
_PREFIX_STEP = 5
_TOP_TOKENS = 5


def probe_prompts(tokenizer: Any) -> list[list[int]]:
    """Prompts for a deployment's self-test. They are stored with it, so they never come from the user's text."""
    encoder = Encoder(tokenizer)
    data = builtin_data()  # of which the self-test's limits were measured on the short rows
    rows = replace(data, files=tuple(file for file in data.files if not file.name.startswith("long_"))).rows()
    texts = [row for row in rows if isinstance(row, str) and row.isascii() and len(row) > 600]
    chosen = [texts[number * len(texts) // _PROBES][:600] for number in range(_PROBES)]
    return [(encoder.start + ids)[:_PROBE_TOKENS] for ids in encoder.encode(chosen)]


def probe_samples(prompts: Sequence[Sequence[int]]) -> list[Sample]:
    """Cut to the shortest prompt."""
    length = min(map(len, prompts), default=0)
    return [text_sample(prompt[:length]) for prompt in prompts if length >= _SHORTEST_PREFIX]


def describe_probes(stream: Stream) -> list[dict[str, Any]]:
    """For a stream of `probe_samples` that has passed the last layer."""
    if not stream.samples:
        return []
    ends = range(_SHORTEST_PREFIX, len(stream.samples[0]) + 1, _PREFIX_STEP)
    last_states = torch.cat([states[[end - 1 for end in ends]] for states in stream.states()])
    top = stream.runner.logits(last_states).log_softmax(-1).topk(_TOP_TOKENS)
    prefixes = [sample.ids[:end].tolist() for sample in stream.samples for end in ends]
    return [
        {"prompt_ids": prefix, "top_ids": tokens, "top_probs": [round(share, 5) for share in shares]}
        for prefix, tokens, shares in zip(
            prefixes, top.indices.tolist(), top.values.exp().nan_to_num().tolist(), strict=True
        )
    ]


def compute_probes(
    folder: Path, prompts: Sequence[Sequence[int]], trust_remote_code: bool = False
) -> list[dict[str, Any]]:
    """The probes of a model that we did not quantize."""
    probes = describe_probes(replay(folder, probe_samples(prompts), trust_remote_code))
    release_gpu_memory()
    return probes
