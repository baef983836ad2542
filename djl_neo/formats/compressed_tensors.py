"""A linear's tensors as compressed-tensors names and packs them, in both directions."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from djl_neo.formats.grids import GRIDS
from djl_neo.formats.linear import StoredLinear
from djl_neo.formats.packing import pack, pack_int4, pack_int8, unpack, unpack_int4, unpack_int8
from djl_neo.formats.scheme import Scheme

# The last names of what a quantized linear may hold beside its weight, that weight's scale and its bias.
AUXILIARY = ("weight_shape", "weight_zero_point", "weight_global_scale", "input_scale", "input_global_scale")
LEAVES = ("weight", "weight_packed", "weight_scale", "bias", *AUXILIARY)
_EXPONENT_BIAS = 127


def encode(linear: StoredLinear) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By last name: the tensors whose type the format fixes, and those that are to take the model's."""
    if linear.scheme is None or linear.scale is None:
        return {}, {"weight": linear.weight} | ({} if linear.bias is None else {"bias": linear.bias})
    (leaf, codes), (fixed, plain) = encode_codes(linear), encode_rest(linear)
    return {leaf: codes} | fixed, plain


def encode_codes(linear: StoredLinear, packed_int8: bool = False) -> tuple[str, Tensor]:
    assert linear.scheme
    if packed_int8:
        return "weight_packed", pack_int8(linear.weight)
    is_packed = linear.scheme.weight_format.is_packed
    return ("weight_packed", pack(linear.own_codes())) if is_packed else ("weight", linear.weight)


def encode_rest(linear: StoredLinear, packed_int8: bool = False) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """As `encode`, without the codes, of which it reads only the shape."""
    scheme, scale = linear.scheme, linear.scale
    assert scheme and scale is not None
    own, fixed = scheme.weight_format, dict[str, Tensor]()
    plain = {} if linear.bias is None else {"bias": linear.bias}
    if packed_int8 or (own.is_packed and own.is_integer):
        fixed["weight_shape"] = torch.tensor(linear.weight.shape)
    if linear.zero is not None:
        fixed["weight_zero_point"] = pack_int4(linear.zero.T).T
    if linear.global_scale is not None:  # global scales divide
        fixed["weight_scale"] = (scale / linear.global_scale).to(torch.float8_e4m3fn)
        fixed["weight_global_scale"] = 1 / linear.global_scale
        fixed |= {} if linear.input_scale is None else {"input_global_scale": 1 / linear.input_scale}
        return fixed, plain
    if own.scale_dtype:  # exponents
        fixed["weight_scale"] = (torch.frexp(scale).exponent + (_EXPONENT_BIAS - 1)).to(torch.uint8)
    elif scheme.in_blocks:
        plain["weight_scale"] = block_scales(linear)
    else:
        plain["weight_scale"] = scale.flatten() if scheme.granularity == "tensor" else scale
    return fixed, plain | ({} if linear.input_scale is None else {"input_scale": linear.input_scale})


def decode(tensors: Mapping[str, Tensor], scheme: Scheme | None = None) -> StoredLinear:
    """From a quantized linear's tensors by last name. Only blocks and static inputs need the scheme to be told.

    Raises KeyError for a missing tensor, and ValueError where they are not what the scheme says.
    """
    if (packed := tensors.get("weight_packed")) is None:
        codes = tensors["weight"]
    else:
        codes = unpack_int8(packed) if holds_int8(packed.shape[1], tensors.get("weight_shape")) else unpack(packed)
    scale = decode_scale(tensors["weight_scale"])
    if scheme:
        _require_fit(tensors, codes, scheme)
    if scheme and scheme.in_blocks:
        scale = spread_block_scales(scale, (len(codes), codes.shape[1]), scheme)
    scale = scale.reshape(len(codes) if scale.numel() > 1 or (scheme and scheme.in_blocks) else 1, -1)
    zero = global_scale = input_scale = None
    if "weight_zero_point" in tensors and (scheme is None or scheme.zero_point):
        zero = unpack_int4(tensors["weight_zero_point"].T).T[: len(codes)].contiguous()
        codes = (codes.unflatten(1, (zero.shape[1], -1)) - zero[..., None]).flatten(1)
    if "weight_global_scale" in tensors:
        global_scale = 1 / tensors["weight_global_scale"].float().reshape(1)
        scale = scale * global_scale
    if scheme and scheme.static_activations:
        input_scale = (
            (1 / tensors["input_global_scale"] if scheme.weight_format.global_scale else tensors["input_scale"])
            .float()
            .reshape(1)
        )
    return StoredLinear(codes, scale, input_scale, tensors.get("bias"), zero, global_scale, scheme)


def decode_scale(stored: Tensor) -> Tensor:
    """In float32. A byte is an exponent (E8M0)."""
    return torch.exp2(stored.float() - _EXPONENT_BIAS) if stored.dtype == torch.uint8 else stored.float()


def holds_int8(words: int, weight_shape: Tensor | None) -> bool:
    """Whether a `weight_packed` of this width has four codes in a word."""
    return weight_shape is not None and weight_shape.tolist()[1:] == [4 * words]


def unpacked_width(dtype: str, words: int, weight_shape: Tensor | None = None) -> int:
    """Of a `weight_packed` with this type and width."""
    return words * (2 if dtype == "uint8" else 4 if holds_int8(words, weight_shape) else 8)


def spread_block_scales(scale: Tensor, shape: tuple[int, int], scheme: Scheme) -> Tensor:
    """One scale a block, to those of a `StoredLinear` of that shape."""
    (rows, columns), size = shape, scheme.group_size or shape[1]
    width = math.gcd(columns, size)
    by_group = scale.repeat_interleave(size // width, -1)[..., : columns // width]
    return by_group.repeat_interleave(size, -2)[..., :rows, :]


def block_scales(linear: StoredLinear) -> Tensor:
    """One scale a block again."""
    assert linear.scale is not None and linear.scheme and linear.scheme.group_size
    size, width = linear.scheme.group_size, linear.weight.shape[1] // linear.scale.shape[1]
    return linear.scale[::size, :: size // width].contiguous()


def _require_fit(tensors: Mapping[str, Tensor], codes: Tensor, scheme: Scheme) -> None:
    (rows, columns), size, found = codes.shape, scheme.group_size or codes.shape[1], tensors["weight_scale"]
    down = {"tensor": 1, "block": -(-rows // size)}.get(scheme.granularity, rows)
    if codes.dtype != GRIDS[scheme.weights].storage:
        raise ValueError(f"its weight is {str(codes.dtype).removeprefix('torch.')}")
    if found.numel() != down * -(-columns // size) or (columns % size and not scheme.in_blocks):
        raise ValueError(f"its weight_scale has the shape {list(found.shape)}, for a weight of {[rows, columns]}")
    needed = {
        "weight_zero_point": scheme.zero_point,
        "weight_global_scale": scheme.weight_format.global_scale,
    }
    if missing := [leaf for leaf, wanted in needed.items() if wanted and leaf not in tensors]:
        raise KeyError(missing[0])
