"""What vLLM asks of a layer's experts, which it runs as one module. Imports no torch."""

from djl_neo.errors import InputError
from djl_neo.formats.catalog import FP8, INT8, MXFP4, NVFP4, Format
from djl_neo.host.gpus import Capability
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import choices, options

# By model type: those whose experts have biases and a loader of their own, for which `paired_experts` rewrites them.
PAIRED = ("gpt_oss",)
FIRST_REFINING_BLOCKS, FINEST_BLOCK = (0, 30), 32


def are_paired(plan: Plan) -> bool:
    return plan.scheme is not None and plan.config.raw.get("model_type") in PAIRED


def paired_formats(plan: Plan) -> list[Format]:
    return [scheme.weight_format for scheme in plan.schemes if are_paired(plan) and plan.expert_shapes(scheme)]


def check(plan: Plan) -> None:
    plan.require_whole_experts("vLLM")
    name = plan.config.architecture_name
    if any(not each.is_integer and not each.is_packed for each in paired_formats(plan)):
        raise InputError(f"vLLM's FP8 experts have no biases, so it would drop those of {name}.")
    for scheme in plan.schemes if are_paired(plan) else ():
        if plan.expert_shapes(scheme) and (scheme.zero_point or not scheme.weight_format.is_integer):
            raise InputError(f"vLLM's loader of {name} takes no experts as {scheme}.")
    another_kernel = plan.has_adapters or options.given(plan, "moe_backend") not in ("", "humming")
    if another_kernel and choices.moe_backend(plan) == "humming":
        raise InputError(
            f"Only vLLM's Humming kernel adds the biases of {name}'s INT4 experts, and it takes no adapters; serve "
            "without those and without option.moe_backend, or leave the experts out with option.exclude_modules."
        )


def need_no_whole_groups(plan: Plan, degree: int) -> bool:
    """Whether a rank's share of an expert may end inside a group: vLLM keeps it whole, pads it or refines groups."""
    if options.keeps_experts_whole(plan) or (plan.foreign and plan.foreign.quant_method == "mxfp4"):
        return True
    refines = plan.foreign and plan.foreign.quant_method == "fp8" and plan.runtime_version >= FIRST_REFINING_BLOCKS
    in_fp8 = not plan.capability or plan.capability >= FP8.native_from  # only Triton's kernel takes finer blocks
    return bool(refines) and in_fp8 and not any(share % FINEST_BLOCK for share in shares(plan, degree))


def shares(plan: Plan, degree: int) -> set[int]:
    """What a rank gets of an expert's inner width."""
    shape, ranks = plan.config.shape, 1 if options.keeps_experts_whole(plan) else degree
    downs = ((layer, layer.groups[-1][0]) for layer in shape.layers if layer.experts)
    return {layer.shapes[down][1] // ranks for layer, down in downs}


def check_split(plan: Plan, degree: int) -> None:
    if degree > 1 and INT8 in paired_formats(plan) and not options.keeps_experts_whole(plan):
        raise InputError(
            f"vLLM loads the scales of {plan.config.architecture_name}'s INT8 experts on one rank only, unless "
            "option.enable_expert_parallel=true"
        )
    _check_tiles(plan, degree)


def check_gpu(plan: Plan, capability: Capability) -> None:
    formats = {scheme.weight_format for scheme in plan.schemes if plan.expert_shapes(scheme)}
    if MXFP4 in formats and capability[0] == 10 and plan.has_adapters:
        raise InputError("vLLM's MXFP4 experts take no adapters on compute capability 10")
    if choices.moe_backend(plan) == "marlin" and len(choices.expert_schemes(plan) - {None}) > 1:
        raise InputError("vLLM needs Marlin for Llama 4's experts there, so all layers' experts need the same format")


def _check_tiles(plan: Plan, degree: int) -> None:
    """The kernels that vLLM does not pad for. Blackwell's lay their scales out in tiles of 128 rows."""
    major = plan.capability[0] if plan.capability else None
    for scheme in filter(plan.expert_shapes, plan.schemes):
        if scheme.weight_format is MXFP4:
            size = 128 if major == 10 else 64  # the others run Marlin
        else:
            size = 64 if scheme.input_format is NVFP4 and major == 12 else 1  # gate and up together make the 128
        if odd := [width for width in sorted({*shares(plan, degree), plan.config.shape.hidden_size}) if width % size]:
            raise InputError(
                f"a rank would get {odd[0]} of an expert's width, and this GPU's {scheme.weight_format} kernel needs "
                f"multiples of {size}; option.enable_expert_parallel=true keeps experts whole"
            )
