"""Collects a plan's warnings: options that have no effect, and results that may surprise."""

from collections.abc import Iterator

from djl_neo.host.gpus import local_gpu
from djl_neo.host.sizes import size
from djl_neo.planning.checks import ignored_settings, listed, unmet_needs
from djl_neo.planning.estimates import estimated_seconds, gpu_bytes, saved_on_tables, serving_memory, usable_bytes
from djl_neo.planning.image import lacking_lines
from djl_neo.planning.target import spell_target
from djl_neo.quantize.allocation import BitAllocator
from djl_neo.runtimes import ASYNC_LINES
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import MODULE_FORMATS, family_of
from djl_neo.settings.names import PREFIX
from djl_neo.settings.readers import SHAPE_REPLIES
from djl_neo.settings.sources import Settings

_SMOOTHQUANT = ("smoothquant_alpha", "smoothquant_per_channel", "smoothquant_per_token")
_CALIBRATION = (
    *("calib_dataset", "calib_column", "calib_split", "calib_config"),
    *("calib_size", "calib_max_seq_length", "calib_batch_size", "random_seed"),
)
_QUALITY_LIMITS = ("max_kl", "max_changed_replies", "max_perplexity_increase")
_QUANTIZING = (
    *("fp8_scheme", "q_format", "awq_block_size", "awq_zero_point", "rounding", "exclude_modules", "module_formats"),
    *("head_format", "embedding_format", "bits_per_weight", "quantizer", "eval_dataset"),
    *_SMOOTHQUANT,
    *_CALIBRATION,
)


def collect_warnings(plan: Plan, settings: Settings) -> tuple[str, ...]:
    backend = BACKENDS[plan.runtime]
    found = [
        *settings.warnings,
        *_without_effect(plan, settings),
        *_surprises(plan, settings),
        # These are refusals, unless `runtime=auto` found no GPU runtime, as on a laptop that packs for a GPU.
        *(f"No server will start on this host: {problem}" for problem in ignored_settings(settings, backend)),
        *backend.warnings(plan),
        *plan.data_warnings,
    ]
    return tuple(dict.fromkeys(found))


def _without_effect(plan: Plan, settings: Settings) -> Iterator[str]:
    reasons: dict[str, str] = {}
    for fields, reason in _idle_options(plan, settings):
        reasons = dict.fromkeys(fields, reason) | reasons
    for field, given in settings.written.items():
        if field in reasons and given.name != "quant_algo":
            yield f"{given} has no effect: {reasons[field]}."
    for other in BACKENDS.values():
        foreign = other.own_options - BACKENDS[plan.runtime].own_options - SHAPE_REPLIES.keys()  # those are refused
        for name in sorted(name for name in foreign if PREFIX + name in settings.passthrough):
            yield f"{PREFIX}{name} has no effect: it is {other.title}'s, and the runtime is {plan.runtime}."


def _idle_options(plan: Plan, settings: Settings) -> Iterator[tuple[tuple[str, ...], str]]:
    """Groups of options that this plan does not read, each with the reason. The first reason for an option counts."""
    options, backend = settings.options, BACKENDS[plan.runtime]
    methods = {plan.method, *(fallback.method for fallback in plan.fallbacks)}
    if plan.prequantized:
        yield _QUANTIZING, "the model is already quantized, and is served as it is"
    elif plan.method == "none":
        yield (*_QUANTIZING, "eval_size", *_QUALITY_LIMITS), "nothing is quantized without option.quantize"
    families = {*map(family_of, methods), *(MODULE_FORMATS[name] for _, name in options.module_formats)}
    grouped = any(scheme.chooses_group_size for scheme in plan.tables.values())
    for owners, fields in (
        (("smoothquant",), _SMOOTHQUANT),
        (("awq",), ("q_format",)),
        (("awq", "gptq"), ("awq_zero_point",) if grouped else ("awq_block_size", "awq_zero_point")),
        ((family_of(options.fp8_scheme),), ("fp8_scheme",)),
    ):
        if families.isdisjoint(owners):
            yield fields, f"it belongs to option.quantize={' or '.join(owners)}, and the method is {plan.method}"
    if options.eval_size == 0:
        yield ("eval_dataset",), "option.eval_size=0 turns the quality check off"
    if plan.data is None:
        yield _CALIBRATION, "this recipe needs no calibration, and option.eval_size=0 turns the quality check off"
    if not backend.uses_buckets:
        yield ("bucket_size", "bucket_internal"), f"the paged attention of {plan.runtime} reads only the filled cache"
    elif options.bucket_size <= 0:
        yield ("bucket_internal",), "option.bucket_size turns buckets off"
    if not backend.package:
        yield ("target_runtime_version",), f"{backend.title} is our own; set option.runtime to the one that will serve"
    if not backend.batches_requests:
        yield ("max_num_tokens",), f"{backend.title} runs one request at a time"
    if "model_id" not in settings.written or settings.source.local:
        yield ("revision",), "the model is a folder, not a Hub id"


