"""Uses a quantized head or embedding where it lies on disk. At a large vocabulary, either outweighs a layer."""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from djl_neo.formats.compressed_tensors import decode
from djl_neo.formats.grids import quantize_activations
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.scheme import Scheme
from djl_neo.model.weights import Weights

_BY_ROW = ("weight", "weight_packed", "weight_scale")
_FOR_ALL_ROWS = ("weight_global_scale", "weight_shape")
_BLOCK_ELEMENTS = 1 << 22


class QuantizedTable:
    """A weight [V, H] with scales by row or by group, and no zero points. Results are in float32."""

    def __init__(self, name: str, scheme: Scheme, open_weights: Callable[[], Weights]) -> None:
        """`open_weights` is called at the first use, since a build starts its streams before it has a head."""
        self._name, self._scheme, self._open_weights = name, scheme, open_weights
        self._on_gpu: list[StoredLinear] = []

    @staticmethod
    def takes(scheme: Scheme) -> bool:
        return scheme.granularity in ("channel", "group") and not scheme.zero_point and not scheme.static_activations

    def look_up(self, ids: Tensor) -> Tensor:
        """[n] to [n, H]."""
        return self._rows(lambda name: self._weights.gather(name, ids)).dequantize()

    def multiply(self, inputs: Tensor) -> Tensor:
        """[..., H] to [..., V], on the inputs' device."""
        rounded, blocks = quantize_activations(inputs, self._scheme, None), self._blocks(inputs)
        return torch.cat([F.linear(rounded, block.dequantize()) for block in blocks], -1)

    @cached_property
    def _weights(self) -> Weights:
        return self._open_weights()

    def _blocks(self, inputs: Tensor) -> Iterable[StoredLinear]:
        """A GPU keeps the codes. The host reads them again, since it already holds the original head."""
        step, height = _BLOCK_ELEMENTS // inputs.shape[-1], self._weights.shapes[f"{self._name}.weight_scale"][0]
        blocks = (self._run_of_rows(slice(start, start + step)) for start in range(0, height, step))
        if inputs.is_cuda and not self._on_gpu:
            self._on_gpu = [block.to(inputs.device) for block in blocks]
        return self._on_gpu if inputs.is_cuda else blocks

    def _run_of_rows(self, rows: slice) -> StoredLinear:
        return self._rows(lambda name: self._weights.read(name, rows))

    def _rows(self, read: Callable[[str], Tensor]) -> StoredLinear:
        stem, weights = f"{self._name}.", self._weights
        tensors = {leaf: read(stem + leaf) for leaf in _BY_ROW if stem + leaf in weights}
        tensors |= {leaf: weights.read(stem + leaf) for leaf in _FOR_ALL_ROWS if stem + leaf in weights}
        return decode(tensors, self._scheme)
