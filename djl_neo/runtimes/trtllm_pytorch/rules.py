"""Refuses what TensorRT-LLM's PyTorch backend cannot run."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from djl_neo.errors import InputError
from djl_neo.formats import quant_algo
from djl_neo.formats.scheme import Scheme
from djl_neo.formats.unified_config import LATENT, loads_latent
from djl_neo.host.gpus import Capability, dotted
from djl_neo.model.config import ModelConfig
from djl_neo.model.files import read_json
from djl_neo.runtimes import TORCH_DTYPES
from djl_neo.runtimes.backend import Need
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.splitting import check_groups, check_row_shares, cut_block
from djl_neo.runtimes.trtllm import version as trtllm
from djl_neo.runtimes.trtllm_pytorch import architectures
from djl_neo.settings.names import PREFIX

DEFAULT_VERSION = (1, 3)  # no image with one that can run this has been published
FIRST_TO_HEED_DISTRUST = (1, 3, 26)  # the first candidate that is known to
# Those of LMI's options for TensorRT-LLM that apply without an engine.
LIBRARY_OPTIONS: dict[str, Any] = {
    "free_gpu_memory_fraction": Annotated[float, Field(gt=0, lt=1)],
    "enable_block_reuse": bool,
    "batch_scheduler_policy": Literal["max_utilization", "guaranteed_no_evict", "static_batch"],
    "guided_decoding_backend": Literal["llguidance", "none"],
}

# By quant_algo: runs of compute capabilities, from the least to the greatest.
_CAPABILITIES = {
    quant_algo.FP8: [((8, 9), (12, 9))],
    quant_algo.FP8_PER_TOKEN: [((9, 0), (9, 0))],
    quant_algo.FP8_BLOCKS: [((9, 0), (10, 9))],
    quant_algo.NVFP4: [((10, 0), (10, 9)), ((12, 0), (12, 9))],
    quant_algo.W4A16: [((8, 0), (9, 0))],
    quant_algo.W4A8: [((8, 9), (9, 0))],
}
_FOR_EXPERTS = (quant_algo.FP8, quant_algo.FP8_BLOCKS, quant_algo.NVFP4)
_GROUP_SIZES = {quant_algo.W4A16: (64, 128), quant_algo.W4A8: (128,), quant_algo.FP8_BLOCKS: (128,)}
# By model type: their loaders want a layer's experts stacked in one tensor.
_STACKED_EXPERTS = ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe")
# Phi-3 stores its linears fused. Its loader cuts them by rows, along with a scale for each row or for the whole.
_FOR_PHI3 = {quant_algo.FP8: (1, 1), quant_algo.NVFP4: (1, 2)}  # each with the first version that does
# Their loaders copy block scales and NVFP4's along with the KV heads. Others copy only NVFP4's, and Phi-3's nothing.
_COPYING_SCALES = ("Qwen3Moe", "Qwen3Next")
_FIRST_TO_COPY_MORE = (1, 3)  # NVFP4's scales in other families, and biases head by head
_ELSEWHERE = "or set option.runtime=vllm"


def _is_phi3(config: ModelConfig) -> bool:
    return config.architecture_name in ("Phi3ForCausalLM", "Phi4MMForCausalLM")


def _schemes_of(plan: Plan, *endings: str) -> list[Scheme]:
    by_scheme = plan.linears_by_scheme.items()
    return [scheme for scheme, linears in by_scheme if scheme and any(name.endswith(endings) for name in linears)]


def _phi3s_fused(plan: Plan) -> list[Scheme]:
    return _schemes_of(plan, ".qkv_proj", ".gate_up_proj") if _is_phi3(plan.config) else []


def _fuses_as(algorithm: str, plan: Plan) -> bool:
    return algorithm in map(quant_algo.algorithm_of, _phi3s_fused(plan))


NEEDS = (
    Need("serve without an engine", bool, "set option.runtime=trtllm", (1, 0)),
    Need(
        f"split the scales of {quant_algo.W4A16} among GPUs",
        lambda plan: plan.tensor_parallel > 1 and quant_algo.W4A16 in map(quant_algo.algorithm_of, plan.schemes),
        "set option.tensor_parallel_degree=1",
        (1, 3),
    ),
    *(
        Need(f"load Phi-3 or Phi-4 as {name}", partial(_fuses_as, name), "set option.quantize=none", since)
        for name, since in _FOR_PHI3.items()
    ),
)


def runs_per_token(config: ModelConfig, scheme: Scheme) -> bool:
    return not config.experts and not _is_phi3(config)


def leaves_unquantized(config: ModelConfig, schemes: list[Scheme]) -> list[str]:
    return [] if loads_latent(schemes, config.text) else [f"*{name}" for name in LATENT]


def library_options(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set, typed. `properties` has names without their prefix."""
    found = {}
    for name, kind in LIBRARY_OPTIONS.items():
        if text := str(properties.get(name, "")).strip():
            try:
                found[name] = TypeAdapter(kind).validate_python(text.lower())
            except ValidationError as error:
                raise InputError(f"{PREFIX}{name}={text!r} is not valid: {error.errors()[0]['msg']}.") from None
    return found


