"""Bounds a build's memory and scratch disk, and estimates its time, from the model's shape alone.

The coefficients are fitted to measurements. `make bench-scale` prints memory and time beside their measurements, and
fails where a build takes more memory than its bound.
"""

import math

from djl_neo.host.cores import allowed_cores, has_native_bfloat16
from djl_neo.model.shape import EXPERT, LayerShape, ModelShape
from djl_neo.quantize.recipe import Recipe
from djl_neo.runtimes.plan import CalibrationConfig

_PROCESS_BYTES = 1_400_000_000  # Python, torch, transformers, and freed blocks that the allocator keeps
_CORE_FLOPS, _BFLOAT16_CORE_FLOPS, _GPU_FLOPS = 65e9, 170e9, 100e12  # the GPU is between an A10G and an H100
_ROUNDING_SECONDS = 0.1e-6  # for each weight, on one core
_GPU_IN_CORES = 50  # at rounding, which is many small kernels
_READ_BYTES_PER_SECOND = 1e9


def memory_bytes(shape: ModelShape, recipe: Recipe, text: CalibrationConfig, stored_width: int) -> int:
    """Peak memory on a CPU that computes in float32. `stored_width` is the bytes of one stored weight."""
    tokens, gradient_tokens, held_out = _token_counts(recipe, text)
    batch = text.seq_length * text.batch_size if text.batch_size else max(2048, text.seq_length)

    def layer_bytes(layer: LayerShape) -> int:
        widest = max(map(max, layer.shapes.values()), default=0)
        weights = stored_width * layer.parameters * (3 if recipe.budget else 1)  # a budget tries two formats
        float_weights = sum(map(math.prod, layer.shapes.values()))  # experts are converted one at a time
        hessians = sum(layer.fused_shape(group)[1] ** 2 for group in layer.groups) * recipe.compensates
        activations = batch * (8 * widest + (8 + 2 * min(layer.experts, 10)) * shape.hidden_size)
        expert_inputs = 2 * tokens * shape.hidden_size if layer.experts else 0
        return weights + expert_inputs + 4 * (float_weights + hessians + activations * (2 if gradient_tokens else 1))

    per_token = 4 * (shape.hidden_size + 2 * shape.head_size)  # a hidden state, and RoPE's cosines and sines
    head = 4 * shape.vocab_size * (shape.hidden_size + 400) + per_token * (2 * held_out + 3 * gradient_tokens)
    return _PROCESS_BYTES + per_token * (tokens + 2 * held_out) + max(head, *map(layer_bytes, shape.layers))


def scratch_bytes(shape: ModelShape, recipe: Recipe, text: CalibrationConfig) -> int:
    """Disk for a backward pass. Each layer saves its input, and then statistics of about 4 KB for each output row."""
    inputs = 4 * shape.hidden_size * _token_counts(recipe, text)[1]
    rows = (sum(outputs for outputs, _ in layer.shapes.values()) for layer in shape.layers)
    return sum(max(inputs, 4096 * count * recipe.is_thorough) for count in rows)


def seconds(shape: ModelShape, recipe: Recipe, text: CalibrationConfig, experts_per_token: int, on_gpu: bool) -> float:
    """A rough time for the checkpoint, on one GPU or on this host's cores. A running build projects a better one."""
    tokens, gradient_tokens, held_out = _token_counts(recipe, text)
    active = sum(
        math.prod(size) * (min(layer.experts, experts_per_token) if EXPERT in name else 1)
        for layer in shape.layers
        for name, size in layer.shapes.items()
    )
    active += len(shape.layers) * shape.heads * shape.head_size * text.seq_length  # causal attention's two products
    # The work in forward passes of one token. Hessians add a third to a pass, and held-out text runs in two models.
    passes = tokens * (1.35 if recipe.compensates else 1) + 4.5 * gradient_tokens + 2 * held_out
    flops = 2 * (active * passes + shape.vocab_size * shape.hidden_size * 2 * (held_out + gradient_tokens))
    weights = sum(layer.parameters for layer in shape.layers)
    rounding = _ROUNDING_SECONDS * weights * (1 + 2 * bool(recipe.budget) + 7 * recipe.is_thorough)
    reading = 2 * shape.parameters * (3 if gradient_tokens else 1) / _READ_BYTES_PER_SECOND
    if on_gpu:
        return reading + flops / _GPU_FLOPS + rounding / _GPU_IN_CORES
    core_flops = _BFLOAT16_CORE_FLOPS if has_native_bfloat16() else _CORE_FLOPS
    return reading + (flops / core_flops + rounding) / allowed_cores()


def _token_counts(recipe: Recipe, text: CalibrationConfig) -> tuple[int, int, int]:
    """The calibration tokens, those that go through a backward pass (for each of its uses), and the held-out ones."""
    tokens = text.calib_size * text.seq_length if recipe.needs_data else 0
    backward_passes = recipe.is_thorough + 1.5 * bool(recipe.budget)
    return tokens, round(backward_passes * min(tokens, max(tokens // 4, 8192))), text.eval_size * text.seq_length
