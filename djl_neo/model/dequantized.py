"""Reads an already quantized model's tensors as plain weights, dequantizing each when it is read."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.formats.compressed_tensors import AUXILIARY, LEAVES, decode, decode_scale, unpacked_width
from djl_neo.formats.foreign import FP8_LAYOUTS
from djl_neo.formats.numbers import codes_to_float
from djl_neo.model.weights import Weights

_SCALES = ("_scale_inv", "_scale")  # suffixes of a weight's name. Both multiply, despite the first one's name
_CALIBRATED = (*AUXILIARY, "activation_scale", "q_scale", "k_scale", "v_scale", "kv_scale")


class DequantizedWeights(Weights):
    def __init__(self, folder: Path, quantization: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__(folder)
        self._dtype, self._block = dtype, _block_shape(quantization)
        # In the FP8 layouts, transformers takes int8 for pairs of FP4.
        integers = () if quantization.get("quant_method") in FP8_LAYOUTS else (torch.int8,)
        self._code_types = (torch.float8_e4m3fn, torch.float8_e5m2, *integers)
        for name in [name for name in self.shapes if name.endswith(".weight_packed")]:
            rows, words = self.shapes.pop(name)
            stem = name.removesuffix("_packed")
            by_channel = self.shapes.get(f"{stem}_scale") == (rows, 1) and f"{stem}_shape" in self.entries
            stated = super().read(f"{stem}_shape") if by_channel else None  # only such a weight may have 8 bits
            self.shapes[stem] = rows, unpacked_width(self.entries[name].dtype, words, stated)
        self._scales = {name: name + end for name in self.shapes for end in _SCALES if name + end in self.entries}
        auxiliary = {*self._scales.values(), *(name for name in self.shapes if name.rpartition(".")[2] in _CALIBRATED)}
        self.shapes = {name: shape for name, shape in self.shapes.items() if name not in auxiliary}

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        if name not in self._scales:
            return super().read(name, rows)
        if name not in self.entries:  # packed
            stem, read = name.removesuffix("weight"), super().read
            tensors = {leaf: read(stem + leaf) for leaf in LEAVES if stem + leaf in self.entries}
            return decode(tensors).dequantize()[rows or ...].to(self._dtype)
        codes, scale = super().read(name, rows), super().read(self._scales[name])
        if not (scale.is_floating_point() or scale.dtype == torch.uint8) or codes.dtype not in self._code_types:
            raise InputError(
                f"{name} in {self.folder} is {codes.dtype} under scales of {scale.dtype}, which is not what "
                "config.json's quantization_config describes; use the original model."
            )
        scale = decode_scale(scale)
        if codes.dim() == 3:  # stacked experts
            scale = scale.expand(self.shapes[name][0], *scale.shape[1:])[rows or slice(None)]
            return torch.stack([self._multiply(name, *expert, 0) for expert in zip(codes, scale, strict=True)])
        return self._multiply(name, codes, scale, (rows.start or 0) if rows else 0)

    def gather(self, name: str, rows: Tensor) -> Tensor:
        return self.read(name)[rows] if name in self._scales else super().gather(name, rows)

    def _multiply(self, name: str, codes: Tensor, scale: Tensor, first_row: int) -> Tensor:
        """Codes [n, K] from `first_row` on, under one scale for the tensor, or one for each row, group or block."""
        shape = self.shapes[name][-2:]
        scale = scale if scale.dim() == 2 else scale.reshape(-1, 1)
        even = [max(1, size // count) for size, count in zip(shape, scale.shape, strict=True)]
        for height, width in (self._block or even, even):
            if scale.shape == (-(-shape[0] // height), -(-shape[1] // width)):
                by_row = scale[torch.arange(first_row, first_row + len(codes)) // height]
                return codes_to_float(codes).mul_(by_row.repeat_interleave(width, 1)[:, : shape[1]]).to(self._dtype)
        raise InputError(
            f"{self._scales[name]} in {self.folder} has the shape {list(scale.shape)}, which does not fit a weight of "
            f"{list(shape)} as config.json describes it; use the config.json that belongs to these weights."
        )


def _block_shape(quantization: dict[str, Any]) -> list[int] | None:
    """The last block of a row or column may be cut short, so the scales' own shape does not tell."""
    groups = (quantization.get("config_groups") or {}).values()
    stated = [quantization.get("weight_block_size"), *((g.get("weights") or {}).get("block_structure") for g in groups)]
    return next((block for block in stated if isinstance(block, list) and len(block) == 2 and min(block) > 0), None)
