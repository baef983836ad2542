"""What quantization lost: the original and the quantized models' predictions on held-out samples, compared."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.host.compute import ComputeDevice, choose_device, using_the_hardware
from djl_neo.model.graph import Layer
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import ModelRunner
from djl_neo.model.sample import Sample
from djl_neo.quantize.fake_quant import as_served
from djl_neo.quantize.walk import Step, Stream, layer_module, logit_rows, walk

Quality = dict[str, Any]
Outputs = tuple[ModelRunner, Tensor]  # a model's head, and its last layer's states [tokens, ...]

_LAYER_LOSS_TOKENS = 128  # at least so many measure each layer's own loss
_WORST_LAYERS = 3
_FIRST_RANGE_BITS = 5
_FEWEST_PARTS = 8
# JSON has no infinity, and a broken model must still get figures that fail every limit.
_WORST_NATS = 50.0


class Comparison:
    """Held-out samples on their way through the original model and through quantized ones, a layer at a time."""

    def __init__(
        self, original: LazyModel, quantized: Sequence[LazyModel], samples: Sequence[Sample], compute: ComputeDevice
    ) -> None:
        """Of the `quantized` models only the embeddings and heads are read. One that has the original's is that."""
        self._samples, self._vocab_size = samples, original.vocab_size
        self._first = 1 + sum(tokens < _LAYER_LOSS_TOKENS for tokens in accumulate(map(len, samples)))

        def start(model: LazyModel) -> Stream:
            return Stream(model.runner(compute.device), samples, compute, padded=True, apart=self._first)

        self.original = start(original)
        self._quantized = [self.original.fork() if model is original else start(model) for model in quantized]
        self._layer_losses: list[list[float]] = [[] for _ in quantized]

    def advance_original(self, step: Step) -> None:
        self._layer_input = self.original.fork(self._first)
        if self._samples:
            self.original.advance(step.layer, step.module())

    def advance(self, number: int, layer: Layer, module: nn.Module) -> None:
        """Moves a quantized model through the layer that the original has just passed."""
        if self._samples:
            self._quantized[number].advance(layer, module)
            alone = self._layer_input.fork()  # from the original's input, so that only this layer's error counts
            alone.advance(layer, module)
            output = alone.states()
            expected = self.original.fork(self._first).states()
            self._layer_losses[number].append(_layer_loss(torch.cat(expected), torch.cat(output)))

    def qualities(self) -> Sequence[Quality | None]:
        if not self._samples:
            return [None] * len(self._quantized)
        original, *quantized = ((each.runner, torch.cat(each.states())) for each in (self.original, *self._quantized))
        figures = token_figures(self._samples, original, quantized, self._vocab_size, self.original.device)
        pairs = zip(figures, self._layer_losses, strict=True)
        return [summarize(self._samples, each) | _by_layer(losses) for each, losses in pairs]


def score(folder: Path, source: Path, samples: Sequence[Sample], trust_remote_code: bool = False) -> Quality | None:
    """The figures that a build gives, for a checkpoint that exists."""
    if not samples:
        return None
    checkpoint, compute = Checkpoint(folder, trust_remote_code), choose_device()
    original = LazyModel(source, trust_remote_code)
    with using_the_hardware():
        comparison = Comparison(original, [checkpoint.model], samples, compute)
        for step, layer in zip(walk(original, compute), checkpoint.model.layers, strict=True):
            comparison.advance_original(step)
            del step.weights
            comparison.advance(0, layer, as_served(_stored_module(checkpoint, layer, compute), checkpoint.config.dtype))
        return comparison.qualities()[0]


def replay(folder: Path, samples: Sequence[Sample], trust_remote_code: bool = False) -> Stream:
    """The samples after the last layer of a stored model, with its scheme's numerics."""
    checkpoint, compute = Checkpoint(folder, trust_remote_code), choose_device()
    if obstacle := checkpoint.model.graph.obstacle:
        raise InputError(obstacle)
    with using_the_hardware():
        stream = Stream(checkpoint.model.runner(compute.device), samples, compute)
        for layer in checkpoint.model.layers:
            stream.advance(layer, _stored_module(checkpoint, layer, compute))
    return stream


def _stored_module(checkpoint: Checkpoint, layer: Layer, compute: ComputeDevice) -> nn.Module:
    weights = checkpoint.layer(layer).map(lambda tensor: tensor.to(compute.device))
    return layer_module(layer, weights, checkpoint.scheme, compute)


