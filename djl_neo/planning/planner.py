"""Turns settings into a checked plan, from config.json and the GPU, before any weight is read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace

from djl_neo.calibration.source import find_data
from djl_neo.checkpoint.schema import is_fp8_source
from djl_neo.errors import InputError
from djl_neo.host.gpus import local_gpu
from djl_neo.model.config import ModelConfig, refuse_unrun_code
from djl_neo.model.files import MERGE_IT, adapter_files
from djl_neo.planning.advice import collect_warnings
from djl_neo.planning.auto import plan_candidates
from djl_neo.planning.budget import with_recipe
from djl_neo.planning.checks import check_plan, check_request, refusal, refuse_ignored, valid_degrees
from djl_neo.planning.image import choose_backend, refuse_engine
from djl_neo.planning.methods import command_options, make_recipes, method_options, requested_method, spell_method
from djl_neo.planning.prequantized import plan_checkpoint
from djl_neo.planning.shape_cache import with_cached_shape
from djl_neo.planning.target import serving_gpu, stated_version
from djl_neo.report.gate import QualityLimits
from djl_neo.runtimes import TORCH_DTYPES
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.limits import context_length, limits_of
from djl_neo.runtimes.plan import BuildOptions, CalibrationConfig, Candidate, Plan, Spelling
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.settings.methods import METHODS, is_4_bit
from djl_neo.settings.options import Written
from djl_neo.settings.properties import loading_timeout
from djl_neo.settings.sources import Settings

_CHOSEN = "chosen by option.quantize=auto"


def make_plan(settings: Settings) -> Plan:
    """The plan for these settings, or an InputError that says why there is none and what would work."""
    base = _unquantized_plan(settings)
    if _is_served_as_it_is(base, settings):
        if base.source.local and adapter_files(base.source.local):
            raise InputError(f"The adapter in {base.source.local} cannot be merged into quantized weights; {MERGE_IT}")
        plan = _with_degree(plan_checkpoint(base, settings), settings)
        check_plan(plan)
        return _finished(plan, settings)

    method = requested_method(settings, default="awq" if settings.neo_job else "none")  # as the stock Neo job does
    check_request(base, settings, method)
    settings = settings if method == "none" else _with_implied_kv_cache(base, settings)
    if method == "auto":
        return _plan_auto(base, settings)
    try:
        plan = _checked_with_hint(base, settings, method)
    except InputError as error:
        others = (other for other in METHODS if is_4_bit(other) or not base.config.quantization)
        working = [spell_method(other, settings) for other in others if not refusal(_checked, base, settings, other)]
        raise InputError(f"{error} Methods that work here: {'; '.join(working)}." if working else str(error)) from None
    return _finished(_with_data([plan], settings)[0], settings)


def comparable_plans(settings: Settings) -> list[Plan]:
    """One plan for each method that the model's shapes allow, whether or not the runtime and the GPU can run it."""
    base = replace(_unquantized_plan(settings), gpu=None)
    if base.config.quantization:
        raise InputError("The model is already quantized, so there is nothing to compare; name the original model.")
    if settings.options.quantizer != "djl_neo":
        raise InputError(f"{settings.spell('quantizer')} measures no quality, so it cannot compare; remove it.")
    check_request(base, settings, "auto")
    settings = _with_implied_kv_cache(base, settings)
    # An error of the simplest method applies to all, so it is raised. That of a bit budget applies only to some.
    simplest, plans = next(iter(METHODS)), []
    _with_method(base, settings.changed({"bits_per_weight": "none"}, ""), simplest)
    for method in METHODS:
        with suppress(InputError):
            plans.append(_with_method(base, settings, method))
    plans = _with_data(plans or [_with_method(base, settings, simplest)], settings)
    warnings = (*settings.warnings, *plans[0].data_warnings)
    return [replace(_with_command(plan, settings), warnings=warnings) for plan in plans]


def plan_without_gpu(settings: Settings, config: ModelConfig) -> Plan:
    """The plan of one named method, for `Plan.on` to place and `check_plan` to judge. It has no warnings."""
    base, method = replace(_unquantized_plan(settings, config), gpu=None), requested_method(settings)
    if _is_served_as_it_is(base, settings):
        return _with_degree(plan_checkpoint(base, settings), settings)
    check_request(base, settings, method)
    settings = settings if method == "none" else _with_implied_kv_cache(base, settings)
    return _with_data([_with_method(base, settings, method)], settings)[0]


