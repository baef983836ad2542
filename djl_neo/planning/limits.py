"""LMI's request limits in the runtimes' terms. Defaults give way to what the user wrote, never the reverse."""

from djl_neo.errors import InputError
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes.limits import Limits, context_length, limits_of, sequence_length
from djl_neo.settings.sources import Settings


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
    return limits_of(options, default_length, context_length(config))
