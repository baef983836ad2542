"""A recipe: the schemes to reach, and how to get there. Imports no torch."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from djl_neo.formats.scheme import Scheme
from djl_neo.model.outline import Outline
from djl_neo.quantize.assignment import Assignment, Override, assign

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
    overrides: tuple[Override, ...] = ()

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys([self.scheme, *(scheme for _, scheme in self.overrides if scheme)]))

    @property
    def needs_data(self) -> bool:
        searches = self.smoothing is not None or any(scheme.is_4_bit for scheme in self.schemes)
        return searches or self.rounding == "compensated" or self._stores_activation_scales

    @property
    def needs_maxima(self) -> bool:
        """Whether the result depends on the largest activations. Most searches for smoothing use typical ones."""
        searches_by_them = any(scheme.weight_format.has_range_to_spare for scheme in self.schemes)
        smooths_by_them = self.smoothing is not None and (self.smoothing != "search" or searches_by_them)
        return smooths_by_them or self._stores_activation_scales or self.dtype == "float16"

    @property
    def _stores_activation_scales(self) -> bool:
        return self.scheme.kv_cache is not None or any(scheme.static_activations for scheme in self.schemes)

    def key(self) -> dict[str, Any]:
        """What the first release lacked is absent until it is used, so that its keys stay what they were."""
        key = asdict(self) | {"scheme": self.scheme.key(), "exclude": sorted(self.exclude)}
        key["overrides"] = [[glob, scheme and scheme.key()] for glob, scheme in self.overrides]
        if not self.overrides:
            del key["overrides"]
        return key | {"algorithm_version": ALGORITHM_VERSION}

    def assignment(self, outline: Outline) -> Assignment:
        return assign(outline, self.scheme, self.exclude, self.overrides)
