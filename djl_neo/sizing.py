"""Finds the instance types, methods and degrees that hold a model's context and concurrency (`djl-neo plan`)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from djl_neo.checkpoint.schema import is_fp8_source
from djl_neo.errors import InputError
from djl_neo.host.gpus import INSTANCES, Gpu
from djl_neo.model.config import ModelConfig
from djl_neo.pipeline.forecast import measured
from djl_neo.planning.checks import check_plan, refusal
from djl_neo.planning.estimates import concurrency, kv_cache_bytes, weight_bytes
from djl_neo.planning.methods import method_options, requested_method
from djl_neo.planning.planner import plan_without_gpu
from djl_neo.planning.roofline import requests_per_second
from djl_neo.planning.shape_cache import cache_shape, with_cached_shape
from djl_neo.planning.target import HARDWARE, serving_gpu
from djl_neo.report import Report, figures, gate
from djl_neo.runtimes.limits import DEFAULT_BATCH_SIZE, context_length
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS, USUAL_TARGET
from djl_neo.settings.methods import METHODS, is_4_bit
from djl_neo.settings.names import ALIASES, OURS, PREFIX
from djl_neo.settings.properties import format_properties
from djl_neo.settings.sources import COMMAND_LINE, Settings, command_lines, load_settings
from djl_neo.store.cache import Cache
from djl_neo.store.location import locate

DEFAULT_CONTEXT = 8192
MACHINES_LISTED = 5
SAME_SPEED = 1.15  # a smaller ratio is within the error of a roofline


@dataclass(frozen=True)
class _Method:
    plan: Plan  # for no GPU in particular
    options: dict[str, str]  # that select it
    size_bytes: int
    report: Report | None  # from `compare` or a build

    @property
    def bits(self) -> tuple[object, ...]:
        """Methods that agree in this are about as large and as quick, so only the best of them is listed."""
        scheme = self.plan.scheme if self.plan.any_recipe else None
        inputs = scheme and scheme.input_format
        return (scheme.weight_format.bits, inputs and (inputs.bits, inputs.is_integer)) if scheme else ()

    @property
    def verdict(self) -> str:
        if self.report:
            return self.report["verdict"]
        return gate.UNQUANTIZED if self.plan.method == "none" else gate.UNMEASURED

    @property
    def is_doubtful(self) -> bool:
        """Four bits often miss the quality limit, so until they are measured they come last."""
        return bool(self.bits) and not self.report and is_4_bit(self.plan.method)


def find_plans(model: str, overrides: Mapping[str, str]) -> dict[str, Any]:
    """A method, degree or target in `overrides` narrows the search. One in serving.properties is what it replaces."""
    settings = load_settings(model, overrides)
    config = with_cached_shape(settings.source.config(), settings)
    cache = Cache(locate(settings.options.build_cache_dir, settings.home))
    cache_shape(config, cache.local)
    config = replace(config, known_shape=config.shape)
    demand = _demand(settings, config)
    methods, refusals = _methods(model, overrides, settings, config, demand, cache)
    failed = [method.plan.method for method in methods if method.verdict == gate.FAILED]
    usable = [method for method in methods if method.verdict != gate.FAILED]
    limits = methods[0].plan.limits

    found = [row for rows in islice(_by_machine(usable, settings, refusals), MACHINES_LISTED) for row in rows]
    if not found:
        raise InputError(_explain_none(methods[0].plan, failed, refusals))
    own, in_file = _own_options(settings, overrides), load_settings(model)
    first = found[0]["relative_speed"]
    for row in found:
        row["relative_speed"] = float(f"{row['relative_speed'] / first:.2g}")
        row["properties"] = _lines(own | demand | row["properties"], in_file)
    return {
        "runtime": methods[0].plan.runtime,
        "max_seq_len": limits.max_seq_len,
        "max_rolling_batch_size": limits.max_batch_size,
        "plans": found,
        "failed_quality": failed,
        "warnings": list(settings.warnings),
    }


def _asked(settings: Settings, field: str) -> bool:
    return field in settings.written and settings.written[field].where == COMMAND_LINE


def _own_options(settings: Settings, overrides: Mapping[str, str]) -> dict[str, str]:
    """What was given on the command line, which the lines to paste must repeat. Ours are given by their fields."""
    given = {key.removeprefix(PREFIX): value for key, value in command_lines(overrides, settings.home).items()}
    others = {name: value for name, value in given.items() if name not in OURS or not value}
    return others | {field: each.value for field, each in settings.written.items() if _asked(settings, field)}


def _demand(settings: Settings, config: ModelConfig) -> dict[str, str]:
    """The options that every plan shares, where the user's own leave them open or name another machine."""
    options = {field: "" for field in HARDWARE if field in settings.written and not _asked(settings, field)}
    if settings.options.runtime == "auto" or not BACKENDS[settings.options.runtime].needs_gpu:
        options["runtime"] = USUAL_TARGET.name
    if not settings.written.keys() & {"max_seq_len", "max_input_len", "max_output_len"}:
        options["max_seq_len"] = str(min(context_length(config), DEFAULT_CONTEXT))
    if "max_rolling_batch_size" not in settings.written:
        options["max_rolling_batch_size"] = str(DEFAULT_BATCH_SIZE)
    return options


