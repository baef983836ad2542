"""The options that select each method, and the recipe that it becomes for a given model."""

from dataclasses import replace
from typing import Literal

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.config import ModelConfig
from djl_neo.quantize.recipe import Recipe
from djl_neo.settings.methods import METHODS, Method, family_of
from djl_neo.settings.sources import Settings


def requested_method(settings: Settings, default: str = "none") -> str:
    """One of `METHODS`, `auto`, `none` or `compressed-tensors`. `default` stands for an unset `quantize`."""
    options = settings.options
    fp8 = options.dtype == "fp8"
    quantize = options.quantize or ("awq" if options.q_format else "fp8" if fp8 else default)
    int8_by_name = "quantize" in settings.written and settings.written["quantize"].name == "quant_algo"
    if fp8 and (quantize == "none" or (quantize == "smoothquant" and int8_by_name)):
        raise _contradiction(settings, "quantize")
    if fp8 and quantize == "awq" and options.q_format == "int4_awq":
        raise _contradiction(settings, "q_format")
    match quantize:
        case "fp8":
            return options.fp8_scheme
        case "smoothquant":
            return "smoothquant_fp8" if fp8 else "smoothquant_int8"
        case "awq":
            return "awq_w4a8" if fp8 or options.q_format == "w4a8_awq" else "awq_w4a16"
    return quantize


def _contradiction(settings: Settings, field: str) -> InputError:
    return InputError(
        f"{settings.spell('dtype')} asks for FP8 activations, which {settings.spell(field)} rules out; "
        "remove one of them."
    )


def spell_method(method: str, settings: Settings | None = None) -> str:
    """The options that select a method, with those that it takes to overrule the user's present ones."""
    options = settings.options if settings else None
    lines = {"quantize": family_of(method)}
    if method == "fp8_dynamic":
        lines["fp8_scheme"] = "FP8_DYNAMIC"
    elif method in ("smoothquant_fp8", "awq_w4a8"):
        lines["dtype"] = "fp8"
    elif method == "fp8":
        lines |= {"fp8_scheme": "FP8"} if options and options.fp8_scheme != "fp8" else {}
    elif options and options.dtype == "fp8":
        lines["dtype"] = "auto"
    if options and options.q_format and family_of(method) == "awq":
        lines["q_format"] = "w4a8_awq" if method == "awq_w4a8" else "int4_awq"
    return " with ".join(f"option.{name}={value}" for name, value in lines.items())


def method_of(scheme: Scheme) -> str:
    """The method whose formats a checkpoint has, for one that does not say how it was made."""
    if scheme.weights == "int4":
        return {None: "awq_w4a16", "fp8": "awq_w4a8"}.get(scheme.activations, "compressed-tensors")
    if scheme.activations != scheme.weights:
        return "compressed-tensors"
    return "smoothquant_int8" if scheme.weights == "int8" else "fp8_dynamic" if scheme.per_token else "fp8"


def make_recipe(method: str, settings: Settings, config: ModelConfig, dtype: str, prefer_static: bool) -> Recipe:
    """`prefer_static` says that the runtime cannot run this model per token, which decides what the user left unset."""
    options, kind = settings.options, METHODS[method]
    smoothing: Literal["search"] | float | None = None
    if kind.family == "smoothquant":
        scheme = _smoothquant_scheme(kind, settings, prefer_static)
        smoothing = "search" if options.smoothquant_alpha is None else options.smoothquant_alpha
    elif kind.family == "awq":
        scheme = Scheme(kind.weights, "group", activations=kind.activations)
        smoothing = "search"
    else:
        dynamic = method == "fp8_dynamic"
        scheme = Scheme(
            kind.weights, "channel" if dynamic else "tensor", activations=kind.activations, per_token=dynamic
        )
    scheme = replace(scheme, kv_cache=options.kv_cache_quant_algo)
    recipe = Recipe(method, scheme, dtype, smoothing, options.rounding, options.exclude_modules)
    widths = _quantized_widths(recipe, config)
    if scheme.weights == "int4":
        return replace(recipe, scheme=replace(scheme, group_size=_group_size(settings, widths)))
    return recipe


def _smoothquant_scheme(kind: Method, settings: Settings, prefer_static: bool) -> Scheme:
    per_channel, per_token = settings.options.smoothquant_per_channel, settings.options.smoothquant_per_token
    if prefer_static and "smoothquant_per_token" not in settings.written:
        per_token = False
    # TensorRT-LLM's static FP8 has one scale a tensor, while its static INT8 keeps one a channel.
    if prefer_static and not per_token and kind.weights == "fp8" and "smoothquant_per_channel" not in settings.written:
        per_channel = False
    return Scheme(
        kind.weights, "channel" if per_channel else "tensor", activations=kind.activations, per_token=per_token
    )


def _quantized_widths(recipe: Recipe, config: ModelConfig) -> set[int]:
    """The input widths of the linears that the recipe quantizes. Globs that match nothing are refused on the way."""
    if not recipe.exclude or config.outline.obstacle:
        return {width for layer in config.outline.layers for _, width in layer.shapes.values()}
    excluded = set(recipe.excluded(config.outline))
    return {width for name, (_, width) in config.outline.linears().items() if name not in excluded}


def _group_size(settings: Settings, widths: set[int]) -> int:
    size = settings.options.awq_block_size or (64 if any(width % 128 for width in widths) else 128)
    if misfits := sorted(width for width in widths if width % size):
        raise InputError(
            f"Groups of {size} do not divide this model's width of {misfits[0]}, so "
            f"{settings.spell('awq_block_size')} cannot work."
        )
    return size