def is_possible(plan: Plan, settings: Settings, changes: Mapping[str, str]) -> bool:
    """Whether the plan's runtime and GPU would take its method with these options changed."""
    try:
        own = {**(plan.candidate.options if plan.candidate else {}), **method_options(plan.method, settings)}
        settings = settings.changed({**own, **changes}, "advised")
        base = _unquantized_plan(settings)
        changed = _checked(base, _with_implied_kv_cache(base, settings), requested_method(settings))
    except InputError:
        return False
    return len(changed.emulated_on(plan.capability)) <= len(plan.emulated_on(plan.capability))


def serving_options(settings: Settings) -> ServingOptions:
    options = settings.options.model_dump(include={field.name for field in fields(ServingOptions)})
    return ServingOptions(
        **options, passthrough=settings.passthrough, home=settings.home, under_server=settings.under_server
    )


def _is_served_as_it_is(base: Plan, settings: Settings) -> bool:
    requantizes_fp8 = is_fp8_source(base.config) and is_4_bit(requested_method(settings))
    return bool(base.config.quantization) and not (requantizes_fp8 and settings.options.quantizer == "djl_neo")


def _unquantized_plan(settings: Settings, config: ModelConfig | None = None) -> Plan:
    """All that does not depend on the method. `config` is the model's, where it has been read already."""
    options, backend = settings.options, choose_backend(settings)
    refuse_engine(settings)
    if settings.unread_lines:
        raise InputError(settings.unread_lines[0])
    if backend.needs_gpu or options.runtime != "auto":  # otherwise another host's runtime may be the one to serve
        refuse_ignored(settings, backend)
    config = config or with_cached_shape(settings.source.config(), settings)
    refuse_unrun_code(config, stated="trust_remote_code" in settings.written)
    serving = serving_options(settings)
    limits = limits_of(serving, backend.default_length(config), context_length(config))
    _check_sequence_length(settings, limits.max_seq_len)
    version = stated_version(settings, backend)
    # Positions beyond the model's context would spoil the statistics.
    seq_length = min(options.calib_max_seq_length, config.shape.max_positions)
    return Plan(
        source=settings.source,
        config=config,
        dtype=_dtype(settings, config, backend),
        runtime=backend.name,
        runtime_version=version or backend.default_version,
        version_assumed=not version,
        gpu=serving_gpu(settings, local_gpu()),
        limits=limits,
        serving=serving,
        endpoint_chooses_degree=settings.neo_job and options.tensor_parallel_degree is None,
        calib_config=CalibrationConfig(
            options.calib_size, options.eval_size, seq_length, options.random_seed, options.calib_batch_size
        ),
        quality_limits=QualityLimits.of(options),
        build=BuildOptions(options.quantizer, options.require_cached, loading_timeout(settings.properties)),
        spellings=_spellings(settings),
    )


def _spellings(settings: Settings) -> dict[str, Spelling]:
    return {field: Spelling(given.name, str(given)) for field, given in settings.written.items()}


def _check_sequence_length(settings: Settings, length: int) -> None:
    prompt, answer = settings.options.max_input_len, settings.options.max_output_len
    if (prompt or 1) + (answer or 0) > length:
        parts = [settings.spell(name) for name in ("max_input_len", "max_output_len") if name in settings.written]
        raise InputError(
            f"{settings.spell('max_seq_len')} counts prompt and answer together, and leaves no room for "
            f"{' and '.join(parts)}; raise it to {(prompt or 1) + (answer or 1)}, or remove it."
        )


def _dtype(settings: Settings, config: ModelConfig, backend: Backend) -> str:
    if settings.options.dtype in TORCH_DTYPES:
        return TORCH_DTYPES[settings.options.dtype]
    # The GPU runtimes' kernels are 16-bit, and bfloat16 is the type with the range of float32.
    return "bfloat16" if config.dtype == "float32" and backend.needs_gpu else config.dtype


def _with_implied_kv_cache(base: Plan, settings: Settings) -> Settings:
    """Sets `kv_cache_quant_algo` where the runtime's own option quantizes the cache, so that it is calibrated."""
    implied = BACKENDS[base.runtime].implied_kv_cache(base)
    if not implied or "kv_cache_quant_algo" in settings.written or not base.config.shape.plain_kv_cache:
        return settings
    name, cache = implied
    written = {**settings.written, "kv_cache_quant_algo": Written(name, cache, "passed through", cache)}
    return replace(
        settings, options=settings.options.model_copy(update={"kv_cache_quant_algo": cache}), written=written
    )


