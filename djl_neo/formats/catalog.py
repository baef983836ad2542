"""The number formats, and what planning needs to know of each. Imports no torch: `grids.py` has their arithmetic."""

from dataclasses import dataclass, replace
from typing import Literal

# What the search for smoothing factors aims at. `quantize/smoothing.py` has the three searches.
#   steps:   rounding noise follows the largest value under a scale, so those maxima are balanced
#   alpha:   noise is relative to each value, so SmoothQuant's alpha is chosen on sampled inputs
#   columns: as above, but with fine scales, so the weight's columns are just made equal in size
Smoothing = Literal["steps", "alpha", "columns"]


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    lowest: float
    highest: float
    native_from: tuple[int, int]  # the first compute capability that multiplies such inputs
    storage: str  # compressed-tensors' name for weights in this format
    granularities: tuple[str, ...] = ("group",)
    group_size: int | None = None  # where the format itself fixes it
    mantissa_bits: int | None = None  # None for an integer
    least_normal: float = 0.0  # below it, a float's codes are evenly spaced
    scale_dtype: str | None = None  # of scales that take one byte; None for the model's own type
    global_scale: bool = False  # whether the groups' scales are multiples of one float32 scale for the tensor
    smoothing: Smoothing = "steps"

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    @property
    def is_packed(self) -> bool:
        return self.bits < 8

    def __str__(self) -> str:
        return self.name.upper()


INT8 = Format("int8", 8, -128, 127, (7, 5), "int-quantized", ("tensor", "channel"))
INT4 = Format("int4", 4, -8, 7, (7, 5), "pack-quantized")
FP8 = Format(  # E4M3
    name="fp8",
    bits=8,
    lowest=-448,
    highest=448,
    native_from=(8, 9),
    storage="float-quantized",
    granularities=("tensor", "channel", "block"),
    mantissa_bits=3,
    least_normal=2.0**-6,
    smoothing="alpha",
)
_E2M1 = Format("fp4", 4, -6, 6, (10, 0), "", mantissa_bits=1, least_normal=1.0)
NVFP4 = replace(
    _E2M1, name="nvfp4", storage="nvfp4-pack-quantized", group_size=16, scale_dtype="float8_e4m3fn", global_scale=True
)
MXFP4 = replace(_E2M1, name="mxfp4", storage="mxfp4-pack-quantized", group_size=32, scale_dtype="uint8")
MXFP8 = replace(
    FP8,
    name="mxfp8",
    native_from=(10, 0),
    storage="mxfp8-quantized",
    granularities=("group",),
    group_size=32,
    scale_dtype="uint8",
    smoothing="columns",
)

FORMATS = {each.name: each for each in (FP8, INT8, INT4, NVFP4, MXFP4, MXFP8)}
