"""Bounds a build's memory and scratch disk, and estimates the times of a start, from the model's shape alone.

The CPU's coefficients are fitted to measurements. `make bench-scale` prints memory and time beside their measurements,
and fails where a build takes more memory than its bound. The rates of GPUs, disks and the network are assumed.
"""

import math
import re

from djl_neo.host.cores import allowed_cores, has_native_bfloat16
from djl_neo.host.gpus import Gpu
from djl_neo.model.shape import EXPERT, LayerShape, ModelShape
from djl_neo.quantize.recipe import Recipe, gradient_tokens, refitted_tokens
from djl_neo.runtimes.plan import CalibrationConfig

_PROCESS_BYTES = 1_400_000_000  # Python, torch, transformers, and freed blocks that the allocator keeps
_PROCESS_SECONDS = 8  # to import torch and transformers, and to trace the model
_CORE_FLOPS, _BFLOAT16_CORE_FLOPS = 65e9, 170e9
_ROUNDING_SECONDS = 0.1e-6  # for each weight, on one core
_DISK_BYTES_PER_SECOND, _NETWORK_BYTES_PER_SECOND = 1e9, 300e6

# From NVIDIA's data sheets: dense bfloat16 TFLOP/s (float32 for the T4, which lacks it), and the memory's TB/s.
_GPU_PEAKS = {
    "T4": (8, 0.3),
    "A10G": (70, 0.6),
    "L4": (121, 0.3),
    "L40S": (362, 0.86),
    "A100": (312, 1.6),
    "H100": (989, 3.35),
    "H200": (989, 4.8),
    "B200": (2250, 7.7),
    "GB200": (2500, 8.0),
    "B300": (2250, 7.7),
    "4500": (200, 0.8),  # RTX PRO
    "6000": (480, 1.6),
}
_USUAL_GPU = "L40S"  # stands for one that is not known
_SHARE_OF_PEAK = 0.4
_CHOLESKY_FLOPS = 10e12
# From the counts of `make bench-gpu`: elementwise traffic for each weight, and the time to launch a layer's kernels.
_TRAFFIC_BYTES, _LAUNCH_SECONDS = 470, 0.15
_GPU_RUNTIME_SECONDS = 60  # to start its processes, profile the model and capture CUDA graphs
_ENGINE_BYTES_PER_SECOND = 100e6


def memory_bytes(shape: ModelShape, recipe: Recipe, text: CalibrationConfig, stored_width: int) -> int:
    """Peak memory on a CPU that computes in float32. `stored_width` is the bytes of one stored weight."""
    tokens, backward, held_out = _token_counts(recipe, text)
    batch = text.seq_length * text.batch_size if text.batch_size else max(2048, text.seq_length)

    def layer_bytes(layer: LayerShape) -> int:
        widest = max(map(max, layer.shapes.values()), default=0)
        weights = stored_width * layer.parameters * (3 if recipe.budget else 1)  # a budget tries two formats
        float_weights = sum(map(math.prod, layer.shapes.values()))  # experts are converted one at a time
        hessians = sum(layer.fused_shape(group)[1] ** 2 for group in layer.groups) * recipe.compensates
        refit = widest * (widest + 3 * shape.hidden_size) * recipe.is_thorough  # a Hessian and products of its own
        activations = batch * (8 * widest + (8 + 2 * min(layer.experts, 10)) * shape.hidden_size)
        expert_inputs = 2 * tokens * shape.hidden_size if layer.experts else 0
        return weights + expert_inputs + 4 * (float_weights + hessians + refit + activations * (2 if backward else 1))

    per_token = 4 * (shape.hidden_size + 2 * shape.head_size)  # a hidden state, and RoPE's cosines and sines
    head = 4 * shape.vocab_size * (shape.hidden_size + 400) + per_token * (2 * held_out + 3 * backward)
    streams = tokens + _refitted(recipe, tokens) + 2 * held_out
    return _PROCESS_BYTES + per_token * streams + max(head, *map(layer_bytes, shape.layers))


def scratch_bytes(shape: ModelShape, recipe: Recipe, text: CalibrationConfig) -> int:
    """Disk for a backward pass. Each layer saves its input, and then statistics of up to 8 KB for each output row.

    A second stream keeps five hidden states for each token, and the widest input.
    """
    tokens, backward, _ = _token_counts(recipe, text)
    widest = max((inputs for layer in shape.layers for _, inputs in layer.shapes.values()), default=0)
    spools = 4 * _refitted(recipe, tokens) * (5 * shape.hidden_size + widest)
    inputs = 4 * shape.hidden_size * backward
    rows = (sum(outputs for outputs, _ in layer.shapes.values()) for layer in shape.layers)
    return spools + sum(max(inputs, 8192 * count * recipe.is_thorough) for count in rows)


