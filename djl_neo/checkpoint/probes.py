"""A checkpoint's most likely next tokens after a few dozen prefixes: what a runtime's self-test is compared with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.checkpoint.replay import replay
from djl_neo.host.compute import release_gpu_memory
from djl_neo.quantize.simulation import Head

_SHORTEST_PREFIX = 8
_PREFIX_STEP = 5
_TOP_TOKENS = 5


def prompt_ids(prompts: Sequence[Sequence[int]]) -> Tensor:
    """[prompts, T], cut to the shortest."""
    length = min(map(len, prompts), default=0)
    return torch.tensor([list(prompt[:length]) for prompt in prompts], dtype=torch.int64).view(len(prompts), length)


def describe_probes(head: Head, ids: Tensor, hidden: Tensor) -> list[dict[str, Any]]:
    """From the last layer's hidden states [prompts, T, H] for ids [prompts, T]."""
    ends = range(_SHORTEST_PREFIX, ids.shape[1] + 1, _PREFIX_STEP)
    if not ends:
        return []
    last_states = hidden[:, [end - 1 for end in ends]].flatten(0, 1)
    top = head.log_probabilities(last_states).topk(_TOP_TOKENS)
    prefixes = [prompt[:end] for prompt in ids.tolist() for end in ends]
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
    ids = prompt_ids(prompts)
    head, hidden = replay(folder, ids, trust_remote_code)
    probes = describe_probes(head, ids, hidden)
    del head
    release_gpu_memory()
    return probes
