"""Adapts a checkpoint to each runtime. Every folder here defines a `Backend`, which `registry` lists."""

from dataclasses import dataclass, field
from typing import Any

# LMI's options and handlers know only the short spellings, and torch only the long ones.
LMI_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
TORCH_DTYPES = {short: long for long, short in LMI_DTYPES.items()}
DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
ASYNC_LINES = {"option.rolling_batch": "disable", "option.async_mode": "true"}


@dataclass(frozen=True)
class Layout:
    """What a runtime's `deploy` asks of the pipeline, once it has filled the folder with files of its own."""

    properties: dict[str, str | None]  # as serving.properties spells them; None removes the user's line
    extras: dict[str, Any] = field(default_factory=dict)  # further keys for the JSON of `build`
    loads_checkpoint: bool = False  # so the pipeline adds those of the checkpoint's files that the folder lacks


def checkpoint_lines(compressed: bool, dtype: str, otherwise: str = "none") -> dict[str, str]:
    """The lines that describe a folder's weights. Left out, they would come from OPTION_QUANTIZE and OPTION_DTYPE."""
    quantize = "compressed-tensors" if compressed else otherwise
    return {"option.quantize": quantize, "option.dtype": LMI_DTYPES[dtype]}
