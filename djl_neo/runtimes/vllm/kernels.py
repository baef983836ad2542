"""The schemes that vLLM has kernels for: in which shapes, and on which GPUs."""

from collections.abc import Iterable, Iterator

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FP8, MXFP4, MXFP8
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Capability
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.splitting import check_row_shares, cut_block
from djl_neo.runtimes.vllm import options

GROUP_SIZES = (32, 64, 128)
MARLIN_TILE = 128
W4A8_GROUP, W4A8_EXPERT_TILE = 128, 256
HOPPER, BLACKWELL = (9, 0), (10, 0)


def check(plan: Plan) -> None:
    if plan.scheme and plan.scheme.kv_format and plan.scheme.kv_format.is_integer:
        raise InputError(
            "vLLM has no INT8 KV cache, and would take its scales for FP8 ones; set option.kv_cache_quant_algo=fp8."
        )
    if misfit := cut_block(plan):
        raise InputError(f"{misfit}, as vLLM needs; option.fp8_scheme=FP8_DYNAMIC suits any width.")
    for scheme in plan.schemes:
        if scheme.chooses_group_size and scheme.group_size not in GROUP_SIZES:
            sizes = " or ".join(map(str, GROUP_SIZES))
            raise InputError(f"vLLM has no INT4 kernel for groups of {scheme.group_size}, only {sizes}.")
        if scheme.weight_format in (MXFP4, MXFP8) and plan.dtype != "bfloat16":
            raise InputError(f"vLLM runs {scheme.weight_format} in bfloat16 alone; set option.dtype=bf16.")
        if scheme.widens_weights:
            _check_w4a8(plan, scheme)
        elif scheme.activations and not scheme.group_size and plan.expert_shapes(scheme):
            _check_experts(scheme)


def _check_w4a8(plan: Plan, scheme: Scheme) -> None:
    if scheme.input_format and scheme.input_format.is_integer:
        return  # it runs as if the inputs were not quantized
    if not scheme.per_token:
        raise InputError(
            "vLLM cannot run INT4 weights with static FP8 activations, as TensorRT-LLM can; quantize the original "
            "model with option.runtime=vllm, which scales them per token."
        )
    if scheme.group_size != W4A8_GROUP:
        raise InputError(f"vLLM's W4A8 kernel has no groups of {scheme.group_size}, only {W4A8_GROUP}.")
    if plan.dtype != "bfloat16":
        raise InputError(
            "vLLM's W4A8 kernel works in bfloat16 alone; set option.dtype=bf16 and option.q_format=w4a8_awq."
        )


def _check_experts(scheme: Scheme) -> None:
    dynamic = scheme.per_token and scheme.granularity == "channel"
    static = not scheme.per_token and scheme.granularity == "tensor"
    if not (dynamic or (static and not scheme.weight_format.is_integer)):
        raise InputError(
            f"vLLM cannot run experts in {scheme.weight_format} at this granularity; set "
            "option.smoothquant_per_channel=true and option.smoothquant_per_token=true."
        )


def check_split(plan: Plan, degree: int) -> None:
    """The width that a rank gets of a linear's inputs has been held against the group size already."""
    model_shape, whole = plan.config.shape, options.keeps_experts_whole(plan)
    for scheme in plan.schemes:
        w4a8 = scheme.widens_weights and not (scheme.input_format and scheme.input_format.is_integer)
        if not w4a8 and not (scheme.in_blocks and degree > 1):
            continue
        check_row_shares(plan, scheme, degree, but_experts=whole)
        for shape in plan.expert_shapes(scheme) if w4a8 else ():
            ranks = (1 if whole or width == model_shape.hidden_size else degree for width in shape)
            if any(width % (W4A8_EXPERT_TILE * count) for width, count in zip(shape, ranks, strict=True)):
                raise InputError(f"vLLM's W4A8 experts need each rank's widths in multiples of {W4A8_EXPERT_TILE}")


