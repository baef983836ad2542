"""Defines the vLLM backend. Its deployment is the checkpoint itself, with properties for LMI's stock handler."""

import json
from pathlib import Path
from typing import Any

from djl_neo.formats.compressed_config import alias_of
from djl_neo.formats.foreign import LAYOUTS
from djl_neo.model.files import read_json
from djl_neo.runtimes import ASYNC_LINES, Layout, checkpoint_lines
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import STOCK_HANDLER, experts, options, rules, serve, versions
from djl_neo.settings.names import FOR_VLLM


def key_inputs(plan: Plan) -> dict[str, Any]:
    inputs: dict[str, Any] = {"properties": _properties(plan)} | ({"ignore": "aliases"} if _aliases(plan) else {})
    return inputs | ({"experts": "paired"} if experts.are_paired(plan) else {})


def deploy(plan: Plan, checkpoint: Path, folder: Path, engine: bool) -> Layout:
    if aliases := _aliases(plan):  # a checkpoint of the first release lacks them, and another tool's may
        config = read_json(checkpoint / "config.json")
        stored = config.get("quantization_config") or config["compression_config"]
        stored["ignore"] = list(dict.fromkeys([*(stored.get("ignore") or ()), *aliases]))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if not experts.are_paired(plan):
        return Layout(_properties(plan), loads_checkpoint=True)
    from djl_neo.runtimes.vllm import paired_experts

    paired_experts.rewrite(checkpoint, folder)
    return Layout(_properties(plan))


def _aliases(plan: Plan) -> list[str]:
    return [alias_of(name) for name in plan.excluded if plan.scheme and alias_of(name) != name]


def _properties(plan: Plan) -> dict[str, str | None]:
    properties: dict[str, str | None] = {
        "engine": "Python",
        "option.entryPoint": STOCK_HANDLER,
        **ASYNC_LINES,
        "option.backend": None,
        "option.mpi_mode": None,
        # vLLM's parser needs the capital. It then finds another tool's layout itself, and its quickest kernel.
        **checkpoint_lines(plan.is_compressed, plan.dtype, otherwise="None"),
    }
    if plan.scheme and plan.scheme.kv_cache:
        properties["option.kv_cache_dtype"] = "fp8"

    # The handler ignores names that it does not know, so what the user gave is restated in its own.
    # What they did not give stays out, for the server and vLLM to choose.
    limits = plan.limits
    restated = {
        "tensor_parallel_degree": ("tensor_parallel_degree", plan.serving.tensor_parallel_degree or "max"),
        "pipeline_parallel_degree": ("pipeline_parallel_degree", plan.pipeline_parallel),
        "max_rolling_batch_size": ("max_rolling_batch_size", limits.max_batch_size),
        "max_num_tokens": ("max_num_batched_tokens", limits.max_num_tokens),
        "max_seq_len": ("max_model_len", limits.max_seq_len),
        "max_input_len": ("max_model_len", limits.max_seq_len),
        "max_output_len": ("max_model_len", limits.max_seq_len),
    }
    for field, (name, value) in restated.items():
        if spelling := plan.spellings.get(field):
            properties[f"option.{spelling.name}"] = None
            properties[f"option.{name}"] = str(value)
    return properties


VLLM = Backend(
    name="vllm",
    title="vLLM",
    package="vllm",
    installed_version=versions.installed,
    default_version=versions.DEFAULT,
    needs_gpu=True,
    serves_adapters=True,
    own_options=FOR_VLLM,
    reads=LAYOUTS,
    w4a8_per_token=True,
    needs=versions.NEEDS,
    context=options.context,
    usable_memory=options.usable_memory,
    implied_kv_cache=options.implied_kv_cache,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    rewrites_weights=experts.are_paired,
    serves_without_us=True,
    key_inputs=key_inputs,
    deploy=deploy,
    # LMI's handler loads the other kinds of hook too, and never calls them.
    formatters=frozenset({"input_formatter", "output_formatter", "input_fn", "output_fn"}),
    required_lines=ASYNC_LINES,
    load=serve.load,
)
