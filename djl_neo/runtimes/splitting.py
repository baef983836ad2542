"""Checks that a model splits among tensor-parallel ranks. Each error is a clause for a longer message."""

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.plan import Plan


def check_heads(config: ModelConfig, degree: int) -> None:
    heads, kv_heads = config.shape.heads, config.shape.kv_heads
    if heads % degree:
        raise InputError(f"{heads} attention heads do not split {degree} ways")
    if kv_heads % degree and degree % kv_heads:
        raise InputError(f"{kv_heads} KV heads can be neither split nor copied among {degree} ranks")
    if uneven := [width for width in config.shape.split_widths if width % degree]:
        raise InputError(f"a width of {uneven[0]} does not split {degree} ways")


def check_groups(plan: Plan, degree: int, but_experts: bool = False) -> None:
    """A group shares one scale, so it cannot straddle two ranks."""
    hidden = plan.config.shape.hidden_size
    for storage, linears in plan.linears_by_storage.items() if degree > 1 else ():
        if storage and (size := storage.group_size):
            widths = {width for rows, width in _shapes(plan, linears, but_experts) if rows == hidden}
            for width in plan.config.shape.split_widths:
                if width in widths and width % (size * degree):
                    raise InputError(f"a width of {width} does not split {degree} ways into groups of {size}")


def check_row_shares(plan: Plan, scheme: Scheme, degree: int, but_experts: bool = False) -> None:
    """For kernels that need each rank's output rows in multiples of the group size."""
    shape, tile = plan.config.shape, scheme.group_size or 1
    rows = {rows for rows, _ in _shapes(plan, plan.linears_by_scheme[scheme], but_experts)}
    keys = shape.kv_heads * shape.head_size
    # A rank's output rows are its share of the next linear's input width, and at least one KV head.
    shares = {width // degree for width in rows.intersection(shape.split_widths) if width != shape.hidden_size}
    shares |= {max(keys // degree, shape.head_size)} if keys in rows and scheme.in_blocks else set()
    if odd := sorted(share for share in shares if share % tile):
        raise InputError(f"a rank would get {odd[0]} rows of a linear, and the kernel needs multiples of {tile}")


def _shapes(plan: Plan, linears: dict[str, tuple[int, int]], but_experts: bool) -> set[tuple[int, int]]:
    if not but_experts:
        return set(linears.values())
    dense = (layer.prefix + name for layer in plan.config.shape.layers for name in layer.shapes)  # an expert's has "{}"
    return {linears[name] for name in dense if name in linears}


def cut_block(plan: Plan) -> str | None:
    """Why GPU kernels cannot run the plan's blocks, if so. Only a fused linear's last rows may be cut short."""
    for scheme, linears in plan.linears_by_scheme.items():
        if not scheme or not scheme.in_blocks or not (size := scheme.group_size):
            continue
        layers = plan.config.shape.layers
        followed = {name for layer in layers for group in layer.full_groups() for name in group[:-1]}
        for name, (rows, columns) in linears.items():
            if columns % size or (rows % size and name in followed):
                return f"Blocks of {size} do not divide {name}, which is {rows} x {columns}"
    return None
