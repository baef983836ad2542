"""The command that builds an engine from rank files, and the proof that it finished."""

import json
import os
import shutil
import sysconfig
from dataclasses import asdict
from pathlib import Path
from typing import Any

from djl_neo.errors import NeoError
from djl_neo.runtimes.limits import Limits
from djl_neo.runtimes.trtllm.algorithm import FP8, W4A8
from djl_neo.runtimes.trtllm.flags import Flags

BUILDER = "trtllm-build"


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
