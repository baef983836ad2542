"""Converts stored linears to an engine module's tensors. Values are sliced, stacked and repacked, never rounded.

All smoothing is already folded into the weights, so wherever a layout requires a smoothing tensor it gets ones.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from djl_neo.errors import InputError
from djl_neo.formats import catalog
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.quant_algo import FP8, FP8_PER_TOKEN, INT8, INT8_PER_TOKEN, W4A8
from djl_neo.runtimes.trtllm.modules import Module, Part

# The W4A8 loader keeps the reciprocal of the activation scale in the model's dtype, and float16 ends below 2^16.
_SMALLEST_W4A8_INPUT_SCALE = 2.0**-15


def module_tensors(
    module: Module, stored: Mapping[str, StoredLinear], algorithm: str | None, dtype: torch.dtype, ranks: int
) -> Iterable[dict[str, Tensor]]:
    """For each tensor-parallel rank in turn, the module's tensors by their last name, such as `weight`."""
    scalars = [_weight_scalars(parts, stored, algorithm) for parts in module.experts]
    input_scale = _input_scale(module, stored, algorithm)
    for rank in range(ranks):
        experts = [
            _layout(_share(module, parts, stored, rank, ranks), algorithm, dtype, module.splits_input) | own
            for parts, own in zip(module.experts, scalars, strict=True)
        ]
        if module.mixture:
            yield {leaf: _concatenate([expert[leaf][None] for expert in experts]) for leaf in experts[0]} | input_scale
        else:
            yield experts[0] | input_scale


def pack_rows(codes: Tensor) -> Tensor:
    """INT4 codes [N, K] as int8 [N/2, K]: row 2j in the low nibble and row 2j + 1 in the high one, two's complement."""
    return (codes[0::2] & 15) | (codes[1::2] << 4)


def require_equal_scales(scales: Mapping[str, Tensor | None], kind: str) -> Tensor:
    """The one scale of linears that the engine fuses. It would round them all again, to the largest."""
    (first, scale), *others = scales.items()
    assert scale is not None
    for name, other in others:
        if other is None or not torch.equal(scale, other):
            raise InputError(
                f"{first} and {name} have unequal {kind} scales, but TensorRT-LLM fuses them under one; "
                "serve this checkpoint with option.runtime=vllm, or quantize the original model."
            )
    return scale.reshape(1)


def _share(
    module: Module, parts: tuple[Part, ...], stored: Mapping[str, StoredLinear], rank: int, ranks: int
) -> StoredLinear:
    """One rank's piece of the stacked parts, with a row of scales for each row of weights."""
    weights, scales, biases = [], [], []
    for part in parts:
        linear = stored[part.linear]
        rows = part.share(0, 1) if module.splits_input else part.share(rank, ranks)
        weights.append(linear.weight[rows].chunk(ranks, dim=1)[rank] if module.splits_input else linear.weight[rows])
        if linear.scale is not None:
            scale = linear.scale.expand(len(linear.weight), -1)[rows]
            scales.append(scale.chunk(ranks, dim=1)[rank] if module.splits_input and scale.shape[1] > 1 else scale)
        if linear.bias is not None:
            biases.append(linear.bias[rows])
    return StoredLinear(
        _concatenate(weights), torch.cat(scales) if scales else None, bias=torch.cat(biases) if biases else None
    )


def _layout(share: StoredLinear, algorithm: str | None, dtype: torch.dtype, splits_input: bool) -> dict[str, Tensor]:
    weight, scale = share.weight, share.scale  # [N, K], and [N, 1] or [N, K/G]
    tensors = {"weight": weight} | ({} if share.bias is None else {"bias": share.bias})
    if scale is None or algorithm == FP8:
        return tensors
    if algorithm == FP8_PER_TOKEN:
        return tensors | {"per_channel_scale": scale.flatten()}
    if algorithm == INT8_PER_TOKEN:
        smoother = {"smoother": torch.ones(1, weight.shape[1])} if splits_input else {}
        return tensors | {"per_channel_scale": scale.reshape(1, -1)} | smoother
    tensors["prequant_scaling_factor"] = torch.ones(weight.shape[1], dtype=dtype)
    if algorithm == INT8:
        return tensors | {"weights_scaling_factor": scale.flatten()}
    return tensors | {"weight": pack_rows(weight), "weights_scaling_factor": scale}


def _weight_scalars(
    parts: tuple[Part, ...], stored: Mapping[str, StoredLinear], algorithm: str | None
) -> dict[str, Tensor]:
    """The scales that describe a whole fused weight, and so are the same on every rank."""
    linears = {part.linear: stored[part.linear] for part in parts}
    if algorithm == FP8:
        scales = {name: linear.scale for name, linear in linears.items()}
        return {"weights_scaling_factor": require_equal_scales(scales, "weight")}
    if algorithm == W4A8:
        # The kernel expands INT4 to FP8, and this scale puts the largest weight at the top of FP8's range.
        largest = max(_largest_weight(linear) for linear in linears.values())
        return {"weights_scaling_factor_2": torch.tensor([(largest or 1.0) / catalog.FP8.highest])}
    return {}


def _largest_weight(linear: StoredLinear) -> float:
    assert linear.scale is not None
    codes = linear.weight.unflatten(1, (linear.scale.shape[1], -1)).abs().amax(-1)
    return float((codes * linear.scale).abs().max())


def _input_scale(module: Module, stored: Mapping[str, StoredLinear], algorithm: str | None) -> dict[str, Tensor]:
    if algorithm not in (FP8, INT8, W4A8):
        return {}
    # Experts have one scale between them. The largest clips nothing that an expert's own would have kept.
    scale = max(
        float(require_equal_scales({part.linear: stored[part.linear].input_scale for part in parts}, "activation"))
        for parts in module.experts
    )
    if algorithm == W4A8 and 0 < scale < _SMALLEST_W4A8_INPUT_SCALE:
        scale *= 2 ** math.ceil(math.log2(_SMALLEST_W4A8_INPUT_SCALE / scale))  # only moves FP8's exponent
    return {"activation_scaling_factor": torch.tensor([scale])}


def _concatenate(tensors: list[Tensor]) -> Tensor:
    # As bytes, because torch cannot concatenate FP8 on a CPU in every version.
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)
