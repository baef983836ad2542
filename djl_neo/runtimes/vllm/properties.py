"""The lines of serving.properties with which LMI's stock handler serves a plan."""

from djl_neo.runtimes import ASYNC_LINES, checkpoint_lines
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.vllm import STOCK_HANDLER, choices, options

FIRST_DEPRECATING_FBGEMM = (0, 15)


def properties(plan: Plan) -> dict[str, str | None]:
    lines: dict[str, str | None] = {
        "engine": "Python",
        "option.entryPoint": STOCK_HANDLER,
        **ASYNC_LINES,
        "option.backend": None,
        "option.mpi_mode": None,
        # vLLM's parser needs the capital. It then finds another tool's layout itself, and its quickest kernel.
        **checkpoint_lines(plan.is_compressed, plan.dtype, otherwise="None"),
    }
    if plan.scheme and plan.scheme.kv_cache:
        lines["option.kv_cache_dtype"] = "fp8"
    lines |= {f"option.{name}": value for name, value in choices.backends(plan).items()}
    if plan.method == "fbgemm_fp8" and plan.runtime_version >= FIRST_DEPRECATING_FBGEMM:
        lines["option.allow_deprecated_quantization"] = "true"
    lines |= {f"option.{name}": "auto" for name in options.asking_for_mistrals_layout(plan)}

    # The handler ignores names that it does not know, so what the user gave is restated in its own.
    # What they did not give stays out, for the server and vLLM to choose.
    limits = plan.limits
    restated = {
        "tensor_parallel_degree": ("tensor_parallel_degree", plan.serving.tensor_parallel_degree or "max"),
        "pipeline_parallel_degree": ("pipeline_parallel_degree", plan.pipeline_parallel),
        "max_rolling_batch_size": ("max_rolling_batch_size", limits.max_batch_size),
        "max_num_tokens": ("max_num_batched_tokens", limits.max_num_tokens),
        "max_seq_len": ("max_model_len", limits.max_seq_len),
        "max_input_len": ("max_model_len", limits.max_seq_len),
        "max_output_len": ("max_model_len", limits.max_seq_len),
    }
    for field, (name, value) in restated.items():
        if spelling := plan.spellings.get(field):
            lines[f"option.{spelling.name}"] = None
            lines[f"option.{name}"] = str(value)
    return lines
