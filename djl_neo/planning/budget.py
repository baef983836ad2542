"""Applies option.bits_per_weight to a plan. Which linears get the wider format is known only after the build."""

from collections.abc import Iterable
from dataclasses import replace

from djl_neo.errors import InputError
from djl_neo.quantize.allocation import BitAllocator
from djl_neo.quantize.recipe import Recipe
from djl_neo.runtimes.plan import Plan


def with_recipe(plan: Plan, recipe: Recipe) -> Plan:
    """With a budget, example linears are widened, so that sizes are right and the runtime's rules see both formats."""
    plan = replace(plan, recipe=recipe)
    if not recipe.budget:
        return _assigned(plan, recipe)
    allocator, given = BitAllocator(plan.config.shape, recipe), plan.spell("bits_per_weight")
    if recipe.budget.bits < allocator.least:
        raise InputError(
            f"{given} is less than the {allocator.least:.3f} that {plan.method} takes, scales included; raise it, or "
            "choose a narrower format or larger groups."
        )
    if recipe.budget.bits >= allocator.most:
        wider = recipe.budget.wider
        raise InputError(
            f"{given} leaves nothing to {plan.method}, since {allocator.most:.3f} bits pay for "
            f"{wider.weight_format if wider else 'the original weights'} everywhere; lower it, or choose "
            "a wider method."
        )
    return _assigned(plan, allocator.spent_on(allocator.example()))


def as_built(plan: Plan, choice: Iterable[dict[str, object]]) -> Plan:
    """`choice` is a report's `budget`."""
    if not plan.recipe or not plan.recipe.budget:
        return plan
    widened = (str(unit["first_linear"]) for unit in choice if unit["widened"])
    return _assigned(plan, BitAllocator(plan.config.shape, plan.recipe).spent_on(widened))


def _assigned(plan: Plan, recipe: Recipe) -> Plan:
    assigned = recipe.assignment(plan.config.shape)
    return replace(plan, excluded=tuple(assigned.excluded), overridden=assigned.overridden)
