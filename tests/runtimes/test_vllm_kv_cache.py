"""Holds `check`'s capacity to the KV cache that vLLM 0.33 plans for the same model and bytes, on a pretended GPU."""

import json

import pytest

from tests.runtimes.test_vllm_on_gpus import run

pytestmark = pytest.mark.vllm


def test_the_kv_cache_holds_as_many_tokens_as_vllm_plans(tmp_path):
    run("kv_capacity", tmp_path / "results.json", "0.33")
    cases = json.loads((tmp_path / "results.json").read_text())
    theirs = {case: pytest.approx(tokens, rel=0.001) for case, (_, tokens) in cases.items()}
    assert cases and {case: tokens for case, (tokens, _) in cases.items()} == theirs
