"""What a model does around its layers, by its own forward pass with a recorder in the place of each layer.

Called with token ids, the recorders keep the first hidden state and every layer's other arguments. Given the last
hidden state to return, they let the model turn it into logits. In between, the real layers run one at a time.
"""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.errors import InputError
from djl_neo.model.skeleton import quietly
from djl_neo.model.tower import Tower, forget_positions


@dataclass(frozen=True)
class _PassedOn:
    """Stands for something that a layer returns beside the hidden state, which the model may hand to a later one."""

    layer: int
    position: int


@dataclass
class Batch:
    """Sequences on their way through the layers."""

    ids: Tensor  # [B, T]
    hidden: Tensor  # usually [B, T, H]
    calls: dict[int, tuple[tuple[Any, ...], dict[str, Any]]]  # by layer: its other arguments
    passed_on: dict[_PassedOn, Any] = field(default_factory=dict)
    members: Sequence[int] = ()  # the numbers of its samples in their stream
    added: dict[int, Tensor] = field(default_factory=dict)  # by layer: image features that the model adds to its input

    def run(self, number: int, layer: nn.Module, device: torch.device) -> Tensor:
        """The layer's output, in the type of the hidden state."""
        prepared = partial(self._prepared, device)
        args, kwargs = self.calls[number]
        hidden = self.hidden.to(device, non_blocking=True)
        if number in self.added:
            hidden = hidden + prepared(self.added[number])
        with quietly():
            output = layer(hidden, *prepared(args), **{name: prepared(value) for name, value in kwargs.items()})
        if isinstance(output, Tensor):
            return output
        self.passed_on = {key: value for key, value in self.passed_on.items() if key in self._awaited(number)}
        self.passed_on |= {_PassedOn(number, position): value for position, value in enumerate(output) if position}
        return output[0]

    def _prepared(self, device: torch.device, value: Any) -> Any:
        """Not a closure: one that calls itself would keep the hidden state alive until the next garbage collection."""
        if isinstance(value, _PassedOn):
            return self.passed_on[value]
        if isinstance(value, Tensor):
            return value.to(device, self.hidden.dtype if value.is_floating_point() else value.dtype, non_blocking=True)
        return tuple(self._prepared(device, part) for part in value) if type(value) is tuple else value

    def advance(self, number: int, layer: nn.Module, device: torch.device) -> None:
        self.hidden.copy_(self.run(number, layer, device))

    def fork(self) -> "Batch":
        """A copy that a layer can run on without leaving a trace here."""
        tables = {id(table): copy.copy(table) for table in self.shared_tables()}
        calls = {
            number: (tuple(tables.get(id(v), v) for v in args), {k: tables.get(id(v), v) for k, v in kwargs.items()})
            for number, (args, kwargs) in self.calls.items()
        }
        return replace(self, hidden=self.hidden.clone(), calls=calls, passed_on=dict(self.passed_on))

    def shared_tables(self) -> list[MutableMapping[Any, Any]]:
        """The arguments in which layers leave things for each other, such as keys and values that they share."""
        return list({id(value): value for value in self._arguments(-1) if isinstance(value, MutableMapping)}.values())

    @property
    def carries_state(self) -> bool:
        return bool(self._awaited(-1) or self.shared_tables())

    def _awaited(self, after: int) -> set[_PassedOn]:
        return {value for value in self._arguments(after) if isinstance(value, _PassedOn)}

    def _arguments(self, after: int) -> list[Any]:
        later = (call for number, call in self.calls.items() if number > after)
        return [value for args, kwargs in later for value in (*args, *kwargs.values())]


class _AllRecorded(Exception):
    """Ends a forward pass before the head."""


