"""The options that we read, as typed values. A field's description completes "it must be ..." in its error."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FORMATS
from djl_neo.host.instances import FAMILIES, GPUS, INSTANCES
from djl_neo.host.packages import parse_version
from djl_neo.settings.methods import MODULE_FORMATS

_DTYPE_SPELLINGS = {
    "float16": "fp16",
    "f16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "f32": "fp32",
    "float8": "fp8",
}


@dataclass(frozen=True)
class Written:
    """One option as the user gave it. Its text form is how messages name it."""

    name: str  # as spelled, which may be an alias
    text: str
    where: str
    value: str  # the same in the terms of the option that it stands for
    secret: bool = False

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 200 else self.text[:200] + "..."
        text = "..." if self.secret else text
        return f"option.{self.name}={text if text.isprintable() else repr(text)} ({self.where})"


def split_list(text: str) -> list[str]:
    """A comma list, or the JSON list that LMI's TensorRT-LLM build takes."""
    items = text.split(",")
    if text.startswith("[") and text.endswith("]"):
        try:
            items = json.loads(text)
        except (ValueError, RecursionError):
            items = text[1:-1].split(",")
    return [item for item in (str(item).strip().strip("'\"") for item in items) if item]


def _keyword(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    return _DTYPE_SPELLINGS.get(_keyword(value), _keyword(value))


def _unless(word: str) -> BeforeValidator:
    """Lets `word` say what leaving the option out says, so that it can override a value from elsewhere."""
    return BeforeValidator(lambda value: None if _keyword(value) == word else _keyword(value))


def _integer(value: Any) -> Any:
    return int(value) if isinstance(value, str) else value


def _list(value: Any) -> Any:
    return split_list(value) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [(glob.strip(), name.strip().lower()) for glob, _, name in (x.rpartition(":") for x in split_list(value))]
    if not all(glob and ":" not in glob and name in MODULE_FORMATS for glob, name in pairs):
        raise ValueError(value)
    return pairs


def _capability(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"(?:sm_?)?([5-9]|1\d)(?:\.?(\d))?", value.lower())):
        return int(match[1]), int(match[2] or 0)
    return value


def _version(value: Any) -> Any:
    is_release = isinstance(value, str) and re.fullmatch(r"v?\d+\.\d+(\.\d[\w.+]*|rc\d+)?", value)
    return parse_version(value) if is_release else value


def _instance_type(value: Any) -> Any:
    if value is not None and (value := "ml." + str(value).lower().removeprefix("ml.")) not in INSTANCES:
        raise ValueError(value)
    return value


def _gpu(value: Any) -> Any:
    if value is not None and (value := re.sub(r"[ _]", "-", str(value).lower()).removeprefix("nvidia-")) not in GPUS:
        raise ValueError(value)
    return value


def _count(default: int | None, least: int = 1, most: int = 2**31 - 1) -> Any:
    return Field(default, ge=least, le=most, description=f"a whole number from {least} to {most:,}")


def _text(default: str | None) -> Any:
    # Control characters are nearly always a Windows path whose backslashes Java's syntax took for escapes.
    expected = "text without control characters (in serving.properties a backslash is written \\\\)"
    return Field(default, pattern=r"^[^\x00-\x1f]*$", max_length=4096, description=expected)


def _switch(default: bool | None) -> Any:
    return Field(default, description="true or false")


Keyword = BeforeValidator(_keyword)
_Quantize = Literal[
    "fp8", "smoothquant", "int8", "awq", "gptq", "nvfp4", "nvfp4a16", "mxfp4", "auto", "none", "compressed-tensors"
]


