"""Puts the same cases to the planner and to vLLM, on one pretended GPU: `python -m ...sweep 8.9 RESULTS.json`."""

import json
import sys
import tempfile
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from unittest.mock import patch

from djl_neo.errors import InputError
from djl_neo.model.config import parse_config
from djl_neo.planning import planner
from djl_neo.planning.checks import check_plan, refusal
from djl_neo.runtimes.vllm.preflight import engine_options, planned_config
from djl_neo.settings.sources import load_settings
from tests.runtimes.real_vllm import pretend_gpu
from tests.runtimes.real_vllm.published import DENSE, QUANTIZED, SPARSE

MODELS = DENSE | SPARSE | QUANTIZED
FORMATS = (
    "quantize=none",
    "quantize=fp8",
    "quantize=fp8 fp8_scheme=FP8_DYNAMIC",
    "quantize=fp8 fp8_scheme=FP8_BLOCK",
    "quantize=int8",
    "quantize=gptq",
    "quantize=gptq awq_block_size=32",
    "quantize=gptq awq_zero_point=true",
    "quantize=awq dtype=fp8",
    "quantize=nvfp4",
    "quantize=nvfp4a16",
    "quantize=mxfp4",
    "quantize=mxfp8",
)
STATIC = (
    "quantize=smoothquant smoothquant_per_token=false",
    "quantize=smoothquant dtype=fp8 smoothquant_per_token=false",
)
MIXED = ("quantize=gptq module_formats=self_attn:fp8", "quantize=mxfp4 module_formats=mlp:fp8")
TABLES = (
    *(f"quantize=fp8 fp8_scheme=FP8_DYNAMIC head_format={name}" for name in ("fp8", "int8", "int4", "nvfp4")),
    *(f"quantize=fp8 fp8_scheme=FP8_DYNAMIC embedding_format={name}" for name in ("fp8", "int8", "int4")),
)
DEGREES = ("", "tensor_parallel_degree=4", "tensor_parallel_degree=8")
OF_EXPERTS = ("tensor_parallel_degree=8 enable_expert_parallel=true", "enable_lora=true")


def cases():
    """Each is a model and options. What only some models or formats can tell apart is put to those alone."""
    yield from product(DENSE.keys() - {"smollm2-135m"}, FORMATS, DEGREES[::2])
    yield from product(["qwen3-32b"], MIXED, [""])
    yield from product(DENSE.keys() - {"smollm2-135m"}, TABLES, DEGREES[::2])
    yield from product(["smollm2-135m"], TABLES, ["", "tensor_parallel_degree=3"])
    yield from product(["qwen3-32b"], TABLES, ["dtype=fp16"])
    yield from product(["gpt-oss-120b", "llama-4-scout"], ["quantize=gptq exclude_modules=layers.0.*.experts"], [""])
    yield "gemma-3-27b", "quantize=none kv_cache_dtype=fp8", "language_model_only=false"
    yield from product(["smollm2-135m"], FORMATS, ["", "tensor_parallel_degree=3"])
    yield from product(SPARSE, FORMATS, DEGREES + OF_EXPERTS)
    yield from product(
        ["qwen3-32b", "qwen3-30b-a3b"], [each for each in FORMATS if "dtype" not in each], ["dtype=fp16"]
    )
    yield from product(["qwen3-32b", "qwen3-30b-a3b"], STATIC, [""])
    yield from product(DENSE | SPARSE, ["quantize=gptq kv_cache_quant_algo=fp8"], ["language_model_only=true"])
    yield from product(QUANTIZED, [""], DEGREES + OF_EXPERTS)
    yield from product(DENSE | SPARSE, ["quantize=none kv_cache_dtype=fp8"], ["language_model_only=true"])
    yield from product(
        SPARSE, ["quantize=fp8 module_formats=experts:int4", "quantize=gptq module_formats=experts:int8"], [""]
    )


@cache
def _shape(model):
    return parse_config(MODELS[model]).shape


def unchecked_plan(folder, model, options):
    """What the planner would build if it refused nothing. None where the format itself does not fit the model."""
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    settings = load_settings(str(folder), dict(pair.split("=") for pair in options.split()))
    with (
        patch.object(planner, "check_plan"),
        patch.object(planner, "collect_warnings", return_value=()),
        patch.object(planner, "with_cached_shape", lambda config, _: replace(config, known_shape=_shape(model))),
    ):
        try:
            return planner.make_plan(settings)
        except InputError:
            return None


def sweep(capability):
    for model in MODELS:  # first, since vLLM changes transformers' classes
        _shape(model)
    pretend_gpu.become(tuple(map(int, capability.split("."))))
    from vllm import __version__

    from tests.runtimes.real_vllm import gpu_engine

    target = f"runtime=vllm target_compute_capability={capability} target_runtime_version={__version__}"
    with tempfile.TemporaryDirectory() as folder:
        for model, *parts in sorted(cases()):
            options = " ".join(filter(None, parts))
            if plan := unchecked_plan(Path(folder), model, f"{target} {options}"):
                theirs, kernels = gpu_engine.objection(planned_config(plan, ["re:vision_tower"]), engine_options(plan))
                ours = refusal(check_plan, plan)
                yield {"model": model, "options": options, "ours": ours, "vllm": theirs, "kernels": kernels}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(list(sweep(sys.argv[1]))))
