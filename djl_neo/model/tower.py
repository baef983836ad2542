"""Records what a vision tower and its projector return, and replays it to a model that has no weights for them.

The model's own forward pass then merges the features with the text, and makes its own positions and masks.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.host.compute import ComputeDevice

_FEATURES_METHOD = "get_image_features"  # transformers' name for tower and projector together, where a model has it
_BEFORE_PROJECTION = ("last_hidden_state", "hidden_states")  # twenty times the size of the features, or more


class Tower:
    def __init__(self, model: nn.Module, paths: Sequence[str]) -> None:
        """`paths` are the model's outermost modules that text does not reach."""
        self._model, self._paths = model, paths

    @contextmanager
    def recording(self, compute: ComputeDevice) -> Iterator[list[Any]]:
        """Fills the list with the results of the outermost calls. The tower is on the device, the rest on the CPU."""
        results: list[Any] = []

        def run_module(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(partial(moved, compute.device, torch.float32), (args, kwargs))
            with torch.autocast(compute.device.type, torch.bfloat16, enabled=compute.dtype == torch.bfloat16):
                output = forward(*args, **kwargs)
            results.append(map_tensors(partial(moved, torch.device("cpu"), torch.float32), output))
            return results[-1]

        def run_method(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            first, output = len(results), method(*args, **kwargs)
            results[first:] = [_projected_only(output)]
            return output

        with self._intercepting(run_module, run_method):
            yield results

    @contextmanager
    def replaying(self, results: Sequence[Any]) -> Iterator[None]:
        waiting = iter(results)

        def replay(*_: Any, **__: Any) -> Any:
            return map_tensors(lambda tensor: tensor, next(waiting))  # in new containers, which a model may change

        with self._intercepting(replay, replay):
            yield

    @contextmanager
    def _intercepting(self, of_module: Callable[..., Any], of_method: Callable[..., Any]) -> Iterator[None]:
        """Each of the two is called with the function that it stands in for, and then with that one's arguments."""
        places = [(self._model.get_submodule(path), "forward", of_module) for path in self._paths]
        owners = (module for module in self._model.modules() if hasattr(type(module), _FEATURES_METHOD))
        places += [(module, _FEATURES_METHOD, of_method) for module in owners]
        for module, name, call in places:
            vars(module)[name] = partial(call, getattr(module, name))
        try:
            yield
        finally:
            for module, name, _ in places:
                del vars(module)[name]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Through tuples, lists, dicts and transformers' outputs."""
    each = partial(map_tensors, function)
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and isinstance(value, dict):
        twin = copy.copy(value)
        for name, item in vars(value).items():  # some models set attributes that are none of its fields
            setattr(twin, name, each(item))
        return twin
    if type(value) is dict:
        return {key: each(item) for key, item in value.items()}
    return type(value)(map(each, value)) if type(value) in (tuple, list) else value


def forget_positions(model: nn.Module) -> None:
    """Models that number positions by the image keep an offset for the tokens to come, even of another sequence."""
    for module in model.modules():
        if "rope_deltas" in vars(module):
            vars(module)["rope_deltas"] = None


def moved(device: torch.device, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def _projected_only(output: Any) -> Any:
    """With views of one NaN for the tower's own states, so that a model which did read them would fail loudly."""
    if getattr(output, "pooler_output", None) is None:
        return output
    twin = copy.copy(output)
    for name in filter(output.__contains__, _BEFORE_PROJECTION):
        setattr(twin, name, map_tensors(lambda states: states.new_full((), torch.nan).expand_as(states), output[name]))
    return twin
