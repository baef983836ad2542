"""The formats that there are. Imports no torch."""

from dataclasses import dataclass
from enum import Enum


class Scales(Enum):
    """What a format's scales are stored as."""

    PLAIN = "the model's own type"
    TWO_LEVEL = "FP8, under one float32 scale for the tensor"
    EXPONENTS = "powers of two, a byte each"


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    lowest: float
    highest: float
    native_from: tuple[int, int]  # the first compute capability that multiplies such inputs
    mantissa_bits: int | None = None  # None for an integer
    least_normal: float = 0.0  # below it, a float's codes are evenly spaced
    scales: Scales = Scales.PLAIN
    group_size: int | None = None  # where the format itself fixes it

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    @property
    def is_packed(self) -> bool:
        return self.bits < 8

    @property
    def has_range_to_spare(self) -> bool:
        """Its error is then relative to each value. In the others it follows the largest value under one scale."""
        return not self.is_integer and not self.is_packed

    def __str__(self) -> str:
        return self.name.upper()


FP8 = Format("fp8", 8, -448, 448, (8, 9), mantissa_bits=3, least_normal=2.0**-6)  # E4M3
INT8 = Format("int8", 8, -128, 127, (7, 5))
INT4 = Format("int4", 4, -8, 7, (7, 5))
NVFP4 = Format("nvfp4", 4, -6, 6, (10, 0), mantissa_bits=1, least_normal=1.0, scales=Scales.TWO_LEVEL, group_size=16)
MXFP4 = Format("mxfp4", 4, -6, 6, (10, 0), mantissa_bits=1, least_normal=1.0, scales=Scales.EXPONENTS, group_size=32)

FORMATS = {each.name: each for each in (FP8, INT8, INT4, NVFP4, MXFP4)}
