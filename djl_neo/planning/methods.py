"""Maps options to a method and back, and makes a method's recipe for a given model."""

from dataclasses import replace
from typing import Literal

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.model.shape import ROLES, Role
from djl_neo.quantize.recipe import Budget, Recipe, glob_pattern
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.settings.methods import (
    METHODS,
    MODULE_FORMATS,
    TABLE_SCHEMES,
    Smoothing,
    family_of,
    members,
    wider_formats,
)
from djl_neo.settings.options import Options
from djl_neo.settings.sources import Settings


def requested_method(settings: Settings, default: str = "none") -> str:
    """One of `METHODS`, `auto`, `none` or `compressed-tensors`. `default` stands for an unset `quantize`."""
    options = settings.options
    narrow = options.dtype_is_a_format
    quantize = options.quantize or ("awq" if options.q_format else options.dtype if narrow else default)
    int8_by_name = "quantize" in settings.written and settings.written["quantize"].name == "quant_algo"
    if narrow and quantize == "awq" and options.q_format == "int4_awq":
        raise _contradiction(settings, "q_format")
    method = _member(quantize, options)
    ruled_out = method in METHODS and METHODS[method].scheme.activations != options.dtype
    if narrow and (quantize == "none" or ruled_out or (quantize == "smoothquant" and int8_by_name)):
        raise _contradiction(settings, "quantize")
    return method


def _member(family: str, options: Options) -> str:
    names = members(family)
    if options.fp8_scheme in names:
        return options.fp8_scheme
    narrow = options.dtype_is_a_format or (family == "awq" and options.q_format == "w4a8_awq")
    return next((name for name in names if bool(METHODS[name].selected_by) == narrow), names[0] if names else family)


def _contradiction(settings: Settings, field: str) -> InputError:
    return InputError(
        f"{settings.spell('dtype')} asks for FP8 activations, which {settings.spell(field)} rules out; "
        "remove one of them."
    )


def spell_method(method: str, settings: Settings | None = None) -> str:
    return " with ".join(f"option.{name}={value}" for name, value in method_options(method, settings).items())


def method_options(method: str, settings: Settings | None = None) -> dict[str, str]:
    """The options that select a method, and those needed to override the user's conflicting ones."""
    options, kind = settings.options if settings else Options.model_construct(), METHODS[method]
    lines = {"quantize": kind.family, **kind.selected_by}
    if options.fp8_scheme != method and options.fp8_scheme in members(kind.family):
        lines["fp8_scheme"] = method.upper()
    if options.dtype_is_a_format and kind.scheme.activations != options.dtype:
        lines["dtype"] = "auto"
    if options.q_format and kind.family == "awq":
        lines["q_format"] = "w4a8_awq" if method == "awq_w4a8" else "int4_awq"
    return lines


def command_options(plan: Plan, settings: Settings) -> dict[str, str]:
    """The options with which `djl-neo build` repeats the plan's build. They hold no path and no secret."""
    data = {"calib_dataset": plan.data, "eval_dataset": plan.eval_data}
    left_out = {*data, "model_id", "revision", "build_cache_dir", "require_cached"}
    written = [given for field, given in settings.written.items() if field not in left_out and not given.secret]
    options = {given.name: given.text for given in written}
    options |= {field: source.label for field, source in data.items() if source and source.kind != "builtin"}
    if plan.candidate and plan.candidate.options:  # with these set, `auto` would have other candidates
        options |= method_options(plan.method, settings)
    if settings.neo_job and "quantize" not in settings.written and family_of(plan.method) == "awq":
        options["quantize"] = "awq"
    return options | {"runtime": plan.runtime}


def method_of(scheme: Scheme) -> str:
    """The method whose formats a checkpoint has, for one that does not say how it was made."""

    def likeness(name: str) -> tuple[bool, bool]:
        usual = METHODS[name].scheme
        return usual.in_blocks == scheme.in_blocks, usual.per_token == scheme.per_token

    formats = scheme.weights, scheme.activations
    alike = [name for name, kind in METHODS.items() if (kind.scheme.weights, kind.scheme.activations) == formats]
    return max(alike, key=likeness, default="compressed-tensors")


def make_recipes(method: str, base: Plan, settings: Settings, prefer_static: bool) -> list[Recipe]:
    """One recipe; or with a bit budget, one for each wider format that it could use, the best first.

    `prefer_static` makes static activation scales the default, for a runtime that cannot run this model per token.
    """
    options, scheme = settings.options, _scheme(method, settings, prefer_static)
    if scheme.widens_weights:
        scheme = replace(scheme, per_token=BACKENDS[base.runtime].w4a8_per_token)

    def scheme_for(name: str) -> Scheme | None:
        family = MODULE_FORMATS[name]
        other = _scheme(_member(family, options), settings, prefer_static) if family else None
        return scheme if other and other.weights == scheme.weights else other

    overrides = tuple((glob, scheme_for(name)) for glob, name in options.module_formats)
    smoothing = _smoothing(method, options.smoothquant_alpha, base.has_adapters)
    recipe = Recipe(method, scheme, base.dtype, smoothing, options.rounding, options.exclude_modules, overrides)
    wider = [scheme_for(name) for name in wider_formats(scheme)] if options.bits_per_weight is not None else []
    recipe = _with_runtimes_exclusions(recipe, base, [*recipe.schemes, *filter(None, wider)])
    fitted = {
        each: _with_group_size(each, widths, settings)
        for each, widths in _quantized_widths(recipe, base.config).items()
    }
    overrides = tuple((glob, other and fitted.get(other, other)) for glob, other in overrides)
    recipe = replace(recipe, scheme=fitted.get(scheme, scheme), overrides=overrides)
    head, embedding = (_table_scheme(role, base.config, settings) for role in ROLES)
    recipe = replace(recipe, head=head, embedding=embedding and embedding.weights_only())
    if options.bits_per_weight is None:
        return [recipe]
    return [replace(recipe, budget=Budget(options.bits_per_weight, each)) for each in wider]


