"""The reverse sweep: how the model's answers depend on each linear's output, with one layer in memory at a time.

The gradients are random, with the Fisher information as their covariance. A small error `d` in an output therefore
adds half the mean of `(gradient . d)^2` to the KL.
"""

import gc
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.host.compute import ComputeDevice, release_host_memory
from djl_neo.model.graph import Layer
from djl_neo.model.layer_graph import LayerGraph
from djl_neo.model.lazy import LazyModel
from djl_neo.model.runner import Batch, ModelRunner
from djl_neo.model.skeleton import put
from djl_neo.progress import Progress
from djl_neo.quantize.recipe import LOGITS_AT_ONCE, SWEPT_LENGTH, swept_tokens
from djl_neo.quantize.simulated_linear import FakeQuantLinear
from djl_neo.quantize.simulation import StoredLayer, advance, read_layer, simulated_layer

Products = dict[str, list[tuple[Tensor, Tensor]]]  # by linear and by call: its input, and its output's gradient


class Shelf:
    """Keeps one thing for each layer on disk, until it is taken."""

    def __init__(self, parent: Path | None, device: torch.device) -> None:
        self._folder, self._device = tempfile.TemporaryDirectory(prefix="djl_neo-", dir=parent), device

    def __enter__(self) -> "Shelf":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def put(self, number: int, thing: Any) -> None:
        with Path(self._folder.name, str(number)).open("wb") as file:  # so that a full disk is an OSError
            torch.save(thing, file)

    def take(self, number: int) -> Any:
        path = Path(self._folder.name, str(number))
        thing = torch.load(path, self._device, weights_only=False)  # the folder is this process's own
        path.unlink()
        return thing


@dataclass
class Step:
    """One layer's turn. It is emptied when the next begins."""

    layer: Layer
    layer_graph: LayerGraph
    original: StoredLayer
    onlookers: list[Batch]  # the input of the windows that get no gradient
    products: Iterator[Products]  # computed a batch at a time, as it is read. It must be read to its end