def _surprises(plan: Plan, settings: Settings) -> Iterator[str]:
    options, config = settings.options, plan.config
    if plan.dtype != config.dtype and (options.dtype == "auto" or options.dtype_is_a_format):
        yield f"The model is {config.dtype}, and the kernels of {plan.runtime} are 16-bit, so it becomes {plan.dtype}."
    recipe = plan.any_recipe
    smoothquant = family_of(plan.method) == "smoothquant"
    if recipe and smoothquant and options.smoothquant_per_token != recipe.scheme.per_token:
        yield (
            f"option.smoothquant_per_token is unset, and TensorRT-LLM cannot run {config.architecture_name} per "
            "token this way, so activation scales are static."
        )
    for glob, follower in plan.recipe.assignment(config.shape).widened.items() if plan.recipe else ():
        yield (
            f"In option.module_formats, {glob!r} matches only some of the linears that runtimes fuse, so the rest, "
            f"such as {follower}, take the same format."
        )
    if plan.recipe and plan.recipe.budget and not BitAllocator(config.shape, plan.recipe).example():
        yield f"{settings.spell('bits_per_weight')} has no effect: it leaves too little to widen even one linear."
    if plan.recipe and (added := -saved_on_tables(plan)) > 0:
        gain = "The head is still quicker to read" if "head" in plan.tables else "Nothing gets quicker"
        yield (
            f"With {' and '.join(map(plan.spell_table, plan.tables))}, the model is {size(added)} larger: its head is "
            f"tied to its embedding, and now both are stored. {gain}. To save memory, set option.head_format and "
            "option.embedding_format, at least one of them to 4 bits."
        )
    yield from _slowness(plan, settings)
    seq_length = plan.calib_config.seq_length
    if plan.data and "calib_max_seq_length" in settings.written and seq_length < options.calib_max_seq_length:
        given = settings.spell("calib_max_seq_length")
        yield f"{given} passes the model's context, so sequences have {seq_length} tokens."
    if plan.limits.max_seq_len > (context := BACKENDS[plan.runtime].context(plan)):
        yield (
            f"{plan.spell_length()} needs {plan.limits.max_seq_len} positions, and the model knows "
            f"{context}; answers beyond them will be poor."
        )
    if plan.candidate and options.eval_size == 0:
        yield "With option.eval_size=0, option.quantize=auto takes its first method without measuring it."
    headed_for_server = "option.entryPoint" in settings.properties and not (settings.under_server or settings.neo_job)
    backend = BACKENDS[plan.runtime]
    unusual = backend.required_lines.keys() - ASYNC_LINES.keys()  # the others are what its image has by default
    if unusual and headed_for_server and (lacking := lacking_lines(settings, backend.required_lines)):
        yield f"The {backend.title} image needs more lines, which `djl-neo pack` adds: {listed(lacking)}"
    for unmet in unmet_needs(plan) if plan.version_assumed else ():
        yield f"{unmet} That is the default image's version; option.target_runtime_version names yours."
    yield from _hardware(plan, settings)


def _slowness(plan: Plan, settings: Settings) -> Iterator[str]:
    """Other builds forecast their time after the first layer. These run a backward pass before they get there."""
    if not plan.recipe or not (plan.recipe.is_thorough or plan.recipe.budget) or plan.candidate or settings.neo_job:
        return
    seconds, timeout = estimated_seconds(plan), plan.build.timeout_seconds
    if seconds > timeout:
        given = settings.spell("rounding" if plan.recipe.is_thorough else "bits_per_weight")
        yield (
            f"With {given} a build takes roughly {seconds / 60:,.0f} minutes, and a server gives up after "
            f"{timeout / 60:,.0f}; raise option.model_loading_timeout, or build ahead with djl-neo pack --built."
        )


def _hardware(plan: Plan, settings: Settings) -> Iterator[str]:
    backend = BACKENDS[plan.runtime]
    memory, degree, length = serving_memory(plan), plan.tensor_parallel, plan.limits.max_seq_len
    if memory and gpu_bytes(plan, degree, length) > usable_bytes(plan, memory) and not plan.endpoint_chooses_degree:
        yield (
            f"{plan.gpu} has no room for a KV cache of {length} tokens beside the weights, so the runtime may refuse "
            "to start; set option.max_seq_len to what your requests need."
        )
    target = plan.capability if spell_target(settings) else None
    local = local_gpu() if target and (backend.builds_engine or settings.under_server) else None
    if local and local.compute_capability != target:
        yield (
            f"{spell_target(settings)} differs from this host's {local}; a checkpoint "
            "suits both, but an engine is built for the GPU at hand and serves on no other."
        )
    count = plan.gpu.count if plan.gpu else None
    if count is None or not backend.needs_gpu or settings.neo_job:
        return
    needed = degree * plan.pipeline_parallel
    if needed > count:
        yield f"Serving takes {needed} GPUs, and this host shows {count}; the result can be built here, but not served."
    elif not plan.tensor_parallel_given and needed + plan.pipeline_parallel <= count:
        yield (
            f"option.tensor_parallel_degree is {degree}, which leaves some of the {count} GPUs idle: this model allows "
            f"{listed(plan.valid_tensor_parallel_degrees)}. Set it, and the server fills the rest with replicas."
        )
