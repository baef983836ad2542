"""The runtimes. Each has `rules` (what it can run), `deploy` (how its folder is laid out) and `serve`."""

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

# LMI's handlers know only the short spellings.
LMI_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


@dataclass(frozen=True)
class Layout:
    """What a runtime's `deploy` asks of the pipeline, once it has filled the folder with files of its own."""

    properties: dict[str, str | None]  # as serving.properties spells them; None removes the user's line
    extras: dict[str, Any] = field(default_factory=dict)  # further keys for the JSON of `build`
    loads_checkpoint: bool = False  # the runtime reads the checkpoint's own files, so the pipeline adds them


def deployer(runtime: str) -> ModuleType:
    """The module with that runtime's `key_inputs(plan)` and `deploy(plan, checkpoint, folder, engine)`."""
    return importlib.import_module(f"{__name__}.{runtime}.deploy")
