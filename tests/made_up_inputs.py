"""Inputs of a linear, and their summary, with no model."""

import torch

from djl_neo.quantize.ranks import ONE_RANK
from djl_neo.quantize.statistics import CostlyStatistics, InputStatistics

CPU = torch.device("cpu")


def correlated_inputs(sequences, channels, seed, length=64):
    """[windows, length, channels]: a few strong directions, and channels of very different sizes."""
    torch.manual_seed(seed)
    mixing = torch.randn(channels, channels) * torch.logspace(0, -2, channels)[:, None]
    return torch.randn(sequences, length, channels) @ mixing * torch.randn(channels).exp()


def summarize(inputs, batch=4, opening=0.0, gram=True):
    statistics = InputStatistics(inputs.shape[2], inputs.shape[:2], CostlyStatistics(gram, maxima=True), CPU, opening)
    for sequences in inputs.split(batch):
        statistics.add(sequences)
    return statistics.summarize(ONE_RANK)
