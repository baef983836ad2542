"""Reads those of vLLM's own options that affect the plan. They reach vLLM as the user wrote them."""

import json
import os
from dataclasses import replace
from typing import Any

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FP8
from djl_neo.runtimes.limits import context_length
from djl_neo.runtimes.plan import Plan

DEFAULT_MEMORY_SHARE = 0.92
FIRST_WITH_GEMMAS_KV_SCALES = (0, 24)
LONGER_CONTEXT = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
_CALIBRATED_CACHES = {"fp8": FP8.name, "fp8_e4m3": FP8.name}


def given(plan: Plan, name: str) -> str:
    return plan.serving.passthrough.get(f"option.{name}", "").strip()


def usable_memory(plan: Plan) -> float:
    text = given(plan, "gpu_memory_utilization")
    try:
        share = float(text or DEFAULT_MEMORY_SHARE)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise InputError(f"option.gpu_memory_utilization={text!r} is not valid: it must be above 0 and at most 1.")
    return share


def context(plan: Plan) -> int:
    """The model's positions, once vLLM has changed its configuration as the options say."""
    config, changes = plan.config, _object(plan, "hf_overrides")
    changes |= changes.pop("text_config") if isinstance(changes.get("text_config"), dict) else {}
    changes |= {"rope_scaling": older} if (older := _object(plan, "rope_scaling")) else {}
    if not changes:
        return context_length(config)
    positions = changes.get("max_position_embeddings")
    model_shape = replace(config.shape, max_positions=positions) if isinstance(positions, int) else config.shape
    rope = changes.get("rope_scaling") or changes.get("rope_parameters")
    text = config.text | ({"rope_scaling": rope} if rope else {})
    return context_length(replace(config, raw=text, known_shape=model_shape))


def allows_longer_context(plan: Plan) -> bool:
    """The server adds the variables in option.env to a worker's environment."""
    added = dict(pair.strip().partition("=")[::2] for pair in given(plan, "env").split(","))
    return added.get(LONGER_CONTEXT, os.environ.get(LONGER_CONTEXT, "")).strip().lower() in ("1", "true")


def keeps_every_token(plan: Plan) -> bool:
    """Whether a sliding layer's cache also holds what has left its window."""
    return given(plan, "disable_hybrid_kv_cache_manager").lower() == "true" or bool(given(plan, "kv_transfer_config"))


def keeps_experts_whole(plan: Plan) -> bool:
    """With expert parallelism a rank gets some of the experts, and not a slice of each."""
    return given(plan, "enable_expert_parallel").lower() == "true"


def has_draft_model(plan: Plan) -> bool:
    """Whether it speculates with a model or a prediction block, and not by looking tokens up."""
    speculation = _object(plan, "speculative_config")
    return bool(speculation) and not str(speculation.get("method")).startswith(("ngram", "suffix"))


def head_dtype(plan: Plan) -> object:
    return (plan.config.raw | _object(plan, "hf_overrides")).get("head_dtype")


def asking_for_mistrals_layout(plan: Plan) -> list[str]:
    """The options that would have vLLM look for params.json and consolidated.safetensors."""
    return [name for name in ("config_format", "load_format") if given(plan, name).lower() == "mistral"]


def is_gemma_1(plan: Plan) -> bool:
    return plan.config.architecture_name == "GemmaForCausalLM"


def implied_kv_cache(plan: Plan) -> tuple[str, str] | None:
    """The option's name and the format, where vLLM is told to keep a cache that our scales would serve."""
    name = _CALIBRATED_CACHES.get(given(plan, "kv_cache_dtype").lower())
    takes_none = is_gemma_1(plan) and plan.runtime_version < FIRST_WITH_GEMMAS_KV_SCALES
    return ("kv_cache_dtype", name) if name and not takes_none else None


def _object(plan: Plan, name: str) -> dict[str, Any]:
    text = given(plan, name)
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"option.{name}={text[:200]!r} is not valid: it must be a JSON object.")
    return value
