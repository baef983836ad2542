"""Refuses what a TensorRT-LLM engine cannot run. Its builder would drop most of that, with a warning at best."""

from collections.abc import Iterator

from djl_neo.errors import InputError
from djl_neo.formats.quant_algo import FP8, FP8_PER_TOKEN, INT8, INT8_PER_TOKEN, W4A8, W4A16
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Capability, dotted
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.backend import Need
from djl_neo.runtimes.limits import context_length, rope_settings, rope_type
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.trtllm import quantizer, version
from djl_neo.runtimes.trtllm.builder import check_flags
from djl_neo.runtimes.trtllm.config import (
    attention_windows,
    engine_family,
    family_fields,
    inner_size,
    model_type,
    quant_algo,
    sliding_window,
)
from djl_neo.runtimes.trtllm.modules import engine_exclusions

# An engine sets aside memory for its longest prompt, so a context of 128,000 has to be asked for.
LONGEST_DEFAULT_SEQUENCE = 8192
SCHEDULER_POLICIES = ("max_utilization", "guaranteed_no_evict", "static_batch")

_NEWEST_GPU = (99, 9)
# The least and the greatest compute capability, by quant_algo and by format of the KV cache.
_CAPABILITIES = {
    FP8: ((8, 9), _NEWEST_GPU),
    FP8_PER_TOKEN: ((8, 9), (9, 0)),
    INT8: ((8, 0), (9, 0)),
    INT8_PER_TOKEN: ((8, 0), (9, 0)),
    W4A16: ((8, 0), (9, 0)),
    W4A8: ((8, 9), (9, 0)),
    "an FP8 KV cache": ((8, 9), _NEWEST_GPU),
    "an INT8 KV cache": ((8, 0), (9, 0)),
    "an engine": ((8, 0), _NEWEST_GPU),
}


def default_length(config: ModelConfig) -> int:
    return min(context_length(config), LONGEST_DEFAULT_SEQUENCE)


NEEDS = (
    Need("run djl_neo, since it belongs to LMI 0.32 or older", bool, "serve with vLLM", version.OLDEST),
    Need(
        "serve an engine: with 1.2 LMI's handler fails to import PyTorchConfig, and 1.3 builds no engines",
        bool,
        "set option.runtime=trtllm_pytorch",
        until=version.NEWEST,
    ),
    Need("build Qwen3", lambda plan: model_type(plan.config) == "qwen3", "set option.runtime=vllm", (1, 0)),
    Need(
        "build a model with dynamic RoPE scaling",
        lambda plan: rope_type(plan.config) == "dynamic" and "alpha" not in rope_settings(plan.config),
        "set option.runtime=vllm",
        until=(1, 0),
    ),
)


def runs_per_token(config: ModelConfig, scheme: Scheme) -> bool:
    return _lost_per_token(config, scheme) is None


def _lost_per_token(config: ModelConfig, scheme: Scheme) -> str | None:
    """Per-token algorithms replace whole modules by simpler ones. This is what the model would lose to that."""
    family = model_type(config)
    if family == "phi3" and "long_factor" in rope_settings(config):
        return "long-context RoPE"
    if family == "qwen2" and not scheme.weight_format.is_integer:
        return "attention's argument mrope_params, without which the build fails"
    return {"qwen3": "norms of Q and K", "gemma2": "query scaling and soft cap", "mixtral": "experts"}.get(family or "")


def check(plan: Plan) -> None:
    plan.require_plain_tables("TensorRT-LLM")
    if plan.runtime_recipe:
        quantizer.check(plan, plan.runtime_recipe)
    else:
        engine_family(plan.config)
    check_flags(plan)
    policy = plan.serving.passthrough.get("option.batch_scheduler_policy", "").strip()
    if policy and policy.lower() not in SCHEDULER_POLICIES:
        raise InputError(
            f"option.batch_scheduler_policy={policy!r} is not valid: it must be one of {', '.join(SCHEDULER_POLICIES)}."
        )
    _check_shapes(plan)
    if plan.dtype == "float32":
        raise InputError("TensorRT-LLM checkpoints are float16 or bfloat16; set option.dtype=bf16 or fp16.")
    if plan.any_recipe and plan.any_recipe.budget:
        raise InputError(
            f"A TensorRT-LLM engine has one scheme for the whole model; remove {plan.spell('bits_per_weight')}"
            ", or set option.runtime=vllm or trtllm_pytorch."
        )
    if plan.overridden:
        name, other = next(iter(plan.overridden.items()))
        raise InputError(
            f"A TensorRT-LLM engine has one scheme for the whole model, and {name} has {other.weight_format} weights "
            "of its own; remove option.module_formats, or set option.runtime=vllm or trtllm_pytorch."
        )
    if plan.scheme:
        _check_scheme(plan.scheme, plan.config)
    if plan.has_checkpoint:
        family_fields(plan.config)
        if plan.scheme and plan.excluded:
            engine_exclusions(plan.config, plan.excluded, quant_algo(plan.scheme), plan.pipeline_parallel)


