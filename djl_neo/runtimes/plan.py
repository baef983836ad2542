"""A plan as a value. `planning` makes and checks one; the rest of the package only reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from djl_neo.calibration.source import DataSource
from djl_neo.errors import InputError
from djl_neo.formats import compressed_config
from djl_neo.formats.foreign import Foreign, Storage
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Capability, Gpu
from djl_neo.host.packages import Version
from djl_neo.model.config import ModelConfig
from djl_neo.model.source import ModelSource
from djl_neo.quantize.recipe import Recipe
from djl_neo.runtimes.limits import Limits
from djl_neo.settings.sources import Settings

DEFAULT_MAX_KL = {8: 0.1, 4: 0.3}  # by the bits of the narrowest weights


@dataclass(frozen=True)
class CalibrationConfig:
    """How the text becomes windows of tokens, and how many of them run together."""

    calib_size: int
    eval_size: int
    seq_length: int
    random_seed: int
    batch_size: int | None  # None leaves it to the quantizer


@dataclass(frozen=True)
class Plan:
    settings: Settings
    config: ModelConfig
    runtime: str  # a key of `registry.BACKENDS`
    dtype: str  # of whatever is not quantized
    limits: Limits
    gpu: Gpu | None
    runtime_version: Version = (0, 0)
    version_assumed: bool = True  # it is the default image's: neither stated nor installed
    method: str = "none"
    scheme: Scheme | None = None  # of what is served; None if that is unquantized, or foreign
    recipe: Recipe | None = None  # for our quantizer
    native_recipe: Recipe | None = None  # for TensorRT-LLM's
    prequantized: bool = False
    foreign: Foreign | None = None  # for a quantized model whose weights only the runtime can read
    smoothed: bool = False
    excluded: tuple[str, ...] = ()  # the layers' linears that stay unquantized, by full name
    overridden: Mapping[str, Scheme] = field(default_factory=dict)  # those with another scheme than `scheme`
    tensor_parallel: int = 1
    valid_tensor_parallel_degrees: tuple[int, ...] = ()
    data: DataSource | None = None
    eval_data: DataSource | None = None
    warnings: tuple[str, ...] = ()
    fallbacks: tuple[Plan, ...] = ()  # what `quantize=auto` tries next if this one misses its quality limit
    rung: str | None = None  # the method, with the options that `quantize=auto` added to it
    usual_max_kl: float | None = None  # in place of the format's default
    reason: str | None = None  # why `quantize=auto` came to this one

    @property
    def pipeline_parallel(self) -> int:
        return self.settings.options.pipeline_parallel_degree

    @property
    def tensor_parallel_given(self) -> bool:
        """Whether the user named a number. `max` names none: it depends on the host that serves."""
        return self.settings.options.tensor_parallel_degree is not None

    @property
    def endpoint_chooses_degree(self) -> bool:
        return self.settings.neo_job and not self.tensor_parallel_given

    @property
    def group_size(self) -> int | None:
        usual = self.foreign.usual if self.foreign else self.scheme
        return usual.group_size if usual else None

    @cached_property
    def linears_by_scheme(self) -> dict[Scheme | None, dict[str, tuple[int, int]]]:
        """The shapes of the layers' linears, by full name. Those under None are not quantized."""
        overrides = {**self.overridden, **dict.fromkeys(self.excluded)}
        usual: dict[str, tuple[int, int]] = {}
        found = {self.scheme: usual}
        for name, shape in self.config.shape.linears().items():
            (found.setdefault(overrides[name], {}) if name in overrides else usual)[name] = shape
        return {scheme: linears for scheme, linears in found.items() if linears}

    @cached_property
    def linears_by_storage(self) -> Mapping[Scheme | Storage | None, dict[str, tuple[int, int]]]:
        """The same, for a foreign checkpoint too."""
        if not self.foreign:
            return dict(self.linears_by_scheme.items())
        found: dict[Scheme | Storage | None, dict[str, tuple[int, int]]] = {}
        for name, shape in self.config.shape.linears().items():
            found.setdefault(self.foreign.of(name), {})[name] = shape
        return found

    @property
    def schemes(self) -> list[Scheme]:
        """Every one that some linear has."""
        return list(filter(None, self.linears_by_scheme if self.overridden else [self.scheme]))

    @property
    def is_compressed(self) -> bool:
        """Whether the checkpoint is in the layout of compressed-tensors."""
        return self.foreign.quant_method == compressed_config.QUANT_METHOD if self.foreign else self.method != "none"

    def expert_shapes(self, scheme: Scheme) -> list[tuple[int, int]]:
        """Of the experts' linears that have this scheme. The first expert speaks for all."""
        linears = self.linears_by_scheme.get(scheme, {})
        names = (name for layer in self.config.shape.layers for name in layer.of_first_expert())
        return [linears[name] for name in names if name in linears]

    def require_whole_experts(self, runtime: str) -> None:
        excluded = set(self.excluded)
        for path, names in self.config.shape.experts_by_layer() if excluded else ():
            if names & excluded and names - excluded:
                cause = "The checkpoint" if self.prequantized else self.settings.spell("exclude_modules")
                raise InputError(
                    f"{cause} leaves {min(names & excluded)} unquantized but not {min(names - excluded)}, and "
                    f"{runtime} runs all the experts of a layer in one format; exclude none, or all with '{path}'."
                )

    @property
    def source(self) -> ModelSource:
        return self.settings.source

    @property
    def calib_config(self) -> CalibrationConfig:
        options = self.settings.options
        # Positions that the model does not know would spoil the statistics.
        length = min(options.calib_max_seq_length, self.config.shape.max_positions)
        return CalibrationConfig(
            options.calib_size, options.eval_size, length, options.random_seed, options.calib_batch_size
        )

    @property
    def max_kl(self) -> float | None:
        if self.recipe is None:
            return None
        given = self.settings.options.max_kl
        usual = self.usual_max_kl or max(DEFAULT_MAX_KL[each.weight_format.bits] for each in self.schemes)
        return usual if given is None else given

    @property
    def max_perplexity_increase(self) -> float | None:
        return self.settings.options.max_perplexity_increase if self.recipe else None

    def emulated_on(self, capability: Capability) -> list[Scheme]:
        """The schemes whose rounded inputs such a GPU cannot multiply, so that at best it keeps them in 16 bits."""
        return [scheme for scheme in self.schemes if capability < scheme.native_from]

    def spell_length(self) -> str:
        """The options behind the sequence limit, as a message should name them."""
        written = self.settings.written
        if "max_seq_len" in written:
            return str(written["max_seq_len"])
        halves = [str(written[half]) for half in ("max_input_len", "max_output_len") if half in written]
        return " with ".join(halves) or "option.max_seq_len"
