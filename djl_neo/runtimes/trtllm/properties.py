"""The lines of serving.properties under which LMI's TensorRT-LLM images load an engine as it was built."""

from __future__ import annotations

import json
import logging
from typing import TYPE_CHECKING

from djl_neo.runtimes.trtllm.config import attention_windows
from djl_neo.runtimes.trtllm.version import installed_version
from djl_neo.settings.limits import Limits

if TYPE_CHECKING:
    from djl_neo.settings.plan import Plan

logger = logging.getLogger(__name__)

STOCK_HANDLER = "djl_python.lmi_trtllm.trtllm_async_service"
_FIRST_IN_LMI_036 = (1, 0)
# Names from LMI's guide, and the names that its handler really reads.
_RENAMED = {"kv_cache_free_gpu_mem_fraction": "free_gpu_memory_fraction", "enable_kv_cache_reuse": "enable_block_reuse"}
_UNREAD = ("batch_scheduler_policy", "multi_block_mode")


def engine_properties(plan: Plan, limits: Limits) -> dict[str, str | None]:
    given = plan.settings.passthrough
    options: dict[str, object] = {
        **_entry_point(),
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
    if (windows := attention_windows(plan.config, limits.max_seq_len)) and "option.max_attention_window" not in given:
        options["max_attention_window"] = json.dumps(windows)
    for documented, read in _RENAMED.items():
        if f"option.{documented}" in given and f"option.{read}" not in given:
            options[read] = given[f"option.{documented}"].strip()
    for name in _UNREAD:
        if f"option.{name}" in given:
            logger.warning("option.%s has no effect: LMI's TensorRT-LLM handler no longer reads it", name)
    return {"engine": "Python"} | {
        f"option.{name}": None if value is None else str(value) for name, value in options.items()
    }


def _entry_point() -> dict[str, str | None]:
    version = installed_version()
    if version and version < _FIRST_IN_LMI_036:
        # The server sees an engine and builds nothing. The handler would take `backend` for a runtime without engines.
        return {"entryPoint": STOCK_HANDLER, "backend": None}
    # LMI 0.36's handler cannot start by itself, and without `backend` its server forces the wrong protocol.
    return {"entryPoint": "djl_neo", "backend": "pytorch"}