def token_figures(
    samples: Sequence[Sample], original: Outputs, quantized: Sequence[Outputs], vocab_size: int, device: torch.device
) -> Tensor:
    """[models, 4, tokens], over the samples in order.

    The four are the KL, whether the top tokens agree, and the quantized and the original model's negative
    log-probability of the true next token.
    """

    def log_probabilities(outputs: Outputs, tokens: slice) -> Tensor:
        runner, states = outputs
        return runner.logits(states[tokens]).to(device).log_softmax(-1)

    following = torch.cat([sample.ids.roll(-1) for sample in samples]).to(device)[:, None]
    figures, step = torch.empty(len(quantized), 4, len(following), device=device), logit_rows(vocab_size)
    for start in range(0, len(following), step):
        tokens = slice(start, start + step)
        reference = log_probabilities(original, tokens)
        probabilities, top = reference.exp(), reference.max(1, keepdim=True).indices
        for outputs, (kl, agrees, nll, reference_nll) in zip(quantized, figures[..., tokens], strict=True):
            predicted = log_probabilities(outputs, tokens)
            agrees.copy_(predicted.gather(1, top)[:, 0] == predicted.amax(1))
            nll.copy_(-predicted.gather(1, following[tokens])[:, 0])
            reference_nll.copy_(-reference.gather(1, following[tokens])[:, 0])
            kl.copy_(-predicted.sub_(reference).mul_(probabilities).sum(1))
    return _bounded(figures).cpu().double()


def summarize(samples: Sequence[Sample], figures: Tensor) -> Quality:
    """From one model's `token_figures`."""
    kl, agrees, nll, reference_nll = (row.split(list(map(len, samples))) for row in figures)
    # A sample's last token predicts nothing that is known.
    excess = [(own - reference)[:-1] for own, reference in zip(nll, reference_nll, strict=True)]
    reference_mean = _mean([each[:-1] for each in reference_nll])
    ratio = math.exp(_mean(excess))
    quality = _divergence(kl, agrees) | {
        "top1_margin": margin(agrees),
        "perplexity": math.exp(reference_mean) * ratio,
        "reference_perplexity": math.exp(reference_mean),
        "perplexity_increase": 100 * (ratio - 1),
        "perplexity_increase_margin": 100 * ratio * margin(excess),
        "positions": _by_position(kl),
    }
    # The figures at a position are about the token after it.
    answers = [(number, sample.answer[1:]) for number, sample in enumerate(samples) if sample.answer is not None]
    if answers := [(number, mask) for number, mask in answers if mask.any()]:
        quality["assistant"] = _divergence(*([row[n][:-1][mask] for n, mask in answers] for row in (kl, agrees)))
    return quality


def margin(values: Sequence[Tensor]) -> float:
    """Half the 95% confidence interval of the mean over all tokens, from each sample's values.

    Neighbouring tokens are not independent, so the observations are whole samples, or equal parts if those are few.
    """
    parts, joined = [each for each in values if len(each)], torch.cat(list(values))
    if len(parts) < _FEWEST_PARTS:
        parts = list(joined.tensor_split(max(1, min(len(joined), _FEWEST_PARTS))))
    if not (freedom := len(parts) - 1):
        return 0.0
    student = 1.96 + 2.37 / freedom + 2.82 / freedom**2  # the t quantile, by its expansion about the normal one
    mean = joined.mean()
    residuals = torch.stack([(part - mean).sum() for part in parts])  # the ratio estimator, for unequal sizes
    return student * float(residuals.norm()) * math.sqrt(len(parts) / freedom) / len(joined)


def _divergence(kl: Sequence[Tensor], agrees: Sequence[Tensor]) -> Quality:
    return {"kl": max(0.0, _mean(kl)), "kl_margin": margin(kl), "top1": _mean(agrees), "tokens": sum(map(len, kl))}


def _by_position(kl: Sequence[Tensor]) -> list[dict[str, Any]]:
    """In ranges that double."""
    length = max(map(len, kl))
    edges = [0, *(1 << power for power in range(_FIRST_RANGE_BITS, (length - 1).bit_length())), length]
    return [
        {"start": start, "end": end, "kl": max(0.0, _mean([each[start:end] for each in kl]))}
        for start, end in pairwise(edges)
    ]


def _by_layer(losses: Sequence[float]) -> Quality:
    return {
        "layers": [{"layer": layer, "loss": loss} for layer, loss in enumerate(losses)],
        "worst_layers": sorted(range(len(losses)), key=lambda layer: -losses[layer])[:_WORST_LAYERS],
    }


def _layer_loss(original: Tensor, quantized: Tensor) -> float:
    """The squared error of one layer's output [..., H] as a share of its size, averaged over tokens."""
    shares = (quantized - original).square().sum(-1) / original.square().sum(-1).clamp(min=1e-20)
    return float(_bounded(shares).mean())


def _mean(values: Sequence[Tensor]) -> float:
    return float(torch.cat(list(values)).mean())


def _bounded(values: Tensor) -> Tensor:
    return values.nan_to_num(_WORST_NATS).clamp(max=_WORST_NATS)
