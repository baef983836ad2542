"""Translates a model and a scheme into TensorRT-LLM's config.json, in full, since its defaults suit few models."""

from typing import Any

from djl_neo.errors import InputError
from djl_neo.formats.quant_algo import FP8, FP8_PER_TOKEN, INT8, INT8_PER_TOKEN, W4A8, W4A16, algorithm_of
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.model.families import FAMILIES, Family, read_size
from djl_neo.runtimes.limits import context_length

# TensorRT-LLM's gelu is the tanh form.
_ACTIVATIONS = {"silu": "silu", "swish": "silu"} | dict.fromkeys(("gelu", "gelu_new", "gelu_pytorch_tanh"), "gelu")
_ROPE_TYPES = ("linear", "dynamic", "llama3", "yarn")
_LONG_ROPE_TYPES = ("longrope", "su", "yarn")  # three generations of Phi-3 configs, all meaning the same

# Where an engine's layout wants a scale for each row, a per-tensor scale is repeated.
ENGINE_ALGORITHMS = (FP8, FP8_PER_TOKEN, INT8, INT8_PER_TOKEN, W4A16, W4A8)
GROUP_SIZES = {W4A16: (64, 128), W4A8: (128,)}


def engine_config(
    config: ModelConfig, scheme: Scheme | None, exclusions: list[str] | None, dtype: str, tp: int, pp: int, tied: bool
) -> dict[str, Any]:
    mapping = {"world_size": tp * pp, "tp_size": tp, "pp_size": pp}
    quantization: dict[str, Any] = {
        "quant_algo": quant_algo(scheme),
        "kv_cache_quant_algo": kv_cache_quant_algo(scheme),
        "exclude_modules": exclusions,
    }
    if scheme and scheme.group_size:
        quantization |= {"group_size": scheme.group_size, "has_zero_point": False, "pre_quant_scale": True}
    return {
        "architecture": config.architecture_name,
        "dtype": dtype,
        "logits_dtype": "float32",
        "vocab_size": config.shape.vocab_size,
        "hidden_size": config.shape.hidden_size,
        "intermediate_size": inner_size(config),
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.shape.heads,
        "num_key_value_heads": config.shape.kv_heads,
        "head_size": config.shape.head_size,
        "max_position_embeddings": config.shape.max_positions,
        "use_parallel_embedding": tp > 1,
        "embedding_sharding_dim": 0,
        # Gemma's table is too large to write twice. The build shares any other model's equal tables by itself.
        "share_embedding_table": is_gemma(config) and tied and pp == 1,
        **family_fields(config),
        "mapping": mapping | ({"moe_tp_size": tp, "moe_ep_size": 1} if config.experts else {}),
        "quantization": quantization,
    }


def family_fields(config: ModelConfig) -> dict[str, Any]:
    """The fields that depend on the family. Raises InputError for a setting that an engine would silently drop."""
    raw, family = config.raw, engine_family(config).model_type
    fields = {
        "hidden_act": _activation(config),
        "norm_epsilon": raw.get("rms_norm_eps", 1e-5 if family in ("phi3", "mixtral") else 1e-6),
        "attn_bias": family == "qwen2"
        or (family in ("llama", "qwen3", "gemma", "gemma2") and bool(raw.get("attention_bias"))),
        "mlp_bias": family == "llama" and bool(raw.get("mlp_bias")),
        **_rotary_fields(config),
    }
    if family == "qwen3" and fields["attn_bias"]:
        raise _unsupported(config, "attention_bias, which puts a bias on o_proj")
    if family in ("qwen2", "qwen3"):
        return fields | {"qwen_type": family, "seq_length": 8192}  # required, but used only by the first Qwen
    if family == "gemma2":
        defaults = {"query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        return fields | {name: raw.get(name, default) for name, default in defaults.items()}
    if family == "mixtral":
        top_k = raw.get("num_experts_per_tok", 2)
        return fields | {"moe": {"num_experts": config.experts, "top_k": top_k, "normalization_mode": 1}}
    return fields


def attention_windows(config: ModelConfig, max_seq_len: int) -> list[int] | None:
    """Each layer's window, as a pattern that repeats. An engine knows none: they are given when it is loaded."""
    family, window = model_type(config), sliding_window(config)
    if family in (None, "llama", "gemma") or window is None or window >= max_seq_len:
        return None
    layers = range(config.layers)
    if kinds := config.raw.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in kinds]
    elif family == "gemma2":
        slides = [layer % 2 == 0 for layer in layers]
    else:
        first = config.raw.get("max_window_layers", 28) if family in ("qwen2", "qwen3") else 0
        slides = [layer >= first for layer in layers]
    if not any(slides):
        return None
    windows = [window if sliding else max_seq_len for sliding in slides]
    period = next(size for size in range(1, len(windows) + 1) if windows[size:] == windows[:-size])
    return windows[:period]


def _activation(config: ModelConfig) -> str:
    raw, family = config.raw, engine_family(config).model_type
    key = "hidden_activation" if family == "gemma2" else "hidden_act"
    name = str(raw.get(key) or ("gelu" if family in ("gemma", "gemma2") else "silu"))
    activation, fused = _ACTIVATIONS.get(name), family in ("phi3", "mixtral")
    if activation is None or (fused and activation != "silu"):
        raise _unsupported(config, f"the activation {name!r}")
    return "swiglu" if fused else activation


