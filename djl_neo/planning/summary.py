"""Formats a plan for `djl-neo check`, as JSON and as text."""

from dataclasses import asdict
from typing import Any

from djl_neo.host.gpus import dotted
from djl_neo.model.shape import ROLES
from djl_neo.planning.estimates import Estimates, bits_per_weight, estimate, format_shares
from djl_neo.quantize.recipe import Budget
from djl_neo.report import figures, gate
from djl_neo.runtimes.plan import Plan


def describe(plan: Plan) -> dict[str, Any]:
    text, recipe, gpu = plan.calib_config, plan.any_recipe, plan.gpu
    calibration = gpu_facts = None
    if plan.data:
        calibration = {
            "source": plan.data.label,
            "windows": text.calib_size,
            "window_length": text.seq_length,
            "eval_source": (plan.eval_data or plan.data).label if plan.recipe and text.eval_size else None,
            "eval_windows": text.eval_size if plan.recipe else 0,
        }
    if gpu:
        gpu_facts = asdict(gpu) | {"compute_capability": gpu.compute_capability and dotted(gpu.compute_capability)}
    return {
        "method": plan.method,
        "runtime": plan.runtime,
        "architecture": plan.config.architecture_name,
        "dtype": plan.dtype,
        "scheme": asdict(plan.scheme) if plan.scheme else None,
        "group_size": plan.group_size,
        "smoothing": recipe.smoothing if recipe else None,
        "rounding": plan.recipe.rounding if plan.recipe else None,
        "quantizer": plan.build.quantizer if recipe else None,
        "already_quantized": plan.prequantized,
        "excluded": _excluded(plan),
        "bits_per_weight": bits_per_weight(plan),
        "formats": format_shares(plan),
        **{f"{role}_format": plan.tables[role].weights if role in plan.tables else "none" for role in ROLES},
        "calibration": calibration,
        **{name: plan.limit(name) for name in gate.LIMITS},
        "tensor_parallel_degree": plan.tensor_parallel,
        "pipeline_parallel_degree": plan.pipeline_parallel,
        "valid_tensor_parallel_degrees": list(plan.valid_tensor_parallel_degrees),
        "limits": asdict(plan.limits),
        "gpu": gpu_facts,
        "estimates": asdict(estimate(plan)),
        "reason": plan.candidate and plan.candidate.reason,
        "fallbacks": [fallback.method for fallback in plan.fallbacks],
        "ladder": [str(each.candidate) for each in (plan, *plan.fallbacks) if each.candidate],
        "warnings": list(plan.warnings),
    }


def as_text(plan: Plan) -> str:
    """The plan without its warnings, which belong in the log."""
    text, limits, sizes = plan.calib_config, plan.limits, estimate(plan)
    formats = str(plan.scheme or plan.foreign or "not quantized")
    degrees = ", ".join(map(str, plan.valid_tensor_parallel_degrees))
    budget, timeout = plan.recipe and plan.recipe.budget, plan.build.timeout_seconds
    excluded = _excluded(plan)
    rows = {
        "Model": f"{plan.config.architecture_name}, {sizes.parameters / 1e6:,.0f} million parameters, {plan.dtype}",
        "Method": f"{plan.method}: {formats}" + ("; already quantized" if plan.prequantized else ""),
        "Why": plan.candidate and plan.candidate.reason,
        "Then": ", ".join(str(each.candidate) for each in plan.fallbacks),
        "Mixed": _budget(budget) if budget else plan.overridden and _mixture(plan),
        **{role.capitalize(): str(scheme) for role, scheme in plan.tables.items()},
        "Excluded": excluded and f"{len(excluded)} linears, such as {excluded[0]}",
        "Calibration": plan.data
        and f"{plan.data.label}, up to {text.calib_size} sequences of {text.seq_length} tokens",
        "Quality": plan.recipe and _quality_check(plan),
        "Runtime": plan.runtime + (f", on {plan.gpu}" if plan.gpu else ", no GPU known"),
        "Parallelism": f"TP {plan.tensor_parallel} (valid: {degrees}), PP {plan.pipeline_parallel}",
        "Limits": f"at most {limits.max_batch_size} requests, {limits.max_input_len} tokens of prompt, "
        f"{limits.max_seq_len} with the answer, {limits.max_num_tokens} in a step",
        "Capacity": sizes.kv_tokens is not None and capacity(plan, sizes),
        "Size": f"about {figures.size(sizes.size_bytes)}",
        "Memory": f"about {figures.size(sizes.gpu_memory_bytes)} a device to serve one full sequence"
        + (f", {figures.size(sizes.build_memory_bytes)} to quantize" if plan.recipe else ""),
        "Time": f"roughly {sizes.ready_seconds:,} s until ready, of the {timeout:,} that a start may take: "
        + ", ".join(f"{seconds:,} {part}" for part, seconds in sizes.ready_parts.items() if seconds),
        "Disk": sizes.disk_bytes and f"about {figures.size(sizes.disk_bytes)} in the cache",
    }
    return "\n".join(f"{name:<12} {value}" for name, value in rows.items() if value)


def capacity(plan: Plan, sizes: Estimates) -> str:
    count, batch = sizes.concurrent_requests or 0, plan.limits.max_batch_size
    text = (
        f"a KV cache of about {sizes.kv_tokens:,} tokens, for {count:,} request{'s' * (count != 1)} of "
        f"{plan.limits.max_seq_len:,} tokens at a time"
    )
    return text + f"; {batch} fit only if they are shorter" * (count < batch)


def _excluded(plan: Plan) -> list[str]:
    """The linears that the user excluded. Which linears a budget leaves unquantized is known only to its build."""
    if plan.recipe and plan.recipe.budget:
        return plan.recipe.assignment(plan.config.shape).excluded
    return list(plan.excluded)


def _budget(budget: Budget) -> str:
    wider = f"get {budget.wider}" if budget.wider else "stay unquantized"
    return f"the linears that lose most {wider}, up to {budget.bits:g} bits a weight in all"


def _mixture(plan: Plan) -> str:
    others = ((scheme, list(linears)) for scheme, linears in plan.linears_by_scheme.items() if scheme != plan.scheme)
    parts = [f"{len(names)} linears, such as {names[0]}, have {scheme}" for scheme, names in others if scheme]
    return "; ".join([*parts, f"{bits_per_weight(plan):.2f} bits a weight in all"])


def _quality_check(plan: Plan) -> str:
    if not plan.calib_config.eval_size:
        return "not checked"
    text = (
        f"KL at most {plan.limit('max_kl'):g}, at most {plan.limit('max_changed_replies'):g}% of sure replies changed"
    )
    if (increase := plan.limit("max_perplexity_increase")) is not None:
        text += f", perplexity up by at most {increase:g}%"
    return f"{text}, on {plan.eval_data.label if plan.eval_data else 'held-out data'}"
