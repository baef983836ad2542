"""The embedded runtime as a backend."""

from pathlib import Path
from typing import Any

from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.embedded import deploy, rules
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions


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
    default_length=rules.default_length,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    key_inputs=deploy.key_inputs,
    deploy=deploy.deploy,
    async_only=False,
    default_lines={"option.async_mode": "true", "maxWorkers": "1"},
    load=_load,
)
