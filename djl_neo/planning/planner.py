"""Makes the plan: all that the options, config.json and the GPU decide, checked before a weight is read."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from djl_neo.calibration.source import find_data
from djl_neo.checkpoint.schema import is_fp8_source
from djl_neo.errors import InputError
from djl_neo.host.gpus import local_gpu
from djl_neo.model.config import ModelConfig, refuse_unrun_code
from djl_neo.model.files import MERGE_IT, adapter_files
from djl_neo.planning.advice import collect_warnings
from djl_neo.planning.budget import with_recipe
from djl_neo.planning.checks import check_plan, refusal, refuse_unheeded, valid_degrees
from djl_neo.planning.image import choose_backend, refuse_engine
from djl_neo.planning.ladder import climb
from djl_neo.planning.limits import make_limits
from djl_neo.planning.methods import make_recipes, method_options, requested_method, spell_method
from djl_neo.planning.prequantized import plan_checkpoint
from djl_neo.planning.shape_cache import with_cached_shape
from djl_neo.planning.target import serving_gpu, stated_version
from djl_neo.runtimes import TORCH_DTYPES
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import METHODS, is_4_bit
from djl_neo.settings.options import Written
from djl_neo.settings.sources import Settings


def make_plan(settings: Settings) -> Plan:
    """The plan for these settings, or an InputError that says why there is none and what would work."""
    base = _unquantized_plan(settings)
    narrows_fp8 = is_fp8_source(base.config) and is_4_bit(requested_method(settings))
    if base.config.quantization and not (narrows_fp8 and settings.options.quantizer == "djl_neo"):
        if settings.source.local and adapter_files(settings.source.local):
            raise InputError(
                f"The adapter in {settings.source.local} cannot be merged into quantized weights; {MERGE_IT}"
            )
        plan = _with_degree(plan_checkpoint(base))
        check_plan(plan)
        return _finished(plan)

    # AWQ is the default of the stock Neo job.
    method = requested_method(settings, default="awq" if settings.neo_job else "none")
    _check_request(base, method)
    base = base if method == "none" else _with_implied_kv_cache(base)
    if method == "auto":
        return _automatic(base)
    try:
        plan = _checked(base, method)
    except InputError as error:
        message = f"{error}{_other_groups(base, method)}"
        others = (other for other in METHODS if is_4_bit(other) or not narrows_fp8)
        working = [spell_method(other, settings) for other in others if not refusal(_checked, base, other)]
        raise InputError(f"{message} Methods that work here: {'; '.join(working)}." if working else message) from None
    return _finished(_with_data(plan))


def is_possible(plan: Plan, changes: Mapping[str, str]) -> bool:
    """Whether the plan's runtime and GPU would take its method with these options changed."""
    own = method_options(plan.method, plan.settings)
    try:
        settings = plan.settings.changed(own, "advised").changed(changes, "advised")
        base = _with_implied_kv_cache(_unquantized_plan(settings))
        changed = _checked(base, requested_method(settings))
    except InputError:
        return False
    capability = changed.gpu.compute_capability if changed.gpu else None
    return not capability or len(changed.emulated_on(capability)) <= len(plan.emulated_on(capability))


def comparable_plans(settings: Settings) -> list[Plan]:
    """One plan for each method that the model's shapes allow, whatever the runtime and the GPU would say to it."""
    base = replace(_unquantized_plan(settings), gpu=None)
    if base.config.quantization:
        raise InputError("The model is already quantized, so there is nothing to compare; name the original model.")
    if settings.options.quantizer != "djl_neo":
        raise InputError(f"{settings.spell('quantizer')} measures no quality, so it cannot compare; remove it.")
    _check_request(base, "auto")
    base = _with_implied_kv_cache(base)
    # What is wrong with the simplest method is wrong with all, but a budget suits only some.
    simplest, plans = next(iter(METHODS)), []
    _with_method(replace(base, settings=base.settings.changed({"bits_per_weight": "none"}, "")), simplest)
    for method in METHODS:
        with suppress(InputError):
            plans.append(_with_method(base, method))
    plans = plans or [_with_method(base, simplest)]
    first = _with_data(plans[0])
    warnings = (*settings.warnings, *(text for data in (first.data, first.eval_data) if data for text in data.warnings))
    return [replace(plan, data=first.data, eval_data=first.eval_data, warnings=warnings) for plan in plans]