class ModelRunner:
    def __init__(
        self,
        model: Any,
        layers_path: str,
        returns: Mapping[int, int | None],
        token_axis: int,
        tables: AbstractContextManager[Any] | None = None,
        tower: Sequence[str] = (),
    ) -> None:
        """Takes over `model`.

        `returns` has the layers that run, each with the length of the tuple that it returns, if it returns one.
        `token_axis` is where [B, T] lies in a hidden state. `tables` is entered for each forward pass.
        `tower` has the paths of the modules that only images reach.
        """
        self.tower = Tower(model, tower)
        self._stand_in: float | None = None  # fills each layer's output while a sample with images starts
        self.model, self._returns, self.token_axis = model, returns, token_axis
        self._tables = tables or nullcontext()
        self._recording: Batch | None = None
        self._last_hidden = torch.empty(0)
        for number in returns:
            model.get_submodule(layers_path)[number].forward = partial(self._record, number)

    def start(self, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Batch:
        """The batch as it enters the first layer, from the model's keyword arguments."""
        batch = self._recording = Batch(inputs["input_ids"], torch.empty(0), {})
        try:
            with suppress(_AllRecorded):
                self._forward(**inputs)
        finally:
            self._recording = None
            if len(inputs) > 1:
                forget_positions(self.model)
        batch.hidden = batch.hidden.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return batch

    def start_with_images(
        self, inputs: Mapping[str, Any], features: Sequence[Any], dtype: torch.dtype = torch.float32
    ) -> Batch:
        """`features` are what the tower returned. A model may also add some between layers, as Qwen3-VL does.

        While every layer returns zeros, the next one receives just that addition. With ones, it must be the same.
        """

        def start(stand_in: float) -> Batch:
            self._stand_in = stand_in
            try:
                with self.tower.replaying(features):
                    return self.start(inputs, dtype)
            finally:
                self._stand_in = None

        batch = start(0.0)
        if batch.added:
            again = start(1.0).added
            if not all(n in again and again[n].allclose(each, 1e-3, 1e-3) for n, each in batch.added.items()):
                raise InputError(
                    f"{type(self.model).__name__} changes an image's tokens between layers in a way that cannot be run "
                    "one layer at a time; give data without images."
                )
            batch.added = {number: each.to(dtype) for number, each in batch.added.items()}
        return batch

    def by_token(self, batch: Batch) -> Tensor:
        """The hidden state as [B x T, ...]."""
        return batch.hidden.flatten(self.token_axis, self.token_axis + 1).movedim(self.token_axis, 0)

    def by_sample(self, batch: Batch) -> Tensor:
        """The hidden state as [B, T, ...]."""
        return self.by_token(batch).unflatten(0, batch.ids.shape)

    def logits(self, states: Tensor) -> Tensor:
        """[n, V] for the last layer's states of n tokens, each passed as a sequence of its own."""
        self._last_hidden = states.cpu().movedim(0, self.token_axis).unsqueeze(self.token_axis + 1)
        return self._forward(input_ids=torch.zeros(len(states), 1, dtype=torch.int64)).logits[:, 0]

    def head_inputs(self, states: Tensor) -> Tensor:
        """[n, H]: what the head is given for the last layer's states of n tokens, usually by a final norm."""
        given = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            given.append(inputs[0])
            raise _AllRecorded

        with self.model.get_output_embeddings().register_forward_pre_hook(stop), suppress(_AllRecorded):
            self.logits(states)
        return given[0].reshape(len(states), -1)

    def _forward(self, **inputs: Tensor) -> Any:
        with quietly(), self._tables:
            return self.model(**inputs, use_cache=False)

    def _record(self, number: int, *args: Any, **kwargs: Any) -> Any:
        hidden = self._last_hidden
        if batch := self._recording:
            hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
            if not batch.calls:
                batch.hidden = hidden
            elif self._stand_in is not None and (added := hidden - self._stand_in).any():
                batch.added[number] = added
            batch.calls[number] = args, kwargs
            if len(batch.calls) == len(self._returns):
                raise _AllRecorded
            if self._stand_in is not None:
                hidden = torch.full_like(hidden, self._stand_in)
        length = self._returns[number]
        return hidden if length is None else (hidden, *(_PassedOn(number, position) for position in range(1, length)))
