"""vLLM as a backend."""

from djl_neo.formats.foreign import LAYOUTS
from djl_neo.runtimes import ASYNC_LINES
from djl_neo.runtimes.backend import Backend
from djl_neo.runtimes.vllm import deploy, experts, options, rules, serve, versions
from djl_neo.settings.names import FOR_VLLM

VLLM = Backend(
    name="vllm",
    title="vLLM",
    package="vllm",
    installed_version=versions.installed,
    default_version=versions.DEFAULT,
    needs_gpu=True,
    serves_adapters=True,
    own_options=FOR_VLLM,
    reads=LAYOUTS,
    default_length=rules.default_length,
    w4a8_per_token=True,
    needs=versions.NEEDS,
    context=options.context,
    usable_memory=options.usable_memory,
    implied_kv_cache=options.implied_kv_cache,
    check=rules.check,
    check_split=rules.check_split,
    check_gpu=rules.check_gpu,
    warnings=rules.warnings,
    rewrites_weights=experts.are_paired,
    serves_without_us=True,
    key_inputs=deploy.key_inputs,
    deploy=deploy.deploy,
    # LMI's handler loads the other kinds of hook too, and never calls them.
    formatters=frozenset({"input_formatter", "output_formatter", "input_fn", "output_fn"}),
    required_lines=ASYNC_LINES,
    load=serve.load,
)