def refuse_untrusted_code(folder: Path, options: ServingOptions, release: str) -> None:
    """Older releases load a configuration with trust_remote_code=True, whatever they are told."""
    is_safe = options.trust_remote_code or trtllm.is_at_least(release, FIRST_TO_HEED_DISTRUST)
    for file in () if is_safe else sorted(folder.glob("*config.json")):
        if read_json(file).get("auto_map"):
            raise InputError(
                f"TensorRT-LLM {release} would run the code that auto_map names in {file}, although "
                "option.trust_remote_code is false; set it to true if you trust that code, or remove auto_map."
            )


def check(plan: Plan) -> None:
    plan.require_plain_tables("TensorRT-LLM")
    name, version = plan.config.architecture_name, plan.runtime_version
    installed = trtllm.installed_release() if version == trtllm.installed_version() else None
    refuse_untrusted_code(plan.config.path.parent, plan.serving, installed or dotted(version))
    library_options({key.removeprefix(PREFIX): value for key, value in plan.serving.passthrough.items()})
    if architectures.lacks(plan.config, version, bool(installed)):
        raise InputError(
            f"The PyTorch backend of TensorRT-LLM {dotted(version)} does not implement {name}; set option.runtime=vllm"
            + (", or trtllm with TensorRT-LLM 1.1 or older." if plan.config.family else ".")
        )
    if plan.dtype == "float32":
        raise InputError("TensorRT-LLM's kernels are 16-bit; set option.dtype=bf16 or fp16.")
    if plan.foreign and plan.dtype != plan.config.dtype and plan.serving.dtype in TORCH_DTYPES:
        raise InputError(
            f"{plan.spell('dtype')} cannot be honoured: TensorRT-LLM's PyTorch backend loads this model as "
            f"its config.json says, in {plan.config.dtype}; change it there, or remove the option."
        )
    if plan.foreign:
        if plan.foreign.needs_vllm:
            raise InputError(f"TensorRT-LLM cannot load {plan.foreign}; set option.runtime=vllm.")
        return
    if not plan.scheme:
        return
    if plan.config.raw.get("model_type") in _STACKED_EXPERTS:
        raise InputError(
            f"TensorRT-LLM wants the experts of {plan.config.architecture_name} stacked, and a quantized checkpoint "
            f"holds each by itself; set option.quantize=none, {_ELSEWHERE}."
        )
    if plan.scheme.kv_format and plan.scheme.kv_format.is_integer:
        raise InputError("TensorRT-LLM has no INT8 KV cache without an engine; set option.kv_cache_quant_algo=fp8.")
    if misfit := cut_block(plan):
        raise InputError(f"{misfit}, as TensorRT-LLM needs; option.fp8_scheme=FP8 suits any width.")
    for scheme in plan.schemes:
        _check_scheme(plan, scheme)
    for scheme in _phi3s_fused(plan):
        if quant_algo.algorithm_of(scheme) not in _FOR_PHI3:
            raise InputError(
                f"TensorRT-LLM cuts the fused linears of {name} wrongly as {scheme}; choose static FP8 or NVFP4, "
                f"{_ELSEWHERE}."
            )
    plan.require_whole_experts("TensorRT-LLM")


