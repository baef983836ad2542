"""A TensorRT-LLM deployment: rank files, the engine built from them, and the tokenizer beside it."""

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
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.trtllm import quantizer
from djl_neo.runtimes.trtllm.engine import BUILDER, build_command, find_builder, verify_engine
from djl_neo.runtimes.trtllm.flags import WITHOUT_EFFECT, user_flags
from djl_neo.runtimes.trtllm.process import run_tool
from djl_neo.runtimes.trtllm.properties import default_windows, engine_properties, needs_us_for_users_handle
from djl_neo.runtimes.trtllm.version import installed_release, installed_version, tensorrt_release
from djl_neo.store.files import place_files

logger = logging.getLogger(__name__)

# Part of every engine's cache key. Raise it when the rank files or the default flags change.
LAYOUT_VERSION = 1
RANK_FOLDER = "trtllm_checkpoint"


def key_inputs(plan: Plan) -> dict[str, Any]:
    """An engine loads only on the kind of GPU, and under the very library versions, that built it."""
    gpu = local_gpu() or plan.gpu
    return {
        **({"for_version": plan.runtime_version} if _is_for_another_version(plan) else {}),
        **({"entry_point": "djl_neo"} if needs_us_for_users_handle(plan) else {}),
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
        "attention_windows": default_windows(plan),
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