def _check_shapes(plan: Plan) -> None:
    config, limits = plan.config, plan.limits
    stages = plan.spell("pipeline_parallel_degree")
    if plan.pipeline_parallel > 1 and config.architecture_name == "Phi3ForCausalLM":
        raise InputError(f"{stages} cannot work: TensorRT-LLM runs Phi-3 on one GPU only. Set it to 1.")
    if config.layers % plan.pipeline_parallel:
        fitting = ", ".join(str(count) for count in range(1, 9) if config.layers % count == 0)
        raise InputError(f"{stages} does not divide the model's {config.layers} layers; these do: {fitting}.")
    if config.shape.known and limits.max_seq_len > context_length(config):
        raise InputError(
            f"{plan.spell_length()} needs {limits.max_seq_len} positions, and TensorRT-LLM refuses more than the "
            f"model's {context_length(config)}; lower it."
        )
    # The builder would lower the other limit to this one.
    for field, needed in (("max_input_len", limits.max_input_len), ("max_rolling_batch_size", limits.max_batch_size)):
        if needed > limits.max_num_tokens:
            raise InputError(
                f"{plan.spell('max_num_tokens')} is below {plan.spell(field)}, which must fit in one step of "
                f"the engine; raise it to {needed}, or remove it."
            )


def _check_scheme(scheme: Scheme, config: ModelConfig) -> None:
    if config.experts and scheme.input_format and scheme.input_format.is_integer:
        raise InputError("TensorRT-LLM has no INT8 SmoothQuant for Mixtral's experts, as vLLM has.")
    if quant_algo(scheme) == W4A8 and config.experts:
        raise InputError("TensorRT-LLM cannot load Mixtral's experts as INT4 with FP8 activations.")
    if scheme.per_token and (lost := _lost_per_token(config, scheme)):
        raise InputError(
            f"TensorRT-LLM cannot run {config.architecture_name} with activations scaled per token, which would drop "
            f"its {lost}; quantize with static scales (option.fp8_scheme=FP8, option.smoothquant_per_token=false), "
            "or set option.runtime=vllm."
        )


def check_split(plan: Plan, degree: int) -> None:
    config = plan.config
    if degree > 1 and config.architecture_name == "Phi3ForCausalLM":
        raise InputError("TensorRT-LLM runs Phi-3 on one GPU only")
    model_shape = config.shape
    if model_type(config) == "qwen3" and model_shape.heads // degree == -(-model_shape.kv_heads // degree):
        # Its norms of Q and K would take the rows of q, k and v to alternate by head.
        raise InputError("TensorRT-LLM misreads Qwen3 where a rank has as many KV heads as query heads")
    if plan.scheme is None or plan.scheme.group_size is None:
        return
    quant_algo(plan.scheme)  # refuses a group size that has no kernel
    # Its 4-bit layers pad any other size, on both axes, and then reject the checkpoint's shapes.
    queries = config.shape.heads * config.shape.head_size
    qkv = queries + 2 * max(config.shape.kv_heads, degree) * config.shape.head_size
    for width in (inner_size(config), config.shape.hidden_size, queries, qkv):
        if width % (plan.scheme.group_size * degree):
            raise InputError(f"a width of {width} is no multiple of {degree} times the group size of {plan.group_size}")


def check_gpu(plan: Plan, capability: Capability) -> None:
    needs = ["an engine"]
    if plan.scheme:
        needs = [str(quant_algo(plan.scheme))]
        needs += [f"an {plan.scheme.kv_cache.upper()} KV cache"] if plan.scheme.kv_cache else []
    for need in needs:
        least, greatest = _CAPABILITIES[need]
        if not least <= capability <= greatest:
            span = "and up" if greatest == _NEWEST_GPU else f"to {dotted(greatest)}"
            raise InputError(f"TensorRT-LLM runs {need} on compute capability {dotted(least)} {span}")


def warnings(plan: Plan) -> Iterator[str]:
    if plan.runtime_recipe:
        yield from quantizer.warnings(plan)
    if attention_windows(plan.config, plan.limits.max_seq_len):
        yield (
            f"Sequences may pass the model's sliding window of {sliding_window(plan.config)} tokens. The runtime is "
            "given it as max_attention_window, which we have not run on a GPU."
        )