def gpu_peaks(gpu: Gpu) -> tuple[float, float]:
    """16-bit FLOP/s, and the memory's bytes a second."""
    flops, bandwidth = _GPU_PEAKS[next((w for w in re.split(r"\W", gpu.name.upper()) if w in _GPU_PEAKS), _USUAL_GPU)]
    return flops * 1e12, bandwidth * 1e12


def active_parameters(shape: ModelShape, experts: float) -> float:
    """Of the layers' linears, with that many of each layer's experts."""
    return sum(
        math.prod(size) * (min(layer.experts, experts) if EXPERT in name else 1)
        for layer in shape.layers
        for name, size in layer.shapes.items()
    )


def fetching_seconds(size_bytes: int) -> float:
    return size_bytes / _NETWORK_BYTES_PER_SECOND


def seconds(
    shape: ModelShape, recipe: Recipe, text: CalibrationConfig, experts_per_token: int, gpu: Gpu | None
) -> float:
    """A rough time for the checkpoint, on `gpu.count` GPUs or this host's cores. A running build projects a better."""
    tokens, backward, held_out = _token_counts(recipe, text)
    active = active_parameters(shape, experts_per_token)
    active += len(shape.layers) * shape.heads * shape.head_size * text.seq_length  # causal attention's two products
    head = shape.vocab_size * shape.hidden_size
    # The work in forward passes of one token. Hessians add a third to a pass, and a refit doubles it.
    passes = tokens * (1.35 if recipe.compensates else 1) + 2 * _refitted(recipe, tokens) + 4.5 * backward
    calibrating = 2 * (active * passes + 2 * head * backward)
    scoring = 2 * (active + head) * 4 * held_out  # in two models, and often as much again for a tight margin
    solves = 1 + 2 * bool(recipe.budget) + 7 * recipe.is_thorough
    weights = sum(layer.parameters for layer in shape.layers) + head * len(recipe.tables)
    # A backward pass reads the layers twice more. The checkpoint, of about a byte a weight, is written once.
    files = shape.parameters * (2 * (3 if backward else 1) + 1) / _DISK_BYTES_PER_SECOND
    if gpu is None:
        core_flops = _BFLOAT16_CORE_FLOPS if has_native_bfloat16() else _CORE_FLOPS
        return files + ((calibrating + scoring) / core_flops + _ROUNDING_SECONDS * weights * solves) / allowed_cores()

    flops, bandwidth = (peak * _SHARE_OF_PEAK for peak in gpu_peaks(gpu))
    shared = calibrating / flops + _TRAFFIC_BYTES * weights * solves / bandwidth
    # Every rank factorizes each Hessian and launches the same kernels, and the first one scores alone.
    cholesky = sum(layer.fused_shape(group)[1] ** 3 / 3 for layer in shape.layers for group in layer.groups)
    repeated = (cholesky / _CHOLESKY_FLOPS + _LAUNCH_SECONDS * len(shape.layers)) * solves * recipe.compensates
    return files + shared / (gpu.count or 1) + repeated + scoring / flops


def loading_seconds(size_bytes: int, on_gpu: bool, builds_engine: bool) -> float:
    """From a checkpoint to the first request, with the start of Python and any engine's build."""
    engine = _GPU_RUNTIME_SECONDS + size_bytes / _ENGINE_BYTES_PER_SECOND if builds_engine else 0
    return _PROCESS_SECONDS + _GPU_RUNTIME_SECONDS * on_gpu + engine + size_bytes / _DISK_BYTES_PER_SECOND


def _token_counts(recipe: Recipe, text: CalibrationConfig) -> tuple[int, int, int]:
    """The calibration tokens, those that go through a backward pass (for each of its uses), and the held-out ones."""
    tokens = text.calib_size * text.seq_length if recipe.needs_data else 0
    backward_passes = recipe.is_thorough + 1.5 * bool(recipe.budget)
    return tokens, round(backward_passes * gradient_tokens(tokens)), text.eval_size * text.seq_length


def _refitted(recipe: Recipe, tokens: int) -> int:
    """The tokens in the second stream."""
    return round(refitted_tokens(tokens)) * recipe.is_thorough
