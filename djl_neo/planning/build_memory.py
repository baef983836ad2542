"""The most memory that a build takes on a CPU that computes in float32, from what each of its stages holds.

This follows `quantize/`, which it cannot import without torch. `make bench-scale` holds it against measured peaks.
"""

import math
from collections.abc import Iterator

from djl_neo.model.shape import EXPERT, LayerShape, ModelShape
from djl_neo.quantize.recipe import (
    BAND_ROWS,
    BUDGET_SWEEPS,
    EXPERT_ROWS,
    LOGITS_AT_ONCE,
    SOLVE_ELEMENTS,
    SWEPT_LENGTH,
    TEAM_ELEMENTS,
    Recipe,
    swept_tokens,
)
from djl_neo.runtimes.plan import CalibrationConfig

_LIBRARIES = 900_000_000  # Python, transformers, and torch as it is built for CUDA
_FREED_BUT_KEPT = 500_000_000  # a build has the allocator keep small blocks for reuse
_FLOAT = 4
_BATCH_TOKENS = 2048
_GRAM_ROWS = 2048
_SAMPLE_ROWS = 1024 + 128
_WIDENED_ONCE = 1 << 26
_CHOSEN_EXPERTS = 10  # for each token, at most


def build_bytes(model_shape: ModelShape, recipe: Recipe, calib_config: CalibrationConfig, width: int) -> int:
    """`width` is the bytes of a stored weight."""
    length, vocabulary = calib_config.seq_length, model_shape.vocab_size
    tokens, held_out = _tokens(recipe, calib_config), calib_config.eval_size * length
    # Hidden states, and each batch's rotary tables. Held-out text has the original's states and the quantized model's.
    per_token = _FLOAT * (model_shape.hidden_size + 4 * model_shape.head_size * length // _batch_tokens(calib_config))
    states = per_token * (tokens + 2 * held_out + 2 * length)
    layers = max(max(_stages(layer, model_shape, recipe, calib_config, width)) for layer in model_shape.layers)
    logits = 6 * max(LOGITS_AT_ONCE, 64 * vocabulary)
    beside_the_head = 4 * held_out + 3 * _swept(recipe, calib_config)  # a sweep's states, their copies and gradients
    scoring = _FLOAT * (vocabulary * model_shape.hidden_size + logits) + per_token * beside_the_head
    return _LIBRARIES + _FREED_BUT_KEPT + max(states + layers, scoring)


def scratch_bytes(model_shape: ModelShape, recipe: Recipe, calib_config: CalibrationConfig) -> int:
    """On disk, for a reverse sweep: each layer's input, whose place the correlations of its outputs then take."""
    kept = (2 * _band_elements(layer) * recipe.is_thorough for layer in model_shape.layers)
    return sum(max(_FLOAT * _swept(recipe, calib_config) * model_shape.hidden_size, size) for size in kept)


def _swept(recipe: Recipe, calib_config: CalibrationConfig) -> int:
    return round(swept_tokens(_tokens(recipe, calib_config)) * (BUDGET_SWEEPS if recipe.budget else recipe.is_thorough))


def _band_elements(layer: LayerShape) -> int:
    rows = (layer.fused_shape(group)[0] for group in layer.groups)
    return sum(count * min(count, BAND_ROWS) for count in rows)


def _tokens(recipe: Recipe, calib_config: CalibrationConfig) -> int:
    return calib_config.calib_size * calib_config.seq_length if recipe.needs_data else 0


def _batch_tokens(calib_config: CalibrationConfig) -> int:
    return calib_config.seq_length * (calib_config.batch_size or max(1, _BATCH_TOKENS // calib_config.seq_length))


def _stages(
    layer: LayerShape, model_shape: ModelShape, recipe: Recipe, calib_config: CalibrationConfig, width: int
) -> Iterator[int]:
    """The bytes that one layer takes at the fullest moment of each stage."""
    hidden, compensated = model_shape.hidden_size, recipe.compensates
    dense = sum(math.prod(shape) for name, shape in layer.shapes.items() if EXPERT not in name)
    experts = layer.parameters - dense
    largest = max(map(math.prod, layer.shapes.values()), default=0)
    widest = max(map(max, layer.shapes.values()), default=0)
    # Experts share their first input. Each has the later ones to itself, and those are looked at a team at a time.
    inner_groups = [group for group in layer.groups if EXPERT in group[0]][1:]
    inner = [layer.shapes[group[0]][1] for group in inner_groups]
    shared = [layer.shapes[group[0]][1] for group in layer.groups if group not in inner_groups]

    def gram(channels: int) -> int:
        return _FLOAT * channels**2 * compensated

    def statistics(inputs: list[int]) -> int:
        return sum(gram(channels) + _FLOAT * _SAMPLE_ROWS * channels for channels in inputs)

    def activations(rows: int) -> int:
        """Attention has three blocks of 64 scores a key and head. Experts' inputs are gathered, and then joined."""
        routed = 2 * min(layer.experts, _CHOSEN_EXPERTS) * hidden
        return _FLOAT * rows * (6 * hidden + routed + max(5 * widest, 3 * 64 * model_shape.heads))

    widened_once = _FLOAT * experts if experts <= _WIDENED_ONCE else 0
    widened = _FLOAT * dense + (widened_once or _FLOAT * min(experts, largest))
    fused = max((math.prod(layer.fused_shape(group)) for group in layer.groups), default=0)
    solving = 6 * _FLOAT * min(fused, SOLVE_ELEMENTS) + 2 * fused  # and the codes, in blocks and joined
    held = width * layer.parameters + statistics(shared)
    if recipe.is_thorough or recipe.budget:
        length = min(calib_config.seq_length, SWEPT_LENGTH)
        rows = max(_BATCH_TOKENS // 2, length)
        backward = widened + 3 * activations(rows) + _FLOAT * rows * model_shape.heads * length
        if recipe.budget:  # it holds the layer three times over: as it was, and in both formats
            yield backward + held + 2 * width * layer.parameters
        if recipe.is_thorough:
            yield backward + width * layer.parameters + _FLOAT * _band_elements(layer)
    if recipe.is_thorough:
        further_factorizations = len(set(map(recipe.solved_group, recipe.schemes))) - 1
        held += 2 * _band_elements(layer) + further_factorizations * sum(map(gram, shared))
        solving = max(solving, 7 * _FLOAT * min(fused, BAND_ROWS * max(shared + inner, default=0)) + 2 * fused)
    kept = 2 * _tokens(recipe, calib_config) * hidden if experts else 0  # the experts' inputs

    waiting = _FLOAT * _GRAM_ROWS * sum(shared)  # rows on their way into a Gram matrix
    yield held + kept + widened + waiting + activations(_batch_tokens(calib_config))  # the pass
    yield held + kept + max(map(gram, shared), default=0)  # a factorization takes a second matrix
    if experts:
        running = _FLOAT * (largest + (6 * EXPERT_ROWS + 2 * _GRAM_ROWS) * widest) + kept * 2 // layer.experts
        factoring = max(map(gram, inner), default=0)
        team = 5 * _FLOAT * TEAM_ELEMENTS  # small experts go together
        # Each expert's codes take the place of its weights, which are larger.
        yield held + kept + widened_once + statistics(inner) + max(running, factoring, solving, team)
    held += dense - (width - 1) * experts
    yield held + solving
    yield held + widened + 2 * largest + activations(max(_BATCH_TOKENS // 2, calib_config.seq_length))  # held-out text
