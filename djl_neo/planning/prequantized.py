"""Plans for a model that is already quantized, which is served as it is."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from djl_neo.checkpoint.schema import is_fp8_source, read_manifest, stored_schemes
from djl_neo.errors import InputError
from djl_neo.formats.compressed_config import StoredSchemes, UnsupportedScheme, compile_target, format_of
from djl_neo.formats.foreign import read_foreign
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.model.shape import Role
from djl_neo.planning.checks import refusal
from djl_neo.planning.methods import method_of, requested_method
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import METHODS, family_of, members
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
    excluded = _ignored(config, config.shape.linears())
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
        tables=_quantized_tables(config, schemes),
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


def conflicting_option(
    settings: Settings, formats: Collection[tuple[str | None, ...]] | None, stored: Mapping[str, object]
) -> str | None:
    """The first option that asks for other weights than those that exist. Those that made them may stay in place.

    `formats` are their pairs of weight and activation formats, or None to accept any method. `stored` has the values
    of further options that are known.
    """

    def has_formats(method: str) -> bool:
        return formats is None or (METHODS[method].scheme.weights, METHODS[method].scheme.activations) in formats

    if (asked := requested_method(settings)) in METHODS and not has_formats(asked):
        # Where the family agrees, it is `dtype` or `q_format` that selects another of its methods.
        same_family = any(map(has_formats, members(family_of(asked))))
        selectors = ("dtype", "q_format", "quantize") if same_family else ("quantize", "q_format", "dtype")
        return next(name for name in selectors if name in settings.written)
    given = settings.options.model_dump(include=settings.written.keys() & stored.keys())
    return next((name for name in stored if name in given and given[name] != stored[name]), None)


def _check_agreement(plan: Plan, settings: Settings) -> None:
    # Smoothing and granularity leave no choice at serving time, so only number formats and group sizes are compared.
    options, stored_as = settings.options, plan.scheme or plan.foreign
    stored: dict[str, object] = {}
    if options.kv_cache_quant_algo:
        stored["kv_cache_quant_algo"] = stored_as and stored_as.kv_cache
    stored |= {f"{role}_format": scheme.weights for role, scheme in plan.tables.items()}
    if plan.group_size:
        stored["awq_block_size"] = plan.group_size
    same_tool = plan.foreign and plan.foreign.quant_method == options.quantize
    if not (option := conflicting_option(settings, None if same_tool else _number_formats(plan), stored)):
        return
    if option in stored:
        problem = f"cannot be honoured: the model is already quantized, with {stored[option] or 'none'}"
    else:
        problem = f"asks for {requested_method(settings)}, but the model is already quantized as {plan.method}"
    hint = " It can be taken to 4 bits, though, as with option.quantize=awq." if is_fp8_source(plan.config) else ""
    raise InputError(
        f"{settings.spell(option)} {problem}. Nothing is quantized twice: remove that option, or set option.model_id "
        f"to the original model.{hint}"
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


def _quantized_tables(config: ModelConfig, schemes: StoredSchemes) -> dict[Role, Scheme]:
    names = {role: table.names for role, table in config.shape.tables.items()}
    found = {role: schemes.of_table(role, *each) for role, each in names.items() if not _ignored(config, each)}
    return {role: scheme for role, scheme in found.items() if scheme}


def _ignored(config: ModelConfig, names: Iterable[str]) -> tuple[str, ...]:
    """compressed-tensors lists them by full name, or by a pattern after `re:` that matches from the start."""
    ignore = (config.quantization or {}).get("ignore") or []
    if not isinstance(ignore, list) or not all(isinstance(entry, str) for entry in ignore):
        raise InputError("config.json has a quantization_config whose `ignore` is no list of names; export it again.")
    patterns = [compile_target(entry) for entry in ignore if entry.startswith("re:")]
    exact = set(ignore)
    return tuple(name for name in names if name in exact or any(pattern.match(name) for pattern in patterns))