def check_gpu(plan: Plan, capability: Capability) -> None:
    if (plan.schemes or plan.foreign) and plan.dtype == "float32":
        raise InputError("vLLM's quantized kernels take no float32 (set option.dtype=bf16)")
    for scheme in (*plan.schemes, *(plan.foreign.schemes if plan.foreign else ())):
        own = scheme.weight_format
        if own.is_integer and not own.is_packed:
            only_experts = all(".experts." in name for name in plan.linears_by_scheme.get(scheme, [""]))  # Triton's
            if capability < own.native_from or (capability >= BLACKWELL and not only_experts):
                raise InputError("vLLM runs INT8 on compute capability 7.5 to 9.0")
        elif capability < (8, 0):
            raise InputError(f"vLLM runs {own} weights on compute capability 8.0 and up")
        if (
            scheme.widens_weights
            and scheme.input_format
            and not scheme.input_format.is_integer
            and capability != HOPPER
        ):
            raise InputError("vLLM runs INT4 weights with FP8 activations on compute capability 9.0 alone")


def warnings(plan: Plan) -> Iterator[str]:
    capability = plan.gpu.compute_capability if plan.gpu else None
    for scheme in plan.emulated_on(capability) if capability else ():
        native = "INT8 (option.quantize=smoothquant without option.dtype=fp8) runs natively there"
        if scheme.is_4_bit:
            native = "option.quantize=nvfp4a16 is calibrated and scored for that"
        elif capability and capability >= FP8.native_from:
            native = "option.quantize=fp8 with option.fp8_scheme=FP8_DYNAMIC runs natively there"
        yield (
            f"On {plan.gpu}, vLLM keeps {scheme.weight_format} weights but computes in 16 bits: it has no "
            f"{scheme.arithmetic} arithmetic, and runs them with 16-bit inputs, which saves memory alone; {native}."
        )
    for scheme in plan.schemes:
        if scheme.weight_format is MXFP4 and capability and capability >= BLACKWELL:
            yield (
                f"On {plan.gpu}, vLLM with FlashInfer rounds the inputs to {scheme.weight_format} too, which loses "
                "more than the report measures; option.quantize=nvfp4 is calibrated and scored with 4-bit inputs."
            )


def off_marlins_tile(plan: Plan, scheme: Scheme) -> list[int]:
    model_shape, own = plan.config.shape, {width for _, width in plan.linears_by_scheme.get(scheme, {}).values()}
    widths = [width // plan.tensor_parallel for width in model_shape.split_widths if width in own]
    return [width for width in (*widths, *own & {model_shape.hidden_size}) if width % MARLIN_TILE]


def lacks_marlin_tile(plan: Plan, scheme: Scheme, expert_shares: Iterable[int]) -> bool:
    """Whether some rank's weight fits neither of Marlin's tiles, 64 x 128 and 128 x 64, unless it is padded."""
    shape, degree, linears = plan.config.shape, plan.tensor_parallel, plan.linears_by_scheme.get(scheme, {})
    hidden, split = shape.hidden_size, (*shape.split_widths, shape.kv_heads * shape.head_size)
    weights = [each for share in expert_shares for each in ((2 * share, hidden), (hidden, share))]
    for layer in shape.layers:
        for group in (group for group in layer.groups if layer.prefix + group[0] in linears):
            rows, columns = layer.fused_shape(group)
            if len(group) == 1 and rows == hidden and columns in split:
                weights.append((rows, columns // degree))
            else:
                parts = (layer.shapes[name][0] for name in group)
                rows = sum(max(part // degree, shape.head_size) if part in split else part for part in parts)
                weights.append((rows, columns))
    return not all(fits_marlin(*each) for each in weights)


def fits_marlin(rows: int, columns: int) -> bool:
    return not (rows % 64 or columns % 64 or (rows % MARLIN_TILE and columns % MARLIN_TILE))
