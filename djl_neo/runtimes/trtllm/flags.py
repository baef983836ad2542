"""The flags of `trtllm-build` that a user may give as options, checked before anything is built."""

import os
import re

from djl_neo.errors import InputError
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.settings.build_flags import ALIASES, CHOICES, NAMES, NUMBERS, PATHS, REFUSED, SWITCHES
from djl_neo.settings.names import TRTLLM_SWITCHES

# A flag's value, or True for a bare switch.
Flags = dict[str, str | bool]

_YES_NO = {"true": True, "enable": True, "false": False, "disable": False}
_HANDLERS_WORDS = ("true", "false", "1", "0", "yes", "no", "on", "off")
# These change how a build runs and not what it makes, so they are no part of a cache key.
WITHOUT_EFFECT = frozenset({"workers", "log_level", "monitor_memory", *PATHS})


def user_flags(serving: ServingOptions) -> Flags:
    """The user's options that are flags of `trtllm-build`, in that command's spelling."""
    flags: Flags = {}
    for key, text in serving.passthrough.items():
        name, text = key.removeprefix("option."), text.strip()
        if key == name or not text:
            continue
        given = f"{key}={text!r}"
        if name in REFUSED and not _is_default(name, text):
            raise InputError(f"{given} cannot be honoured: {REFUSED[name]}. Remove it.")
        if name in PATHS:
            flags[name] = os.path.abspath(os.path.join(serving.home or "", os.path.expanduser(text)))
        elif name in NAMES:
            name = ALIASES.get(name, name)
            flags[name] = _value(name, text, given)
    return {name: value for name, value in sorted(flags.items()) if value is not False}


def check_flags(plan: Plan) -> None:
    """Refuses now what the builder, or the handler after it, would refuse once the calibration is over."""
    flags, written = user_flags(plan.serving), plan.serving.passthrough
    batching = "LMI's handler batches requests in flight, which needs {}"
    objections = {
        ("streamingllm", "enable"): "trtllm-build no longer supports StreamingLLM",
        ("remove_input_padding", "disable"): batching.format("packed input"),
        ("gpt_attention_plugin", "disable"): batching.format("the attention plugin"),
        **{("kv_cache_type", kind): batching.format("a paged KV cache") for kind in ("continuous", "disabled")},
    }
    if plan.config.architecture_name != "MixtralForCausalLM":
        objections["pp_reduce_scatter", "enable"] = "trtllm-build has it for Mixtral alone"
    if "opt_num_tokens" in flags:
        objections["multiple_profiles", "enable"] = "trtllm-build refuses it beside option.opt_num_tokens"
    if flags.get("use_fused_mlp") == "disable":
        for name in ("gemm_swiglu_plugin", "low_latency_gemm_swiglu_plugin"):
            objections[name, CHOICES[name][0]] = "it needs option.use_fused_mlp"
    if flags.get("max_draft_len", "0") != "0":
        for name in ("gather_context_logits", "gather_all_token_logits"):
            objections[name, "True"] = "trtllm-build refuses it beside option.max_draft_len"
    for name, value in flags.items():
        if reason := objections.get((name, str(value))):
            raise InputError(f"option.{name}={written[f'option.{name}']!r} cannot work: {reason}. Remove it.")
    for name in sorted(TRTLLM_SWITCHES):
        if (text := written.get(f"option.{name}", "true")).strip().lower() not in _HANDLERS_WORDS:
            raise InputError(f"option.{name}={text!r} is not valid: it must be true or false.")


def _value(name: str, text: str, given: str) -> str | bool:
    word = text.lower()
    if name in CHOICES:
        expected, value = f"one of {', '.join(CHOICES[name])}", word if word in CHOICES[name] else None
    elif name in NUMBERS:
        least = 0 if name in ("max_draft_len", "max_prompt_embedding_table_size") else 1
        valid = re.fullmatch(r"[0-9]{1,9}", word) and int(word) >= least
        expected, value = f"a whole number from {least}", str(int(word)) if valid else None
    elif name == "cluster_key":
        expected, value = "a GPU's name, such as H100-SXM", text if re.fullmatch(r"\w[\w-]*", text) else None
    elif word in _YES_NO:
        # LMI's guides write true and false where the command wants enable and disable.
        return _YES_NO[word] if name in SWITCHES else "enable" if _YES_NO[word] else "disable"
    else:
        expected, value = "true or false", None
    if value is None:
        raise InputError(f"{given} is not valid for trtllm-build: it must be {expected}.")
    return value


def _is_default(name: str, text: str) -> bool:
    """Whether a refused option only asks for what happens anyway."""
    if name == "auto_parallel":
        return text.lower() in ("false", "1")
    return _YES_NO.get(text.lower()) is (name in ("paged_kv_cache", "enable_xqa", "strongly_typed"))
