"""Runs held-out samples through an original model and quantized ones, and compares their predictions."""

import logging
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn

from djl_neo.calibration.held_out import Reserve
from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.errors import InputError
from djl_neo.evaluate import FEWEST_SURE, MAX_CHANGED_REPLIES
from djl_neo.evaluate.quality import Quality, Scores, bounded, shared_prefixes
from djl_neo.formats.scheme import Scheme
from djl_neo.host.compute import ComputeDevice, choose_device, using_the_hardware
from djl_neo.model.features import with_image_features
from djl_neo.model.graph import Layer
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import ModelRunner
from djl_neo.model.sample import Sample, count_tokens
from djl_neo.quantize.fake_quant import as_served
from djl_neo.quantize.walk import Step, Stream, layer_module, logit_rows, walk

log = logging.getLogger(__name__)

Outputs = tuple[ModelRunner, Tensor]  # a model's head, and its last layer's states [tokens, ...]

_LAYER_LOSS_TOKENS = 128  # at least so many measure each layer's own loss
_LAST_BIT = 2.0**-9  # the relative error of rounding to bfloat16
_MARGIN = 1 / 5  # of the KL, that is aimed for
_SURE_IF_CLOSE = 256  # replies that are wanted where the changed ones are near their limit
_SURPLUS = 1.3  # over the text that seems to be needed for it, since that is itself an estimate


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
        self.layer_losses: list[list[float]] = [[] for _ in quantized]

    @property
    def streams(self) -> list[Stream]:
        return [self.original, *self._quantized]

    @property
    def runners(self) -> list[ModelRunner]:
        """The quantized models'."""
        return [stream.runner for stream in self._quantized]

    def dither(self, number: int, schemes: Iterable[Scheme]) -> None:
        """Before the first layer, gives each request a draw of its own from the noise of 4-bit activations.

        A last bit's difference decides how those round, so each runtime has another draw. Requests that share a system
        prompt would share ours, and its luck would move every figure alike, by up to a factor of three.
        """
        if not any(scheme.input_format and scheme.input_format.bits == 4 for scheme in schemes):
            return
        stream = self._quantized[number]
        for batch in stream.batches:
            for row, sample in enumerate(self._samples[member] for member in batch.members):
                if sample.replies is not None:
                    states = batch.hidden.select(stream.runner.token_axis, row)
                    seed = zlib.crc32(str(sample.ids.tolist()).encode())
                    states *= 1 + _LAST_BIT * torch.randn(states.shape, generator=torch.Generator().manual_seed(seed))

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
            self.layer_losses[number].append(_layer_loss(torch.cat(expected), torch.cat(output)))

    def scores(self) -> list[Scores]:
        if not self._samples:
            return []
        original, *quantized = ((each.runner, torch.cat(each.states())) for each in (self.original, *self._quantized))
        figures = token_figures(self._samples, original, quantized, self._vocab_size, self.original.device)
        return [Scores(self._samples, *each) for each in zip(figures, self.layer_losses, strict=True)]


class Scorer:
    """Scores checkpoints that exist."""

    def __init__(self, original: LazyModel, folders: Sequence[Path], own_heads: bool = True) -> None:
        """Without `own_heads`, all take the original's unless theirs is quantized, which spares memory."""
        self._original = original
        self.checkpoints = [Checkpoint(folder, original.config.trust_remote_code) for folder in folders]
        self._own_heads = own_heads

    def score(self, samples: Sequence[Sample]) -> list[Scores]:
        original, checkpoints, compute = self._original, self.checkpoints, choose_device()
        original.check_tokens(samples)
        with using_the_hardware():
            samples = with_image_features(original, samples, compute)  # by the original's tower, for all models
            heads = [each.model if self._own_heads else original.with_tables(each.model.tables) for each in checkpoints]
            comparison = Comparison(original, heads, samples, compute)
            for number, each in enumerate(checkpoints):
                comparison.dither(number, each.schemes.by_target.values() if each.schemes else ())
            for place, step in enumerate(walk(original, compute)):
                comparison.advance_original(step)
                del step.weights
                for number, each in enumerate(checkpoints):
                    layer = each.model.layers[place]
                    comparison.advance(number, layer, as_served(stored_module(each, layer, compute), each.config.dtype))
            return comparison.scores()

    def conclude(self, scores: list[Scores], reserve: Reserve) -> list[Quality]:
        """The figures, after scoring whatever more they need. All checkpoints get the same samples."""
        spare, qualities = iter(reserve.unseen), [each.quality() for each in scores]
        while scores and (shortfall := max(map(_shortfall, qualities))) > 1:
            wanted, more = count_tokens(scores[0].samples) * (_SURPLUS * shortfall - 1), []
            while wanted > 0 and (sample := next(spare, None)):
                more.append(sample)
                wanted -= len(sample)
            if not more:
                break
            scores = self._extended(scores, more, "for a tighter margin")
            qualities = [each.quality() for each in scores]

        # Replies that calibration saw change less often than others, so they can only count against a checkpoint.
        def is_in_doubt(quality: Quality) -> bool:
            replies = quality.get("replies")
            if not replies or replies["sure"] < FEWEST_SURE:
                return reserve.held_out_too_few
            return MAX_CHANGED_REPLIES / 2 < _percent_changed(replies) <= MAX_CHANGED_REPLIES

        if any(map(is_in_doubt, qualities)) and (seen := list(reserve.seen)):
            for quality, each in zip(qualities, self._extended(scores, seen, "to count replies"), strict=True):
                replies = each.quality().get("replies")
                if is_in_doubt(quality) and replies and _percent_changed(replies) > MAX_CHANGED_REPLIES:
                    quality |= {"replies": replies, "seen_requests": len(seen)}
        return qualities

    def _extended(self, scores: list[Scores], more: Sequence[Sample], reason: str) -> list[Scores]:
        log.info("Scoring %s more tokens, %s", f"{count_tokens(more):,}", reason)
        return [
            replace(old, samples=[*old.samples, *more], figures=torch.cat([old.figures, new.figures], 1))
            for old, new in zip(scores, self.score(more), strict=True)
        ]


