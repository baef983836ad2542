"""Packs codes along their last axis. Those of 4 bits go two to a byte, the even one in the low nibble."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a nibble's low three bits. The fourth is the sign


def pack_int4(codes: Tensor) -> Tensor:
    """int8 [N, K] in -8..7 to int32 [N, ceil(K/8)], each offset by 8."""
    nibbles = codes + 8
    return _pack(F.pad(nibbles, (0, -codes.shape[-1] % 8)) if codes.shape[-1] % 8 else nibbles).view(torch.int32)


def unpack_int4(packed: Tensor) -> Tensor:
    """int32 [N, K/8] to int8 [N, K] in -8..7."""
    pairs = _flat(packed).view(torch.uint8).to(torch.int16)
    return (pairs | (pairs << 4)).bitwise_and_(0x0F0F).view(torch.int8).sub_(8).view(*packed.shape[:-1], -1)


def pack_int8(codes: Tensor) -> Tensor:
    """int8 [N, K] to int32 [N, K/4], each offset by 128."""
    return (codes.contiguous().view(torch.uint8) ^ 0x80).view(torch.int32)


def unpack_int8(packed: Tensor) -> Tensor:
    return (packed.contiguous().view(torch.uint8) ^ 0x80).view(torch.int8)


def pack_fp4(codes: Tensor) -> Tensor:
    """FP4 numbers held in float8 [N, K] to uint8 [N, K/2]."""
    bits = codes.view(torch.uint8)
    magnitude = (bits & 0x7F) >> 2  # 0, 12 for a half, and 14 to 19 for the rest
    return _pack((magnitude.clamp(min=12) - 12 + (magnitude == 12)) | (bits >> 7 << 3))


def unpack_fp4(packed: Tensor) -> Tensor:
    """uint8 [N, K/2] to float8 [N, K]."""
    pairs = _fp4_pairs(packed.device).index_select(0, packed.flatten().int())
    return pairs.view(torch.float8_e4m3fn).view(*packed.shape[:-1], -1)


def pack(codes: Tensor) -> Tensor:
    return pack_fp4(codes) if codes.is_floating_point() else pack_int4(codes)


def unpack(packed: Tensor) -> Tensor:
    return unpack_fp4(packed) if packed.dtype == torch.uint8 else unpack_int4(packed)


def _pack(nibbles: Tensor) -> Tensor:
    pairs = _flat(nibbles).view(torch.int16)  # little-endian: the even column is the low byte
    return (pairs | (pairs >> 4)).to(torch.uint8).view(*nibbles.shape[:-1], -1)


def _flat(tensor: Tensor) -> Tensor:
    """With a stride of one, which a view as another type needs, and which a single column need not have."""
    return tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,))


@cache
def _fp4_pairs(device: torch.device) -> Tensor:
    """int16 [256]: the two float8 numbers that each byte stands for."""
    numbers = [*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)]
    pairs = torch.tensor([(low, high) for high in numbers for low in numbers])
    return pairs.to(torch.float8_e4m3fn).view(torch.int16).flatten().to(device)
