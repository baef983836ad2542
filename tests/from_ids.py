"""The quantizer's entry points, for token ids [sequences, T] in place of samples."""

import torch

from djl_neo.evaluate import scores
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import Sample, text_sample
from djl_neo.pipeline import quantize


def samples(ids):
    return [each if isinstance(each, Sample) else text_sample(each) for each in ids]


def build_checkpoints(model, targets, calibration, held_out, *more, **options):
    return quantize.build_checkpoints(model, targets, samples(calibration), samples(held_out), *more, **options)


def score(folder, source, ids):
    return scores.Scorer(LazyModel(source), [folder]).score(samples(ids))[0].quality()


def replay(folder, ids):
    """Log-probabilities [tokens, V]."""
    stream = scores.replay(folder, samples(ids))
    with torch.no_grad():
        return stream.runner.logits(torch.cat(stream.states())).log_softmax(-1)
