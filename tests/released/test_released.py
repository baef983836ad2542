"""What earlier releases stored still opens, answers as it did, and is found in its cache.

Each archive here is one release's own work on a small random Llama, `source/`. For each method it holds the cache and
the output of `djl-neo build`, the result of `djl-neo pack --built`, and in `expected.json` their keys, their KL and the
answer of `djl-neo generate`. The README.md inside it has the exact commands and versions. Never make an archive again
with later code: add one for each release.
"""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from djl_neo.model.source import ModelSource
from djl_neo.runtimes.embedded.model import load_model
from tests.command_line import calibrations, contents, run

__all__ = ["calibrations", "run"]

pytestmark = pytest.mark.parametrize("method", ["fp8", "awq"])


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.gz")), ids=lambda path: path.name)
def kit(request, tmp_path):
    (tmp_path / "kit").mkdir()
    subprocess.run(["tar", "-xzf", request.param, "--no-same-owner", "-C", tmp_path / "kit"], check=True)
    return tmp_path / "kit"


@pytest.fixture
def expected(kit, method):
    return json.loads((kit / "expected.json").read_text())[method]


@pytest.fixture
def cached(kit, method):
    return {"quantize": method, "build_cache_dir": kit / method / "cache", "require_cached": "true"}


def assert_greedy(checkpoint, prompt, tokens):
    """But for near-ties, which each CPU's bfloat16 decides in its own way."""
    ids = ModelSource(str(checkpoint)).tokenizer().encode(prompt) + tokens[:-1]
    logits = load_model(checkpoint, torch.float32).logits(torch.tensor([ids]))[0, -len(tokens) :]
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < 0.15


def test_the_cache_hits_and_stays_as_it_was(run, kit, method, expected, cached, calibrations):
    before = contents(kit / method / "cache" / "checkpoints")
    built = run("build", kit / "source", **cached)
    assert built.json["cached"] == {"checkpoint": True, "deployment": True}
    assert (built.checkpoint.name, built.deployment.name) == (expected["checkpoint_key"], expected["deployment_key"])
    assert built.json["report"]["quality"]["kl"] == expected["kl"]
    assert contents(kit / method / "cache" / "checkpoints") == before and not calibrations

    entries = run("cache", "list", kit / method / "cache").json["entries"]
    assert {entry["key"] for entry in entries} == {expected["checkpoint_key"], expected["deployment_key"]}


def test_everything_stored_opens_and_answers_as_it_did(run, kit, method, expected, cached, calibrations):
    stored = kit / method
    checkpoint = stored / "cache" / "checkpoints" / expected["checkpoint_key"]
    folders = {
        kit / "source": cached,
        stored / "output": {},
        stored / "packed": {},
        stored / "cache" / "deployments" / expected["deployment_key"]: {},
        checkpoint: {"runtime": "embedded", "build_cache_dir": kit / "another-cache"},
    }
    answers = []
    for folder, options in folders.items():
        assert run("check", folder, **options).json["method"].startswith(method), folder
        answer = run("generate", folder, "--prompt", expected["prompt"], "--max-new-tokens", 12, **options)
        answers.append(answer.json["token_ids"])
    assert answers == [answers[0]] * len(folders) and len(answers[0]) == len(expected["token_ids"])
    for tokens in (expected["token_ids"], answers[0]):
        assert_greedy(checkpoint, expected["prompt"], tokens)
    assert not calibrations


def test_a_new_build_loses_no_more(run, kit, method, expected):
    built = run("build", kit / "source", quantize=method)
    assert not built.json["cached"]["checkpoint"]
    assert built.json["report"]["quality"]["kl"] < 1.3 * expected["kl"]


def test_a_cache_made_beside_vllms_own_kv_cache_dtype_still_hits(run, kit, expected, cached):
    built = run("build", kit / "source", runtime="vllm", kv_cache_dtype="fp8", **cached)
    assert built.checkpoint.name == expected["checkpoint_key"] and "neither calibrated nor scored" in built.log
