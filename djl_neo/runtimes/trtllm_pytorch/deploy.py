"""A deployment for TensorRT-LLM's PyTorch backend: a model folder, which our own handler serves."""

from pathlib import Path
from typing import Any

from djl_neo.runtimes import ASYNC_LINES, Layout, checkpoint_lines
from djl_neo.runtimes.plan import Plan

LAYOUT_VERSION = 1  # part of the cache key. Raise it when the unified files change


def rewrites_weights(plan: Plan) -> bool:
    """An unquantized model, and one that is in a layout of the library's already, are loaded as they are."""
    return plan.scheme is not None


def key_inputs(plan: Plan) -> dict[str, Any]:
    return {"layout_version": LAYOUT_VERSION, "properties": _properties(plan)}


def deploy(plan: Plan, checkpoint: Path, folder: Path, engine: bool) -> Layout:
    if not rewrites_weights(plan):
        return Layout(_properties(plan), loads_checkpoint=True)
    from djl_neo.checkpoint.unified import write_unified  # imports torch

    write_unified(checkpoint, folder, plan.source.trust_remote_code)
    return Layout(_properties(plan))


def _properties(plan: Plan) -> dict[str, str | None]:
    return {
        "engine": "Python",
        "option.entryPoint": "djl_neo",
        "option.runtime": "trtllm_pytorch",
        "option.backend": "pytorch",  # or the server would build an engine of the folder
        **ASYNC_LINES,
        "option.mpi_mode": None,  # the library starts its own ranks
        **checkpoint_lines(False, plan.dtype),
    }
