"""Defines the embedded backend. Its deployment is the checkpoint itself, served by our own handler."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from djl_neo.runtimes import Layout, checkpoint_lines
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.embedded import LONGEST_DEFAULT_SEQUENCE
from djl_neo.runtimes.limits import context_length
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.requests.chat_options import CHAT_OPTIONS, chat_option_faults
from djl_neo.runtimes.requests.formatters import FORMATTERS
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.splitting import check_groups, cut_block


def warnings(plan: Plan) -> Iterator[str]:
    if misfit := cut_block(plan):
        yield f"{misfit}, so no GPU runtime will take this checkpoint; option.fp8_scheme=FP8_DYNAMIC suits any width."
    for field in ("tensor_parallel_degree", "pipeline_parallel_degree"):
        if (getattr(plan.serving, field) or 1) > 1:
            yield f"{plan.spell(field)} has no effect: the embedded runtime runs in one process."


def deploy(plan: Plan, checkpoint: Path, folder: Path, engine: bool) -> Layout:
    return Layout(_properties(plan), loads_checkpoint=True)


def _properties(plan: Plan) -> dict[str, str | None]:
    properties: dict[str, str | None] = {
        "engine": "Python",
        "option.entryPoint": "djl_neo",
        "option.runtime": "embedded",
        **checkpoint_lines(plan.is_compressed, plan.dtype),
    }
    for name in ("bucket_size", "bucket_internal"):
        if name in plan.spellings:
            properties[f"option.{name}"] = str(getattr(plan.serving, name)).lower()
    return properties


async def _load(deployment: Path, properties: dict[str, Any], options: ServingOptions) -> Runtime:
    from djl_neo.runtimes.embedded import serve  # imports torch

    return await serve.load(deployment, properties, options)


EMBEDDED = Backend(
    name="embedded",
    title="the embedded runtime",
    package=None,
    needs_gpu=False,
    serves_adapters=True,
    batches_requests=False,
    uses_buckets=True,
    own_options=CHAT_OPTIONS,
    option_faults=chat_option_faults,
    default_length=lambda config: min(context_length(config), LONGEST_DEFAULT_SEQUENCE),
    check_split=check_groups,  # nothing is split, but a degree that no GPU runtime takes is refused here too
    warnings=warnings,
    key_inputs=lambda plan: {"properties": _properties(plan)},
    deploy=deploy,
    async_only=False,
    default_lines={"option.async_mode": "true", "maxWorkers": "1"},
    formatters=FORMATTERS,
    load=_load,
)
