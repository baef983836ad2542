"""Inputs of a linear, and their summary, with no model."""

import torch

from djl_neo.quantize.distributed import ONE_RANK
from djl_neo.quantize.observers import InputObserver, StatsNeeded

CPU = torch.device("cpu")


def correlated_inputs(sequences, channels, seed, length=64):
    """[sequences, length, channels]: a few strong directions, and channels of very different sizes."""
    torch.manual_seed(seed)
    mixing = torch.randn(channels, channels) * torch.logspace(0, -2, channels)[:, None]
    return torch.randn(sequences, length, channels) @ mixing * torch.randn(channels).exp()


def summarize(inputs, batch=4, first_token=0.0, hessian=True):
    observer = InputObserver(inputs.shape[2], len(inputs), StatsNeeded(hessian, maxima=True), CPU, first_token)
    for sequences in inputs.split(batch):
        observer.add(sequences)
    return observer.finish(ONE_RANK)
