"""Which linears depart from a recipe's scheme: those left unquantized, and those given another. Imports no torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import translate

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.shape import EXPERT, LayerShape, ModelShape

Override = tuple[str, Scheme | None]  # a glob, and the scheme of what it matches; None leaves that unquantized


@dataclass(frozen=True)
class Budget:
    bits: float  # for each weight of the layers' linears, scales included
    wider: Scheme | None  # what the sites that lose most are given; None leaves them unquantized

    def key(self) -> list[object]:
        return [self.bits, self.wider and self.wider.key()]


@dataclass(frozen=True)
class Assignment:
    overrides: dict[str, Scheme | None] = field(default_factory=dict)  # by full stored name
    widened: dict[str, str] = field(default_factory=dict)  # by glob: a linear that followed the ones which it matched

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
    exact = set(names)  # as a budget's many overrides are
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


def _matches(
    option: str, glob: str, names: list[str], unquantized: Sequence[str], model_shape: ModelShape
) -> list[str]:
    """A glob may name the module or one of its parents, with or without the leading part of the path."""
    pattern = re.compile("|".join(map(translate, (glob, f"*.{glob}", f"{glob}.*", f"*.{glob}.*"))))
    found = list(filter(pattern.match, names))
    if not found and not any(map(pattern.match, unquantized)):
        never = next(filter(pattern.match, model_shape.unquantized), None)
        reason = f"only what is never quantized, such as {never}" if never else "no linear of this model"
        raise InputError(
            f"option.{option} has {glob!r}, which matches {reason}; "
            f"write a glob such as '*.{names[0].rpartition('.')[2]}' or '{model_shape.layers[0].prefix}*'."
        )
    return found
