"""What the user wrote for a runtime that would serve as if they had not."""

from collections.abc import Iterator

from djl_neo.settings.model_py import HANDLE, MODEL_PY, hooks
from djl_neo.settings.names import FOR_VLLM, PREFIX
from djl_neo.settings.readers import SHAPE_REPLIES
from djl_neo.settings.sources import Settings

# LMI's vLLM handler loads the other kinds too, and never calls them.
VLLM_HOOKS = frozenset({"input_formatter", "output_formatter", "input_fn", "output_fn"})


def unheeded(settings: Settings, title: str, options: frozenset[str], formatters: frozenset[str]) -> Iterator[str]:
    """A refusal for each. `options` and `formatters` are what the runtime of this title reads and calls."""
    for key, value in settings.passthrough.items():
        name = key.removeprefix(PREFIX)
        if name in SHAPE_REPLIES and name not in options and value.strip().lower() not in ("", *SHAPE_REPLIES[name]):
            elsewhere = ", or set option.runtime=vllm" if name in FOR_VLLM else ""
            yield f"{key} would change the replies, and is not read with {title}; remove it{elsewhere}."
    found = hooks(settings.home)
    if HANDLE in found and settings.passthrough.get("option.entryPoint", MODEL_PY).strip() in (MODEL_PY, "model"):
        return  # it is the entry point, and calls what it likes
    for name in sorted(found - formatters - {HANDLE}):
        elsewhere = ", or set option.runtime=vllm" if name in VLLM_HOOKS else ""
        yield (
            f"The {name} in {MODEL_PY} would not be called with {title}; remove it, or do its work in a `handle` "
            f"there{elsewhere}."
        )
