"""The plan for a model that is already a compressed-tensors checkpoint. It is served as it is."""

from dataclasses import replace

from djl_neo.checkpoint.schema import read_manifest, stored_schemes
from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import UnsupportedScheme, compile_target, format_of
from djl_neo.model.config import ModelConfig
from djl_neo.planning.methods import method_of, requested_method
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.methods import METHODS


def plan_checkpoint(base: Plan) -> Plan:
    settings, config = base.settings, base.config
    try:
        schemes = stored_schemes(config)
    except UnsupportedScheme:
        schemes = None  # Each runtime's rules say whether it can do without one.
    scheme = schemes.main if schemes else None
    if not config.outline.known:
        raise InputError(f"{config.outline.obstacle} Or use LMI's own vLLM handler, by removing option.entryPoint.")

    manifest = (read_manifest(settings.source.local) if settings.source.local else None) or {}
    recipe = manifest.get("recipe")
    method = recipe.get("method") if isinstance(recipe, dict) else None
    if not isinstance(method, str) or method not in METHODS:
        method = method_of(scheme) if scheme else "compressed-tensors"
    excluded = _ignored_linears(config)
    names = config.outline.linears() if schemes and schemes.mixed else {}
    targeted = {name: schemes.of(name) for name in names if schemes}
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
    _check_agreement(plan)
    return plan


def _check_agreement(plan: Plan) -> None:
    """The options that made a checkpoint may stay in place. Options that ask for something else may not."""
    settings, scheme = plan.settings, plan.scheme
    remedy = "Nothing is quantized twice: remove that option, or set option.model_id to the original model."
    asked = requested_method(settings)
    # Smoothing and granularity leave no choice at serving time, so a request is compared by its number formats alone.
    usual = METHODS[asked].scheme if asked in METHODS else None
    if usual and (usual.weights, usual.activations) not in _number_formats(plan.config):
        given = settings.spell(next(name for name in ("quantize", "q_format", "dtype") if name in settings.written))
        raise InputError(f"{given} asks for {asked}, but the model is already quantized as {plan.method}. {remedy}")
    for field, stored in (("kv_cache_quant_algo", scheme and scheme.kv_cache), ("awq_block_size", plan.group_size)):
        wanted = getattr(settings.options, field)
        if wanted and wanted != stored and (field == "kv_cache_quant_algo" or stored):
            raise InputError(
                f"{settings.spell(field)} cannot be honoured: the model is already quantized, with "
                f"{stored or 'none'}. {remedy}"
            )


def _number_formats(config: ModelConfig) -> set[tuple[str | None, ...]]:
    """Of weights and of activations, in each group. Read from the config, which may hold a scheme that we cannot."""
    groups = (config.quantization or {}).get("config_groups")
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
    names = config.outline.linears()
    return tuple(name for name in names if name in exact or any(pattern.match(name) for pattern in patterns))