def gradient_windows(sequences: Tensor, shares: float = 1) -> Tensor:
    """The share of the windows that is swept. Long ones are cut, since a backward pass keeps every attention score."""
    length = min(sequences.shape[1], SWEPT_LENGTH)
    pieces = (
        sequences[:, : sequences.shape[1] // length * length].unflatten(1, (-1, length)).transpose(0, 1).flatten(0, 1)
    )
    return pieces[: max(1, int(shares * swept_tokens(sequences.numel())) // length)]


def reverse_sweep(
    model: LazyModel, sequences: Tensor, compute: ComputeDevice, scratch: Path | None, onlookers: Tensor | None = None
) -> Iterator[Step]:
    """The layers from last to first. Each one's input waits in `scratch`, from a forward pass over them all."""
    device, size = compute.device, compute.batch_windows(2 * sequences.shape[1])
    runner = model.runner(device)
    swept, others = (
        [runner.start(ids, compute.dtype) for ids in each.split(size) if len(ids)]
        for each in (sequences, sequences[:0] if onlookers is None else onlookers)
    )
    progress, entering = Progress("Gradients, step", 2 * len(model.layers)), {}
    with Shelf(scratch, device) as shelf:
        for done, layer in enumerate(model.layers, 1):
            shelf.put(layer.number, [batch.hidden for batch in (*swept, *others)])
            entering[layer.number] = [replace(batch, hidden=torch.empty(0)).fork() for batch in (*swept, *others)]
            module = simulated_layer(layer, read_layer(model, device, layer), None, compute, compute.dtype)
            advance([*swept, *others], layer, module, compute)
            del module
            progress.show(done)
        gradients = [_last_gradient(runner, batch, model.vocab_size).to(device) for batch in swept]
        del runner, swept, others
        gc.collect()  # the head, which may be as large as a layer
        release_host_memory()
        for done, layer in enumerate(reversed(model.layers), len(model.layers) + 1):
            states = zip(entering.pop(layer.number), shelf.take(layer.number), strict=True)
            batches = [replace(batch, hidden=hidden) for batch, hidden in states]
            original, layer_graph = read_layer(model, device, layer), model.graph.folded_layer_graphs[layer.number]
            products = _backward(layer, original, batches, gradients, compute)
            yield (step := Step(layer, layer_graph, original, batches[len(gradients) :], products))
            vars(step).clear()
            del original, batches, products
            progress.show(done)


def _last_gradient(runner: ModelRunner, batch: Batch, vocab_size: int) -> Tensor:
    """At the last layer's output.

    A label sampled from the probabilities p gives the logits a gradient whose covariance is diag(p) - p p^T. Random
    signs on sqrt(p) give the same with less noise, since every likely token takes part.
    """
    hidden, step = batch.hidden.to(torch.float32, copy=True).requires_grad_(), max(64, LOGITS_AT_ONCE // vocab_size)
    with torch.enable_grad():
        states = runner.by_token(replace(batch, hidden=hidden))
    gradients = []
    for ids, sequence in zip(batch.ids, states.detach().split(batch.ids.shape[1]), strict=True):
        chance = torch.Generator().manual_seed(int(ids.sum()))  # so that batching and ranks change nothing
        signs = torch.empty(0)
        for tokens in sequence.split(step):
            with torch.enable_grad():
                logits = runner.logits(tokens := tokens.clone().requires_grad_())
            if not len(signs):
                signs = _signs(logits.shape, chance).to(logits.device)
            probabilities = logits.detach().softmax(-1)
            pull = probabilities.sqrt().mul_(signs[: len(tokens)])
            pull.addcmul_(probabilities, pull.sum(1, keepdim=True), value=-1)
            pull.mul_(_signs((len(tokens), 1), chance).to(pull.device))
            gradients += torch.autograd.grad(logits, tokens, pull)
    return torch.autograd.grad(states, hidden, torch.cat(gradients))[0].to(batch.hidden.dtype)


def _signs(shape: tuple[int, ...], chance: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=chance, dtype=torch.int8).mul_(2).sub_(1)


def _backward(
    layer: Layer, original: StoredLayer, batches: list[Batch], gradients: list[Tensor], compute: ComputeDevice
) -> Iterator[Products]:
    """Turns the gradients at the layer's output into those at its input, in place.

    None flows through what layers hand each other beside the hidden state, such as a shared KV cache.
    """
    module = simulated_layer(layer, original, None, compute, compute.dtype, teams=False)
    products: Products = {}
    for name in original.linears:
        put(module, name, _Watched(module.get_submodule(name), partial(_note, products, name)))
    for batch, gradient in zip(batches, gradients, strict=False):
        hidden = batch.hidden.requires_grad_()
        with torch.enable_grad():
            output = replace(batch, hidden=hidden.clone()).run(layer.number, module, compute.device)
        gradient.copy_(torch.autograd.grad(output, hidden, gradient)[0].nan_to_num_(0.0, 0.0, 0.0))
        del output
        yield products
        products.clear()


def _note(products: Products, name: str, inputs: Tensor, gradient: Tensor) -> None:
    if gradient.numel():
        products.setdefault(name, []).append((inputs, gradient.nan_to_num(0.0, 0.0, 0.0)))


class _Watched(nn.Module):
    def __init__(self, linear: Any, note: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self.linear, self.note, self.weight, self.bias = linear, note, linear.weight, linear.bias
        self.out_features, self.in_features = linear.out_features, linear.in_features

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs, self.linear, self.note)


class _Product(torch.autograd.Function):
    """Autograd would keep a widened copy of every expert's weights. This widens them again."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: FakeQuantLinear, note: Callable[..., None]) -> Tensor:
        context.kept = inputs.detach(), linear, note
        return linear(inputs).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        inputs, linear, note = context.kept
        note(inputs, gradient)
        return (gradient.to(linear.dtype) @ linear.widened()).to(inputs.dtype), None, None
