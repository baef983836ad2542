"""Writes a TensorRT-LLM deployment: the engine, the tokenizer, and the properties under which LMI loads them."""

import json
import logging
import platform
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.host.gpus import Gpu, dotted, local_gpu
from djl_neo.model.files import companion_files
from djl_neo.runtimes import Layout
from djl_neo.runtimes.limits import Limits
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.trtllm import STOCK_HANDLER, quantizer
from djl_neo.runtimes.trtllm.builder import (
    BUILDER,
    WITHOUT_EFFECT,
    build_command,
    find_builder,
    user_flags,
    verify_engine,
)
from djl_neo.runtimes.trtllm.config import attention_windows
from djl_neo.runtimes.trtllm.process import run_tool
from djl_neo.runtimes.trtllm.version import installed_release, installed_version, tensorrt_release
from djl_neo.settings.model_py import has_own_handle
from djl_neo.store.files import place_files

logger = logging.getLogger(__name__)


# Part of every engine's cache key. Raise it when the rank files or the default flags change.
LAYOUT_VERSION = 1
RANK_FOLDER = "trtllm_checkpoint"

_FIRST_IN_LMI_036 = (1, 0)


def key_inputs(plan: Plan) -> dict[str, Any]:
    """An engine loads only on the kind of GPU, and under the very library versions, that built it."""
    gpu = local_gpu() or plan.gpu
    return {
        **({"for_version": plan.runtime_version} if _is_for_another_version(plan) else {}),
        **({"entry_point": "djl_neo"} if _needs_us_for_users_handle(plan) else {}),
        "layout_version": LAYOUT_VERSION,
        "tensorrt_llm": installed_release(),
        "tensorrt": tensorrt_release(),
        "machine": platform.machine(),
        "gpu": gpu.name if gpu else None,
        "compute_capability": dotted(gpu.compute_capability) if gpu and gpu.compute_capability else None,
        "dtype": plan.dtype,
        "tensor_parallel_degree": plan.tensor_parallel,
        "pipeline_parallel_degree": plan.pipeline_parallel,
        **asdict(plan.limits),
        "attention_windows": _default_windows(plan),
        "build_flags": {name: value for name, value in user_flags(plan.serving).items() if name not in WITHOUT_EFFECT},
    }


def this_host() -> dict[str, str | None]:
    gpu = local_gpu()
    return {
        "tensorrt_llm": installed_release(),
        "tensorrt": tensorrt_release(),
        "machine": platform.machine(),
        "compute capability": dotted(gpu.compute_capability) if gpu and gpu.compute_capability else None,
    }


def _is_for_another_version(plan: Plan) -> bool:
    return not plan.version_assumed and plan.runtime_version != installed_version()


def deploy(plan: Plan, checkpoint: Path, folder: Path, engine: bool) -> Layout:
    """Without `engine` it stops at the rank files, and the command in `extras` completes the folder."""
    folder, gpu = folder.absolute(), local_gpu()
    ranks, world_size = folder / RANK_FOLDER, plan.tensor_parallel * plan.pipeline_parallel
    builder = _builder_for(plan, gpu) if engine else None

    config, extras = _write_ranks(plan, checkpoint, ranks)
    place_files(checkpoint, [file.relative_to(checkpoint).as_posix() for file in companion_files(checkpoint)], folder)
    # Each worker builds one rank at a time, on a GPU of its own.
    flags = {"workers": str(min(world_size, gpu.count or 1) if gpu else 1), **user_flags(plan.serving)}
    command = build_command(ranks, folder, config, plan.limits, flags)
    if builder is None:
        extras |= {"trtllm_checkpoint": str(ranks), "build_command": command}
        return Layout(engine_properties(plan, plan.limits), extras)

    run_tool(BUILDER, [builder, *command[1:]], ranks)
    limits = verify_engine(folder, world_size, plan.limits)
    shutil.rmtree(ranks)
    return Layout(engine_properties(plan, limits), extras)


def _builder_for(plan: Plan, local: Gpu | None) -> str:
    here, target = (gpu.compute_capability if gpu else None for gpu in (local, plan.gpu))
    if here and target and here != target:
        raise InputError(
            f"The target, {plan.gpu}, is not this host's {local}, and an engine runs only "
            "on the kind of GPU that built it; use `djl-neo pack --built`, whose endpoint builds only the engine."
        )
    builder = find_builder()
    if _is_for_another_version(plan):
        raise InputError(
            f"{plan.spell('target_runtime_version')} is not this host's {installed_release()}, and an engine "
            "runs only under the version that built it; use `djl-neo pack --built`, whose endpoint builds the engine."
        )
    return builder


def _write_ranks(plan: Plan, checkpoint: Path, ranks: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rank files' config, and what there is to report about their making."""
    # These import torch, which a start that finds its engine in the cache does without.
    from djl_neo.host.compute import using_threads
    from djl_neo.host.cores import allowed_cores
    from djl_neo.runtimes.trtllm.ranks import write_rank_files

    if plan.runtime_recipe:
        config, calibration = quantizer.write_rank_files(plan, plan.runtime_recipe, checkpoint, ranks)
        return config, {"calibration": calibration} if calibration else {}
    logger.info("Writing rank files for TP %d and PP %d", plan.tensor_parallel, plan.pipeline_parallel)
    with using_threads(allowed_cores()):
        return write_rank_files(checkpoint, ranks, plan.dtype, plan.tensor_parallel, plan.pipeline_parallel), {}


def engine_properties(plan: Plan, limits: Limits) -> dict[str, str | None]:
    options: dict[str, object] = {
        **_entry_point(plan),
        "rolling_batch": "disable",
        "async_mode": "true",
        "mpi_mode": None,  # the handler starts its own ranks
        "model_id": None,
        # Stated, because the environment fills any gap: an endpoint's OPTION_DTYPE=fp8 would reach the handler.
        "quantize": "none",
        "dtype": "auto",
        "tensor_parallel_degree": plan.tensor_parallel,
        "pipeline_parallel_degree": plan.pipeline_parallel,  # for the server
        "pipeline_parallel_size": plan.pipeline_parallel,  # for the handler
        "max_rolling_batch_size": limits.max_batch_size,
        "max_input_len": limits.max_input_len,
        "max_seq_len": limits.max_seq_len,
        "max_num_tokens": limits.max_num_tokens,
    }
    if windows := _default_windows(plan):
        options["max_attention_window"] = json.dumps(windows)
    return {"engine": "Python"} | {
        f"option.{name}": None if value is None else str(value) for name, value in options.items()
    }


def _default_windows(plan: Plan) -> list[int] | None:
    """The model's sliding windows, unless the user gave the handler their own."""
    if "option.max_attention_window" in plan.serving.passthrough:
        return None
    return attention_windows(plan.config, plan.limits.max_seq_len)


def _needs_us_for_users_handle(plan: Plan) -> bool:
    """LMI's own handler could serve the engine, but would not call the `handle` in model.py."""
    return _stock_handler_starts(plan) and has_own_handle(plan.serving.home)


def _stock_handler_starts(plan: Plan) -> bool:
    return not plan.version_assumed and plan.runtime_version < _FIRST_IN_LMI_036


def _entry_point(plan: Plan) -> dict[str, str | None]:
    if _stock_handler_starts(plan) and not _needs_us_for_users_handle(plan):
        # The server sees an engine and builds nothing. The handler would take `backend` for a runtime without engines.
        return {"entryPoint": STOCK_HANDLER, "backend": None}
    # LMI 0.36's handler cannot start by itself, and without `backend` its server forces the wrong protocol.
    return {"entryPoint": "djl_neo", "backend": "pytorch"}