def _table_scheme(role: Role, config: ModelConfig, settings: Settings) -> Scheme | None:
    if not (scheme := TABLE_SCHEMES.get(getattr(settings.options, f"{role}_format"))):
        return None
    if not (table := config.shape.tables.get(role)):
        raise InputError(
            f"{settings.spell(f'{role}_format')} cannot work: the head and the embedding of "
            f"{config.architecture_name} are not a plain linear and a plain lookup; remove it."
        )
    if table.shape[1] % (size := scheme.weight_format.group_size or 4):  # four 8-bit codes fill a packed word
        raise InputError(
            f"{settings.spell(f'{role}_format')} cannot work: its width of {table.shape[1]} is no multiple of {size}."
        )
    return _with_group_size(scheme, {table.shape[1]: table.stored}, settings)


def _with_runtimes_exclusions(recipe: Recipe, base: Plan, schemes: list[Scheme]) -> Recipe:
    """Only a glob that changes the result is added, so that every other recipe keeps its cache key."""
    shape = base.config.shape
    globs = list(BACKENDS[base.runtime].leaves_unquantized(base.config, schemes))
    dense = {layer.prefix + name for layer in shape.layers for name in layer.shapes}
    if shape.obstacle or not (globs := [glob for glob in globs if any(map(glob_pattern(glob).match, dense))]):
        return recipe
    quantized = dense.difference(recipe.assignment(shape).excluded)
    needed = (glob for glob in globs if any(map(glob_pattern(glob).match, quantized)))
    return replace(recipe, exclude=(*recipe.exclude, *needed))


def _smoothing(method: str, alpha: float | None, has_adapters: bool) -> Literal["search"] | float | None:
    when = METHODS[method].smoothing
    if when is Smoothing.NEVER or (when is Smoothing.UNLESS_ADAPTERS and has_adapters):
        return None
    return alpha if family_of(method) == "smoothquant" and alpha is not None else "search"


def _scheme(method: str, settings: Settings, prefer_static: bool) -> Scheme:
    options = settings.options
    scheme = replace(METHODS[method].scheme, kv_cache=options.kv_cache_quant_algo)
    if scheme.chooses_group_size and options.awq_zero_point:
        if scheme.activations:
            raise InputError(
                f"{settings.spell('awq_zero_point')} cannot work with {method}: no kernel takes zero points beside "
                f"{scheme.input_format} activations. Remove one of them."
            )
        return replace(scheme, zero_point=True)
    if family_of(method) != "smoothquant":
        return scheme
    per_channel, per_token = options.smoothquant_per_channel, options.smoothquant_per_token
    if prefer_static and "smoothquant_per_token" not in settings.written:
        per_token = False
    # TensorRT-LLM's static FP8 has one scale a tensor, while its static INT8 keeps one a channel.
    static_float = prefer_static and not per_token and not scheme.weight_format.is_integer
    if static_float and "smoothquant_per_channel" not in settings.written:
        per_channel = False
    return replace(scheme, granularity="channel" if per_channel else "tensor", per_token=per_token)


def _quantized_widths(recipe: Recipe, config: ModelConfig) -> dict[Scheme, dict[int, str]]:
    """By scheme: the input widths of its linears, each with an example. Globs that match nothing are refused here."""
    model_shape = config.shape
    overrides = {} if model_shape.obstacle else recipe.assignment(model_shape).overrides
    widths: dict[Scheme, dict[int, str]] = {}
    for name, (_, width) in model_shape.linears().items():
        if scheme := overrides.get(name, recipe.scheme):
            widths.setdefault(scheme, {}).setdefault(width, name)
    return widths


def _with_group_size(scheme: Scheme, widths: dict[int, str], settings: Settings) -> Scheme:
    """The scheme with a group size that divides these widths."""
    if scheme.granularity != "group":
        return scheme
    size = scheme.weight_format.group_size
    size = size or settings.options.awq_block_size or (64 if any(width % 128 for width in widths) else 128)
    if not (misfits := sorted(width for width in widths if width % size)):
        return replace(scheme, group_size=size)
    start = f"Groups of {size} do not divide this model's width of {misfits[0]}, so"
    if scheme.chooses_group_size:
        raise InputError(f"{start} {settings.spell('awq_block_size')} cannot work.")
    raise InputError(
        f"{start} {widths[misfits[0]]} cannot be {scheme.weight_format}; option.module_formats can give it and its "
        "like another format."
    )
