"""Defines the backend for TensorRT-LLM without an engine. Its deployment is a model folder for our own handler."""

from pathlib import Path
from typing import Any

from djl_neo.runtimes import ASYNC_LINES, Layout, checkpoint_lines
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.trtllm.backend import TRTLLM
from djl_neo.runtimes.trtllm_pytorch import rules, serve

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


TRTLLM_PYTORCH = Backend(
    name="trtllm_pytorch",
    title=TRTLLM.title,
    package=TRTLLM.package,
    installed_version=TRTLLM.installed_version,
    default_version=rules.DEFAULT_VERSION,
    needs_gpu=True,
    own_options=frozenset(rules.LIBRARY_OPTIONS),
    reads=frozenset({"modelopt", "fp8", "mxfp4"}),
    default_length=TRTLLM.default_length,
    runs_per_token=lambda config, scheme: not config.experts,
    needs=rules.NEEDS,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    rewrites_weights=rewrites_weights,
    key_inputs=key_inputs,
    deploy=deploy,
    required_lines=TRTLLM.required_lines,
    load=serve.load,
)