def _selections(settings: Settings, config: ModelConfig) -> Iterator[dict[str, str]]:
    """The options of each method to try, the user's own first."""
    own = requested_method(settings)
    if _asked(settings, "quantize") and own != "auto":
        yield {}
        return
    unquantized = {"quantize": "none"} | ({"dtype": "auto"} if settings.options.dtype_is_a_format else {})
    yield {} if own == "compressed-tensors" else unquantized
    for method in sorted(METHODS, key=lambda method: method != own):
        if not config.quantization or (is_fp8_source(config) and is_4_bit(method)):
            yield method_options(method, settings)


def _methods(
    model: str,
    overrides: Mapping[str, str],
    settings: Settings,
    config: ModelConfig,
    demand: dict[str, str],
    cache: Cache,
) -> tuple[list[_Method], list[str]]:
    """Those that the model's shape allows, the least measured loss first; and why the others are refused."""
    methods, refusals = [], []
    for options in _selections(settings, config):
        try:
            lines = command_lines(overrides, settings.home) | _lines(demand | options, settings)
            plan = plan_without_gpu(load_settings(model, lines), config)
        except InputError as error:
            refusals.append(str(error))
            continue
        stored = measured(plan, cache)
        report = stored.report if stored and stored.report["quality"] else None
        methods.append(_Method(plan, options, weight_bytes(plan), report))
    if not methods:
        raise InputError(refusals[0])
    return sorted(methods, key=lambda method: (0, gate.loss(method.report)) if method.report else (1, ())), refusals


def _machines(settings: Settings, plan: Plan) -> list[tuple[str, Gpu]]:
    """The smallest instance type with each number of each GPU, by their memory in all."""
    named = settings.options.target_instance_type if _asked(settings, "target_instance_type") else None
    unasked = {field: None for field in HARDWARE if not _asked(settings, field)}
    machines: dict[Gpu, str] = {}
    for name in [named] if named else INSTANCES:
        # An engine's build holds a rank's weights in host memory, of which an xlarge has less than its GPU.
        if not named and name.endswith(".xlarge") and BACKENDS[plan.runtime].builds_engine:
            continue
        options = settings.options.model_copy(update=unasked | {"target_instance_type": name})
        try:
            gpu = serving_gpu(replace(settings, options=options), None)
        except InputError:  # it has another GPU than the one asked for
            continue
        assert gpu
        machines.setdefault(gpu, name)
    by_size = sorted(machines, key=lambda gpu: ((gpu.memory_bytes or 0) * (gpu.count or 1), gpu.count))
    return [(machines[gpu], gpu) for gpu in by_size]


def _by_machine(methods: list[_Method], settings: Settings, refusals: list[str]) -> Iterator[list[dict[str, Any]]]:
    """The plans of each machine that has any. What a smaller machine with the same GPU holds is not repeated."""
    listed = set()
    for name, gpu in _machines(settings, methods[0].plan) if methods else ():
        rows: list[tuple[_Method, dict[str, Any]]] = []
        for method in methods:
            if (gpu.name, method.bits) not in listed and (row := _placed(method, name, gpu, settings, refusals)):
                listed.add((gpu.name, method.bits))
                rows.append((method, row))
        if rows:
            yield _best_first(rows)


def _best_first(rows: list[tuple[_Method, dict[str, Any]]]) -> list[dict[str, Any]]:
    """By speed, and where the roofline cannot tell two apart, by their loss or else their weights' bits."""

    def rank(method: _Method, row: dict[str, Any]) -> tuple[bool, int, float, int]:
        fastest = max(each["relative_speed"] for other, each in rows if other.is_doubtful == method.is_doubtful)
        slowness = int(math.log(fastest / row["relative_speed"], SAME_SPEED))
        loss = gate.loss(method.report)[1] if method.report else math.inf if method.bits else 0
        return method.is_doubtful, slowness, loss, is_4_bit(method.plan.method)

    return [row for _, row in sorted(rows, key=lambda each: rank(*each))]


