"""Computes the request limits that a runtime serves under, and a model's context length."""

from dataclasses import dataclass
from typing import Any

from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.serving import ServingOptions

# The server's own default in async mode, so that a build made ahead of time is the one that it will ask for.
DEFAULT_BATCH_SIZE = 32
# LMI's defaults for whichever half of a sequence the user left out.
DEFAULT_INPUT_LEN = 1024
DEFAULT_OUTPUT_LEN = 512
DEFAULT_NUM_TOKENS = 8192


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_input_len: int
    max_seq_len: int  # prompt and answer together
    max_num_tokens: int  # in one step of the engine, over the whole batch


def rope_settings(config: ModelConfig) -> dict[str, Any]:
    """`rope_scaling` in transformers 4, and `rope_parameters` in 5."""
    rope = config.text.get("rope_scaling") or config.text.get("rope_parameters")
    return rope if isinstance(rope, dict) else {}


def rope_type(config: ModelConfig) -> object:
    rope = rope_settings(config)
    return rope.get("rope_type", rope.get("type"))


def unsimulated_rope(config: ModelConfig) -> str | None:
    """For the self-test. transformers scales such RoPE for each sequence, and a GPU runtime for the longest one."""
    varies = "long_factor" in rope_settings(config) or rope_type(config) == "dynamic"
    return "RoPE that depends on the sequence's length" if varies else None


def context_length(config: ModelConfig) -> int:
    """The model's context. With linear, dynamic and YaRN scaling, max_position_embeddings may lack the factor."""
    rope = rope_settings(config)
    if rope_type(config) not in ("linear", "dynamic", "yarn"):
        return config.shape.max_positions
    trained, factor = rope.get("original_max_position_embeddings", config.shape.max_positions), rope.get("factor")
    if not all(isinstance(number, int | float) and 0 < number < 2**31 for number in (trained, factor)):
        return config.shape.max_positions
    return max(config.shape.max_positions, int(trained * factor))


def limits_of(options: ServingOptions, default_length: int, context: int) -> Limits:
    length = sequence_length(options, default_length, context)
    prompt = options.max_input_len or min(length - (options.max_output_len or 1), options.max_num_tokens or length)
    batch = options.max_rolling_batch_size or min(DEFAULT_BATCH_SIZE, options.max_num_tokens or DEFAULT_BATCH_SIZE)
    # No step can hold more than a full batch of full sequences.
    tokens = options.max_num_tokens or max(min(DEFAULT_NUM_TOKENS, batch * length), prompt, batch)
    return Limits(batch, prompt, length, tokens)


def sequence_length(options: ServingOptions, default: int, context: int) -> int:
    """The limit on prompt and answer together: the user's, or one with room for what they said of either half."""
    prompt, answer = options.max_input_len, options.max_output_len
    if options.max_seq_len:
        return options.max_seq_len
    if prompt and answer:
        return prompt + answer
    half = prompt or answer
    if half is None:
        return default
    other_half = DEFAULT_OUTPUT_LEN if prompt else DEFAULT_INPUT_LEN
    return max(default, half + other_half if half >= context else min(half + other_half, context))
