"""A stand-in for a CUDA device. Its tensors are the CPU's, with a mark on their storage, so autograd works on them.

It refuses what CUDA refuses, and counts by line of our source the kernels launched and the host's waits for the device.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from djl_neo.formats.numbers import constant

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# Their results' values or sizes are needed on the host.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal", "_linalg_check_errors"}
_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "set_", "resize_")


@dataclass
class Tally:
    """Of the thread that computes. Those that read and write have streams of their own."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


def _tensors(*things):
    return [leaf for leaf in tree_leaves(things) if isinstance(leaf, torch.Tensor)]


def _is_marked(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _marked(result, on_gpu=True):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            tensor.untyped_storage().on_gpu = on_gpu
    return result


def _is_cuda(thing):
    return isinstance(thing, torch.device | str) and str(thing).startswith("cuda")


def _line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("djl_neo."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "elsewhere"


class _Kernels(TorchDispatchMode):
    """Sees each operator, those of a backward pass too."""

    def __init__(self, tally):
        super().__init__()
        self.tally, self.within_a_gpu_call = tally, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, inputs = operator(*args, **kwargs or {}), _tensors(args, kwargs)
        if not (any(map(_is_marked, inputs)) if inputs else self.within_a_gpu_call):
            return result
        name = operator.overloadpacket.__name__
        if name in _WAITING or (name == "index" and any(index.dtype == torch.bool for index in inputs[1:])):
            self.tally.waits[_line()] += 1
        if not operator.is_view and not name.startswith(_FREE):
            self.tally.launches[_line()] += 1
        return result if operator._schema.is_mutable else _marked(result)


class _Placement(TorchFunctionMode):
    """Sees each call from Python, with the devices that it names."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(function.__self__, "__name__", None)
            return answers[asked] if asked in answers and _is_marked(args[0]) else function(*args)
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu", "cuda"):
            return self._move(*args, *(() if name == "to" else (name,)), **kwargs)
        if function is torch.autograd.grad:  # a graph may span devices, and each gradient lies with its tensor
            found = zip(function(*args, **kwargs), args[1], strict=True)
            return tuple(_marked(gradient, _is_marked(tensor)) for gradient, tensor in found)
        inputs = _tensors(args, kwargs)
        on_gpu = any(map(_is_marked, inputs))
        if on_gpu:
            self._check(name, inputs, kwargs)
        placed = _is_cuda(kwargs["device"]) if kwargs.get("device") is not None else on_gpu
        if placed and name in ("tensor", "new_tensor", "as_tensor") and not _tensors(args[-1]):
            self._wait()
        if placed and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": CPU}
        if name in ("mm", "bmm") and "out_dtype" in kwargs:  # a CPU has no such kernel
            self.kernels.tally.launches[_line()] -= len(args)
            args, kwargs = [each.to(kwargs["out_dtype"]) for each in args], {}
        self.kernels.within_a_gpu_call = placed
        try:
            result = function(*args, **kwargs)
        finally:
            self.kernels.within_a_gpu_call = False
        return _marked(result, placed) if kwargs.get("device") is not None or name == "new_tensor" else result

    def _wait(self):
        self.kernels.tally.waits[_line()] += 1

    def _check(self, name, inputs, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError(f"{name} of a tensor on the GPU, at {_line()}")
        if name == "tolist":
            self._wait()
        on_host = [tensor for tensor in inputs if not _is_marked(tensor) and tensor.dim() and not tensor.is_meta]
        if not on_host or name in ("__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"):
            return
        if name != "copy_" and not (name in ("__getitem__", "__setitem__") and _is_marked(inputs[0])):
            raise RuntimeError(f"{name} of tensors on two devices, at {_line()}")
        if not kwargs.get("non_blocking"):
            self._wait()

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(like := args[0], torch.Tensor):
            args = GPU if _is_marked(like) else like.device, like.dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = _is_marked(tensor) if device is None else _is_cuda(device)
        crosses = to_gpu != _is_marked(tensor)
        if crosses and not non_blocking and tensor.numel():
            self._wait()
        return _marked(tensor.to(CPU if to_gpu else device, dtype, copy=copy or crosses), to_gpu)


@contextmanager
def _watching(tally):
    kernels = _Kernels(tally)
    with _Placement(kernels), kernels:
        yield


def _load(real, path, device=None, **options):
    def mark(storage, _):
        storage.on_gpu = True
        return storage

    return real(path, mark if _is_cuda(device) else device, **options)


@contextmanager
def pretend_cuda():
    """One GPU of compute capability 9.0."""
    stream = SimpleNamespace(device=GPU, wait_stream=lambda _: None, synchronize=lambda: None)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_capability": (9, 0),
        "get_device_name": "stand-in GPU",
        "mem_get_info": (2**36, 2**36),
        "max_memory_allocated": 1,
        "is_current_stream_capturing": False,
        "_lazy_init": None,
    } | dict.fromkeys(("Stream", "current_stream", "default_stream"), stream)
    functions = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
    tally = Tally()
    constant.cache_clear()
    with (
        mock.patch.multiple(torch.cuda, stream=lambda _: _watching(Tally()), **functions),
        mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
        mock.patch.object(torch, "load", partial(_load, torch.load)),
        _watching(tally),
    ):
        yield tally
    constant.cache_clear()
