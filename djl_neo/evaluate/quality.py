"""Sums up the figures of single tokens as a report's `quality`: the KL with its margin, and the changed replies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from djl_neo.evaluate import SCORING_VERSION
from djl_neo.model.sample import ReplySpan, Sample, common_length

Quality = dict[str, Any]

SURE_NATS = math.log(2)  # a reply is sure if the original gives it a probability of at least one half
_WORST_LAYERS = 3
_FIRST_RANGE_BITS = 5
_FEWEST_PARTS = 8
_DILUTING_SHARE = 0.1  # of the tokens, in prefixes that samples share
# JSON has no infinity, and a broken model must still get figures that fail every limit.
_WORST_NATS = 50.0


@dataclass(frozen=True)
class Scores:
    samples: Sequence[Sample]
    # [4, tokens], over the samples in order. At each position, of the prediction of the next token: the KL, whether
    # the top tokens agree, and the true token's negative log-probability under the quantized and the original model.
    figures: Tensor
    layer_losses: Sequence[float] = ()

    def quality(self) -> Quality:
        kl, agrees, nll, reference_nll = map(self._by_sample, self.figures)
        # Nothing is written after a last reply. And no sample's last token predicts a known one.
        ends = [-1 if sample.replies and not sample.lacks_reply else None for sample in self.samples]
        texts = [sample.predicts_text for sample in self.samples]
        counted = [mask[:end] for mask, end in zip(texts, ends, strict=True)]
        positions = _by_position(kl, counted)
        kl, agrees = (_masked(rows, counted) for rows in (kl, agrees))
        nll, reference_nll = (_masked(rows, texts) for rows in (nll, reference_nll))
        excess = [(own - reference)[:-1] for own, reference in zip(nll, reference_nll, strict=True)]
        ratio, reference = math.exp(_mean(excess)), math.exp(_mean([each[:-1] for each in reference_nll]))
        losses, cut = self.layer_losses, [len(sample) for sample in self.samples if sample.is_cut]
        return (
            self._of_what_is_written()
            | self._of_images()
            | divergence(kl, agrees)
            | {
                "top1_margin": margin(agrees),
                "perplexity": reference * ratio,
                "reference_perplexity": reference,
                "perplexity_increase": 100 * (ratio - 1),
                "perplexity_increase_margin": 100 * ratio * margin(excess),
                "sequences": len(self.samples),
                "positions": positions,
                "layers": [{"layer": layer, "loss": loss} for layer, loss in enumerate(losses)],
                "worst_layers": sorted(range(len(losses)), key=lambda layer: -losses[layer])[:_WORST_LAYERS],
                "scoring_version": SCORING_VERSION,
            }
            | ({"cut": len(cut), "cut_at": max(cut)} if cut else {})
        )

    def _sure(self, firsts: list[Tensor]) -> Iterator[tuple[int, list[range]]]:
        """For each distinct, whole reply: its sample's number, and its `sure_spans`."""
        rows = zip(self.samples, self._by_sample(self.figures[3]), firsts, strict=True)
        for number, (sample, reference_nll, is_first) in enumerate(rows):
            for reply in sample.replies or ():
                if reply.is_whole and _predicting(is_first, reply.tokens).any():
                    yield number, sure_spans(reply, reference_nll)

    def _of_what_is_written(self) -> Quality:
        """Figures without the prompts, and with a shared prefix counted once: either would dilute the mean."""
        kl, agrees = map(self._by_sample, self.figures[:2])
        firsts, found = self._firsts(), dict[str, Any]()

        def over(masks: list[Tensor]) -> Quality:
            return divergence(_masked(kl, masks), _masked(agrees, masks))

        answers = [sample.answer.roll(-1) & first for sample, first in zip(self.samples, firsts, strict=True)]
        if any(mask.any() for mask in answers):
            sure = [(agrees[number], spans) for number, spans in self._sure(firsts)]
            changed = sum(not all(_predicting(row, span).all() for span in spans) for row, spans in sure)
            found["replies"] = {"held_out": len(sure), "sure": sum(bool(s) for _, s in sure), "changed": changed}
            found["assistant"] = over(answers)
            plain = [first & (sample.replies is None) for sample, first in zip(self.samples, firsts, strict=True)]
            if any(mask.any() for mask in plain):
                found["plain_text"] = over(plain)
        elif torch.cat(firsts).double().mean() < 1 - _DILUTING_SHARE or any(each.images for each in self.samples):
            found["plain_text"] = over(firsts)
        return found

    def _of_images(self) -> Quality:
        """Of the requests with images alone: their answers or, if they have none, their text after an image."""
        if not (pictured := [sample for sample in self.samples if sample.images]):
            return {}
        tokens = torch.cat([torch.full((len(sample),), bool(sample.images)) for sample in self.samples])
        found = Scores(pictured, self.figures[:, tokens])._of_what_is_written()
        replies = {"replies": found["replies"]} if "replies" in found else {}
        return {"images": (found.get("assistant") or found["plain_text"]) | replies | {"requests": len(pictured)}}

    def _firsts(self) -> list[Tensor]:
        """Masks of the positions that repeat no other sample's. With images, those of the text from the first on."""
        sources = shared_prefixes(self.samples)
        firsts = zip(self.samples, self._by_sample(sources == torch.arange(len(sources))), strict=True)
        return [
            each.predicts_text & ((each.in_image.cumsum(0) > 0) | each.answer.roll(-1)) if each.images else first
            for each, first in firsts
        ]

    def _by_sample(self, values: Tensor) -> list[Tensor]:
        return list(values.split(list(map(len, self.samples))))


