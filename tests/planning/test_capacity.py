"""What `check` says of the KV cache and of a start. tests/runtimes/test_vllm_kv_cache.py holds the cache to vLLM's."""

import json

import pytest

from djl_neo.planning.estimates import estimate
from djl_neo.planning.summary import as_text
from tests.command_line import model, run
from tests.runtimes.real_vllm.published import CACHES, DENSE

__all__ = ["model", "run"]


def test_qwen3_32b_in_fp8_leaves_an_l40s_room_for_one_long_request(host):
    config = DENSE["qwen3-32b"] | {"num_hidden_layers": 64, "max_position_embeddings": 40960}
    (host.folder / "config.json").write_text(json.dumps(config))
    plan = host.plan("runtime=vllm quantize=fp8 target_gpu=L40S max_model_len=16384 max_rolling_batch_size=256")
    found = estimate(plan)
    assert found.concurrent_requests == 1
    assert found.kv_tokens == found.kv_cache_bytes // (64 * 2 * 8 * 128 * 2)
    assert "for 1 request of 16,384 tokens at a time; 256 fit only if they are shorter" in as_text(plan)


def test_without_a_gpu_there_is_no_capacity(host):
    found = estimate(host.plan("runtime=vllm"))
    assert (found.kv_cache_bytes, found.kv_tokens, found.concurrent_requests) == (None, None, None)


@pytest.mark.transformers5
@pytest.mark.parametrize(
    ("kind", "degree", "bytes_per_token"),  # as vLLM 0.33 plans them
    [("sliding", 1, 31_792), ("latent", 4, 2304), ("linear", 1, 2376)],
)
def test_each_kind_of_attention_takes_what_vllm_gives_it(host, kind, degree, bytes_per_token):
    (host.folder / "config.json").write_text(json.dumps(CACHES[kind]))
    found = estimate(host.plan(f"runtime=vllm target_gpu=H100 max_model_len=32768 tensor_parallel_degree={degree}"))
    assert found.kv_cache_bytes / found.kv_tokens == pytest.approx(bytes_per_token, rel=1e-3)


def test_a_start_that_would_overrun_its_timeout_is_a_warning(host, run):
    def overruns(seconds, **target):
        options = {"runtime": "vllm", "quantize": "awq", "model_loading_timeout": seconds, "max_model_len": 4096}
        warnings = run("check", host.model("llama-70b").folder, **options, **target).json["warnings"]
        return " ".join(warning for warning in warnings if "A first start" in warning)

    assert "option.model_loading_timeout ends it after 60" in overruns(60, target_gpu="H100")
    assert not overruns(86_400, target_gpu="H100")
    slow = {"target_instance_type": "ml.g6.12xlarge", "calib_size": 8192}
    assert "SageMaker's startup timeout ends it after 3,600" in overruns(86_400, **slow)


def test_a_start_that_require_cached_would_refuse_is_a_warning(model, run):
    def is_warned(**options):
        warnings = run("check", model, require_cached="true", **options).json["warnings"]
        return any("would refuse a start" in warning for warning in warnings)

    assert is_warned() and not (model / "djl_neo_cache").exists()
    run("build", model)
    assert not is_warned()
    assert is_warned(calib_size=4)
    run("build", model, require_cached="true", calib_size=4, status=2)
