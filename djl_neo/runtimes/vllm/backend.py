"""Defines the vLLM backend. Its deployment is the checkpoint itself, with properties for LMI's stock handler."""

import json
from pathlib import Path
from typing import Any

from djl_neo.formats.foreign import LAYOUTS
from djl_neo.model.files import read_json, weight_files
from djl_neo.model.headers import read_index
from djl_neo.runtimes import ASYNC_LINES, Layout
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import (
    experts,
    faults,
    names,
    options,
    paging,
    preflight,
    rules,
    serve,
    unquantized,
    versions,
)
from djl_neo.runtimes.vllm.properties import properties
from djl_neo.settings.names import FOR_VLLM


def key_inputs(plan: Plan) -> dict[str, Any]:
    paired = {"experts": "paired"} if experts.are_paired(plan) else {}
    return {"properties": properties(plan), **names.key_inputs(plan), **paired}


def deploy(plan: Plan, checkpoint: Path, folder: Path, engine: bool) -> Layout:
    paired = experts.are_paired(plan)
    if paired:
        from djl_neo.runtimes.vllm import paired_experts

        paired_experts.rewrite(checkpoint, folder)
    if paired or names.key_inputs(plan):
        config = read_json(checkpoint / "config.json")
        tensors = (name for file in weight_files(checkpoint) for name in read_index(file))
        names.restate(config.get("quantization_config") or config["compression_config"], plan, tensors)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return Layout(properties(plan), loads_checkpoint=not paired)


VLLM = Backend(
    name="vllm",
    title="vLLM",
    package="vllm",
    installed_version=versions.installed,
    default_version=versions.DEFAULT,
    image_tag="0.40.0-lmi31.0.0-cu130",
    image_word="-lmi",
    needs_gpu=True,
    serves_adapters=True,
    own_options=FOR_VLLM,
    reads=LAYOUTS,
    w4a8_per_token=True,
    leaves_unquantized=unquantized.globs,
    needs=versions.NEEDS,
    context=options.context,
    usable_memory=options.usable_memory,
    request_bytes=paging.request_bytes,
    implied_kv_cache=options.implied_kv_cache,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    preflight=preflight.ask,
    rewrites_weights=experts.are_paired,
    serves_without_us=True,
    key_inputs=key_inputs,
    deploy=deploy,
    stored_fault=faults.stored_fault,
    # LMI's handler loads the other kinds of hook too, and never calls them.
    formatters=frozenset({"input_formatter", "output_formatter", "input_fn", "output_fn"}),
    required_lines=ASYNC_LINES,
    load=serve.load,
)