def _placed(method: _Method, name: str, gpu: Gpu, settings: Settings, refusals: list[str]) -> dict[str, Any] | None:
    """The method on that machine, at the lowest degree at which one replica holds the demand."""
    assert gpu.count and gpu.memory_bytes and gpu.compute_capability
    base, backend = method.plan, BACKENDS[method.plan.runtime]
    if base.any_recipe and base.emulated_on(gpu.compute_capability):
        return None
    asked = settings.options.tensor_parallel_degree if _asked(settings, "tensor_parallel_degree") else None
    for degree in [asked] if asked else base.valid_tensor_parallel_degrees:
        replicas = gpu.count // (degree * base.pipeline_parallel)
        held = concurrency(base, degree, kv_cache_bytes(base, degree, gpu.memory_bytes, method.size_bytes))
        if not replicas or held < base.limits.max_batch_size:
            continue
        plan = base.on(gpu, degree)
        if reason := refusal(backend.check_gpu, plan, gpu.compute_capability):
            refusals.append(f"{plan.method} cannot run on {gpu}: {reason}.")
        elif reason := refusal(check_plan, plan):
            refusals.append(reason)
        else:
            quality = method.report["quality"] if method.report else None
            return {
                "instance_type": name,
                "gpus": f"{gpu.count} x {gpu.name}",
                "method": plan.method,
                "tensor_parallel_degree": degree,
                "replicas": replicas,
                "concurrent_requests": int(held),
                "size_bytes": method.size_bytes,
                "relative_speed": replicas * requests_per_second(plan, method.size_bytes),
                "verdict": method.verdict,
                "kl": quality and figures.judged(quality)[1].get("kl"),
                "replies": quality and quality.get("replies"),
                "properties": method.options | {"target_instance_type": name, "tensor_parallel_degree": str(degree)},
            }
    return None


def _lines(options: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Lines that override the user's when added after them: two names of one option would be refused if they differ."""
    lines = {}
    for name, value in options.items():
        field = ALIASES.get(name, name)
        theirs = settings.written[field].name if field in settings.written else name
        if ALIASES.get(theirs, theirs) != field:  # such as quant_algo, whose values are its own
            lines[PREFIX + theirs], theirs = "", name
        lines[PREFIX + theirs] = value
    return lines


def _explain_none(plan: Plan, failed: list[str], refusals: list[str]) -> str:
    limits = plan.limits
    text = (
        f"No instance type holds {limits.max_batch_size} requests of {limits.max_seq_len:,} tokens in one replica; "
        "lower option.max_rolling_batch_size or option.max_seq_len, or set option.kv_cache_quant_algo=fp8."
    )
    text += f" These methods missed their quality limit: {', '.join(failed)}." if failed else ""
    return text + (f" Where there was room: {refusals[-1]}" if refusals else "")


def summary(found: dict[str, Any]) -> str:
    rows = [["instance type", "GPUs", "method", "TP", "replicas", "requests", "speed", "KL", "changed"]]
    for plan in found["plans"]:
        names = ("instance_type", "gpus", "method", "tensor_parallel_degree", "replicas", "concurrent_requests")
        kl = "-" if plan["kl"] is None else figures.number(plan["kl"], ".2g")
        rows.append([*(str(plan[name]) for name in names), f"{plan['relative_speed']:g}", kl, figures.changed(plan)])
    notes = ["Speed is a rough ranking by a roofline, relative to the first line."]
    if found["failed_quality"]:
        notes.append(f"Left out for missing their quality limit: {', '.join(found['failed_quality'])}.")
    if any(plan["verdict"] == gate.UNMEASURED for plan in found["plans"]):
        notes.append("From an unquantized model, djl-neo compare measures the methods that have no KL.")
    return (
        f"For {found['max_rolling_batch_size']} requests of {found['max_seq_len']:,} tokens at a time, on "
        f"{found['runtime']}:\n\n{figures.table(rows)}\n\n" + "\n".join(notes) + "\n\n"
        "# For the first, add these lines to serving.properties. --json has those of the others.\n"
        + format_properties(found["plans"][0]["properties"]).rstrip()
    )
