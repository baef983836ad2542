"""Parses djl_neo's options into typed values. A field's description completes "it must be ..." in its error."""

import json
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FORMATS
from djl_neo.host.gpus import FAMILIES, GPUS, INSTANCES
from djl_neo.host.packages import parse_version
from djl_neo.settings.methods import METHODS, MODULE_FORMATS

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
    value: str  # `text`, translated for the field of Options that it sets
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


def _parsed(parse: Callable[[str], Any], lower: bool = True) -> BeforeValidator:
    """Applies `parse` to a user's text. A value that code passes already typed stays as it is."""
    return BeforeValidator(lambda value: parse(value.lower() if lower else value) if isinstance(value, str) else value)


def _unless(word: str) -> BeforeValidator:
    """Reads `word` as unset, so that it can override a value from another source."""
    return _parsed(lambda text: None if text == word else text)


def _one_of(known: Container[str], name: str) -> str:
    if name not in known:
        raise ValueError(name)
    return name


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [(glob.strip(), name.strip().lower()) for glob, _, name in (x.rpartition(":") for x in split_list(text))]
    if not all(glob and ":" not in glob and name in MODULE_FORMATS for glob, name in pairs):
        raise ValueError(text)
    return pairs


def _capability(text: str) -> tuple[int, int] | str:
    match = re.fullmatch(r"(?:sm_?)?([5-9]|1\d)(?:\.?(\d))?", text)
    return (int(match[1]), int(match[2] or 0)) if match else text


def _version(text: str) -> tuple[int, int] | str | None:
    return parse_version(text) if re.fullmatch(r"v?\d+\.\d+(\.\d[\w.+]*|rc\d+)?", text) else text


def _count(default: int | None, least: int = 1, most: int = 2**31 - 1) -> Any:
    return Field(default, ge=least, le=most, description=f"a whole number from {least} to {most:,}")


def _text(default: str | None) -> Any:
    # Control characters are nearly always a Windows path whose backslashes Java's syntax took for escapes.
    expected = "text without control characters (in serving.properties a backslash is written \\\\)"
    return Field(default, pattern=r"^[^\x00-\x1f]*$", max_length=4096, description=expected)


Keyword = _parsed(str)
_List = _parsed(split_list, lower=False)
_Dtype = _parsed(lambda text: _DTYPE_SPELLINGS.get(text, text))
_InstanceType = _parsed(lambda text: _one_of(INSTANCES, "ml." + text.removeprefix("ml.")))
_Gpu = _parsed(lambda text: _one_of(GPUS, re.sub(r"[ _]", "-", text).removeprefix("nvidia-")))
_QUANTIZE = (*dict.fromkeys(method.family for method in METHODS.values()), "auto", "none")
_Quantize = Literal[(*_QUANTIZE, "compressed-tensors")]  # type: ignore[valid-type]
_ModuleFormat = Literal[(*MODULE_FORMATS, "none")]  # type: ignore[valid-type]


class Options(BaseModel):
    """None means that the option is unset and that its default depends on the model, the method or the runtime."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    quantize: Annotated[_Quantize | None, Keyword] = Field(None, description=f"{', '.join(_QUANTIZE[:-1])} or none")
    dtype: Annotated[Literal["auto", "fp16", "bf16", "fp32", "fp8"], _Dtype] = Field(
        "auto", description="auto, fp16, bf16, fp32 or fp8 (INT8 and INT4 are option.quantize=smoothquant and awq)"
    )
    fp8_scheme: Annotated[Literal["fp8", "fp8_dynamic", "fp8_block"], Keyword] = Field(
        "fp8", description="FP8, FP8_DYNAMIC or FP8_BLOCK"
    )
    q_format: Annotated[Literal["int4_awq", "w4a8_awq"] | None, Keyword] = None
    smoothquant_alpha: Annotated[Annotated[float, Field(ge=0, le=1)] | None, _unless("auto")] = Field(
        None, description="a number from 0 to 1, or auto"
    )
    smoothquant_per_channel: bool = True
    smoothquant_per_token: bool = True
    awq_block_size: Annotated[Literal[32, 64, 128, 256] | None, _parsed(int)] = Field(
        None, description="32, 64, 128 or 256"
    )
    awq_zero_point: bool = False
    rounding: Annotated[Literal["compensated", "thorough", "nearest"], Keyword] = "compensated"
    kv_cache_quant_algo: Annotated[Literal["fp8", "int8"] | None, _unless("none")] = Field(
        None, description="fp8, int8 or none"
    )
    exclude_modules: Annotated[tuple[str, ...], _List] = Field((), description="a list of globs")
    module_formats: Annotated[tuple[tuple[str, str], ...], _parsed(_pairs, lower=False)] = Field(
        (),
        description=f"a list of GLOB:FORMAT, such as *.down_proj:int8, with formats among {', '.join(MODULE_FORMATS)}",
    )
    head_format: Annotated[_ModuleFormat, Keyword] = "none"
    embedding_format: Annotated[_ModuleFormat, Keyword] = "none"
    bits_per_weight: Annotated[Annotated[float, Field(ge=4, le=32)] | None, _unless("none")] = Field(
        None, description="a number from 4 to 32, such as 4.75, or none"
    )
    quantizer: Annotated[Literal["djl_neo", "tensorrt_llm"], Keyword] = "djl_neo"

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
    max_changed_replies: float | None = Field(
        None, ge=0, le=100, description="a percentage as a bare number, such as 5"
    )
    max_perplexity_increase: float | None = Field(None, ge=0, description="a percentage as a bare number, such as 5")

    runtime: Annotated[Literal["auto", "trtllm", "trtllm_pytorch", "vllm", "embedded"], Keyword] = "auto"
    target_runtime_version: Annotated[tuple[int, int] | None, _parsed(_version, lower=False)] = Field(
        None, description="a version of vLLM or TensorRT-LLM, such as 0.23 or 1.0.0"
    )
    target_instance_type: Annotated[str | None, _InstanceType] = Field(
        None,
        description=f"a size of {', '.join(FAMILIES)}, such as ml.g6e.12xlarge; for another, set option.target_gpu",
    )
    target_gpu: Annotated[str | None, _Gpu] = Field(
        None,
        description=f"one of {', '.join(gpu.name for gpu in GPUS.values())}; for another, set "
        "option.target_compute_capability and option.target_gpu_memory_gb",
    )
    target_compute_capability: Annotated[tuple[int, int] | None, _parsed(_capability)] = Field(
        None, description="a compute capability, such as 8.6 (A10G), 8.9 (L4, L40S) or 9.0 (H100)"
    )
    target_gpu_memory_gb: float | None = Field(None, gt=0, le=1e6, description="one GPU's gigabytes, such as 48")
    require_cached: bool = False
    build_cache_dir: str | None = _text(None)
    bucket_size: int = _count(128, least=-1)
    bucket_internal: bool = True

    model_id: str | None = _text(None)
    revision: str | None = _text(None)
    trust_remote_code: bool = False
    enable_lora: bool = False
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
        """Whether dtype names a quantized format. It then sets the activations' format, not the model's dtype."""
        return self.dtype in FORMATS


def parse_options(written: Mapping[str, Written]) -> Options:
    try:
        return Options.model_validate({name: given.value for name, given in written.items()})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        hint = " A comment needs a line of its own." if "#" in written[name].text else ""
        # A field without a description is a choice, whose values pydantic lists, or a switch.
        choices = fault.get("ctx", {}).get("expected", "true or false").replace("'", "")
        expected = Options.model_fields[name].description or choices
        raise InputError(f"{written[name]} is not valid: it must be {expected}.{hint}") from None
