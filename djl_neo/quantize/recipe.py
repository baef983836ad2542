"""What to quantize a model to and how, and which of its linears get another scheme or none. Imports no torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import translate
from typing import Any, Literal

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.shape import EXPERT, ROLES, LayerShape, ModelShape, Role

# A field of every released cache key. It stays as it is: keys name what was asked for, and not our algorithm.
ALGORITHM_VERSION = 2

Override = tuple[str, Scheme | None]  # a glob, and the scheme of what it matches; None leaves that unquantized


def gradient_tokens(tokens: int) -> float:
    """How many of so many calibration tokens a backward pass takes."""
    return min(tokens, max(tokens / 4, 8192))


def refitted_tokens(tokens: int) -> float:
    """How many the second stream takes."""
    return min(tokens, max(tokens / 2, 16384))


@dataclass(frozen=True)
class Budget:
    bits: float  # for each weight of the layers' linears, scales included
    wider: Scheme | None  # the scheme of the linears that lose most; None leaves them unquantized

    def key(self) -> list[object]:
        return [self.bits, self.wider and self.wider.key()]


@dataclass(frozen=True)
class Recipe:
    method: str
    scheme: Scheme
    dtype: str  # of everything left unquantized, scales included: float16, bfloat16 or float32
    smoothing: Literal["search"] | float | None = None  # a number is SmoothQuant's alpha
    rounding: Literal["compensated", "thorough", "nearest"] = "compensated"
    exclude: tuple[str, ...] = ()
    overrides: tuple[Override, ...] = ()
    budget: Budget | None = None  # a build turns it into further overrides
    head: Scheme | None = None
    embedding: Scheme | None = None
    short_of_text: bool = False  # found by the build, and so in no key

    @property
    def schemes(self) -> list[Scheme]:
        others = [*(scheme for _, scheme in self.overrides), self.budget.wider if self.budget else None]
        return list(dict.fromkeys([self.scheme, *filter(None, others)]))

    @property
    def tables(self) -> dict[Role, Scheme]:
        return {role: scheme for role in ROLES if (scheme := getattr(self, role))}

    @property
    def compensates(self) -> bool:
        return self.rounding != "nearest"

    @property
    def is_thorough(self) -> bool:
        return self.rounding == "thorough"

    def solved_group(self, scheme: Scheme) -> int | None:
        """The group size that YAQA factorizes for. A scheme without groups shares the main one's factorization."""
        grouped = (each.group_size for each in (scheme, self.scheme) if each.granularity == "group")
        return next(grouped, None) if self.is_thorough else None

    @property
    def needs_data(self) -> bool:
        searches = self.smoothing is not None or any(each and each.is_4_bit for each in (*self.schemes, self.head))
        return searches or self.compensates or bool(self.budget) or self._stores_activation_scales

    @property
    def needs_maxima(self) -> bool:
        """Whether the result depends on the largest activations. Most searches for smoothing use typical ones."""
        searches_by_them = any(each.smoothing == "alpha" for each in self.schemes)
        smooths_by_them = self.smoothing is not None and (self.smoothing != "search" or searches_by_them)
        return smooths_by_them or self._stores_activation_scales or self.dtype == "float16"

    @property
    def _stores_activation_scales(self) -> bool:
        return self.scheme.kv_cache is not None or any(scheme.static_activations for scheme in self.schemes)

    def key(self) -> dict[str, Any]:
        """Overrides, a budget and tables are absent unless they are set, since stored keys were made without them."""
        key = asdict(self) | {"scheme": self.scheme.key(), "exclude": sorted(self.exclude)}
        del key["short_of_text"]
        key["overrides"] = [[glob, scheme and scheme.key()] for glob, scheme in self.overrides]
        key["budget"] = self.budget and self.budget.key()
        key |= {role: scheme.key() for role, scheme in self.tables.items()}
        key = {name: value for name, value in key.items() if value or name not in ("overrides", "budget", *ROLES)}
        return key | {"algorithm_version": ALGORITHM_VERSION}

    def assignment(self, model_shape: ModelShape) -> "Assignment":
        return assign(model_shape, self.scheme, self.exclude, self.overrides)


