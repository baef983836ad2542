"""Lists the candidates of `option.quantize=auto`, from the fastest to the most accurate."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from djl_neo.errors import InputError
from djl_neo.report.gate import default_limits
from djl_neo.runtimes.plan import Candidate, Plan
from djl_neo.settings.methods import METHODS
from djl_neo.settings.options import Options

_THOROUGH = {"rounding": "thorough"}


def plan_candidates(base: Plan, options: Options, plan_for: Callable[[Candidate], Plan]) -> list[Plan]:
    """The plans of the candidates that can be served, in order. `plan_for` raises InputError for any other."""
    refusals: dict[str, str] = {}  # by method
    where = f"{base.runtime} runs" + (f" on {base.gpu}" if base.gpu else "")

    def servable(candidates: list[Candidate]) -> Iterator[Plan]:
        """Skips a candidate whose added option the user has set, or an earlier one of these has added."""
        added = []
        for candidate in candidates:
            if candidate.options and (candidate.options in added or candidate.options.keys() & base.spellings.keys()):
                continue
            try:
                plan = plan_for(candidate)
                if emulated := plan.emulated_on(base.capability):
                    raise InputError(f"{base.gpu} has no {emulated[0].arithmetic} arithmetic.")
            except InputError as error:
                if not candidate.options:
                    refusals[candidate.method] = str(error)
                continue
            added.append(candidate.options)
            reason = f"{candidate} is the quickest that {where}, of those not yet tried.{_skipped(refusals)}"
            yield replace(plan, candidate=replace(candidate, reason=reason))

    fp4, eight_bit, int4 = _candidates(base, options)
    if plans := list(servable(eight_bit)):
        # FP4 is faster than 8 bits, and is taken only if it meets their limit.
        limit = default_limits(8, base.config.shape.parameters)["max_kl"]
        plans = [*(replace(plan, default_max_kl=limit) for plan in servable(fp4)), *plans]
        # Under one limit on the loss for both, INT4 cannot pass where 8 bits failed.
        if base.quality_limits.given.keys() <= {"max_changed_replies"}:
            plans += servable(int4[:1])
    else:
        plans = [*servable(fp4), *servable(int4)]
    if not plans:
        reasons = " ".join(dict.fromkeys(refusals.values()))
        raise InputError(f"{base.spell('quantize')} finds no method that works here. {reasons}")
    return plans


def _candidates(base: Plan, options: Options) -> tuple[list[Candidate], list[Candidate], list[Candidate]]:
    """4-bit arithmetic; 8-bit arithmetic; and 4-bit weights, which save memory but compute in 16 bits."""
    adapters = base.has_adapters  # which rule out smoothing
    fp4 = [Candidate("nvfp4"), Candidate("nvfp4", _THOROUGH), Candidate("nvfp4", {"bits_per_weight": "6"})]
    if not base.capability or base.capability < METHODS[fp4[0].method].scheme.native_from:
        fp4 = []

    methods: list[str] = [options.fp8_scheme]
    if not METHODS[options.fp8_scheme].scheme.in_blocks:  # blocks have the finest scales already
        methods += ["fp8_dynamic"] if adapters else ["fp8_dynamic", "smoothquant_fp8"]
    methods = list(dict.fromkeys([*methods, "int8" if adapters else "smoothquant_int8"]))
    eight_bit = [*map(Candidate, methods), *(Candidate(name, {"bits_per_weight": "10"}) for name in reversed(methods))]

    int4 = "gptq_w4a16" if adapters else "awq_w4a8" if options.q_format == "w4a8_awq" else "awq_w4a16"
    refinements = _THOROUGH, {"awq_zero_point": "true"}, {"bits_per_weight": "5"}, {"bits_per_weight": "6.5"}
    return fp4, eight_bit, [Candidate(int4), *(Candidate(int4, each) for each in refinements)]


def _skipped(refusals: dict[str, str]) -> str:
    """The first refusal of each weight format."""
    first = {METHODS[name].scheme.weights: f" Not {name}: {reason}" for name, reason in reversed(refusals.items())}
    return "".join(reversed(first.values()))