def _shortfall(quality: Quality) -> float:
    """How many times as much text a tight margin would take, and a clear count of the changed replies."""
    judged, replies = quality.get("assistant") or quality.get("plain_text") or quality, quality.get("replies")
    for_kl = (judged["kl_margin"] / judged["kl"] / _MARGIN) ** 2 if judged["kl"] else 0.0
    is_close = replies and 1 / 2 < _percent_changed(replies) / MAX_CHANGED_REPLIES < 2
    return max(for_kl, _SURE_IF_CLOSE / replies["sure"] if replies and is_close else 0.0)


def _percent_changed(replies: dict[str, int]) -> float:
    return 100 * replies["changed"] / max(replies["sure"], 1)


def replay(folder: Path, samples: Sequence[Sample], trust_remote_code: bool = False) -> Stream:
    """The samples after the last layer of a stored model, with its scheme's numerics."""
    checkpoint, compute = Checkpoint(folder, trust_remote_code), choose_device()
    if obstacle := checkpoint.model.graph.obstacle:
        raise InputError(obstacle)
    with using_the_hardware():
        samples = with_image_features(checkpoint.model, samples, compute)
        stream = Stream(checkpoint.model.runner(compute.device), samples, compute)
        for layer in checkpoint.model.layers:
            stream.advance(layer, stored_module(checkpoint, layer, compute))
    return stream


def stored_module(checkpoint: Checkpoint, layer: Layer, compute: ComputeDevice) -> nn.Module:
    weights = checkpoint.layer(layer).map(lambda tensor: tensor.to(compute.device))
    return layer_module(layer, weights, checkpoint.scheme, compute)


def token_figures(
    samples: Sequence[Sample], original: Outputs, quantized: Sequence[Outputs], vocab_size: int, device: torch.device
) -> Tensor:
    """[models, 4, tokens]: each one's `Scores.figures`. A prefix that samples share goes through the heads once."""

    def log_probabilities(outputs: Outputs, tokens: Tensor) -> Tensor:
        runner, states = outputs
        return runner.logits(states[tokens]).to(device).log_softmax(-1)

    # No figure counts what is predicted within an image, so all those positions share the first one's.
    counts = torch.cat([sample.predicts_text for sample in samples])
    distinct, places = (shared_prefixes(samples) * counts).unique(return_inverse=True)
    following = torch.cat([sample.ids.roll(-1) * sample.predicts_text for sample in samples])[distinct].to(device)[
        :, None
    ]
    figures, step = torch.empty(len(quantized), 4, len(distinct), device=device), logit_rows(vocab_size)
    for tokens, true, part in zip(distinct.split(step), following.split(step), figures.split(step, 2), strict=True):
        reference = log_probabilities(original, tokens)
        probabilities, top = reference.exp(), reference.max(1, keepdim=True).indices
        for outputs, (kl, agrees, nll, reference_nll) in zip(quantized, part, strict=True):
            predicted = log_probabilities(outputs, tokens)
            agrees.copy_(predicted.gather(1, top)[:, 0] == predicted.amax(1))
            nll.copy_(-predicted.gather(1, true)[:, 0])
            reference_nll.copy_(-reference.gather(1, true)[:, 0])
            kl.copy_(-predicted.sub_(reference).mul_(probabilities).sum(1))
    return bounded(figures).cpu().double()[..., places]


def _layer_loss(original: Tensor, quantized: Tensor) -> float:
    """The squared error of one layer's output [..., H] as a share of its size, averaged over tokens."""
    shares = (quantized - original).square().sum(-1) / original.square().sum(-1).clamp(min=1e-20)
    return float(bounded(shares).mean())
