"""Refuses what vLLM, behind LMI's handler, cannot run."""

from collections.abc import Iterator

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FP8
from djl_neo.formats.unified_config import QUANT_METHOD as MODELOPT
from djl_neo.host.gpus import Capability
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.splitting import check_groups
from djl_neo.runtimes.vllm import architectures, experts, kernels, options, tables, unquantized, versions

FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
FIRST_WITH_STRUCTURED_OUTPUTS = (0, 11)


def check(plan: Plan) -> None:
    config = plan.config
    if plan.pipeline_parallel > 1:
        raise InputError(
            f"{plan.spell('pipeline_parallel_degree')} cannot work: LMI's vLLM handler has no pipeline "
            "parallelism. Use option.tensor_parallel_degree, or option.runtime=trtllm."
        )
    options.usable_memory(plan)
    if plan.limits.max_seq_len > options.context(plan) and not options.allows_longer_context(plan):
        raise InputError(
            f"{plan.spell_length()} needs {plan.limits.max_seq_len} positions, and vLLM refuses more than the "
            f"model's {options.context(plan)}; lower it, scale RoPE in option.hf_overrides, or set "
            f"{options.LONGER_CONTEXT}=1."
        )
    if plan.dtype == "float16" and config.architecture_name == "Gemma2ForCausalLM":
        raise InputError("vLLM refuses Gemma 2 in float16, where it overflows; set option.dtype=bf16.")
    if plan.serving.passthrough.get("option.load_format") == "sagemaker_fast_model_loader":
        raise InputError("option.load_format=sagemaker_fast_model_loader needs shards that we do not make; remove it.")
    if options.keeps_experts_whole(plan) and not config.shape.obstacle and not config.experts:
        raise InputError(
            f"vLLM refuses option.enable_expert_parallel for {config.architecture_name}, which has no experts."
        )
    architectures.check(plan)
    kernels.check(plan)
    for scheme in plan.foreign.schemes if plan.foreign and plan.foreign.quant_method == MODELOPT else ():
        if scheme.weight_format.is_integer:
            raise InputError(f"vLLM has no loader for ModelOpt's {scheme}; set option.runtime=trtllm_pytorch.")
    if plan.scheme:
        experts.check(plan)
        unquantized.check(plan)
        tables.check(plan)


def check_split(plan: Plan, degree: int) -> None:
    check_groups(plan, degree, but_experts=experts.need_no_whole_groups(plan, degree))
    kernels.check_split(plan, degree)
    experts.check_split(plan, degree)
    if (vocabulary := tables.padded_vocabulary(plan)) % degree:
        raise InputError(f"vLLM cannot split a vocabulary of {vocabulary} {degree} ways")


def check_gpu(plan: Plan, capability: Capability) -> None:
    if capability < (8, 0) and plan.runtime_version >= versions.FIRST_WITHOUT_T4:
        raise InputError("the vLLM of LMI 27 and later is compiled for compute capability 8.0 and up")
    kernels.check_gpu(plan, capability)
    experts.check_gpu(plan, capability)
    tables.check_gpu(plan, capability)
    _check_fp8_cache(plan, capability)
    if plan.dtype == "bfloat16" and capability < (8, 0):
        raise InputError("bfloat16 needs compute capability 8.0 (set option.dtype=fp16)")


def _check_fp8_cache(plan: Plan, capability: Capability) -> None:
    """Without FP8 arithmetic, FlashInfer's attention alone reads such a cache."""
    config, stored = plan.config, plan.scheme or plan.foreign
    in_fp8 = (stored and stored.kv_cache) or options.given(plan, "kv_cache_dtype").lower().startswith("fp8")
    if not in_fp8 or capability >= FP8.native_from or config.shape.obstacle:
        return
    model_type, with_images = config.raw.get("model_type"), options.given(plan, "language_model_only").lower() != "true"
    with_images &= plan.runtime_version > (0, 23)  # which does not tell its attention of them
    for lacks, applies in (
        ("attention sinks", model_type == "gpt_oss"),
        ("images that attend both ways", model_type in ("gemma3", "paligemma") and with_images),
        ("latent attention", bool(config.text.get("kv_lora_rank"))),
        (f"heads of {config.shape.head_size}", config.shape.head_size not in FLASHINFER_HEAD_SIZES),
    ):
        if applies:
            raise InputError(f"below compute capability 8.9, vLLM has no FP8 KV cache for {lacks}")


def warnings(plan: Plan) -> Iterator[str]:
    yield from architectures.warnings(plan)
    yield from kernels.warnings(plan)
    for name in options.asking_for_mistrals_layout(plan):
        yield f"option.{name}=mistral becomes auto: a deployment has Hugging Face's layout, and not Mistral's own."
    parser = options.given(plan, "reasoning_parser")
    is_told = "reasoning_parser" in options.given(plan, "structured_outputs_config")
    if parser not in ("", "openai_gptoss") and not is_told and plan.runtime_version >= FIRST_WITH_STRUCTURED_OUTPUTS:
        yield (
            "LMI does not pass option.reasoning_parser on to vLLM's engine, so a reply under response_format or a "
            "forced tool_choice comes back as reasoning; add "
            f'option.structured_outputs_config={{"reasoning_parser": "{parser}"}}.'
        )
    cache, stored = options.given(plan, "kv_cache_dtype").lower(), plan.scheme or plan.foreign
    if cache.startswith(("fp8", "nvfp4", "int8")) and not (stored and stored.kv_cache):
        yield (
            f"option.kv_cache_dtype={cache} goes to vLLM as it is: that cache is neither calibrated nor scored. With "
            "a method and an unquantized model, option.kv_cache_quant_algo=fp8 does both."
        )