def _unquantized_plan(settings: Settings) -> Plan:
    backend = choose_backend(settings)
    refuse_engine(settings)
    if settings.unread_lines:
        raise InputError(settings.unread_lines[0])
    if backend.needs_gpu or settings.options.runtime != "auto":  # or else another host's runtime may be what serves
        refuse_unheeded(settings, backend)
    config = with_cached_shape(settings.source.config(), settings)
    refuse_unrun_code(config, stated="trust_remote_code" in settings.written)
    limits = make_limits(settings, config, backend.default_length(config))
    gpu, version = serving_gpu(settings, local_gpu()), stated_version(settings, backend)
    dtype = _dtype(settings, config, backend)
    return Plan(settings, config, backend.name, dtype, limits, gpu, version or backend.default_version, not version)


def _with_implied_kv_cache(base: Plan) -> Plan:
    """A cache that the runtime's own option quantizes is calibrated and scored like one that ours asks for."""
    settings, implied = base.settings, BACKENDS[base.runtime].implied_kv_cache(base)
    if not implied or "kv_cache_quant_algo" in settings.written or not base.config.shape.plain_kv_cache:
        return base
    name, cache = implied
    written = {**settings.written, "kv_cache_quant_algo": Written(name, cache, "passed through", cache)}
    options = settings.options.model_copy(update={"kv_cache_quant_algo": cache})
    return replace(base, settings=replace(settings, options=options, written=written))


def _dtype(settings: Settings, config: ModelConfig, backend: Backend) -> str:
    if settings.options.dtype in TORCH_DTYPES:
        return TORCH_DTYPES[settings.options.dtype]
    # The GPU runtimes' kernels are 16-bit, and bfloat16 is the type with the range of float32.
    return "bfloat16" if config.dtype == "float32" and backend.needs_gpu else config.dtype


def _check_request(base: Plan, method: str) -> None:
    settings, options = base.settings, base.settings.options
    if method == "compressed-tensors":
        raise InputError(
            f"{settings.spell('quantize')} says that the model is already quantized, and its config.json says that it "
            "is not; name a method, such as fp8 or awq, or set auto or none."
        )
    if method == "none" and options.kv_cache_quant_algo:
        raise InputError(
            f"{settings.spell('kv_cache_quant_algo')} needs scales, which are calibrated along with the weights; "
            "set option.quantize too, or remove it."
        )
    native = options.quantizer == "tensorrt_llm"
    if method != "none" and (native or not options.eval_size):
        _refuse_limits(settings, "quantizer" if native else "eval_size")
    if native and method != "none":
        _check_native_request(base, method)
        return
    model_shape, name = base.config.shape, base.config.architecture_name
    if not model_shape.known and not (
        method == "none" and BACKENDS[base.runtime].reads
    ):  # those find the model themselves
        raise InputError(
            f"{model_shape.obstacle} With option.quantize=none, option.runtime=vllm or trtllm_pytorch serves {name} "
            "if it knows it. TensorRT-LLM's own quantizer takes some older families: set "
            "option.quantizer=tensorrt_llm, option.runtime=trtllm, option.trust_remote_code=true and option.quantize."
        )
    if model_shape.obstacle and method != "none":
        raise InputError(
            f"{model_shape.obstacle} {name} cannot be quantized here, but can be served with option.quantize=none."
        )
    if options.kv_cache_quant_algo and not model_shape.plain_kv_cache:
        raise InputError(
            f"{settings.spell('kv_cache_quant_algo')} cannot be calibrated or scored for "
            f"{base.config.architecture_name}, whose cache does not hold plain keys and values; remove it."
        )


def _refuse_limits(settings: Settings, cause: str) -> None:
    """`cause` is the option under which quality goes unmeasured."""
    for limit in sorted(settings.written.keys() & {"max_kl", "max_perplexity_increase"}):
        raise InputError(
            f"{settings.spell(limit)} cannot be enforced, since {settings.spell(cause)} measures no quality; "
            "remove one of them."
        )


