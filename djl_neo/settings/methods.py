"""Defines the quantization methods: each one's formats, its smoothing, and the options that select it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from djl_neo.formats import scheme as schemes
from djl_neo.formats.scheme import Scheme


class Smoothing(Enum):
    NEVER = auto()
    ALWAYS = auto()
    UNLESS_ADAPTERS = auto()  # LoRA adapters were trained against the unsmoothed weights


@dataclass(frozen=True)
class Method:
    family: str  # the value of option.quantize that leads to it
    scheme: Scheme  # the default, which options such as awq_block_size modify
    smoothing: Smoothing
    selected_by: Mapping[str, str] = field(default_factory=dict)  # further options, within its family


_WITH_FP8_INPUTS = {"dtype": "fp8"}

METHODS = {
    "fp8": Method("fp8", schemes.FP8_STATIC, Smoothing.NEVER),
    "fp8_dynamic": Method("fp8", schemes.FP8_PER_TOKEN, Smoothing.NEVER, {"fp8_scheme": "FP8_DYNAMIC"}),
    "fp8_block": Method("fp8", schemes.FP8_BLOCKS, Smoothing.UNLESS_ADAPTERS, {"fp8_scheme": "FP8_BLOCK"}),
    "smoothquant_fp8": Method("smoothquant", schemes.FP8_PER_TOKEN, Smoothing.ALWAYS, _WITH_FP8_INPUTS),
    "smoothquant_int8": Method("smoothquant", schemes.INT8_PER_TOKEN, Smoothing.ALWAYS),
    "int8": Method("int8", schemes.INT8_PER_TOKEN, Smoothing.NEVER),
    "awq_w4a16": Method("awq", schemes.INT4_WEIGHTS, Smoothing.ALWAYS),
    "awq_w4a8": Method("awq", schemes.INT4_WITH_FP8, Smoothing.ALWAYS, _WITH_FP8_INPUTS),
    "gptq_w4a16": Method("gptq", schemes.INT4_WEIGHTS, Smoothing.NEVER),
    "nvfp4": Method("nvfp4", schemes.NVFP4_BOTH, Smoothing.UNLESS_ADAPTERS),
    "nvfp4a16": Method("nvfp4a16", schemes.NVFP4_WEIGHTS, Smoothing.UNLESS_ADAPTERS),
    "mxfp4": Method("mxfp4", schemes.MXFP4_WEIGHTS, Smoothing.UNLESS_ADAPTERS),
    "mxfp8": Method("mxfp8", schemes.MXFP8_BOTH, Smoothing.UNLESS_ADAPTERS),
}
# In option.module_formats, a format stands for the scheme of this family.
MODULE_FORMATS = {"none": None, "int8": "int8", "fp8": "fp8", "int4": "gptq", "nvfp4": "nvfp4"}
# The head's. Each row has scales of its own, since runtimes split it by rows. Reading its weights takes the time, so
# 4-bit inputs would lose much and gain nothing. An embedding has the same weights, and no inputs to round.
TABLE_SCHEMES = {
    "int8": schemes.INT8_PER_TOKEN,
    "fp8": schemes.FP8_PER_TOKEN,
    "int4": schemes.INT4_WEIGHTS,
    "nvfp4": schemes.NVFP4_WEIGHTS,
}


def wider_formats(scheme: Scheme) -> tuple[str, ...]:
    """The `MODULE_FORMATS` that bits_per_weight may promote a linear to. GPUs that multiply FP4 have no INT8."""
    if not scheme.is_4_bit:
        return ("none",)
    return ("fp8", "int8") if scheme.activations else ("int8", "fp8")


def family_of(method: str) -> str:
    """The value of option.quantize for a method. `none` and `compressed-tensors` are their own."""
    return METHODS[method].family if method in METHODS else method


def members(family: str) -> list[str]:
    return [name for name, method in METHODS.items() if method.family == family]


def is_4_bit(method: str) -> bool:
    return method in METHODS and METHODS[method].scheme.is_4_bit