class Options(BaseModel):
    """None means that the option is unset and that its default depends on the model, the method or the runtime."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    quantize: Annotated[_Quantize | None, Keyword] = Field(
        None, description="fp8, smoothquant, int8, awq, gptq, nvfp4, nvfp4a16, mxfp4, auto or none"
    )
    dtype: Annotated[Literal["auto", "fp16", "bf16", "fp32", "fp8"], BeforeValidator(_dtype)] = Field(
        "auto", description="auto, fp16, bf16, fp32 or fp8 (INT8 and INT4 are option.quantize=smoothquant and awq)"
    )
    fp8_scheme: Annotated[Literal["fp8", "fp8_dynamic", "fp8_block"], Keyword] = Field(
        "fp8", description="FP8, FP8_DYNAMIC or FP8_BLOCK"
    )
    q_format: Annotated[Literal["int4_awq", "w4a8_awq"] | None, Keyword] = Field(
        None, description="int4_awq or w4a8_awq"
    )
    smoothquant_alpha: Annotated[Annotated[float, Field(ge=0, le=1)] | None, _unless("auto")] = Field(
        None, description="a number from 0 to 1, or auto"
    )
    smoothquant_per_channel: bool = _switch(True)
    smoothquant_per_token: bool = _switch(True)
    awq_block_size: Annotated[Literal[32, 64, 128, 256] | None, BeforeValidator(_integer)] = Field(
        None, description="32, 64, 128 or 256"
    )
    awq_zero_point: bool = _switch(False)
    rounding: Annotated[Literal["compensated", "thorough", "nearest"], Keyword] = Field(
        "compensated", description="compensated, thorough or nearest"
    )
    kv_cache_quant_algo: Annotated[Literal["fp8", "int8"] | None, _unless("none")] = Field(
        None, description="fp8, int8 or none"
    )
    exclude_modules: Annotated[tuple[str, ...], BeforeValidator(_list)] = Field((), description="a list of globs")
    module_formats: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)] = Field(
        (),
        description=f"a list of GLOB:FORMAT, such as *.down_proj:int8, with formats among {', '.join(MODULE_FORMATS)}",
    )
    bits_per_weight: Annotated[Annotated[float, Field(ge=4, le=32)] | None, _unless("none")] = Field(
        None, description="a number from 4 to 32, such as 4.75, or none"
    )
    quantizer: Annotated[Literal["djl_neo", "tensorrt_llm"], Keyword] = Field(
        "djl_neo", description="djl_neo or tensorrt_llm"
    )

    calib_dataset: str | None = _text(None)
    calib_column: str | None = _text(None)
    calib_split: str = _text("train")
    calib_config: str | None = _text(None)
    calib_size: int = _count(128, most=1_000_000)
    calib_max_seq_length: int = _count(512, least=2, most=1_000_000)
    calib_batch_size: int | None = _count(None)
    random_seed: int = _count(1234, least=0, most=2**32 - 1)

    eval_dataset: str | None = _text(None)
    eval_size: int = _count(8, least=0, most=100_000)
    max_kl: float | None = Field(None, ge=0, description="a number of nats per token, such as 0.1")
    max_perplexity_increase: float | None = Field(None, ge=0, description="a percentage as a bare number, such as 5")

    runtime: Annotated[Literal["auto", "trtllm", "trtllm_pytorch", "vllm", "embedded"], Keyword] = Field(
        "auto", description="auto, trtllm, trtllm_pytorch, vllm or embedded"
    )
    target_runtime_version: Annotated[tuple[int, int] | None, BeforeValidator(_version)] = Field(
        None, description="a version of vLLM or TensorRT-LLM, such as 0.23 or 1.0.0"
    )
    target_instance_type: Annotated[str | None, BeforeValidator(_instance_type)] = Field(
        None,
        description=f"a size of {', '.join(FAMILIES)}, such as ml.g6e.12xlarge; for another, set option.target_gpu",
    )
    target_gpu: Annotated[str | None, BeforeValidator(_gpu)] = Field(
        None,
        description=f"one of {', '.join(gpu.name for gpu in GPUS.values())}; for another, set "
        "option.target_compute_capability and option.target_gpu_memory_gb",
    )
    target_compute_capability: Annotated[tuple[int, int] | None, BeforeValidator(_capability)] = Field(
        None, description="a compute capability, such as 8.6 (A10G), 8.9 (L4, L40S) or 9.0 (H100)"
    )
    target_gpu_memory_gb: float | None = Field(None, gt=0, le=1e6, description="one GPU's gigabytes, such as 48")
    require_cached: bool = _switch(False)
    build_cache_dir: str | None = _text(None)
    bucket_size: int = _count(128, least=-1)
    bucket_internal: bool = _switch(True)

    model_id: str | None = _text(None)
    revision: str | None = _text(None)
    trust_remote_code: bool = _switch(False)
    enable_lora: bool = _switch(False)
    tensor_parallel_degree: Annotated[Annotated[int, Field(ge=1)] | None, _unless("max")] = Field(
        None, description="a whole number from 1, or max"
    )
    pipeline_parallel_degree: int = _count(1)
    max_input_len: int | None = _count(None)
    max_output_len: int | None = _count(None)
    max_seq_len: int | None = _count(None, least=2)
    max_num_tokens: int | None = _count(None)
    max_rolling_batch_size: int | None = _count(None)

    @property
    def dtype_is_a_format(self) -> bool:
        """It then asks for activations in that format, and leaves the type of all else to the model."""
        return self.dtype in FORMATS


def parse_options(written: Mapping[str, Written]) -> Options:
    try:
        return Options.model_validate({name: given.value for name, given in written.items()})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        hint = " A comment needs a line of its own." if "#" in written[name].text else ""
        expected = Options.model_fields[name].description
        raise InputError(f"{written[name]} is not valid: it must be {expected}.{hint}") from None
