"""Defines the options that a runtime serves under, for a plan and for loading a finished deployment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    """Fields are named after their options. None leaves a value to the runtime."""

    model_id: str | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False
    enable_lora: bool = False
    tensor_parallel_degree: int | None = None
    pipeline_parallel_degree: int = 1
    max_input_len: int | None = None
    max_output_len: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = None
    max_rolling_batch_size: int | None = None
    bucket_size: int = 128
    bucket_internal: bool = True

    passthrough: Mapping[str, str] = field(default_factory=dict)  # lines for the server and the runtime itself
    home: Path | None = None  # the folder of serving.properties and model.py
    under_server: bool = False
