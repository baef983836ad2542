"""A deployment for the embedded runtime: the checkpoint itself, served by our own handler."""

from pathlib import Path
from typing import Any

from djl_neo.runtimes import Layout, checkpoint_lines
from djl_neo.runtimes.plan import Plan


def key_inputs(plan: Plan) -> dict[str, Any]:
    return {"properties": _properties(plan)}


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
