"""The plan for a model that is already quantized. It is served as it is."""

from dataclasses import replace

from djl_neo.checkpoint.schema import is_fp8_source, read_manifest, stored_schemes
from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import UnsupportedScheme, compile_target, format_of
from djl_neo.formats.foreign import read_foreign
from djl_neo.model.config import ModelConfig
from djl_neo.planning.checks import refusal
from djl_neo.planning.methods import method_of, requested_method
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import METHODS
from djl_neo.settings.sources import Settings


def plan_checkpoint(base: Plan, settings: Settings) -> Plan:
    config = base.config
    if not config.shape.known:
        raise InputError(f"{config.shape.obstacle} Or use LMI's own vLLM handler, by removing option.entryPoint.")
    try:
        schemes = stored_schemes(config)
    except UnsupportedScheme as reason:
        return _plan_hand_over(base, settings, reason)
    assert schemes
    scheme = schemes.main

    manifest = (read_manifest(settings.source.local) if settings.source.local else None) or {}
    recipe = manifest.get("recipe")
    method = recipe.get("method") if isinstance(recipe, dict) else None
    if not isinstance(method, str) or method not in METHODS:
        method = method_of(scheme)
    excluded = _ignored_linears(config)
    names = config.shape.linears() if schemes.mixed else {}
    targeted = {name: schemes.of(name) for name in names}
    excluded = tuple(dict.fromkeys([*excluded, *(name for name, other in targeted.items() if other is None)]))
    plan = replace(
        base,
        method=method,
        scheme=scheme,
        prequantized=True,
        smoothed=bool(manifest.get("smoothed")),
        excluded=excluded,
        overridden={name: other for name, other in targeted.items() if other and other != scheme},
    )
    _check_agreement(plan, settings)
    return plan


def _plan_hand_over(base: Plan, settings: Settings, unreadable: UnsupportedScheme) -> Plan:
    foreign = read_foreign(base.config.quantization or {})
    excluded = tuple(name for name in base.config.shape.linears() if not foreign.of(name))
    plan = replace(base, method=foreign.quant_method, prequantized=True, foreign=foreign, excluded=excluded)
    _check_agreement(plan, settings)
    if foreign.quant_method in BACKENDS[plan.runtime].reads:
        return plan
    if plan.is_compressed:
        raise unreadable
    able = [
        name
        for name, backend in BACKENDS.items()
        if foreign.quant_method in backend.reads and not refusal(backend.check, replace(plan, runtime=name))
    ]
    remedies = [f"set option.runtime={' or '.join(able)}"] if able else []
    remedies += ["take it to 4 bits with option.quantize=awq"] if is_fp8_source(plan.config) else []
    raise InputError(
        f"The model is already quantized, with {foreign}, which option.runtime={plan.runtime} cannot read; "
        f"{', or '.join([*remedies, 'set option.model_id to the original model'])}."
    )


def _check_agreement(plan: Plan, settings: Settings) -> None:
    """The options that made a checkpoint may stay in place. Options that ask for something else may not."""
    stored_as = plan.scheme or plan.foreign
    remedy = "Nothing is quantized twice: remove that option, or set option.model_id to the original model."
    if is_fp8_source(plan.config):
        remedy += " It can be taken to 4 bits, though, as with option.quantize=awq."
    asked = requested_method(settings)
    # Smoothing and granularity leave no choice at serving time, so a request is compared by its number formats alone.
    usual = METHODS[asked].scheme if asked in METHODS else None
    same_tool = plan.foreign and plan.foreign.quant_method == settings.options.quantize
    if usual and not same_tool and (usual.weights, usual.activations) not in _number_formats(plan):
        given = settings.spell(next(name for name in ("quantize", "q_format", "dtype") if name in settings.written))
        raise InputError(f"{given} asks for {asked}, but the model is already quantized as {plan.method}. {remedy}")
    cache = stored_as and stored_as.kv_cache
    for field, stored in (("kv_cache_quant_algo", cache), ("awq_block_size", plan.group_size)):
        wanted = getattr(settings.options, field)
        if wanted and wanted != stored and (field == "kv_cache_quant_algo" or stored):
            raise InputError(
                f"{settings.spell(field)} cannot be honoured: the model is already quantized, with "
                f"{stored or 'none'}. {remedy}"
            )


def _number_formats(plan: Plan) -> set[tuple[str | None, ...]]:
    """Of weights and of activations, in each group. Read from the config, which may hold a scheme that we cannot."""
    if plan.foreign and not plan.is_compressed:
        return {(scheme.weights, scheme.activations) for scheme in plan.foreign.schemes}
    groups = (plan.config.quantization or {}).get("config_groups")
    return {
        tuple(_number_format(group.get(role)) for role in ("weights", "input_activations"))
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict)
    }


def _number_format(arguments: object) -> str | None:
    if not isinstance(arguments, dict):
        return None
    return own.name if (own := format_of(arguments)) else "another"


def _ignored_linears(config: ModelConfig) -> tuple[str, ...]:
    """compressed-tensors lists them by full name, or by a pattern after `re:` that matches from the start."""
    ignore = (config.quantization or {}).get("ignore") or []
    if not isinstance(ignore, list) or not all(isinstance(entry, str) for entry in ignore):
        raise InputError("config.json has a quantization_config whose `ignore` is no list of names; export it again.")
    patterns = [compile_target(entry) for entry in ignore if entry.startswith("re:")]
    exact = set(ignore)
    names = config.shape.linears()
    return tuple(name for name in names if name in exact or any(pattern.match(name) for pattern in patterns))
