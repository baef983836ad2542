"""LMI's request limits in the runtimes' terms. Defaults give way to what the user wrote, never the reverse."""

from djl_neo.errors import InputError
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.limits import DEFAULT_BATCH_SIZE, Limits, context_length, sequence_length
from djl_neo.settings.sources import Settings

DEFAULT_NUM_TOKENS = 8192


def make_limits(settings: Settings, config: ModelConfig, default_length: int) -> Limits:
    """`default_length` is the runtime's sequence limit where the user gives none."""
    options = settings.options
    prompt, answer = options.max_input_len, options.max_output_len
    length = sequence_length(options, default_length, context_length(config))
    if (prompt or 1) + (answer or 0) > length:
        parts = " and ".join(
            settings.spell(name) for name in ("max_input_len", "max_output_len") if getattr(options, name)
        )
        raise InputError(
            f"{settings.spell('max_seq_len')} counts prompt and answer together, and leaves no room for {parts}; "
            f"raise it to {(prompt or 1) + (answer or 1)}, or remove it."
        )
    prompt = prompt or min(length - (answer or 1), options.max_num_tokens or length)
    batch = options.max_rolling_batch_size or min(DEFAULT_BATCH_SIZE, options.max_num_tokens or DEFAULT_BATCH_SIZE)
    # No step can hold more than a full batch of full sequences.
    tokens = options.max_num_tokens or max(min(DEFAULT_NUM_TOKENS, batch * length), prompt, batch)
    return Limits(batch, prompt, length, tokens)