def _rotary_fields(config: ModelConfig) -> dict[str, Any]:
    raw, family = config.raw, engine_family(config).model_type
    # transformers 5 gathers in rope_parameters what version 4 spread over rope_scaling and the top level.
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"config.json gives its RoPE scaling as {rope!r}; it must be an object, or null.")
    rope = dict(rope)
    spellings = [rope.pop("rope_type", None), rope.pop("type", None)]
    kind = next(filter(None, spellings), "default")
    base = rope.pop("rope_theta", None) or raw.get("rope_theta") or (1e6 if family == "mixtral" else 1e4)
    rotated = rope.pop("partial_rotary_factor", None) or raw.get("partial_rotary_factor") or 1.0
    fields: dict[str, Any] = {"position_embedding_type": "rope_gpt_neox", "rotary_base": float(base)}
    fields |= {"rotary_pct": rotated} if family == "phi3" else {"rotary_scaling": None}
    if kind == "default":
        return fields
    if kind not in (_LONG_ROPE_TYPES if family == "phi3" else _ROPE_TYPES):
        raise _unsupported(config, f"RoPE scaling of type {kind!r}")
    if rope.get("attention_factor") is not None or rope.get("truncate") is False:
        raise _unsupported(config, "RoPE scaling with its own attention_factor or truncate")
    key = "original_max_position_embeddings"
    if family != "phi3":
        # TensorRT-LLM assumes 4,096 where yarn leaves the original length out.
        assumed = {key: config.shape.max_positions} if kind == "yarn" else {}
        fields["rotary_scaling"] = assumed | rope | {"type": kind, "rope_type": kind}
        # The engine's table of angles has this many rows. Only dynamic scaling reads more into the number.
        return fields | ({} if kind == "dynamic" else {"max_position_embeddings": context_length(config)})
    if not all(rope.get(name) for name in ("short_factor", "long_factor")):
        raise InputError(
            f"config.json has RoPE scaling of type {kind!r} without short_factor and long_factor; add them."
        )
    return fields | {
        "position_embedding_type": "long_rope",
        key: raw.get(key) or rope.get(key) or 4096,
        "longrope_scaling_short_factors": rope["short_factor"],
        "longrope_scaling_long_factors": rope["long_factor"],
    }


def _unsupported(config: ModelConfig, setting: str) -> InputError:
    return InputError(
        f"config.json has {setting}, which TensorRT-LLM's {config.architecture_name} cannot reproduce; "
        "set option.runtime=vllm."
    )


def engine_family(config: ModelConfig) -> Family:
    if config.family is None:
        raise InputError(
            f"djl_neo builds TensorRT-LLM engines for {', '.join(FAMILIES)}, and this model is a "
            f"{config.architecture_name}; set option.runtime=vllm, in the vLLM image, or "
            "option.runtime=trtllm_pytorch, if TensorRT-LLM knows the model. NVIDIA's own quantizer "
            "(option.quantizer=tensorrt_llm) takes a few older families."
        )
    return config.family


def model_type(config: ModelConfig) -> str | None:
    return config.family.model_type if config.family else None


def is_gemma(config: ModelConfig) -> bool:
    """Its embeddings are scaled, and its norms multiply by one plus their weight."""
    return model_type(config) in ("gemma", "gemma2")


def is_tied(config: ModelConfig) -> bool:
    return bool(config.raw.get("tie_word_embeddings", is_gemma(config)))


def inner_size(config: ModelConfig) -> int:
    return config.shape.split_widths[0]


def sliding_window(config: ModelConfig) -> int | None:
    raw = config.text
    slides = raw.get("sliding_window") and raw.get("use_sliding_window", model_type(config) not in ("qwen2", "qwen3"))
    return read_size(raw, str(config.path), "sliding_window") if slides else None


def quant_algo(scheme: Scheme | None) -> str | None:
    """None for an unquantized model. Raises InputError for a scheme that no engine can hold."""
    if scheme is None:
        return None
    algorithm = algorithm_of(scheme)
    if algorithm and algorithm not in ENGINE_ALGORITHMS:
        raise InputError(f"A TensorRT-LLM engine cannot hold {scheme}; set option.runtime=trtllm_pytorch or vllm.")
    if scheme.zero_point:
        raise InputError("TensorRT-LLM takes no zero points; set option.awq_zero_point=false, or option.runtime=vllm.")
    if algorithm is None:
        # Its 8-bit weight-only modes take float weights and round them again.
        timing = "per-token" if scheme.per_token else "static"
        inputs = f"{timing} {scheme.activations.upper()}" if scheme.activations else "unquantized"
        raise InputError(
            f"TensorRT-LLM cannot load {scheme.weights.upper()} weights with {inputs} activations; "
            "serve this checkpoint with option.runtime=vllm, or quantize the original model."
        )
    if algorithm == FP8 and scheme.granularity != "tensor":
        raise InputError(
            "TensorRT-LLM cannot run per-channel FP8 weights with static activations; quantize with "
            "option.smoothquant_per_channel=false or option.smoothquant_per_token=true, or set option.runtime=vllm."
        )
    if algorithm in GROUP_SIZES and scheme.group_size not in GROUP_SIZES[algorithm]:
        sizes = " or ".join(map(str, GROUP_SIZES[algorithm]))
        raise InputError(f"TensorRT-LLM's {algorithm} has no kernel for groups of {scheme.group_size}, only {sizes}.")
    return algorithm


def kv_cache_quant_algo(scheme: Scheme | None) -> str | None:
    return scheme.kv_cache.upper() if scheme and scheme.kv_cache else None
