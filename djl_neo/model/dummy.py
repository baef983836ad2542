"""Runs a model's own code on random weights that take almost no memory, to trace its structure.

Every linear is replaced by a random map of low rank, and all of a layer's experts by one, so that a forward pass takes
milliseconds whatever the model's size.
"""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from djl_neo.host.compute import using_threads
from djl_neo.model.attention import BANDED, EAGER, set_kv_hook, use_attention
from djl_neo.model.fallbacks import is_mamba_2
from djl_neo.model.runner import Batch, ModelRunner
from djl_neo.model.skeleton import TracingFailed, copy_module, one_line, quietly

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_RANK = 8
_OFFSETS = 1 << 12
_SMALL = 1 << 16  # a parameter of up to this many elements gets real storage; larger ones are views
_TOLERANCE = 2e-3
_SCAN_CHUNK = 8


@dataclass
class LayerTrace:
    """One layer's forward pass. Names are relative to the layer."""

    inputs: dict[str, Tensor] = field(default_factory=dict)  # each module's first input, in the order of the calls
    returns: int | None = None  # the length of the tuple that it returns, if it returns one
    attentions: dict[str, tuple[torch.Size, torch.Size]] = field(default_factory=dict)  # the shapes of K and V
    conv_values: int = 0  # what linear attention or Mamba keeps for one sequence, as in `LayerShape`
    state_values: int = 0

    @property
    def attention(self) -> str | None:
        return next(iter(self.attentions)) if len(self.attentions) == 1 else None

    @property
    def kv_widths(self) -> tuple[int, int]:
        return next(((key[1] * key[3], value[1] * value[3]) for key, value in self.attentions.values()), (1, 1))


@contextmanager
def experimenting() -> Iterator[None]:
    """Runs without autograd and on one thread, since the dummy's products are too small to split."""
    with torch.no_grad(), using_threads(1):
        yield


def agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= _TOLERANCE * first.norm())


def is_plain_linear(module: nn.Module) -> bool:
    kind: Any = type(module)
    return isinstance(module, nn.Linear) and _multiplies(kind)


@cache
def _multiplies(kind: type[nn.Linear]) -> bool:
    """Whether a subclass of nn.Linear computes the plain product. Some are routers, or quantize their own weights."""
    linear = nn.Linear(5, 3, device="meta")
    linear.__class__ = kind
    weight, inputs = torch.arange(15.0).view(3, 5).sin(), torch.arange(10.0).view(2, 5).cos()
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(weight[:, 0])
    try:
        return agree(F.linear(inputs, weight, weight[:, 0]), linear(inputs))
    except Exception:  # it wants attributes or arguments that a plain one lacks
        return False


