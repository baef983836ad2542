"""Scores the replies that an endpoint gave, with the original model run along those same replies.

An endpoint shows only its likeliest tokens. So the KL is taken between those tokens and all others together, which is
never more than the full KL, and close to it where the listed tokens hold most of the probability.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from djl_neo.evaluate import SCORING_VERSION
from djl_neo.evaluate.quality import SURE_NATS, Quality, bounded, divergence, margin, sure_spans
from djl_neo.evaluate.replies import Generated
from djl_neo.host.compute import choose_device, using_the_hardware
from djl_neo.model.features import with_image_features
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import Sample, with_ids
from djl_neo.quantize.walk import Stream, logit_rows, walk

_LEAST_REST = 1e-7  # log-probabilities come in float32 at best, so a smaller remainder is lost in their rounding


def score_replies(original: LazyModel, tokenizer: Any, asked: Sequence[Sample], given: Sequence[Generated]) -> Quality:
    """`given` has the endpoint's reply to each sample's prompt. A sample's own last reply is what was expected."""
    compute, kl, agrees = choose_device(), [], []
    with using_the_hardware():
        asked = with_image_features(original, asked, compute)
    pairs = list(zip(asked, given, strict=True))
    samples = [*asked, *(with_ids(sample, sample.prompt + reply.ids) for sample, reply in pairs)]
    original.check_tokens(samples)
    counts = {"held_out": 0, "sure": 0, "changed": 0}
    with using_the_hardware():
        stream = Stream(original.runner(compute.device), samples, compute, padded=True)
        for step in walk(original, compute):
            stream.advance(step.layer, step.module())
        states = stream.states()

        def along(number: int, start: int) -> list[Tensor]:
            """The original's log-probabilities [V] for each of a sample's tokens from `start` on."""
            parts = states[number][start - 1 : -1].split(logit_rows(original.vocab_size))
            return [row for part in parts if len(part) for row in stream.runner.logits(part).log_softmax(-1).cpu()]

        for number, (sample, reply) in enumerate(pairs):
            start = len(sample.prompt)
            rows = along(len(asked) + number, start)
            kl.append(bounded(torch.tensor([_kl(*step) for step in zip(rows, reply.top, strict=True)]).double()))
            agrees.append(
                torch.tensor([row[id_] == row.max() for row, id_ in zip(rows, reply.ids, strict=True)]).double()
            )
            strays = any(row.max() >= -SURE_NATS and not same for row, same in zip(rows, agrees[-1], strict=True))
            if not sample.replies or not sample.replies[-1].is_whole:
                continue
            nll = torch.zeros(len(sample))
            nll[start - 1 : -1] = -torch.stack(
                [row[t] for row, t in zip(along(number, start), sample.ids[start:], strict=True)]
            )
            spans, text = sure_spans(sample.replies[-1], nll), reply.text.strip()
            texts = [tokenizer.decode(sample.ids[each.start : each.stop], skip_special_tokens=True) for each in spans]
            if spans == [sample.replies[-1].tokens]:
                has_end = int(sample.ids[-1]) in tokenizer.added_tokens_decoder  # or the endpoint may rightly go on
                changed = texts[0].strip() != (text if has_end else text[: len(texts[0].strip())])
            else:  # after prose of the endpoint's own, the original too might have made another call
                changed = strays and not all(each.strip() in text for each in texts)
            counts["held_out"] += 1
            counts["sure"] += bool(spans)
            counts["changed"] += changed
    figures = divergence(kl, agrees)
    quality = figures | {"top1_margin": margin(agrees), "sequences": len(asked), "scoring_version": SCORING_VERSION}
    answers = {"replies": counts, "assistant": figures} if counts["held_out"] else {}
    if pictured := [number for number, sample in enumerate(asked) if sample.images and len(kl[number])]:
        of_images = divergence([kl[number] for number in pictured], [agrees[number] for number in pictured])
        quality["images"] = of_images | {"requests": len(pictured)}
    return answers | quality | {"layers": [], "worst_layers": []}


def _kl(original: Tensor, top: dict[int, float]) -> float:
    listed = original[list(top)].double().exp(), torch.tensor(list(top.values()), dtype=torch.float64).exp()
    p, q = (torch.cat([each, (1 - each.sum(0, keepdim=True)).clamp(min=_LEAST_REST)]) for each in listed)
    return float((torch.xlogy(p, p) - torch.xlogy(p, q)).sum())
