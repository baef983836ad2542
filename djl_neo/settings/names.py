"""Maps every option name that LMI users know to what becomes of it: read, translated, refused or passed on."""

import difflib
import json
import re
from collections.abc import Callable
from dataclasses import replace

from djl_neo.errors import InputError
from djl_neo.settings import build_flags, readers
from djl_neo.settings.options import Options, Written, split_list

PREFIX = "option."

# Fields of Options that the stock handlers read too, so that they stay in a rewritten serving.properties.
SHARED_WITH_LMI = frozenset(
    {
        "trust_remote_code",
        "enable_lora",
        "tensor_parallel_degree",
        "pipeline_parallel_degree",
        "max_input_len",
        "max_output_len",
        "max_seq_len",
        "max_num_tokens",
        "max_rolling_batch_size",
    }
)

# vLLM's handler knows these two limits by no other name, so they keep it when they are passed on.
VLLM_LIMITS = {"max_model_len": "max_seq_len", "max_num_batched_tokens": "max_num_tokens"}

ALIASES = VLLM_LIMITS | {
    "quantization": "quantize",
    "awq_format": "q_format",
    "group_size": "awq_block_size",
    "has_zero_point": "awq_zero_point",
    "smoothquant_val": "smoothquant_alpha",
    "awq_calib_size": "calib_size",
    "calib_batches": "calib_size",  # TensorRT-LLM counts rows with it, whatever its name says.
    "tensor_parallel_size": "tensor_parallel_degree",
    "pipeline_parallel_size": "pipeline_parallel_degree",
    "max_batch_size": "max_rolling_batch_size",
    "max_num_seqs": "max_rolling_batch_size",
    "max_num_sequences": "max_rolling_batch_size",
}


def _smoothquant(per_channel: str, per_token: str) -> dict[str, str]:
    return {"quantize": "smoothquant", "smoothquant_per_channel": per_channel, "smoothquant_per_token": per_token}


# Options whose values are spelled differently too: name -> value -> what it says in our terms.
TRANSLATED = {
    "quant_algo": {
        "fp8": {"quantize": "fp8", "fp8_scheme": "fp8"},
        "fp8_per_channel_per_token": {"quantize": "fp8", "fp8_scheme": "fp8_dynamic"},
        "fp8_block_scales": {"quantize": "fp8", "fp8_scheme": "fp8_block"},
        "nvfp4": {"quantize": "nvfp4"},
        "w4a16_awq": {"quantize": "awq", "q_format": "int4_awq"},
        "w4a8_awq": {"quantize": "awq", "q_format": "w4a8_awq"},
        "w8a8_sq_per_channel": _smoothquant("true", "false"),
        "w8a8_sq_per_channel_per_token_plugin": _smoothquant("true", "true"),
        "w8a8_sq_per_channel_per_tensor_plugin": _smoothquant("true", "false"),
        "w8a8_sq_per_tensor_per_token_plugin": _smoothquant("false", "true"),
        "w8a8_sq_per_tensor_plugin": _smoothquant("false", "false"),
        "no_quant": {"quantize": "none"},
    },
    "fp8_activation_scheme": {"static": {"fp8_scheme": "fp8"}, "dynamic": {"fp8_scheme": "fp8_dynamic"}},
    "fp8_kv_cache_quant_targets": {
        "k_proj,v_proj": {"kv_cache_quant_algo": "fp8"},
        "v_proj,k_proj": {"kv_cache_quant_algo": "fp8"},
    },
}


def _glob_of_pattern(pattern: str) -> str | None:
    """The glob for one of llm-compressor's names or `re:` patterns, which match from the start. None if none fits."""
    if not pattern.startswith("re:"):
        return pattern
    body = pattern.removeprefix("re:").removeprefix("^")
    if not re.fullmatch(r"(?:\w|\\\.|\.\*?)+\$?", body):
        return None
    wildcards = {".*": "*", "\\.": ".", ".": "?", "$": ""}
    glob = re.sub(r"\.\*|\\\.|\.|\$", lambda match: wildcards[match[0]], body)
    return glob if body.endswith(("$", ".*")) else glob + "*"


# Options that list modules to leave unquantized, each with a function that turns an item into a glob.
EXCLUSIONS: dict[str, Callable[[str], str | None]] = {
    "fp8_ignore": _glob_of_pattern,
    "fp8_ignore_patterns": _glob_of_pattern,
    "awq_ignore_layers": lambda part: f"*{part}*",
}

_ROPE = "RoPE settings come from the model's config.json, so change them there"
_FAMILY = "the model's variant comes from its config.json"

# Options that cannot be varied here: name -> the values that describe what we do, and why no other can work.
FIXED: dict[str, tuple[tuple[str, ...], str]] = {
    "awq_weight_bit_width": (("4",), "AWQ weights have 4 bits; 8 bits are option.quantize=fp8 or smoothquant"),
    "awq_mm_version": (("gemm",), "the runtime chooses the kernel for a compressed-tensors checkpoint"),
    "use_meta_recipe": (("false",), "every layer is quantized unless option.exclude_modules names it"),
    "pre_quant_scale": (("true",), "AWQ always scales the inputs of its linears"),
    "pre_quant_scales": (("true",), "AWQ always scales the inputs of its linears"),
    "device": (("cuda", "auto"), "calibration uses every GPU in CUDA_VISIBLE_DEVICES, and the CPU if there is none"),
    "logits_dtype": (("fp32", "float32"), "logits are always float32"),
    "clamp_val": ((), "activations are never clamped; option.quantize=smoothquant tames outliers"),
    "rotary_base": ((), _ROPE),
    "rotary_dim": ((), _ROPE),
    "rotary_scaling_type": ((), _ROPE),
    "rotary_scaling_factor": ((), _ROPE),
    "baichuan_model_version": ((), _FAMILY),
    "chatglm_model_version": ((), _FAMILY),
    "gpt_model_version": ((), _FAMILY),
}

