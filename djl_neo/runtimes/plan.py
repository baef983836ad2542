"""Defines `Plan`, which holds every decision about one model, method and runtime.

`planning` makes it from the user's settings and checks it. The pipeline and the runtimes only read it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from djl_neo.calibration.source import DataSource
from djl_neo.errors import InputError
from djl_neo.formats import compressed_config
from djl_neo.formats.foreign import Foreign, Storage
from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Capability, Gpu
from djl_neo.host.packages import Version
from djl_neo.model.config import ModelConfig
from djl_neo.model.shape import Role
from djl_neo.model.source import ModelSource
from djl_neo.quantize.recipe import Recipe
from djl_neo.report.gate import QualityLimits, default_limits
from djl_neo.runtimes.limits import Limits
from djl_neo.runtimes.serving import ServingOptions


@dataclass(frozen=True)
class CalibrationConfig:
    """How the text becomes token sequences, and how many of them run together."""

    calib_size: int
    eval_size: int
    seq_length: int
    random_seed: int
    batch_size: int | None  # None leaves it to the quantizer


@dataclass(frozen=True)
class BuildOptions:
    quantizer: str
    require_cached: bool  # calibrating is an error
    timeout_seconds: int  # after which the server gives up on a start
    command_options: Mapping[str, str] = field(default_factory=dict)  # with which `djl-neo build` repeats the build


@dataclass(frozen=True)
class Candidate:
    """A method that `option.quantize=auto` may try, with the options that it adds to the user's."""

    method: str
    options: Mapping[str, str] = field(default_factory=dict)
    reason: str = ""  # why it is tried

    @property
    def is_optional(self) -> bool:
        """Whether it is slow, and so is built only where the time allows."""
        return "rounding" in self.options

    def __str__(self) -> str:
        return " with ".join([self.method, *(f"{name}={value}" for name, value in self.options.items())])


@dataclass(frozen=True)
class Spelling:
    """How the user wrote an option."""

    name: str  # which may be an alias
    quoted: str  # for a message: "option.max_model_len=4096 (serving.properties)"


