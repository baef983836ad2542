"""What vLLM asks of a layer's experts, which it runs as one module. Imports no torch."""

from collections.abc import Iterator

from djl_neo.errors import InputError
from djl_neo.model.outline import EXPERT
from djl_neo.runtimes.plan import Plan

# By model type: those whose experts have biases and a loader of their own, for which `paired_experts` rewrites them.
PAIRED = ("gpt_oss",)


def are_paired(plan: Plan) -> bool:
    return plan.scheme is not None and plan.config.raw.get("model_type") in PAIRED


def check(plan: Plan) -> None:
    if plan.excluded:
        excluded = set(plan.excluded)
        for path, names in _by_layer(plan):
            if names & excluded and names - excluded:
                cause = "The checkpoint" if plan.prequantized else plan.settings.spell("exclude_modules")
                raise InputError(
                    f"{cause} leaves {min(names & excluded)} unquantized but not {min(names - excluded)}, and vLLM "
                    f"runs all the experts of a layer in one format; exclude none of them, or all with '{path}'."
                )
    if _paired_format(plan) == "fp8":
        raise InputError(
            f"vLLM's FP8 experts have no biases, so it would drop those of {plan.config.architecture_name}."
        )


def check_split(plan: Plan, degree: int) -> None:
    if degree > 1 and _paired_format(plan) == "int8":
        raise InputError(f"vLLM loads the scales of {plan.config.architecture_name}'s INT8 experts on one rank only")


def _paired_format(plan: Plan) -> str | None:
    """Of the weights of paired experts, unless all of them are left unquantized."""
    if not plan.scheme or not are_paired(plan):
        return None
    excluded = set(plan.excluded)
    return plan.scheme.weights if any(names - excluded for _, names in _by_layer(plan)) else None


def _by_layer(plan: Plan) -> Iterator[tuple[str, set[str]]]:
    """The path of each layer's experts, and the full names of all their linears."""
    for layer in plan.config.outline.layers:
        if names := [layer.prefix + name for name in layer.shapes if EXPERT in name]:
            linears = {name.replace(EXPERT, str(number)) for name in names for number in range(layer.experts)}
            yield names[0].partition(f".{EXPERT}")[0], linears
