"""Builds for vLLM, and how far vLLM's reading of one is from the embedded runtime's."""

from dataclasses import dataclass
from unittest.mock import patch

import torch

from djl_neo import pipeline
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.vllm import preflight
from djl_neo.server.selftest import judge, served_loss
from djl_neo.settings.sources import load_settings
from tests.runtimes.real_vllm.process import in_vllm
from tests.tiny_models import random_sequences

# Rounding does not change the format, so builds take the quick kind.
QUICK = {"runtime": "vllm", "rounding": "nearest", "calib_size": "4", "calib_max_seq_length": "64", "eval_size": "0"}
PROMPTS = random_sequences(2, 28, seed=1).tolist()  # longer than the sliding windows
DECODED_TOKENS = 20
NO_FINDINGS = {"unused": [], "unloaded": []}
# Unquantized models lie at about 1, and vLLM's own INT4 kernel for dense linears takes that up to 4.7 on some CPUs.
TOLERATED_NOISES = 6


@dataclass(frozen=True)
class Comparison:
    findings: dict  # the audit's
    distance: float  # of vLLM in bfloat16 from the embedded runtime in float32
    noise: float  # of the embedded runtime in bfloat16 from the same
    prefill: float  # the distance along the prompts alone
    decoding: float  # and over the decoding steps alone. They are two fifths of the tokens, so `distance` shows them

    @property
    def agrees(self):
        return self.distance < TOLERATED_NOISES * self.noise


def build(source, cache, options):
    with patch.object(preflight, "_answer", return_value={}):  # each would import vLLM anew
        return pipeline.build(load_settings(source, QUICK | {"build_cache_dir": cache} | options))


def compare(served, checkpoint):
    """vLLM loads the first folder, and the embedded runtime the second."""
    ids, scores, findings = in_vllm("score", served, PROMPTS, DECODED_TOKENS)
    exact, rough = (
        load_model(checkpoint, dtype).logits(torch.tensor(ids)).cpu()[:, :-1].log_softmax(-1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    scores, prompt = torch.tensor(scores), len(PROMPTS[0])
    parts = (_distance(exact[:, part], scores[:, part]) for part in (slice(prompt), slice(prompt, None)))
    return Comparison(findings, _distance(exact, scores), _distance(exact, rough), *parts)


def assert_vllm_agrees(built):
    found = compare(built.deployment, built.checkpoint)
    print(f"KL {found.distance:.2e}, which is {found.distance / found.noise:.2f} of the noise")
    assert found.findings == NO_FINDINGS, found
    assert found.agrees, found


def assert_passes_with_room(measurement):
    checks = judge(measurement)
    print(*checks, served_loss(measurement), sep="; ")
    assert measurement.is_scored and len(checks) == 4
    assert all(check.value < 0.75 * check.limit for check in checks), checks


def _distance(exact, other):
    """The KL that a quarter of the tokens exceed. A mean would follow the few whose experts a near-tie decides."""
    return float((exact.exp() * (exact - other)).sum(-1).quantile(0.75))
