"""The plan for a model that is already a compressed-tensors checkpoint. It is served as it is."""

import re
from dataclasses import replace

from djl_neo.checkpoint.schema import UnsupportedScheme, read_manifest, read_scheme
from djl_neo.errors import InputError
from djl_neo.model.config import ModelConfig
from djl_neo.planning.methods import method_of, requested_method
from djl_neo.runtimes.plan import Plan
from djl_neo.settings.methods import METHODS

# Smoothing and granularity leave no choice at serving time, so a request is compared by its number formats alone.
_FORMATS = {"smoothquant_int8": ("int8", "int8"), "awq_w4a16": ("int4", None), "awq_w4a8": ("int4", "float8")}


def plan_checkpoint(base: Plan) -> Plan:
    settings, config = base.settings, base.config
    try:
        scheme = read_scheme(config)
    except UnsupportedScheme:
        scheme = None  # Each runtime's rules say whether it can do without one.
    if not config.outline.known:
        raise InputError(f"{config.outline.obstacle} Or use LMI's own vLLM handler, by removing option.entryPoint.")

    manifest = (read_manifest(settings.source.local) if settings.source.local else None) or {}
    recipe = manifest.get("recipe")
    method = recipe.get("method") if isinstance(recipe, dict) else None
    if not isinstance(method, str) or method not in METHODS:
        method = method_of(scheme) if scheme else "compressed-tensors"
    plan = replace(
        base,
        method=method,
        scheme=scheme,
        prequantized=True,
        smoothed=bool(manifest.get("smoothed")),
        excluded=_ignored_linears(config),
    )
    _check_agreement(plan)
    return plan


def _check_agreement(plan: Plan) -> None:
    """The options that made a checkpoint may stay in place. Options that ask for something else may not."""
    settings, scheme = plan.settings, plan.scheme
    remedy = "Nothing is quantized twice: remove that option, or set option.model_id to the original model."
    asked = requested_method(settings)
    if asked in METHODS and _number_formats(plan.config) != {_FORMATS.get(asked, ("float8", "float8"))}:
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
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}" if isinstance(arguments, dict) else None


def _ignored_linears(config: ModelConfig) -> tuple[str, ...]:
    """compressed-tensors lists them by full name, or by a pattern after `re:` that matches from the start."""
    ignore = (config.quantization or {}).get("ignore") or []
    if not isinstance(ignore, list) or not all(isinstance(entry, str) for entry in ignore):
        raise InputError("config.json has a quantization_config whose `ignore` is no list of names; export it again.")
    try:
        patterns = [re.compile(entry.removeprefix("re:")) for entry in ignore if entry.startswith("re:")]
    except re.error as error:
        raise InputError(f"config.json ignores the malformed pattern {error.pattern!r}; export it again.") from None
    exact = set(ignore)
    names = config.outline.linears()
    return tuple(name for name in names if name in exact or any(pattern.match(name) for pattern in patterns))
