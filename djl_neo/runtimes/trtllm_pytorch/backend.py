"""Defines the backend for TensorRT-LLM without an engine. Its deployment is a model folder for our own handler."""

import json
from pathlib import Path
from typing import Any

from djl_neo.formats.unified_config import is_fused, is_latent, needs_deepseek_scales
from djl_neo.model.config import with_dtype
from djl_neo.model.files import read_json
from djl_neo.runtimes import ASYNC_LINES, Layout, checkpoint_lines
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.requests.chat_options import CHAT_OPTIONS, chat_option_faults
from djl_neo.runtimes.requests.formatters import FORMATTERS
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
        if _restates_dtype(plan):
            config = with_dtype(read_json(checkpoint / "config.json"), plan.dtype)
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return Layout(_properties(plan), loads_checkpoint=True)
    from djl_neo.checkpoint.unified import write_unified  # imports torch

    write_unified(checkpoint, folder, plan.source.trust_remote_code, plan.dtype)
    return Layout(_properties(plan))


def _restates_dtype(plan: Plan) -> bool:
    """The library loads a model in the dtype of its config.json, whatever it is told. Our quantizer writes its own."""
    return not plan.recipe and (plan.dtype != plan.config.dtype or not plan.config.states_dtype)


def first_release_misbuilt(plan: Plan) -> bool:
    """It wrote ModelOpt's block scales everywhere, kept latent attention quantized, and gave INT4 too few factors."""
    quantized = {name: scheme for scheme, linears in plan.linears_by_scheme.items() if scheme for name in linears}
    layers = plan.config.shape.layers
    alone = {name for layer in layers for group in layer.full_groups() if not is_fused(group) for name in group}
    return _restates_dtype(plan) or any(
        is_latent(name)
        or (scheme.in_blocks and needs_deepseek_scales(name))
        or (scheme.chooses_group_size and name in alone and not name.endswith(("o_proj", "down_proj")))
        for name, scheme in quantized.items()
    )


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
    image_word=TRTLLM.image_word,
    needs_gpu=True,
    own_options=CHAT_OPTIONS.union(rules.LIBRARY_OPTIONS),
    option_faults=chat_option_faults,
    reads=frozenset({"modelopt", "fp8", "mxfp4"}),
    default_length=TRTLLM.default_length,
    runs_per_token=rules.runs_per_token,
    leaves_unquantized=rules.leaves_unquantized,
    needs=rules.NEEDS,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    rewrites_weights=rewrites_weights,
    key_inputs=key_inputs,
    deploy=deploy,
    first_release_misbuilt=first_release_misbuilt,
    required_lines=TRTLLM.required_lines,
    formatters=FORMATTERS,
    load=serve.load,
)
