"""What vLLM, behind LMI's handler, can run of a compressed-tensors checkpoint."""

from collections.abc import Iterator

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Capability
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.limits import context_length
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.splitting import check_groups
from djl_neo.runtimes.vllm import experts

GROUP_SIZES = (32, 64, 128)
VOCABULARY_PADDING = 64
MARLIN_TILE = 128


def default_length(config: ModelConfig) -> int:
    return context_length(config)


def runs_per_token(config: ModelConfig) -> bool:
    return True


def check(plan: Plan) -> None:
    settings, config = plan.settings, plan.config
    if plan.pipeline_parallel > 1:
        raise InputError(
            f"{settings.spell('pipeline_parallel_degree')} cannot work: LMI's vLLM handler has no pipeline "
            "parallelism. Use option.tensor_parallel_degree, or option.runtime=trtllm."
        )
    if plan.limits.max_seq_len > context_length(config):
        raise InputError(
            f"{plan.spell_length()} needs {plan.limits.max_seq_len} positions, and vLLM refuses more than the "
            f"model's {context_length(config)}; lower it."
        )
    if plan.dtype == "float16" and config.architecture_name == "Gemma2ForCausalLM":
        raise InputError("vLLM refuses Gemma 2 in float16, where it overflows; set option.dtype=bf16.")
    if settings.passthrough.get("option.load_format") == "sagemaker_fast_model_loader":
        raise InputError("option.load_format=sagemaker_fast_model_loader needs shards that we do not make; remove it.")
    if plan.scheme:
        _check_scheme(plan.scheme, config)
        experts.check(plan)


def _check_scheme(scheme: Scheme, config: ModelConfig) -> None:
    if scheme.kv_cache == "int8":
        raise InputError(
            "vLLM has no INT8 KV cache, and would take its scales for FP8 ones; set option.kv_cache_quant_algo=fp8."
        )
    if scheme.weights == "int4" and scheme.activations == "fp8":
        raise InputError("vLLM cannot run INT4 weights with static FP8 activations (awq_w4a8), as TensorRT-LLM can.")
    if scheme.group_size and scheme.group_size not in GROUP_SIZES:
        sizes = " or ".join(map(str, GROUP_SIZES))
        raise InputError(f"vLLM has no INT4 kernel for groups of {scheme.group_size}, only {sizes}.")
    if config.experts and scheme.activations:
        dynamic = scheme.per_token and scheme.granularity == "channel"
        static = not scheme.per_token and scheme.granularity == "tensor"
        if not (dynamic or (static and scheme.weights == "fp8")):
            raise InputError(
                f"vLLM cannot run experts in {scheme.weights.upper()} at this granularity; set "
                "option.smoothquant_per_channel=true and option.smoothquant_per_token=true."
            )


def check_split(plan: Plan, degree: int) -> None:
    check_groups(plan, degree)
    experts.check_split(plan, degree)
    vocabulary = -(-plan.config.outline.vocab_size // VOCABULARY_PADDING) * VOCABULARY_PADDING
    if vocabulary % degree:
        raise InputError(f"vLLM cannot split a vocabulary of {vocabulary} {degree} ways")


def check_gpu(plan: Plan, capability: Capability) -> None:
    weights = plan.scheme.weights if plan.scheme else None
    if weights and plan.dtype == "float32":
        raise InputError("vLLM's quantized kernels take no float32 (set option.dtype=bf16)")
    if weights == "int8" and not (7, 5) <= capability < (10, 0):
        raise InputError("vLLM runs INT8 on compute capability 7.5 to 9.0")
    if weights in ("fp8", "int4") and capability < (8, 0):
        raise InputError(f"vLLM runs {weights.upper()} weights on compute capability 8.0 and up")
    if plan.dtype == "bfloat16" and capability < (8, 0):
        raise InputError("bfloat16 needs compute capability 8.0 (set option.dtype=fp16)")


def warnings(plan: Plan) -> Iterator[str]:
    if plan.gpu and plan.gpu.compute_capability and plan.emulates_fp8(plan.gpu.compute_capability):
        yield (
            f"On {plan.gpu}, vLLM keeps FP8 weights but computes in 16 bits, which saves memory and no arithmetic; "
            "INT8 (option.quantize=smoothquant without option.dtype=fp8) runs natively there."
        )
    if plan.scheme and plan.scheme.weights == "int4":
        widths = [width // plan.tensor_parallel for width in plan.config.outline.split_widths] + [
            plan.config.outline.hidden_size
        ]
        if odd := [width for width in widths if width % MARLIN_TILE]:
            yield (
                f"A rank's input width of {odd[0]} is no multiple of {MARLIN_TILE}, which the GPU kernels for INT4 "
                "need in vLLM releases before mid-2026."
            )
