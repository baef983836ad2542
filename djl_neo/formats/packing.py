"""INT4 as compressed-tensors packs it: offset by 8, eight to an int32 along the input axis, lowest nibble first."""

import torch
from torch import Tensor


def pack_int4(codes: Tensor) -> Tensor:
    """int8 [N, K] in -8..7 to int32 [N, K/8]."""
    pairs = (codes + 8).contiguous().view(torch.int16)  # little-endian: the even column is the low byte
    return (pairs | (pairs >> 4)).to(torch.uint8).view(torch.int32)


def unpack_int4(packed: Tensor) -> Tensor:
    """int32 [N, K/8] to int8 [N, K] in -8..7."""
    pairs = packed.contiguous().view(torch.uint8).to(torch.int16)
    return (pairs | (pairs << 4)).bitwise_and_(0x0F0F).view(torch.int8).sub_(8)
