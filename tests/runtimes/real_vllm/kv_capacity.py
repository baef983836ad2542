"""Asks the planner and vLLM how many requests one KV cache holds: `python -m ...kv_capacity RESULTS.json 0.33`."""

import json
import sys
import tempfile
from pathlib import Path

from djl_neo.planning.estimates import estimate
from djl_neo.planning.planner import make_plan
from djl_neo.runtimes.vllm.preflight import engine_options, planned_config
from djl_neo.settings.sources import load_settings
from tests.runtimes.real_vllm import pretend_gpu
from tests.runtimes.real_vllm.published import CACHES

CASES = [
    *((model, "") for model in CACHES),
    ("full", "kv_cache_dtype=fp8 tensor_parallel_degree=8"),
    ("latent", "tensor_parallel_degree=4"),
    ("sliding", "max_num_batched_tokens=8192 tensor_parallel_degree=2"),
    ("sliding", "disable_hybrid_kv_cache_manager=true"),
    ("linear", "enable_prefix_caching=false tensor_parallel_degree=2"),
    ("linear", "mamba_ssm_cache_dtype=float32 max_model_len=2048"),
]
TARGET = "runtime=vllm target_gpu=H100 max_model_len=32768 target_runtime_version="


def vllms_capacity(folder, plan, cache_bytes):
    """The steps of vLLM's `EngineCore._initialize_kv_caches`, without an executor."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning, kv_cache_utils
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec
    from vllm.v1.worker.worker_base import WorkerBase

    from tests.runtimes.real_vllm.gpu_engine import empty_model, engine_arguments

    (folder / "config.json").write_text(json.dumps(planned_config(plan, [])))
    options = {key.removeprefix("option."): value for key, value in plan.serving.passthrough.items()}
    config = engine_arguments(folder, options | engine_options(plan)).create_engine_config()
    with pretend_gpu.InPlaceOfCuda("meta"):
        empty_model(config)
    with set_current_vllm_config(config):
        current_platform.update_block_size_for_backend(config)
        register_all_kvcache_specs(config)
        specs, worker = get_kv_cache_spec(config), type("Worker", (), {"vllm_config": config})
        resolve_kv_cache_layout(config, [WorkerBase.get_supported_kv_cache_layouts(worker)], list(specs.values()))
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [specs])
        (cache,) = kv_cache_planning.get_kv_cache_configs(config, [specs], [cache_bytes], groups)
    return kv_cache_utils.get_kv_cache_capacity(config, cache)[0]


def compared(folder, version):
    plans = []
    for model, options in CASES:  # first, since vLLM changes transformers' classes
        (folder / "config.json").write_text(json.dumps(CACHES[model]))
        overrides = dict(pair.split("=") for pair in f"{TARGET}{version} {options}".split())
        plans.append(make_plan(load_settings(folder, overrides)))
    pretend_gpu.become((9, 0))
    for case, plan in zip(CASES, plans, strict=True):
        ours = estimate(plan)
        yield " ".join(case), (ours.kv_tokens, vllms_capacity(folder, plan, ours.kv_cache_bytes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).write_text(json.dumps(dict(compared(Path(scratch), sys.argv[2]))))