def _with_method(base: Plan, settings: Settings, method: str) -> Plan:
    if method == "none":
        return _with_degree(base, settings)
    by_runtime = settings.options.quantizer != "djl_neo"  # which has per-token scales for a few families only
    prefer_static = by_runtime or not BACKENDS[base.runtime].runs_per_token(base.config, METHODS[method].scheme)
    recipes = make_recipes(method, base, settings, prefer_static)
    scheme, smoothed = recipes[0].scheme, recipes[0].smoothing is not None
    plan = replace(base, method=method, scheme=scheme, smoothed=smoothed, spellings=_spellings(settings))
    plan = replace(plan, tables=recipes[0].tables)
    if by_runtime:
        return _with_degree(replace(plan, runtime_recipe=recipes[0]), settings)
    # A bit budget has one recipe for each wider format. Take the first that the runtime accepts.
    first, *others = (_with_degree(with_recipe(plan, recipe), settings) for recipe in recipes)
    return next((each for each in (first, *others) if not refusal(check_plan, each)), first) if others else first


def _with_degree(plan: Plan, settings: Settings) -> Plan:
    """The user's TP degree, or else the largest valid one that the GPUs allow, since the server would use them all."""
    valid, available = valid_degrees(plan), 1
    if BACKENDS[plan.runtime].needs_gpu and not settings.neo_job:
        count = plan.gpu.count if plan.gpu else None
        available = settings.server_degree or (count or 1) // plan.pipeline_parallel
    degree = settings.options.tensor_parallel_degree or max((d for d in valid if d <= available), default=1)
    return replace(plan, tensor_parallel=degree, valid_tensor_parallel_degrees=valid)


def _checked(base: Plan, settings: Settings, method: str) -> Plan:
    plan = _with_method(base, settings, method)
    check_plan(plan)
    return plan


def _checked_with_hint(base: Plan, settings: Settings, method: str) -> Plan:
    """Its error also names a group size with which the method would pass, if there is one."""
    try:
        return _checked(base, settings, method)
    except InputError as error:
        for size in (128, 64, 32) if method in METHODS and METHODS[method].scheme.chooses_group_size else ():
            if not refusal(_checked, base, settings.changed({"awq_block_size": str(size)}, "advised"), method):
                raise InputError(f"{error} Groups of {size} would fit: set option.awq_block_size={size}.") from None
        raise


def _with_data(plans: Sequence[Plan], settings: Settings) -> list[Plan]:
    """Finds the datasets once, and gives them to the plans that read text."""
    options = settings.options

    def reads_text(plan: Plan) -> bool:
        return bool(plan.runtime_recipe or (plan.recipe and (plan.recipe.needs_data or options.eval_size)))

    if not any(map(reads_text, plans)):
        return list(plans)
    folders = settings.home, settings.source.local
    column, split, config = options.calib_column, options.calib_split, options.calib_config
    images = bool(plans[0].recipe) and plans[0].config.takes_images  # a runtime's own quantizer reads only text
    data = find_data(options.calib_dataset, *folders, "option.calib_dataset", column, split, config, images)
    eval_data = None
    if plans[0].recipe and options.eval_size and options.eval_dataset:
        eval_data = find_data(options.eval_dataset, *folders, "option.eval_dataset", images=images)
    return [replace(plan, data=data, eval_data=eval_data) if reads_text(plan) else plan for plan in plans]


def _with_command(plan: Plan, settings: Settings) -> Plan:
    return replace(plan, build=replace(plan.build, command_options=command_options(plan, settings)))


def _finished(plan: Plan, settings: Settings) -> Plan:
    return replace(_with_command(plan, settings), warnings=collect_warnings(plan, settings))


def _plan_auto(base: Plan, settings: Settings) -> Plan:
    """The first candidate's plan, with the others as its fallbacks."""

    def plan_for(candidate: Candidate) -> Plan:
        return _checked_with_hint(base, settings.changed(candidate.options, _CHOSEN), candidate.method)

    plans: list[Plan] = []
    for plan in reversed(_with_data(plan_candidates(base, settings.options, plan_for), settings)):
        assert plan.candidate
        own_settings = settings.changed(plan.candidate.options, _CHOSEN)
        plans.insert(0, _finished(replace(plan, fallbacks=tuple(plans)), own_settings))
    return plans[0]
