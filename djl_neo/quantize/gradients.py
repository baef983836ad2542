"""Backpropagation with one layer in memory at a time: how the model's predictions depend on each linear's output.

The gradients are random, with the Fisher information as their covariance. A small error `d` in an output therefore
adds half the mean of `(gradient . d)^2` to the KL.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.host.compute import ComputeDevice, release_host_memory
from djl_neo.host.offload import DiskOffload
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import Batch, ModelRunner
from djl_neo.model.sample import Sample, count_tokens, text_sample
from djl_neo.model.skeleton import put
from djl_neo.progress import Progress
from djl_neo.quantize.fake_quant import FakeQuantLinear
from djl_neo.quantize.moe import skip_product
from djl_neo.quantize.recipe import gradient_tokens
from djl_neo.quantize.walk import Step, Stream, logit_rows, walk

Gradients = dict[str, list[tuple[Tensor, Tensor]]]  # by linear and by call: its input, and its output's gradient

_LONGEST = 1024  # tokens of a sequence, since a backward pass keeps every attention score


def gradient_samples(samples: Sequence[Sample], times: float = 1) -> list[Sample]:
    """A quarter of the calibration text, or so many `times` that, cut into sequences that are short enough."""
    pieces = [
        text_sample(sample.ids[start : start + _LONGEST]) if sample.is_text else sample
        for start in range(0, max(map(len, samples)), _LONGEST)
        for sample in samples
        if not start or (sample.is_text and start + _LONGEST <= len(sample))
    ]
    most = times * gradient_tokens(count_tokens(samples))
    return pieces[: max(1, sum(tokens <= most for tokens in accumulate(map(len, pieces))))]


def backward_pass(
    model: LazyModel, samples: Sequence[Sample], compute: ComputeDevice, offload: DiskOffload, *others: Stream
) -> Iterator[tuple[Step, Iterator[Gradients]]]:
    """The layers from last to first, each with its gradients. Those come a batch at a time, and must all be read.

    A forward pass first saves every layer's input. The `others` get no gradients, but are at each layer's input too.
    """
    stream = Stream(model.runner(compute.device), samples, compute, compute.dtype)
    streams, progress, saved = (stream, *others), Progress("Gradients, step", 2 * len(model.layers)), []
    for done, step in enumerate(walk(model, compute), 1):
        saved.append([each.save(offload) for each in streams])
        module = step.module(compute.dtype)
        for each in streams:
            each.advance(step.layer, module)
        del module
        progress.show(done)
    head = model.runner(compute.device, compute.dtype)  # a runner of its own, so that the head can be freed
    at_output: dict[int, Tensor] = {}
    for batch, gradient in stream.map(partial(_last_gradient, head, model.vocab_size)):
        if (sample := samples[batch.members[0]]).images:  # nobody reads what is predicted within one
            gradient.movedim(head.token_axis + 1, 0)[~sample.predicts_text] = 0
        at_output.update(zip(batch.members, gradient.to(compute.device).split(1, head.token_axis), strict=True))
    del head
    gc.collect()
    release_host_memory()
    for done, step in enumerate(walk(model, compute, reverse=True), len(model.layers) + 1):
        for restore in saved.pop():
            restore()
        yield step, _backward(step, stream, at_output)
        progress.show(done)


def _last_gradient(runner: ModelRunner, vocab_size: int, batch: Batch) -> Tensor:
    """The gradient at the last layer's output.

    A label sampled from the probabilities p gives the logits a gradient whose covariance is diag(p) - p p^T. Random
    signs on sqrt(p) give the same with less noise, since every likely token takes part.
    """
    hidden, step = batch.hidden.to(torch.float32, copy=True).requires_grad_(), logit_rows(vocab_size)
    with torch.enable_grad():
        states = runner.by_token(replace(batch, hidden=hidden))
    gradients = []
    for ids, sequence in zip(batch.ids, states.detach().split(batch.ids.shape[1]), strict=True):
        generator = torch.Generator().manual_seed(int(ids.sum()))  # so that batching and ranks change nothing
        signs = torch.empty(0)
        for tokens in sequence.split(step):
            with torch.enable_grad():
                logits = runner.logits(tokens := tokens.clone().requires_grad_())
            if not len(signs):
                signs = _signs(logits.shape, generator).to(logits.device)
            probabilities = logits.detach().softmax(-1)
            at_logits = probabilities.sqrt().mul_(signs[: len(tokens)])
            at_logits.addcmul_(probabilities, at_logits.sum(1, keepdim=True), value=-1)
            at_logits.mul_(_signs((len(tokens), 1), generator).to(at_logits.device))
            gradients += torch.autograd.grad(logits, tokens, at_logits)
    return torch.autograd.grad(states, hidden, torch.cat(gradients))[0].to(batch.hidden.dtype)


def _signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)


def _backward(step: Step, stream: Stream, by_sample: dict[int, Tensor]) -> Iterator[Gradients]:
    """Turns the gradients at the layer's output into those at its input, in place.

    None flows through what layers hand each other beside the hidden state, such as a shared KV cache.
    """
    module, axis = step.module(step.compute.dtype, batched_experts=False), stream.runner.token_axis
    gradients: Gradients = {}
    if step.graph.branch_gain and (last := step.graph.branches[-1].writer):  # its output is only added to the result
        skip_product(module.get_submodule(last))
    for name in step.weights.linears:
        put(module, name, _Watched(module.get_submodule(name), partial(_note, gradients, name)))

    def run(batch: Batch) -> Tensor:
        gradients.clear()
        hidden = batch.hidden.detach().to(stream.device).requires_grad_()
        with torch.enable_grad():
            output = replace(batch, hidden=hidden.clone()).run(step.layer.number, module, stream.device)
        at_output = torch.cat([by_sample[number] for number in batch.members], axis)
        return torch.autograd.grad(output, hidden, at_output)[0].nan_to_num_(0.0, 0.0, 0.0)

    for batch, at_input in stream.map(run):
        by_sample.update(zip(batch.members, at_input.split(1, axis), strict=True))
        yield gradients
    gradients.clear()


def _note(gradients: Gradients, name: str, inputs: Tensor, gradient: Tensor) -> None:
    if gradient.numel():
        gradients.setdefault(name, []).append((inputs, gradient.nan_to_num(0.0, 0.0, 0.0)))


class _Watched(nn.Module):
    def __init__(self, linear: Any, note: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self.linear, self.note, self.weight, self.bias = linear, note, linear.weight, linear.bias
        self.out_features, self.in_features = linear.out_features, linear.in_features

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs, self.linear, self.note)


class _Product(torch.autograd.Function):
    """Reports a linear's gradient. It dequantizes again, where autograd would keep a copy of every expert's weight."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: FakeQuantLinear, note: Callable[..., None]) -> Tensor:
        context.kept = inputs.detach(), linear, note
        return linear(inputs).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        inputs, linear, note = context.kept
        note(inputs, gradient)
        return (gradient.to(linear.dtype) @ linear.dequantized()).to(inputs.dtype), None, None
