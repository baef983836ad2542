"""What the embedded runtime can run: every scheme that we can read, on any hardware, in one process."""

from collections.abc import Iterator

from djl_neo.host.gpus import Capability
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.limits import context_length
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.splitting import check_groups, cut_block

LONGEST_DEFAULT_CACHE = 4096


def default_length(config: ModelConfig) -> int:
    return min(context_length(config), LONGEST_DEFAULT_CACHE)


def check(plan: Plan) -> None:
    """Whatever we can read, it can run."""


def check_split(plan: Plan, degree: int) -> None:
    """Nothing is split here, but a rehearsal must not accept a degree that no GPU runtime would."""
    check_groups(plan, degree)


def check_gpu(plan: Plan, capability: Capability) -> None:
    """Formats without a kernel are emulated, so no hardware is refused."""


def warnings(plan: Plan) -> Iterator[str]:
    if misfit := cut_block(plan):
        yield f"{misfit}, so no GPU runtime will take this checkpoint; option.fp8_scheme=FP8_DYNAMIC suits any width."
    for field in ("tensor_parallel_degree", "pipeline_parallel_degree"):
        if (getattr(plan.serving, field) or 1) > 1:
            yield f"{plan.spell(field)} has no effect: the embedded runtime runs in one process."