@dataclass(frozen=True)
class Assignment:
    overrides: dict[str, Scheme | None] = field(default_factory=dict)  # by full stored name
    widened: dict[str, str] = field(default_factory=dict)  # by glob: an unmatched linear, fused with matched ones

    @property
    def excluded(self) -> list[str]:
        return [name for name, scheme in self.overrides.items() if scheme is None]

    @property
    def overridden(self) -> dict[str, Scheme]:
        return {name: scheme for name, scheme in self.overrides.items() if scheme}


def assign(
    model_shape: ModelShape, scheme: Scheme, exclude: Sequence[str], overrides: Sequence[Override]
) -> Assignment:
    """Linears that runtimes fuse go together. A later override beats an earlier one, and an exclusion beats both."""
    if not exclude and not overrides:
        return Assignment()
    groups = [group for layer in model_shape.layers for group in layer.full_groups()]
    names = [name for group in groups for name in group]
    chosen: dict[str, Override] = {}
    exact = set(names)  # a budget's many overrides are exact names, which need no matching
    for glob, other in overrides:
        also = model_shape.unquantized if other is None else ()
        found = [glob] if glob in exact else _matches("module_formats", glob, names, also, model_shape)
        chosen |= dict.fromkeys(found, (glob, other))
    result = Assignment()
    for layer in model_shape.layers if overrides else ():
        for unit in units_of(layer):
            _settle(unit, chosen, scheme, result)
    hit = {
        name
        for glob in exclude
        for name in _matches("exclude_modules", glob, names, model_shape.unquantized, model_shape)
    }
    result.overrides.update((name, None) for group in groups if hit.intersection(group) for name in group)
    if len(result.excluded) == len(names):
        option = "exclude_modules" if exclude else "module_formats"
        raise InputError(f"option.{option} leaves nothing to quantize; narrow it, or set option.quantize=none.")
    return result


def units_of(layer: LayerShape) -> Iterator[list[str]]:
    """The linears that can have only one scheme between them. One kernel runs all of a layer's experts."""
    dense = [[layer.prefix + name for name in group] for group in layer.groups if EXPERT not in group[0]]
    yield from dense
    others = {name for unit in dense for name in unit}
    if experts := [name for name in layer.linears() if name not in others]:
        yield experts


def _settle(unit: list[str], chosen: dict[str, Override], usual: Scheme, result: Assignment) -> None:
    """Gives the whole unit the scheme that was chosen for any of its linears."""
    by_scheme = {chosen[name][1]: name for name in reversed(unit) if name in chosen}
    if len(by_scheme) > 1:
        first, second, *_ = by_scheme.values()
        raise InputError(
            f"option.module_formats gives {first} one format ({chosen[first][0]!r}) and {second} another "
            f"({chosen[second][0]!r}), but runtimes fuse them into one product; give them the same."
        )
    for scheme, example in by_scheme.items():
        if scheme != usual:
            result.overrides.update(dict.fromkeys(unit, scheme))
            if follower := next((name for name in unit if name not in chosen), None):
                result.widened.setdefault(chosen[example][0], follower)


def glob_pattern(glob: str) -> re.Pattern[str]:
    """A glob may name the module or one of its parents, with or without the leading part of the path."""
    return re.compile("|".join(map(translate, (glob, f"*.{glob}", f"{glob}.*", f"*.{glob}.*"))))


def _matches(
    option: str, glob: str, names: list[str], unquantized: Sequence[str], model_shape: ModelShape
) -> list[str]:
    pattern = glob_pattern(glob)
    found = list(filter(pattern.match, names))
    if not found and not any(map(pattern.match, unquantized)):
        never = next(filter(pattern.match, model_shape.unquantized), None)
        reason = f"only what is never quantized, such as {never}" if never else "no linear of this model"
        for role in (role for role, table in model_shape.tables.items() if table.stored == never):
            reason = f"only the {role}, whose format is option.{role}_format"
        raise InputError(
            f"option.{option} has {glob!r}, which matches {reason}; "
            f"write a glob such as '*.{names[0].rpartition('.')[2]}' or '{model_shape.layers[0].prefix}*'."
        )
    return found
