"""NVIDIA's names for schemes, which TensorRT-LLM's engines and its unified checkpoints go by. Imports no torch."""

from dataclasses import replace

from djl_neo.formats import scheme as schemes
from djl_neo.formats.scheme import Scheme

FP8 = "FP8"
FP8_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
FP8_BLOCKS = "FP8_BLOCK_SCALES"
INT8 = "W8A8_SQ_PER_CHANNEL"
INT8_PER_TOKEN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
W4A16 = "W4A16_AWQ"
W4A8 = "W4A8_AWQ"
NVFP4 = "NVFP4"

SCHEMES = {
    FP8: schemes.FP8_STATIC,
    FP8_PER_TOKEN: schemes.FP8_PER_TOKEN,
    FP8_BLOCKS: schemes.FP8_BLOCKS,
    INT8: replace(schemes.INT8_PER_TOKEN, per_token=False),
    INT8_PER_TOKEN: schemes.INT8_PER_TOKEN,
    W4A16: schemes.INT4_WEIGHTS,
    W4A8: schemes.INT4_WITH_FP8,
    NVFP4: schemes.NVFP4_BOTH,
}


def algorithm_of(scheme: Scheme) -> str | None:
    """The one with the scheme's arithmetic. Its layout may still want other groups, or a scale for each row."""
    return next((name for name, usual in SCHEMES.items() if _arithmetic(usual) == _arithmetic(scheme)), None)


def _arithmetic(scheme: Scheme) -> tuple[object, ...]:
    return scheme.weights, scheme.activations, scheme.per_token, scheme.in_blocks, scheme.zero_point
