"""What each method's name stands for. The name itself is a label for people, and is never taken apart."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Method:
    family: Literal["fp8", "smoothquant", "awq"]  # the value of option.quantize that leads to it
    weights: Literal["fp8", "int8", "int4"]
    activations: Literal["fp8", "int8"] | None


METHODS = {
    "fp8": Method("fp8", "fp8", "fp8"),
    "fp8_dynamic": Method("fp8", "fp8", "fp8"),
    "smoothquant_fp8": Method("smoothquant", "fp8", "fp8"),
    "smoothquant_int8": Method("smoothquant", "int8", "int8"),
    "awq_w4a16": Method("awq", "int4", None),
    "awq_w4a8": Method("awq", "int4", "fp8"),
}


def family_of(method: str) -> str:
    """`none` and `compressed-tensors` are values of option.quantize as they stand."""
    return METHODS[method].family if method in METHODS else method
