"""Mends the plain PyTorch code that transformers runs without its kernels, so that it takes real sizes and 16 bits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SCAN_AXES = "abcdef"  # only Mamba 2's chunked scan multiplies tensors with so many


def mend_fallbacks(layer: nn.Module) -> None:
    """For a layer that has its weights, and will not be copied again."""
    for module in layer.modules():
        if is_mamba_2(module):
            module.forward = partial(_with_contractions, module.forward)
        if any(_is_float32(module._buffers.get(name)) for name in module._non_persistent_buffers_set):
            # A buffer that the module makes itself stays in float32, and widens whatever it multiplies. Elementwise
            # operations take that, and a product with a 16-bit weight raises.
            for part in module.modules():
                if type(part) in (nn.Conv1d, nn.Linear):  # a subclass may widen its weight instead, as routers do
                    part.register_forward_pre_hook(_in_type_of_weight)


def is_mamba_2(module: nn.Module) -> bool:
    return {"ssm_state_size", "chunk_size"} <= vars(module).keys()


def _is_float32(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.dtype == torch.float32


def _in_type_of_weight(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.to(module.weight.dtype) for each in inputs)


def _with_contractions(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Contracting():
        return forward(*args, **kwargs)


class _Contracting(TorchFunctionMode):
    """Turns the scan's `(a * b).sum(axis)` into an einsum, as later releases of transformers write it.

    In 5.9 one such product is [batch, chunks, chunk, chunk, heads, state]: 16.8 MB a token for Granite 4 H Small.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.mul and all(isinstance(each, Tensor) and each.dim() == len(_SCAN_AXES) for each in args):
            return _Product(*args)
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class _Product:
    left: Tensor
    right: Tensor

    def sum(self, dim: int) -> Tensor:
        dtype, kept = torch.result_type(self.left, self.right), _SCAN_AXES.replace(_SCAN_AXES[dim], "")
        return torch.einsum(f"{_SCAN_AXES},{_SCAN_AXES}->{kept}", self.left.to(dtype), self.right.to(dtype))
