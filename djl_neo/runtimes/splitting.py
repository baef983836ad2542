"""How a model divides among tensor-parallel ranks, on every runtime. Each error is a clause for a longer message."""

from djl_neo.errors import InputError
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.plan import Plan


def split_widths(config: ModelConfig) -> tuple[int, int]:
    """The input widths of the two linears that ranks split along their input: the MLP's and the attention's last."""
    return config.intermediate_size, config.heads * config.head_size


def check_heads(config: ModelConfig, degree: int) -> None:
    if config.heads % degree:
        raise InputError(f"{config.heads} attention heads do not split {degree} ways")
    if config.kv_heads % degree and degree % config.kv_heads:
        raise InputError(f"{config.kv_heads} KV heads can be neither split nor copied among {degree} ranks")
    if config.intermediate_size % degree:
        raise InputError(f"a width of {config.intermediate_size} does not split {degree} ways")


def check_groups(plan: Plan, degree: int) -> None:
    """A group shares one scale, so it cannot straddle two ranks."""
    for width in split_widths(plan.config):
        if plan.group_size and degree > 1 and width % (plan.group_size * degree):
            raise InputError(f"a width of {width} does not split {degree} ways into groups of {plan.group_size}")