@dataclass(frozen=True, kw_only=True)
class Plan:
    source: ModelSource
    config: ModelConfig

    # The weights.
    dtype: str  # of whatever is not quantized
    method: str = "none"
    scheme: Scheme | None = None  # of what is served; None if that is unquantized, or foreign
    recipe: Recipe | None = None  # for our quantizer
    runtime_recipe: Recipe | None = None  # in its place, for the runtime's own quantizer
    prequantized: bool = False
    foreign: Foreign | None = None  # for a quantized model whose weights only the runtime can read
    smoothed: bool = False
    excluded: tuple[str, ...] = ()  # the layers' linears that stay unquantized, by full name
    overridden: Mapping[str, Scheme] = field(default_factory=dict)  # those with another scheme than `scheme`
    tables: Mapping[Role, Scheme] = field(default_factory=dict)  # the head and the embedding, where they are quantized

    # Calibration and the quality gate.
    build: BuildOptions
    calib_config: CalibrationConfig
    data: DataSource | None = None
    eval_data: DataSource | None = None
    quality_limits: QualityLimits
    default_max_kl: float | None = None  # replaces the format's default
    candidate: Candidate | None = None  # under `quantize=auto`
    fallbacks: tuple[Plan, ...] = ()  # the candidates to try if this one misses its quality limit

    # Serving.
    runtime: str  # a key of `registry.BACKENDS`
    runtime_version: Version
    version_assumed: bool  # it is the default image's: neither stated nor installed
    gpu: Gpu | None
    serving: ServingOptions
    limits: Limits
    tensor_parallel: int = 1
    valid_tensor_parallel_degrees: tuple[int, ...] = ()
    endpoint_chooses_degree: bool  # a Neo job's output serves at a degree that the job does not know

    # Messages.
    spellings: Mapping[str, Spelling]  # of the options that the user set
    warnings: tuple[str, ...] = ()

    @property
    def any_recipe(self) -> Recipe | None:
        return self.recipe or self.runtime_recipe

    @property
    def has_checkpoint(self) -> bool:
        """Whether the weights to serve exist before the deployment is made."""
        return self.runtime_recipe is None

    @property
    def pipeline_parallel(self) -> int:
        return self.serving.pipeline_parallel_degree

    @property
    def tensor_parallel_given(self) -> bool:
        """Whether the user named a number. `max` names none: it depends on the host that serves."""
        return self.serving.tensor_parallel_degree is not None

    @property
    def capability(self) -> Capability | None:
        return self.gpu.compute_capability if self.gpu else None

    @property
    def has_adapters(self) -> bool:
        """The server registers whatever lies in a folder `adapters`, beside the properties or beside the weights."""
        folders = filter(None, (self.serving.home, self.source.local))
        return self.serving.enable_lora or any(any(each.glob("adapters/*/adapter_config.json")) for each in folders)

    @property
    def data_warnings(self) -> list[str]:
        return [warning for data in (self.data, self.eval_data) if data for warning in data.warnings]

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
        """Every scheme that some linear has."""
        return list(filter(None, self.linears_by_scheme if self.overridden else [self.scheme]))

    @property
    def is_compressed(self) -> bool:
        """Whether the checkpoint is in the layout of compressed-tensors."""
        return self.foreign.quant_method == compressed_config.QUANT_METHOD if self.foreign else self.method != "none"

    def on(self, gpu: Gpu, degree: int) -> Plan:
        """The same weights elsewhere. The tables of linears go along, since a large MoE's are slow to make."""
        moved = replace(self, gpu=gpu, tensor_parallel=degree)
        vars(moved).update(linears_by_scheme=self.linears_by_scheme, linears_by_storage=self.linears_by_storage)
        return moved

    def expert_shapes(self, scheme: Scheme) -> list[tuple[int, int]]:
        """The shapes of the experts' linears that have this scheme. The first expert stands for all."""
        linears = self.linears_by_scheme.get(scheme, {})
        names = (name for layer in self.config.shape.layers for name in layer.of_first_expert())
        return [linears[name] for name in names if name in linears]

    def require_whole_experts(self, runtime: str) -> None:
        excluded = set(self.excluded)
        for path, names in self.config.shape.experts_by_layer() if excluded else ():
            if names & excluded and names - excluded:
                cause = "The checkpoint" if self.prequantized else self.spell("exclude_modules")
                raise InputError(
                    f"{cause} leaves {min(names & excluded)} unquantized but not {min(names - excluded)}, and "
                    f"{runtime} runs all the experts of a layer in one format; exclude none, or all with '{path}'."
                )

    def require_plain_tables(self, runtime: str) -> None:
        for role in self.tables:
            raise InputError(
                f"{self.spell_table(role)} cannot work: {runtime} gets its {role} unquantized from us; leave it so, "
                "or set option.runtime=vllm."
            )

    @property
    def default_limits(self) -> dict[str, float]:
        if self.recipe is None:
            return {}
        bits = min(each.weight_format.bits for each in (*self.schemes, *self.tables.values()))
        limits = default_limits(bits, self.config.shape.parameters)
        return limits | ({"max_kl": self.default_max_kl} if self.default_max_kl else {})

    def limit(self, name: str) -> float | None:
        """The user's, else the default."""
        return {**self.default_limits, **self.quality_limits.given}.get(name) if self.recipe else None

    def emulated_on(self, capability: Capability | None) -> list[Scheme]:
        """The schemes that such a GPU has no arithmetic for, so that at best it runs them with 16-bit activations."""
        return [scheme for scheme in self.schemes if capability and capability < scheme.native_from]

    def spell(self, option: str) -> str:
        """An option as a message should name it: in the user's own spelling, if they wrote it."""
        return self.spellings[option].quoted if option in self.spellings else f"option.{option}"

    def spell_table(self, role: Role) -> str:
        stored = f"The checkpoint's {self.tables[role].weight_format} {role}"
        return stored if self.prequantized else self.spell(f"{role}_format")

    def spell_length(self) -> str:
        """The options behind the sequence limit, as a message should name them."""
        halves = [self.spell(half) for half in ("max_input_len", "max_output_len") if half in self.spellings]
        return " with ".join(halves) if halves and "max_seq_len" not in self.spellings else self.spell("max_seq_len")
