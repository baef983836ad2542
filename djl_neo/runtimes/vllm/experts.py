"""What vLLM asks of a layer's experts, which it runs as one module. Imports no torch."""

from djl_neo.errors import InputError
from djl_neo.formats.catalog import Format
from djl_neo.runtimes.plan import Plan

# By model type: those whose experts have biases and a loader of their own, for which `paired_experts` rewrites them.
PAIRED = ("gpt_oss",)


def are_paired(plan: Plan) -> bool:
    return plan.scheme is not None and plan.config.raw.get("model_type") in PAIRED


def check(plan: Plan) -> None:
    plan.require_whole_experts("vLLM")
    if any(not each.is_integer and not each.is_packed for each in _paired_formats(plan)):
        raise InputError(
            f"vLLM's FP8 experts have no biases, so it would drop those of {plan.config.architecture_name}."
        )
    for scheme in plan.schemes if are_paired(plan) else ():
        if plan.expert_shapes(scheme) and (scheme.zero_point or not scheme.weight_format.is_integer):
            raise InputError(f"vLLM's loader of {plan.config.architecture_name} takes no experts as {scheme}.")


def check_split(plan: Plan, degree: int) -> None:
    if degree > 1 and any(each.is_integer and not each.is_packed for each in _paired_formats(plan)):
        raise InputError(f"vLLM loads the scales of {plan.config.architecture_name}'s INT8 experts on one rank only")


def _paired_formats(plan: Plan) -> list[Format]:
    return [scheme.weight_format for scheme in plan.schemes if are_paired(plan) and plan.expert_shapes(scheme)]