def sure_spans(reply: ReplySpan, reference_nll: Tensor) -> list[range]:
    """What the original is sure of: the whole reply, or else any of its parts."""
    sure = [span for span in (reply.tokens, *reply.parts) if _predicting(reference_nll, span).sum() <= SURE_NATS]
    return sure[:1] if reply.tokens in sure else sure


def shared_prefixes(samples: Sequence[Sample]) -> Tensor:
    """For each position [tokens], one with the same tokens up to and including the next: itself, unless it repeats."""
    sources = torch.arange(sum(map(len, samples)))
    rows = [
        (sample.ids.tolist(), row)
        for sample, row in zip(samples, sources.split(list(map(len, samples))), strict=True)
        if sample.is_text
    ]
    for (before, theirs), (ids, own) in pairwise(sorted(rows, key=lambda row: row[0])):
        shared = max(common_length(before, ids) - 1, 0)
        own[:shared] = theirs[:shared]
    return sources


def divergence(kl: Sequence[Tensor], agrees: Sequence[Tensor]) -> Quality:
    """From each sample's values for the tokens that count."""
    joined = torch.cat(list(kl))
    return {
        "kl": max(0.0, float(joined.mean())),
        "kl_margin": margin(kl),
        "kl_p99": max(0.0, float(joined.kthvalue(math.ceil(0.99 * len(joined))).values)),
        "top1": _mean(agrees),
        "tokens": len(joined),
    }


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


def bounded(values: Tensor) -> Tensor:
    return values.nan_to_num(_WORST_NATS).clamp(max=_WORST_NATS)


def _predicting(values: Tensor, tokens: range) -> Tensor:
    return values[tokens.start - 1 : tokens.stop - 1]


def _masked(rows: Sequence[Tensor], masks: Sequence[Tensor]) -> list[Tensor]:
    """A mask may end before its row."""
    return [row[: len(mask)][mask] for row, mask in zip(rows, masks, strict=True)]


def _by_position(kl: Sequence[Tensor], counted: Sequence[Tensor]) -> list[dict[str, Any]]:
    """In ranges that double, but for those that images fill."""
    length = max(map(len, counted))
    edges = [0, *(1 << power for power in range(_FIRST_RANGE_BITS, (length - 1).bit_length())), length]
    found = []
    for start, end in pairwise(edges):
        values = torch.cat(_masked(*([each[start:end] for each in rows] for rows in (kl, counted))))
        if len(values):
            found.append({"start": start, "end": end, "kl": max(0.0, float(values.mean()))})
    return found


def _mean(values: Sequence[Tensor]) -> float:
    return float(torch.cat(list(values)).mean())