def _check_scheme(plan: Plan, scheme: Scheme) -> None:
    algorithm = quant_algo.algorithm_of(scheme)
    if algorithm not in _CAPABILITIES or (algorithm == quant_algo.FP8 and scheme.granularity != "tensor"):
        raise InputError(f"TensorRT-LLM's PyTorch backend has no kernel for {scheme}; choose another, {_ELSEWHERE}.")
    if algorithm in _GROUP_SIZES and scheme.group_size not in _GROUP_SIZES[algorithm]:
        sizes = " or ".join(map(str, _GROUP_SIZES[algorithm]))
        raise InputError(f"TensorRT-LLM's {algorithm} has no kernel for groups of {scheme.group_size}, only {sizes}.")
    if scheme.in_blocks and plan.dtype != "bfloat16":
        raise InputError("TensorRT-LLM runs block FP8 in bfloat16 alone; set option.dtype=bf16.")
    if algorithm not in _FOR_EXPERTS and plan.expert_shapes(scheme):
        raise InputError(
            f"TensorRT-LLM takes our experts as {', '.join(_FOR_EXPERTS)}, and not as {algorithm}; choose one of "
            f"those, {_ELSEWHERE}."
        )


def check_split(plan: Plan, degree: int) -> None:
    check_groups(plan, degree)
    for scheme in plan.schemes if degree > 1 else ():
        if scheme.in_blocks:
            check_row_shares(plan, scheme, degree)
    if degree > plan.config.shape.kv_heads and (uncopied := _not_copied_with_kv_heads(plan)):
        raise InputError(
            f"{plan.config.shape.kv_heads} KV heads must be copied among {degree} ranks, and TensorRT-LLM "
            f"{dotted(plan.runtime_version)} cannot copy {uncopied}"
        )


def _not_copied_with_kv_heads(plan: Plan) -> str | None:
    """What each rank would get a slice of, or a scrambled copy, where it needs a whole head's."""
    if _is_phi3(plan.config):
        return "them for this model"
    text, name = plan.config.text, plan.config.architecture_name
    is_late = plan.runtime_version >= _FIRST_TO_COPY_MORE
    if not is_late and (text.get("attention_bias") or name.startswith("Qwen2")):
        return "their biases"
    copied = {quant_algo.FP8, *([quant_algo.NVFP4] if is_late else [])}  # FP8 has one scale for all
    if name.startswith(_COPYING_SCALES):
        copied |= {quant_algo.FP8_BLOCKS, quant_algo.NVFP4}
    schemes = plan.foreign.schemes if plan.foreign else _schemes_of(plan, ".k_proj", ".v_proj")
    others = (each for each in map(quant_algo.algorithm_of, schemes) if each and each not in copied)
    return next((f"their scales in {algorithm}" for algorithm in others), None)


def check_gpu(plan: Plan, capability: Capability) -> None:
    if capability < (8, 0):
        raise InputError("TensorRT-LLM runs on compute capability 8.0 and up")
    for scheme in (*plan.schemes, *(plan.foreign.schemes if plan.foreign else ())):
        algorithm = quant_algo.algorithm_of(scheme) or ""
        runs = _CAPABILITIES.get(algorithm, [])
        if runs and not any(least <= capability <= greatest for least, greatest in runs):
            spans = " and ".join(" to ".join(map(dotted, dict.fromkeys(run))) for run in runs)
            raise InputError(f"TensorRT-LLM runs {algorithm} on compute capability {spans}")


def warnings(plan: Plan) -> Iterator[str]:
    if plan.scheme and plan.scheme.kv_cache:
        yield (
            "TensorRT-LLM's PyTorch backend may run an FP8 KV cache with a scale of 1, where the report measures the "
            "calibrated scales."
        )
