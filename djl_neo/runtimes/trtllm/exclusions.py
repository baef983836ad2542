"""Linears left unquantized, as TensorRT-LLM's `exclude_modules`, which can say less than a checkpoint can."""

from collections.abc import Collection

from djl_neo.errors import InputError
from djl_neo.formats.quant_algo import FP8_PER_TOKEN, INT8_PER_TOKEN
from djl_neo.model.config import ModelConfig
from djl_neo.model.families import layer_prefix
from djl_neo.runtimes.trtllm.modules import engine_layer_prefix, layer_modules

# What the loader skips by itself, until a list replaces its defaults.
_DEFAULTS = ["*lm_head", "*router", "*vocab_embedding"]


def engine_exclusions(
    config: ModelConfig, excluded: Collection[str], algorithm: str | None, pipeline_parallel: int
) -> list[str] | None:
    """The value of `exclude_modules`, given the full names of the stored linears that are not quantized."""
    if not excluded or algorithm is None:
        return None
    if algorithm == INT8_PER_TOKEN:
        raise InputError(
            f"{min(excluded)} is left unquantized, but TensorRT-LLM's per-token INT8 quantizes every linear; "
            "remove option.exclude_modules, or quantize with option.smoothquant_per_token=false."
        )
    units, left_out = _units(config, algorithm), set(excluded)
    stages: list[list[str]] = [[] for _ in range(pipeline_parallel)]
    for layer in range(config.layers):
        stage, local = divmod(layer, config.layers // pipeline_parallel)
        for modules, linears in units.items():
            names = [layer_prefix(layer) + linear for linear in linears]
            quantized = [name for name in names if name not in left_out]
            if not quantized:
                stages[stage] += [engine_layer_prefix(local) + module for module in modules]
            elif len(quantized) < len(names):
                raise InputError(
                    f"{min(left_out.intersection(names))} is left unquantized and {quantized[0]} is not, but "
                    f"TensorRT-LLM's {algorithm} treats them as one; name both in option.exclude_modules or neither, "
                    "or set option.runtime=vllm."
                )
    if any(stage != stages[0] for stage in stages):
        raise InputError(
            f"The unquantized linears, such as {min(excluded)}, differ between pipeline stages, but TensorRT-LLM has "
            "one list for all stages; exclude the same linears in every layer, or set "
            "option.pipeline_parallel_degree=1."
        )
    return _DEFAULTS + stages[0]


def _units(config: ModelConfig, algorithm: str) -> dict[tuple[str, ...], list[str]]:
    """The groups of engine modules that can only be excluded together, each with its stored linears."""
    linears = {module.name: module.linears for module in layer_modules(config)}

    def of(*prefixes: str) -> list[str]:
        return [linear for module in linears if module.startswith(prefixes) for linear in linears[module]]

    if algorithm == FP8_PER_TOKEN:
        # Its plugins replace a whole block, together with the norm that quantizes the block's input.
        return {("input_layernorm", "attention"): of("attention"), ("post_layernorm", "mlp"): of("mlp")}
    units: dict[tuple[str, ...], list[str]] = {(name,): linears[name] for name in ("attention.qkv", "attention.dense")}
    if config.experts:
        return units | {("mlp",): of("mlp")}
    # The build fuses these two, and looks for the exact name of `fc` in the list when it does.
    fused = tuple(name for name in ("mlp.fc", "mlp.gate") if name in linears)
    return units | {fused: of(*fused), ("mlp.proj",): linears["mlp.proj"]}
