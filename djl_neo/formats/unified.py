"""A linear's tensors as NVIDIA's unified checkpoint names and packs them. All of its scales multiply."""

import torch
from torch import Tensor

from djl_neo.formats.catalog import FP8
from djl_neo.formats.compressed_tensors import block_scales
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.packing import pack_fp4


def encode(
    linear: StoredLinear, largest_fused: float, smoothed_as: torch.dtype | None, deepseek_scales: bool
) -> dict[str, Tensor]:
    """By last name. W4A8 needs `largest_fused`, the largest weight among the linears that are fused with this one.

    With `smoothed_as`, INT4 gets factors of that type for its input. They are ones, since all smoothing is folded.
    With `deepseek_scales`, block scales have DeepSeek's name and shape, and otherwise ModelOpt's.
    """
    scheme, scale = linear.scheme, linear.scale
    assert scheme and scale is not None
    rows, columns = linear.weight.shape
    tensors = {} if linear.bias is None else {"bias": linear.bias}
    if linear.input_scale is not None:
        tensors["input_scale"] = linear.input_scale.reshape(())
    if linear.global_scale is not None:
        return tensors | {
            "weight": pack_fp4(linear.weight),
            "weight_scale": (scale / linear.global_scale).to(torch.float8_e4m3fn),
            "weight_scale_2": linear.global_scale.reshape(()),
        }
    if scheme.is_4_bit:
        nibbles = linear.weight.view(torch.uint8) & 0x0F  # two's complement, packed along the outputs
        tensors |= {"weight": nibbles[0::2] | nibbles[1::2] << 4, "weight_scale": scale}
        if smoothed_as:
            tensors["pre_quant_scale"] = torch.ones(columns, dtype=smoothed_as)
        if scheme.widens_weights:  # this puts the largest weight at the top of FP8's range
            tensors["weight_scale_2"] = torch.tensor((largest_fused or 1.0) / FP8.highest)
        return tensors
    if scheme.in_blocks and deepseek_scales:  # despite its name, it multiplies too
        return tensors | {"weight": linear.weight, "weight_scale_inv": block_scales(linear)}
    if scheme.in_blocks:
        scale = block_scales(linear)[:, None, :, None]
    else:
        scale = scale.flatten().expand(rows) if scheme.per_token else scale.reshape(())
    return tensors | {"weight": linear.weight, "weight_scale": scale}
