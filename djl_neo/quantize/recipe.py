"""A recipe: the schemes to reach, and how to get there. Imports no torch."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from djl_neo.formats.scheme import Scheme
from djl_neo.model.shape import ModelShape
from djl_neo.quantize.assignment import Assignment, Budget, Override, assign

# Part of every cache key, so raising it takes a lookup of the old keys too: released caches must still hit.
ALGORITHM_VERSION = 2

# The sizes of a build's work, which planning estimates without torch.
SOLVE_ELEMENTS = 1 << 24  # of the weights in one solve on a CPU, which needs about five float32 copies of them
CUDA_SOLVE_ELEMENTS = 1 << 27
EXPERT_ROWS = 1024  # at once. An expert holds about six times as many rows of its inner width while it runs
TEAM_ELEMENTS = 1 << 23  # that a team of experts holds on a CPU
LOGITS_AT_ONCE = 1 << 23
BUDGET_SWEEPS = 1.5  # the text that a budget takes through the layers, in swept shares
SWEPT_LENGTH = 1024  # of a window, at most
BAND_ROWS = 2048  # that compensate each other, at most
SLABS = 32  # in a band. The rows of one slab cannot compensate each other


def swept_tokens(tokens: int) -> int:
    """How many of the calibration tokens get gradients."""
    return min(tokens, max(tokens // 4, 8192))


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
    short_of_text: bool = False  # a build finds that out, so it is in no key

    @property
    def schemes(self) -> list[Scheme]:
        others = [*(scheme for _, scheme in self.overrides), self.budget.wider if self.budget else None]
        return list(dict.fromkeys([self.scheme, *filter(None, others)]))

    @property
    def compensates(self) -> bool:
        return self.rounding != "nearest"

    @property
    def is_thorough(self) -> bool:
        return self.rounding == "thorough"

    def solved_group(self, scheme: Scheme) -> int | None:
        """The channels that the solve takes together. A scheme without groups shares the main one's factorization."""
        grouped = (each.group_size for each in (scheme, self.scheme) if each.granularity == "group")
        return next(grouped, None) if self.is_thorough else None

    @property
    def needs_data(self) -> bool:
        searches = self.smoothing is not None or any(scheme.is_4_bit for scheme in self.schemes)
        return searches or self.compensates or bool(self.budget) or self._stores_activation_scales

    @property
    def needs_maxima(self) -> bool:
        """Whether the result depends on the largest activations. Most searches for smoothing use typical ones."""
        searches_by_them = any(each.weight_format.has_range_to_spare and not each.in_blocks for each in self.schemes)
        smooths_by_them = self.smoothing is not None and (self.smoothing != "search" or searches_by_them)
        return smooths_by_them or self._stores_activation_scales or self.dtype == "float16"

    @property
    def _stores_activation_scales(self) -> bool:
        return self.scheme.kv_cache is not None or any(scheme.static_activations for scheme in self.schemes)

    def key(self) -> dict[str, Any]:
        """What the first release lacked is absent until it is used, so that its keys stay what they were."""
        key = asdict(self) | {"scheme": self.scheme.key(), "exclude": sorted(self.exclude)}
        del key["short_of_text"]
        key["overrides"] = [[glob, scheme and scheme.key()] for glob, scheme in self.overrides]
        key["budget"] = self.budget and self.budget.key()
        key = {name: value for name, value in key.items() if value or name not in ("overrides", "budget")}
        return key | {"algorithm_version": ALGORITHM_VERSION}

    def assignment(self, model_shape: ModelShape) -> Assignment:
        return assign(model_shape, self.scheme, self.exclude, self.overrides)