class DummyModel:
    @experimenting()
    def __init__(self, model: Any, layers_path: str) -> None:
        """Takes over `model`, whose parameters are on the meta device."""
        self.model, self.layers_path = model, layers_path
        self.ids = torch.arange(3, 17).view(2, 7)
        self.traces: dict[int, LayerTrace] = {}  # of the layers that text passes through
        self.ran: set[str] = set()  # every module that it passes through
        self._order: list[int] = []
        self._token_axes: list[int] = []
        _randomize_weights(model)
        _shorten_scans(model)
        use_attention(model, EAGER)
        try:
            with self._tracing():
                output = self.run(input_ids=self.ids, use_cache=True)
        except Exception as error:  # anything that its code raises
            raise TracingFailed(f"{type(model).__name__} does not run on text alone ({one_line(error)}).") from error
        self.logits = output.logits
        self._note_states(next((each for each in vars(output).values() if hasattr(each, "layers")), None))
        self.attention = self._choose_attention()

    def run(self, **inputs: Any) -> Any:
        with quietly():
            return self.model(**inputs)

    def layer(self, number: int) -> nn.Module:
        return self.model.get_submodule(self.layers_path)[number]

    def reproduces(self, logits: Callable[[], Tensor], what: str) -> bool:
        """Whether another way of running the model gives the logits of its ordinary forward pass."""
        try:
            with experimenting():
                return agree(self.logits, logits())
        except Exception as error:  # anything that its code raises
            log.debug("%s cannot be run with %s: %r", type(self.model).__name__, what, error)
            return False

    def runner(self, model: Any, **options: Any) -> ModelRunner:
        returns = {number: trace.returns for number, trace in self.traces.items()}
        return ModelRunner(model, self.layers_path, returns, self._token_axes[0], **options)

    def batches(self) -> Iterator[tuple[int, Batch]]:
        """The batch as it reaches each layer in turn."""
        batch = self._runner.start({"input_ids": self.ids}, torch.float32)
        for number in self.traces:
            yield number, batch
            batch.advance(number, self.layer(number), CPU)

    @cached_property
    def runs_by_layer(self) -> bool:
        def logits() -> Tensor:
            *_, (_, batch) = self.batches()
            return self._runner.logits(self._runner.by_token(batch)).unflatten(0, self.ids.shape)

        return self._order == sorted(self.traces) and self.reproduces(logits, "one layer at a time")

    @cached_property
    def _runner(self) -> ModelRunner:
        return self.runner(copy_module(self.model))

    def _note_states(self, cache: Any) -> None:
        """Reads the sizes from transformers' own cache. Before version 5 each model had its own, and none is noted."""

        def states(layer: Any, name: str) -> list[Tensor]:
            found = getattr(layer, name, None)
            return [each for each in (found.values() if isinstance(found, dict) else [found]) if torch.is_tensor(each)]

        for number, layer in enumerate(getattr(cache, "layers", ())):
            if trace := self.traces.get(number):
                # A convolution's is [B, channels, kernel], of which the newest input need not be kept.
                trace.conv_values = sum(state[0, ..., 1:].numel() for state in states(layer, "conv_states"))
                trace.state_values = sum(state[0].numel() for state in states(layer, "recurrent_states"))

    def _choose_attention(self) -> str:
        def note(trace: LayerTrace, name: str, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            trace.attentions[name] = key.shape, value.shape
            return key, value

        for number, trace in self.traces.items():
            for name, module in self.layer(number).named_modules():
                set_kv_hook(module, partial(note, trace, name))
        use_attention(self.model, BANDED)
        fits = self.reproduces(lambda: self.run(input_ids=self.ids, use_cache=False).logits, "our attention")
        for module in self.model.modules():
            vars(module).pop("kv_hook", None)
        if fits and any(trace.attentions for trace in self.traces.values()):
            return BANDED
        use_attention(self.model, EAGER)
        for trace in self.traces.values():
            trace.attentions.clear()
        return EAGER

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.ran.add(name)
            number, _, inner = name.removeprefix(f"{self.layers_path}.").partition(".")
            if not name.startswith(f"{self.layers_path}."):
                return
            trace = self.traces.setdefault(int(number), LayerTrace())
            first = next(iter((*args, *kwargs.values())), None)
            if not inner:
                self._order.append(int(number))
            # transformers 4 also calls an expert that no token chose.
            elif isinstance(first, Tensor) and first.numel() and inner not in trace.inputs:
                trace.inputs[inner] = first.clone()

        def leave(number: int, module: nn.Module, args: Any, output: Any) -> None:
            self.traces[number].returns = None if isinstance(output, Tensor) else len(output)
            shape = (output if isinstance(output, Tensor) else output[0]).shape
            self._token_axes = [axis for axis in range(len(shape)) if shape[axis : axis + 2] == self.ids.shape]

        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            for number, layer in enumerate(self.model.get_submodule(self.layers_path)):
                hooks.enter_context(layer.register_forward_hook(partial(leave, number)))
            yield


def _shorten_scans(model: nn.Module) -> None:
    """Mamba 2 pads each sequence to a whole chunk, and its scan may hold [chunk, chunk, heads, state] numbers.

    That is gigabytes at a real model's sizes, and the result is the same for any chunk.
    """
    for module in filter(is_mamba_2, model.modules()):
        vars(module)["chunk_size"] = _SCAN_CHUNK


def _randomize_weights(model: nn.Module) -> None:
    longest = max(sum(parameter.shape) for parameter in model.parameters())
    noise = torch.randn(max(longest + _RANK, _SMALL) + _OFFSETS, generator=torch.Generator().manual_seed(0))
    faint, offsets = noise / 32, random.Random(0)

    def overlapping(source: Tensor, *shape: int) -> Tensor:
        """A view in which each row is the one before, shifted by one element."""
        return source.as_strided(shape, [1] * len(shape), offsets.randrange(_OFFSETS))

    def low_rank(down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
        return (inputs @ down.to(inputs.dtype) * (0.5 * (_RANK * len(down)) ** -0.5)) @ up.to(inputs.dtype)

    for module in model.modules():
        plain = is_plain_linear(module)
        parameters: dict[str, Any] = module._parameters
        for name, parameter in parameters.items():
            if parameter is None:
                continue
            if not parameter.is_floating_point():
                parameters[name] = torch.zeros(parameter.shape, dtype=parameter.dtype)
            elif parameter.dim() < 2:
                parameters[name] = 1 + overlapping(noise, *parameter.shape).clamp(-2, 2) / 4
            elif parameter.numel() <= _SMALL and not plain:
                drawn = overlapping(noise, parameter.numel()).view(parameter.shape)
                parameters[name] = drawn * parameter.shape[-1] ** -0.5
            else:
                parameters[name] = overlapping(faint, *parameter.shape)
        if plain:
            outputs, inputs = parameters["weight"].shape
            module.forward = partial(low_rank, overlapping(noise, inputs, _RANK), overlapping(noise, _RANK, outputs))
