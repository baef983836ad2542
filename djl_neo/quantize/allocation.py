"""Mixed precision: spends a budget of bits on the linears that gain most from a wider format. Imports no torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from djl_neo.formats.scheme import Scheme
from djl_neo.model.shape import ModelShape
from djl_neo.quantize.recipe import Recipe, units_of

_PLAIN_BITS = {"float16": 16, "bfloat16": 16, "float32": 32}


@dataclass(frozen=True)
class Unit:
    """Linears that can only be widened together."""

    layer: int  # its place among the layers
    linears: list[str]  # by full stored name
    extra_bits: int


class BitAllocator:
    def __init__(self, model_shape: ModelShape, recipe: Recipe) -> None:
        assert recipe.budget
        self._recipe, self._budget, self._model_shape = recipe, recipe.budget, model_shape
        shapes, overrides = model_shape.linears(), recipe.assignment(model_shape).overrides

        def bits(name: str, scheme: Scheme | None) -> int:
            plain = _PLAIN_BITS[recipe.dtype]
            return scheme.stored_bits(shapes[name], plain) if scheme else math.prod(shapes[name]) * plain

        self.units = {  # by first linear. Linears with a format from the user keep it
            names[0]: Unit(number, names, sum(bits(n, self._budget.wider) - bits(n, recipe.scheme) for n in names))
            for number, layer in enumerate(model_shape.layers)
            for names in units_of(layer)
            if overrides.keys().isdisjoint(names)
        }
        weights = sum(map(math.prod, shapes.values()))
        spent = sum(bits(name, overrides.get(name, recipe.scheme)) for name in shapes)
        self._spare = self._budget.bits * weights - spent
        self.least = spent / weights
        self.most = self.least + sum(unit.extra_bits for unit in self.units.values()) / weights

    def choose(self, gains: Mapping[str, float]) -> list[str]:
        """The units that remove most loss for their bits, until no other fits."""
        chosen, spare = [], self._spare
        for name in sorted(gains, key=lambda name: -gains[name] / self.units[name].extra_bits):
            if gains[name] > 0 and self.units[name].extra_bits <= spare:
                chosen.append(name)
                spare -= self.units[name].extra_bits
        return chosen

    def example(self) -> list[str]:
        """A choice of the right size to plan with, before anything is measured. It has every kind of unit that fits."""
        kinds = {
            name: name.removeprefix(self._model_shape.layers[unit.layer].prefix) for name, unit in self.units.items()
        }
        firsts = {kind: name for name, kind in reversed(kinds.items())}
        return self.choose(
            {name: unit.extra_bits * (1 + (firsts[kinds[name]] == name)) for name, unit in self.units.items()}
        )

    def spent_on(self, units: Iterable[str]) -> Recipe:
        overrides = ((name, self._budget.wider) for name in units)
        return replace(self._recipe, overrides=(*self._recipe.overrides, *overrides))
