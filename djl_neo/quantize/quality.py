"""What quantization lost, from the final hidden states of the original and the quantized models on held-out text."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from djl_neo.quantize.recipe import LOGITS_AT_ONCE
from djl_neo.quantize.simulation import Head

_WORST_LAYERS = 3
_FIRST_RANGE_BITS = 5
# JSON has no infinity, and a broken model must still get figures that fail every limit.
_WORST_NATS = 50.0


def layer_loss(original: Tensor, quantized: Tensor) -> Tensor:
    """The squared error of one layer's output [..., H] as a share of its size, averaged over tokens."""
    shares = (quantized - original).square().sum(-1) / original.square().sum(-1).clamp(min=1e-20)
    return _bounded(shares).mean()


def measure(
    head: Head,
    ids: Tensor,
    original: Tensor,
    quantized: Sequence[Tensor],
    layer_losses: Sequence[Sequence[float]],
    answers: Tensor | None = None,
) -> list[dict[str, Any]]:
    """The figures of each quantized model. Ids are [windows, T] and hidden states [windows, T, H].

    `answers` [windows, T] marks the tokens that an assistant spoke.
    """
    device = head.device
    step = max(64, LOGITS_AT_ONCE // head.vocab_size)
    following = ids.roll(-1, 1).flatten().to(device)[:, None]
    # By model and token: the KL, whether the top tokens agree, and both models' surprise at the true next token.
    figures = torch.empty(len(quantized), 4, ids.numel(), device=device)
    for start in range(0, ids.numel(), step):
        tokens = slice(start, start + step)
        reference = head.log_probabilities(original.flatten(0, 1)[tokens])
        probabilities, top = reference.exp(), reference.max(1, keepdim=True).indices
        for states, (kl, agrees, surprise, reference_surprise) in zip(quantized, figures[..., tokens], strict=True):
            predicted = head.log_probabilities(states.flatten(0, 1)[tokens])
            agrees.copy_(predicted.gather(1, top)[:, 0] == predicted.amax(1))
            surprise.copy_(-predicted.gather(1, following[tokens])[:, 0])
            reference_surprise.copy_(-reference.gather(1, following[tokens])[:, 0])
            kl.copy_(-predicted.sub_(reference).mul_(probabilities).sum(1))
    by_window = _bounded(figures).unflatten(2, ids.shape).cpu().double()
    return [
        _summary(model, losses) | _of_assistant(model, answers)
        for model, losses in zip(by_window, layer_losses, strict=True)
    ]


def _summary(figures: Tensor, losses: Sequence[float]) -> dict[str, Any]:
    """From one model's figures [4, windows, T]."""
    kl, agrees = figures[:2]
    surprise, reference_surprise = figures[2:, :, :-1]  # a window's last token predicts nothing
    ratio = math.exp((surprise - reference_surprise).mean())
    return {
        "kl": max(0.0, float(kl.mean())),
        "kl_margin": margin(kl),
        "top1": float(agrees.mean()),
        "top1_margin": margin(agrees),
        "perplexity": math.exp(surprise.mean()),
        "reference_perplexity": math.exp(reference_surprise.mean()),
        "perplexity_increase": 100 * (ratio - 1),
        "perplexity_increase_margin": 100 * ratio * margin(surprise - reference_surprise),
        "tokens": kl.numel(),
        "layers": [{"layer": layer, "loss": loss} for layer, loss in enumerate(losses)],
        "worst_layers": sorted(range(len(losses)), key=lambda layer: -losses[layer])[:_WORST_LAYERS],
        "positions": _by_position(kl),
    }


def _by_position(kl: Tensor) -> list[dict[str, Any]]:
    """In ranges that double."""
    length = kl.shape[1]
    edges = [0, *(1 << power for power in range(_FIRST_RANGE_BITS, (length - 1).bit_length())), length]
    return [
        {"start": start, "end": end, "kl": max(0.0, float(kl[:, start:end].mean()))} for start, end in pairwise(edges)
    ]


def _of_assistant(figures: Tensor, answers: Tensor | None) -> dict[str, Any]:
    """The figures at a position are about the token after it."""
    if answers is None or not answers[:, 1:].any():
        return {}
    kl, agrees = figures[:2, :, :-1][:, answers[:, 1:]]
    spoken = {"kl": max(0.0, float(kl.mean())), "kl_margin": margin(kl[None]), "top1": float(agrees.mean())}
    return {"assistant": spoken | {"tokens": kl.numel()}}


def margin(values: Tensor) -> float:
    """Half the 95% confidence interval of the mean of values [windows, T].

    Neighbouring tokens are not independent, so the observations are whole windows, or parts of them if they are few.
    """
    parts = values.flatten().tensor_split(min(values.numel(), max(len(values), 8)))
    if len(parts) < 2:
        return 0.0
    freedom = len(parts) - 1
    student = 1.96 + 2.37 / freedom + 2.82 / freedom**2  # the t quantile, by its expansion about the normal one
    return student * float(torch.stack([part.mean() for part in parts]).std()) / math.sqrt(len(parts))


def _bounded(values: Tensor) -> Tensor:
    return values.nan_to_num(_WORST_NATS).clamp(max=_WORST_NATS)
