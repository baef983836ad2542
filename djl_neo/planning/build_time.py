"""Roughly how long a checkpoint takes to build, from its arithmetic. A build measures, and projects a better figure."""

import math
import os
from collections.abc import Mapping

from djl_neo.host.cores import allowed_cores
from djl_neo.host.gpus import local_gpu
from djl_neo.model.shape import EXPERT
from djl_neo.quantize.recipe import BAND_ROWS, BUDGET_SWEEPS, CUDA_SOLVE_ELEMENTS, SLABS, swept_tokens
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS

IMAGE_TIMEOUT = 1200  # the LMI images' MODEL_LOADING_TIMEOUT
_CORE_FLOPS = 60e9  # in float32 with AVX-512
_GPU_FLOPS = 100e12  # between an A10G and an H100
_LAUNCHES_A_SECOND = 50_000
_BYTES_A_SECOND = 1e9  # read from a disk
_SWEEP_PASSES = 4.2  # forward twice, backward, the head, and the gradients' Gram matrices
# For each weight, as the time of so many operations in a product.
_CPU_ROUNDING, _CPU_THOROUGH_ROUNDING = 6_000, 40_000
_LAUNCHES, _LAUNCHES_A_DIAGONAL = 1_000, 140  # of one solve


def loading_timeout(properties: Mapping[str, str]) -> int:
    """The seconds that DJL Serving gives a model to load, from the strongest place that names them."""
    places = (
        os.environ.get("SAGEMAKER_STARTUP_TIMEOUT"),
        properties.get("option.model_loading_timeout"),
        os.environ.get("MODEL_LOADING_TIMEOUT"),
    )
    return next((int(text) for text in places if text and text.strip().isdecimal()), IMAGE_TIMEOUT)


def estimated_seconds(plan: Plan) -> float:
    """On one GPU if the runtime needs any or this host has one, and else on this host's cores."""
    recipe, calib_config, model_shape = plan.recipe, plan.calib_config, plan.config.shape
    if not recipe:
        return 0.0
    on_gpu = BACKENDS[plan.runtime].needs_gpu or local_gpu() is not None
    tokens = calib_config.calib_size * calib_config.seq_length if recipe.needs_data else 0
    sweeps = recipe.is_thorough + BUDGET_SWEEPS * bool(recipe.budget)
    passed = (
        tokens + 2 * calib_config.eval_size * calib_config.seq_length + sweeps * _SWEEP_PASSES * swept_tokens(tokens)
    )
    solves = 1 + 2 * bool(recipe.budget)
    text = plan.config.raw.get("text_config") or plan.config.raw
    chosen = text.get("num_experts_per_tok") if isinstance(text, dict) else None
    flops = launches = 0.0
    for layer in model_shape.layers:
        for group in layer.groups:
            rows, channels = layer.fused_shape(group)
            copies = layer.experts if EXPERT in group[0] else 1
            active, weights = min(copies, chosen if isinstance(chosen, int) else 2), copies * rows * channels
            flops += 2 * active * rows * channels * passed
            if recipe.compensates:
                flops += active * channels**2 * tokens + solves * (copies * channels**3 / 3 + weights * channels)
            flops += 0 if on_gpu else weights * (solves * _CPU_ROUNDING + recipe.is_thorough * _CPU_THOROUGH_ROUNDING)
            diagonals = math.ceil(rows / BAND_ROWS) * (SLABS + channels / (recipe.solved_group(recipe.scheme) or 128))
            launches += solves * _LAUNCHES * math.ceil(weights / CUDA_SOLVE_ELEMENTS)
            launches += recipe.is_thorough * copies * (_LAUNCHES + diagonals * _LAUNCHES_A_DIAGONAL)
    reading = 2 * model_shape.parameters * (1 + 2 * math.ceil(sweeps)) / _BYTES_A_SECOND
    return reading + (
        flops / _GPU_FLOPS + launches / _LAUNCHES_A_SECOND if on_gpu else flops / (_CORE_FLOPS * allowed_cores())
    )
