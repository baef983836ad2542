"""The number formats of a linear's weights, its inputs and the KV cache. Imports no torch."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from djl_neo.formats.catalog import FORMATS, FP8, INT4, INT8, MXFP4, MXFP8, NVFP4, Format, Smoothing

Granularity = Literal["tensor", "channel", "group", "block"]

_FIRST_GPU_WITH_BLOCKS = (9, 0)


@dataclass(frozen=True)
class Scheme:
    """Formats are given by name. A weight [N, K] has one scale by tensor, N by channel, [N, K/G] by group, and
    [N/G, K/G] by block, where the last blocks may be cut short."""

    weights: str
    granularity: Granularity
    group_size: int | None = None
    activations: str | None = None
    per_token: bool = False  # activations are scaled as they come, with no stored scale
    kv_cache: str | None = None
    zero_point: bool = False  # each group of weights has a code of its own for zero

    @property
    def weight_format(self) -> Format:
        return FORMATS[self.weights]

    @property
    def input_format(self) -> Format | None:
        return FORMATS[self.activations] if self.activations else None

    @property
    def kv_format(self) -> Format | None:
        return FORMATS[self.kv_cache] if self.kv_cache else None

    @property
    def is_4_bit(self) -> bool:
        return self.weight_format.bits == 4

    @property
    def in_blocks(self) -> bool:
        return self.granularity == "block"

    @property
    def chooses_group_size(self) -> bool:
        return self.granularity == "group" and self.weight_format.group_size is None

    @property
    def has_coarse_scales(self) -> bool:
        """Whether the weights' scales are single bytes, or powers of two as those of blocks are."""
        return self.in_blocks or self.weight_format.scale_dtype is not None

    @property
    def favours_negatives(self) -> bool:
        """Whether the weights' codes run from -8 to 7. In 8 bits, one more code below zero makes no difference."""
        return self.weight_format.is_integer and self.is_4_bit and not self.zero_point

    @property
    def smoothing(self) -> Smoothing:
        """A group's largest input is exact in blocks, and among columns of one size it is the one that matters."""
        return "columns" if self.in_blocks else self.weight_format.smoothing

    @property
    def static_activations(self) -> bool:
        return self.activations is not None and not self.per_token

    @property
    def input_group_size(self) -> int | None:
        """How many of a token's channels share a scale that is found at run time, if not all of them do."""
        if self.input_format is None:
            return None
        return self.group_size if self.in_blocks else self.input_format.group_size

    @property
    def widens_weights(self) -> bool:
        """Whether a kernel first turns the weights into the wider format of the inputs."""
        return self.input_format is not None and self.input_format.bits > self.weight_format.bits

    @property
    def holds_scales_by_row(self) -> bool:
        """Whether a kernel holds a row's group scales in FP8, under the largest of them."""
        return self.widens_weights and self.per_token

    @property
    def rounds_queries(self) -> bool:
        """With a floating-point KV cache, vLLM's attention kernels multiply in its format."""
        return self.kv_format is not None and not self.kv_format.is_integer

    @property
    def arithmetic(self) -> str:
        """What a GPU needs to multiply the rounded inputs, in a word or two."""
        return f"block {self.input_format}" if self.in_blocks else str(self.input_format)

    @property
    def native_from(self) -> tuple[int, int]:
        """The first compute capability that multiplies the rounded inputs. Older ones keep them in 16 bits."""
        if self.input_format is None:
            return 0, 0
        return _FIRST_GPU_WITH_BLOCKS if self.in_blocks else self.input_format.native_from

    def weights_only(self) -> "Scheme":
        return replace(self, activations=None, per_token=False, kv_cache=None)

    def stored_bits(self, shape: tuple[int, int], plain_bits: int) -> int:
        """Of one weight [N, K], with its scales and zero points. `plain_bits` is the width of the model's type."""
        (rows, columns), size, own = shape, self.group_size or shape[1], self.weight_format
        down = {"tensor": 1, "block": -(-rows // size)}.get(self.granularity, rows)
        scale_bits = 8 if own.scale_dtype else plain_bits
        return rows * columns * own.bits + down * -(-columns // size) * (scale_bits + self.zero_point * own.bits)

    def key(self) -> dict[str, Any]:
        """For cache keys. `zero_point` is absent unless it is set, since stored keys were made without it."""
        return {name: value for name, value in asdict(self).items() if name != "zero_point" or value}

    def __str__(self) -> str:
        size, inputs = self.group_size, self.input_group_size
        scales = {"group": f"in groups of {size}", "block": f"in blocks of {size} x {size}"}
        weights = f"{self.weight_format} weights {scales.get(self.granularity, f'per {self.granularity}')}"
        parts = [weights + (" with zero points" if self.zero_point else "")]
        if self.activations:
            timing = f"in groups of {inputs}" if inputs else "per token" if self.per_token else "with static scales"
            parts.append(f"{self.input_format} activations {timing}")
        if self.kv_cache:
            parts.append(f"{self.kv_format} KV cache")
        return ", ".join(parts)


FP8_STATIC = Scheme(FP8.name, "tensor", activations=FP8.name)
FP8_PER_TOKEN = Scheme(FP8.name, "channel", activations=FP8.name, per_token=True)
FP8_BLOCKS = Scheme(FP8.name, "block", 128, FP8.name, per_token=True)
INT8_PER_TOKEN = Scheme(INT8.name, "channel", activations=INT8.name, per_token=True)
INT4_WEIGHTS = Scheme(INT4.name, "group", 128)
INT4_WITH_FP8 = replace(INT4_WEIGHTS, activations=FP8.name)
NVFP4_WEIGHTS = Scheme(NVFP4.name, "group", NVFP4.group_size)
NVFP4_BOTH = replace(NVFP4_WEIGHTS, activations=NVFP4.name)
MXFP4_WEIGHTS = Scheme(MXFP4.name, "group", MXFP4.group_size)
MXFP8_BOTH = Scheme(MXFP8.name, "group", MXFP8.group_size, MXFP8.name, per_token=True)
