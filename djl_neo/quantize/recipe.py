"""A recipe: the scheme to reach, and how to get there. Imports no torch."""

from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from djl_neo.errors import InputError
from djl_neo.formats.scheme import Scheme
from djl_neo.model.outline import Outline

# Part of every cache key. Raise it when a change to the quantizer makes old results worth replacing.
ALGORITHM_VERSION = 2


@dataclass(frozen=True)
class Recipe:
    method: str
    scheme: Scheme
    dtype: str  # of everything left unquantized, scales included: float16, bfloat16 or float32
    smoothing: Literal["search"] | float | None = None  # a number is SmoothQuant's alpha
    rounding: Literal["compensated", "nearest"] = "compensated"
    exclude: tuple[str, ...] = ()

    @property
    def needs_data(self) -> bool:
        scheme = self.scheme
        uses_statistics = self.smoothing is not None or self.rounding == "compensated" or scheme.weights == "int4"
        return uses_statistics or scheme.static_activations or scheme.kv_cache is not None

    @property
    def needs_maxima(self) -> bool:
        """Whether the result depends on the largest activations. A search for integer weights uses typical ones."""
        scheme = self.scheme
        smooths_by_them = self.smoothing is not None and (self.smoothing != "search" or scheme.weights == "fp8")
        return smooths_by_them or scheme.static_activations or scheme.kv_cache is not None or self.dtype == "float16"

    def key(self) -> dict[str, Any]:
        return asdict(self) | {"exclude": sorted(self.exclude), "algorithm_version": ALGORITHM_VERSION}

    def excluded(self, outline: Outline) -> list[str]:
        """Full names of the layers' linears that stay unquantized. Linears that runtimes fuse go together."""
        if not self.exclude:
            return []
        groups = [group for layer in outline.layers for group in layer.full_groups()]
        for glob in self.exclude:
            if not any(_matches(name, glob) for names in (*groups, outline.unquantized) for name in names):
                raise InputError(
                    f"option.exclude_modules has {glob!r}, which matches no linear of this model; "
                    f"write a glob such as '*.{groups[0][0].rpartition('.')[2]}' or '{outline.layers[0].prefix}*'."
                )
        hit = [group for group in groups if any(_matches(name, glob) for name in group for glob in self.exclude)]
        if len(hit) == len(groups):
            raise InputError(
                "option.exclude_modules leaves nothing to quantize; narrow it, or set option.quantize=none."
            )
        return [name for group in hit for name in group]


def _matches(name: str, glob: str) -> bool:
    """A glob may name the module or one of its parents, with or without the leading part of the path."""
    return any(fnmatchcase(name, pattern) for pattern in (glob, f"*.{glob}", f"{glob}.*", f"*.{glob}.*"))