# Options of LMI's former TensorRT-LLM toolkit that have no effect here: name -> why not.
OBSOLETE = {
    "multi_query_mode": "shared KV heads are read from config.json",
    "load_by_shard": "weights are always read a layer at a time",
    "num_checkpoint_workers": "rank files are written in one streaming pass",
    "trtllm_checkpoint_path": "rank files are kept under option.build_cache_dir until the engine stands",
    "tokenizer_max_seq_length": "rows are never cut; option.calib_max_seq_length is the length of a sequence",
    "use_custom_all_reduce": "TensorRT-LLM now chooses its all-reduce itself",
    "enable_trt_overlap": "LMI's TensorRT-LLM handler no longer has this switch",
    "multi_block_mode": "TensorRT-LLM now has it on by default",
}

# LMI's guide documents the first names, and its TensorRT-LLM handler reads only the second.
RENAMED = {
    "option.kv_cache_free_gpu_mem_fraction": "option.free_gpu_memory_fraction",
    "option.enable_kv_cache_reuse": "option.enable_block_reuse",
}

# Read by the engine build or by that handler, and by no other runtime. The server has a log_level too.
_HANDLER_NAMES = {"batch_scheduler_policy", *(key.removeprefix(PREFIX) for pair in RENAMED.items() for key in pair)}
TRTLLM_ONLY = (build_flags.NAMES - {"log_level"}) | _HANDLER_NAMES

# The switches that this handler reads. It knows true and false, and not the builder's enable and disable.
TRTLLM_SWITCHES = frozenset(
    {"enable_attention_dp", "enable_block_reuse", "enable_build_cache", "enable_chunked_prefill", "fast_build"}
    | {"gather_generation_logits", "normalize_log_probs", "onboard_blocks", "skip_tokenizer_init"}
)

# Lists options to pass on unchecked, such as a plugin's. It stays in a rewritten serving.properties.
PASS_THROUGH = "pass_through"

OURS = frozenset({*Options.model_fields, *ALIASES, *TRANSLATED, *EXCLUSIONS, *FIXED, *OBSOLETE})
FOR_TRTLLM = TRTLLM_ONLY | readers.TRTLLM_HANDLER | frozenset(build_flags.REFUSED)
FOR_VLLM = (readers.VLLM_HANDLER | readers.VLLM_ENGINE) - OURS - readers.SERVER
PASSED_ON = FOR_TRTLLM | FOR_VLLM | readers.SERVER | readers.OTHER_HANDLERS | {PASS_THROUGH}


def translate(given: Written) -> dict[str, Written]:
    """Maps one of `OURS` to fields of Options. An empty value unsets the field, even if a weaker source set it."""
    name, text = given.name, given.text
    if name in OBSOLETE:
        return {}
    if name in FIXED:
        accepted, reason = FIXED[name]
        if text and text.lower() not in accepted:
            raise InputError(f"{given} cannot be honoured: {reason}. Remove it.")
        return {}
    if name in TRANSLATED:
        meanings = TRANSLATED[name]
        word = text.lower().replace(" ", "")
        if word and word not in meanings:
            raise InputError(f"{given} cannot be honoured: it must be one of {', '.join(meanings)}.")
        return {field: replace(given, value=value) for field, value in meanings.get(word, {}).items()}
    if name in EXCLUSIONS:
        globs = [EXCLUSIONS[name](item) for item in split_list(text)]
        if None in globs:
            raise InputError(f"{given} has a pattern that no glob matches alike; use option.exclude_modules instead.")
        return {"exclude_modules": replace(given, value=json.dumps(globs) if globs else "")}
    return {ALIASES.get(name, name): given}


def as_handlers_read(key: str, value: str) -> str:
    words = {"enable": "true", "disable": "false"} if key.removeprefix(PREFIX) in TRTLLM_SWITCHES else {}
    return words.get(value.strip().lower(), value)


def name_problem(key: str) -> str | None:
    """A warning about a known key's name, if any, as the end of a sentence that begins with the key."""
    name = key.removeprefix(PREFIX)
    if name in OBSOLETE:
        return f"has no effect: {OBSOLETE[name]}."
    if name in readers.OTHER_HANDLERS:
        return "has no effect: only LMI's handlers for rolling batches and for transformers read it."
    return f"lacks its prefix; it was read as {PREFIX}{name}." if key in OURS else None


def is_known(key: str) -> bool:
    name = key.removeprefix(PREFIX)
    if name in OURS or name in PASSED_ON or re.sub(r"^(cpu|gpu)\.", "", key) in readers.SERVER:
        return True
    return name in readers.installed_vllm_arguments()


def remedy_for_unknown(key: str) -> str:
    name = key.removeprefix(PREFIX)[:64]
    known = {option.lower(): option for option in sorted(OURS | PASSED_ON)}
    spelled = re.sub(r"^([a-z]+\.|options?_)", "", name.lower().replace("-", "_").replace("calibration", "calib"))
    close = difflib.get_close_matches(spelled, known, n=1, cutoff=0.82)
    remedy = f"remove it, or list it in {PREFIX}{PASS_THROUGH} if something else does"
    return f"{remedy}. Or did you mean {PREFIX}{known[close[0]]}?" if close else f"{remedy}."


def unquote(text: str) -> str:
    """Java keeps quotes and trailing spaces in a value, but nobody who types them means that."""
    text = text.strip()
    if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”") and text[0] not in text[1:-1]:
        return text[1:-1].strip()
    return text
