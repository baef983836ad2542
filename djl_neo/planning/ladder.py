"""`option.quantize=auto`: the results that can be served, from the quickest to the most faithful."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from djl_neo.errors import InputError
from djl_neo.planning.methods import has_adapters
from djl_neo.runtimes.plan import DEFAULT_MAX_KL, Plan
from djl_neo.settings.methods import METHODS

CHOSEN = "chosen by option.quantize=auto"


@dataclass(frozen=True)
class Rung:
    method: str
    options: dict[str, str] = field(default_factory=dict)  # one that the user has set rules the rung out

    def __str__(self) -> str:
        return " with ".join([self.method, *(f"{name}={value}" for name, value in self.options.items())])


def climb(base: Plan, planned: Callable[[Plan, str], Plan]) -> list[Plan]:
    """The rungs in order. `planned` gives a method's plan, or refuses it."""
    ladder = _Ladder(base, planned)
    quickest, wide, narrow = _rungs(base)
    eight_bits = list(ladder.plans(wide))
    if eight_bits:
        # A quicker format is taken only if it is as faithful as the slower one would have had to be.
        four_bits = (replace(plan, usual_max_kl=DEFAULT_MAX_KL[8]) for plan in ladder.plans(quickest))
        options = base.settings.options
        # Under one limit, 4 bits will not pass where 8 did not.
        last_resort = narrow[:1] if options.max_kl is None and options.max_perplexity_increase is None else []
        plans = [*four_bits, *eight_bits, *ladder.plans(last_resort)]
    else:
        plans = [*ladder.plans(quickest), *ladder.plans(narrow)]
    if not plans:
        reasons = " ".join(dict.fromkeys(ladder.refusals.values()))
        raise InputError(f"{base.settings.spell('quantize')} finds no method that works here. {reasons}")
    return plans


def _int8(base: Plan) -> str:
    return "int8" if has_adapters(base.settings) else "smoothquant_int8"


def _rungs(base: Plan) -> tuple[list[Rung], list[Rung], list[Rung]]:
    """4-bit arithmetic; 8-bit arithmetic; and 4-bit weights, which save memory but compute no quicker than 16."""
    options, adapters = base.settings.options, has_adapters(base.settings)
    capability = base.gpu.compute_capability if base.gpu else None
    quickest = [Rung("nvfp4"), Rung("nvfp4", {"bits_per_weight": "6"})]
    if not capability or capability < METHODS[quickest[0].method].scheme.native_from:
        quickest = []
    finest = METHODS[options.fp8_scheme].scheme.in_blocks
    finer = [] if finest else ["fp8_dynamic", *([] if adapters else ["smoothquant_fp8"])]
    wide = list(map(Rung, dict.fromkeys([options.fp8_scheme, *finer, _int8(base)])))
    wide += [Rung(rung.method, {"bits_per_weight": "10"}) for rung in reversed(wide)]
    int4 = "gptq_w4a16" if adapters else "awq_w4a8" if options.q_format == "w4a8_awq" else "awq_w4a16"
    refinements = {"awq_zero_point": "true"}, {"bits_per_weight": "5"}, {"bits_per_weight": "6.5"}
    return quickest, wide, [Rung(int4), *(Rung(int4, each) for each in refinements)]


class _Ladder:
    def __init__(self, base: Plan, planned: Callable[[Plan, str], Plan]) -> None:
        self._base, self._planned = base, planned
        self.refusals: dict[str, str] = {}  # by method

    def plans(self, rungs: list[Rung]) -> Iterator[Plan]:
        """Of rungs that make the same refinement, only the first that can be served."""
        base, made = self._base, []
        where = f"{base.runtime} runs" + (f" on {base.gpu}" if base.gpu else "")
        for rung in rungs:
            if rung.options and (rung.options in made or rung.options.keys() & base.settings.written.keys()):
                continue
            try:
                plan = self._plan(rung)
            except InputError as error:
                if not rung.options:
                    self.refusals[rung.method] = str(error)
                continue
            made.append(rung.options)
            passed_over = (f"Not {method}: {reason}" for method, reason in _first_of_each(self.refusals))
            reason = " ".join([f"{rung} is the quickest that {where}, of those not yet tried.", *passed_over])
            yield replace(plan, rung=str(rung), reason=reason)

    def _plan(self, rung: Rung) -> Plan:
        base = self._base
        plan = self._planned(replace(base, settings=base.settings.changed(rung.options, CHOSEN)), rung.method)
        capability = base.gpu.compute_capability if base.gpu else None
        if emulated := plan.emulated_on(capability) if capability else []:
            raise InputError(f"{base.gpu} has no {emulated[0].arithmetic} arithmetic.")
        return plan


def _first_of_each(refusals: dict[str, str]) -> list[tuple[str, str]]:
    """One reason a format is enough."""
    by_format = {METHODS[method].scheme.weights: (method, reason) for method, reason in reversed(refusals.items())}
    return list(reversed(by_format.values()))
