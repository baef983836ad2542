"""The lines of serving.properties under which LMI's TensorRT-LLM images load an engine as it was built."""

import json

from djl_neo.runtimes.limits import Limits
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.trtllm import STOCK_HANDLER
from djl_neo.runtimes.trtllm.config import attention_windows
from djl_neo.settings.model_py import has_own_handle

_FIRST_IN_LMI_036 = (1, 0)


def engine_properties(plan: Plan, limits: Limits) -> dict[str, str | None]:
    options: dict[str, object] = {
        **_entry_point(plan),
        "rolling_batch": "disable",
        "async_mode": "true",
        "mpi_mode": None,  # the handler starts its own ranks
        "model_id": None,
        # Stated, because the environment fills any gap: an endpoint's OPTION_DTYPE=fp8 would reach the handler.
        "quantize": "none",
        "dtype": "auto",
        "tensor_parallel_degree": plan.tensor_parallel,
        "pipeline_parallel_degree": plan.pipeline_parallel,  # for the server
        "pipeline_parallel_size": plan.pipeline_parallel,  # for the handler
        "max_rolling_batch_size": limits.max_batch_size,
        "max_input_len": limits.max_input_len,
        "max_seq_len": limits.max_seq_len,
        "max_num_tokens": limits.max_num_tokens,
    }
    if windows := default_windows(plan):
        options["max_attention_window"] = json.dumps(windows)
    return {"engine": "Python"} | {
        f"option.{name}": None if value is None else str(value) for name, value in options.items()
    }


def default_windows(plan: Plan) -> list[int] | None:
    """The model's sliding windows, unless the user gave the handler their own."""
    if "option.max_attention_window" in plan.serving.passthrough:
        return None
    return attention_windows(plan.config, plan.limits.max_seq_len)


def needs_us_for_users_handle(plan: Plan) -> bool:
    """LMI's own handler could serve the engine, but would not call the `handle` in model.py."""
    return _stock_handler_starts(plan) and has_own_handle(plan.serving.home)


def _stock_handler_starts(plan: Plan) -> bool:
    return not plan.version_assumed and plan.runtime_version < _FIRST_IN_LMI_036


def _entry_point(plan: Plan) -> dict[str, str | None]:
    if _stock_handler_starts(plan) and not needs_us_for_users_handle(plan):
        # The server sees an engine and builds nothing. The handler would take `backend` for a runtime without engines.
        return {"entryPoint": STOCK_HANDLER, "backend": None}
    # LMI 0.36's handler cannot start by itself, and without `backend` its server forces the wrong protocol.
    return {"entryPoint": "djl_neo", "backend": "pytorch"}