def _check_native_request(base: Plan, method: str) -> None:
    settings = base.settings
    given = settings.spell("quantizer")
    if not BACKENDS[base.runtime].builds_engine:
        raise InputError(f"{given} makes an engine, which {base.runtime} cannot load; set option.runtime=trtllm.")
    if not settings.options.trust_remote_code:
        raise InputError(
            f"{given} always runs any code that comes with the model; set option.trust_remote_code=true if you "
            "trust it."
        )
    if method == "auto":
        raise InputError(f"{given} measures no quality, which option.quantize=auto needs; name a method.")


def _with_method(base: Plan, method: str) -> Plan:
    if method == "none":
        return _with_degree(base)
    native = base.settings.options.quantizer == "tensorrt_llm"
    # NVIDIA's quantizer has per-token SmoothQuant for a few families only, and static for all.
    backend = BACKENDS[base.runtime]
    prefer_static = native or not backend.runs_per_token(base.config, METHODS[method].scheme)
    recipes = make_recipes(method, base.settings, base.config, base.dtype, prefer_static, backend.w4a8_per_token)
    plan = replace(base, method=method, scheme=recipes[0].scheme, smoothed=recipes[0].smoothing is not None)
    if native:
        return _with_degree(replace(plan, native_recipe=recipes[0]))
    first, *others = (_with_degree(with_recipe(plan, recipe)) for recipe in recipes)
    return next((each for each in (first, *others) if not refusal(check_plan, each)), first) if others else first


def _with_degree(plan: Plan) -> Plan:
    """The user's degree; or else as the server does, all the GPUs, as far as the model divides among them."""
    settings, valid = plan.settings, valid_degrees(plan)
    available = 1
    if BACKENDS[plan.runtime].needs_gpu and not settings.neo_job:
        count = plan.gpu.count if plan.gpu else None
        available = settings.server_degree or (count or 1) // plan.pipeline_parallel
    degree = settings.options.tensor_parallel_degree or max((d for d in valid if d <= available), default=1)
    return replace(plan, tensor_parallel=degree, valid_tensor_parallel_degrees=valid)


def _checked(base: Plan, method: str) -> Plan:
    plan = _with_method(base, method)
    check_plan(plan)
    return plan


def _other_groups(base: Plan, method: str) -> str:
    """A sentence that offers a group size with which a refused method passes every check, if there is one."""
    for size in (128, 64, 32) if method in METHODS and METHODS[method].scheme.chooses_group_size else ():
        options = base.settings.options.model_copy(update={"awq_block_size": size})
        if not refusal(_checked, replace(base, settings=replace(base.settings, options=options)), method):
            return f" Groups of {size} would fit: set option.awq_block_size={size}."
    return ""


def _reads_text(plan: Plan) -> bool:
    return bool(plan.native_recipe or (plan.recipe and (plan.recipe.needs_data or plan.settings.options.eval_size)))


def _with_data(plan: Plan) -> Plan:
    settings, options = plan.settings, plan.settings.options
    if not _reads_text(plan):
        return plan
    folders = settings.home, settings.source.local
    column, split, config = options.calib_column, options.calib_split, options.calib_config
    data = find_data(options.calib_dataset, *folders, "option.calib_dataset", column, split, config)
    if plan.recipe and options.eval_size and options.eval_dataset:
        return replace(plan, data=data, eval_data=find_data(options.eval_dataset, *folders, "option.eval_dataset"))
    return replace(plan, data=data)


def _finished(plan: Plan) -> Plan:
    return replace(plan, warnings=collect_warnings(plan))


def _automatic(base: Plan) -> Plan:
    """The pipeline takes the first of the ladder to meet its limit."""

    def planned(base: Plan, method: str) -> Plan:
        try:
            return _checked(base, method)
        except InputError as error:
            raise InputError(f"{error}{_other_groups(base, method)}") from None

    ladder = climb(base, planned)
    found = _with_data(next((plan for plan in ladder if plan.recipe and plan.recipe.needs_data), ladder[0]))

    def with_data(plan: Plan) -> Plan:
        return replace(plan, data=found.data, eval_data=found.eval_data) if _reads_text(plan) else plan

    chain = list(map(with_data, ladder))
    for index in reversed(range(len(chain))):
        chain[index] = _finished(replace(chain[index], fallbacks=tuple(chain[index + 1 :])))
    return chain[0]
