"""How a model divides among tensor-parallel ranks, on every runtime. Each error is a clause for a longer message."""

from djl_neo.errors import InputError
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.plan import Plan


def check_heads(config: ModelConfig, degree: int) -> None:
    heads, kv_heads = config.outline.heads, config.outline.kv_heads
    if heads % degree:
        raise InputError(f"{heads} attention heads do not split {degree} ways")
    if kv_heads % degree and degree % kv_heads:
        raise InputError(f"{kv_heads} KV heads can be neither split nor copied among {degree} ranks")
    if uneven := [width for width in config.outline.split_widths if width % degree]:
        raise InputError(f"a width of {uneven[0]} does not split {degree} ways")


def check_groups(plan: Plan, degree: int) -> None:
    """A group shares one scale, so it cannot straddle two ranks."""
    for width in plan.config.outline.split_widths:
        if plan.group_size and degree > 1 and width % (plan.group_size * degree):
            raise InputError(f"a width of {width} does not split {degree} ways into groups of {plan.group_size}")
