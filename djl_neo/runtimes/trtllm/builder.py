"""Checks the user's flags for `trtllm-build`, assembles its command, and verifies the engine that it wrote."""

import json
import os
import re
import shutil
import sysconfig
from dataclasses import asdict
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError, NeoError
from djl_neo.formats.quant_algo import FP8, W4A8
from djl_neo.runtimes.limits import Limits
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

BUILDER = "trtllm-build"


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


def find_builder() -> str:
    """The builder's path. A server may start us by the interpreter's full path, with its scripts not on PATH."""
    path = shutil.which(BUILDER) or shutil.which(BUILDER, path=sysconfig.get_path("scripts"))
    if path is None:
        raise NeoError(
            f"{BUILDER} is not installed, so no engine can be built here; run inside LMI's TensorRT-LLM image, "
            "or stop at the rank files with `djl-neo build --no-engine`."
        )
    return os.path.abspath(path)


def build_command(ranks: Path, output: Path, config: dict[str, Any], limits: Limits, flags: Flags) -> list[str]:
    """Parallelism and quantization come from the rank files' `config`, and so do the plugins that they need."""
    arguments: dict[str, object] = {
        "checkpoint_dir": ranks,
        "output_dir": output,
        **asdict(limits),
        "output_timing_cache": ranks / "model.cache",  # by default it goes to the working directory
        **_precautions(config),
        **flags,
    }
    command = [BUILDER]
    for name, value in arguments.items():
        command += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return command


def _precautions(config: dict[str, Any]) -> Flags:
    """Optimizations that are on by default, and that some checkpoints cannot take."""
    quantization, flags = config["quantization"], Flags()
    algorithm, excluded = quantization.get("quant_algo"), quantization.get("exclude_modules") or []
    if algorithm in (FP8, W4A8) and any(name.endswith("attention.dense") for name in excluded):
        # FP8 attention rounds its output under the activation scale of `dense`, which then has none.
        flags["use_fp8_context_fmha"] = "disable"
        if quantization.get("kv_cache_quant_algo") == FP8:
            flags["use_paged_context_fmha"] = "disable"  # or the builder turns the other on again
    if algorithm == FP8 and config.get("mlp_bias"):
        flags["use_fused_mlp"] = "disable"  # the older releases forget the biases when they fuse FP8 linears
    return flags


def verify_engine(folder: Path, ranks: int, wanted: Limits) -> Limits:
    """The limits that the engine was built with. config.json is written first, so it proves nothing by itself."""
    try:
        built = json.loads((folder / "config.json").read_bytes())["build_config"]
        limits = Limits(**{name: int(built[name]) for name in asdict(wanted)})
        managed = (built.get("plugin_config") or {}).get("manage_weights")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unfinished("its config.json is missing or incomplete") from error
    for rank in range(ranks):
        for name in [f"rank{rank}.engine"] + [f"rank{rank}_managed_weights.safetensors"] * bool(managed):
            if not (folder / name).is_file() or not (folder / name).stat().st_size:
                raise _unfinished(f"{name} is missing or empty")
    # The builder lowers max_num_tokens to what a full batch of full sequences holds, which costs nothing.
    least = asdict(wanted) | {"max_num_tokens": min(wanted.max_num_tokens, wanted.max_batch_size * wanted.max_seq_len)}
    for name, value in asdict(limits).items():
        if value < least[name]:
            raise NeoError(
                f"{BUILDER} lowered {name} from {least[name]} to {value}; its output in the log above says why. "
                "Set that limit to a value that it accepts."
            )
    return limits


def _unfinished(fault: str) -> NeoError:
    return NeoError(
        f"{BUILDER} reported success but left a half-written engine: {fault}; check its output in the log above and "
        "the free space under option.build_cache_dir, then start again."
    )
