"""What earlier releases stored still opens, answers as it did, and is found in its cache.

Each archive here is one release's own work on small random models, and is named after its commit. For each build it
holds the cache and the output of `djl-neo build`, the result of `djl-neo pack --built`, and in `expected.json` their
key, their KL and the answer of `djl-neo generate`. The README.md inside it has the commands. Never make an archive
again with later code: add one for each release.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from djl_neo.checkpoint.reader import Checkpoint
from djl_neo.model.source import ModelSource
from djl_neo.report import figures
from djl_neo.runtimes.embedded.model import load_model
from tests.command_line import calibrations, contents, run

__all__ = ["calibrations", "run"]

BUILDS = {"764cb64.tar.gz": ["fp8", "awq"], "3d6cfe4.tar.xz": ["nvfp4", "mxfp4", "block", "budget", "moe"]}
MARKS = {"moe": pytest.mark.transformers5}  # its source's config.json is in that version's form
pytestmark = pytest.mark.parametrize(
    ("archive", "name"),
    [pytest.param(file, name, marks=MARKS.get(name, ())) for file in BUILDS for name in BUILDS[file]],
)


@pytest.fixture
def kit(archive, tmp_path):
    with tarfile.open(Path(__file__).with_name(archive)) as file:
        file.extractall(tmp_path / "kit", filter="data")
    return tmp_path / "kit"


@pytest.fixture
def expected(kit, archive, name):
    builds = json.loads((kit / "expected.json").read_text())
    assert {key for key in builds if (kit / key).is_dir()} == set(BUILDS[archive])
    return {"source": "source", "options": {"quantize": name}} | builds[name]


@pytest.fixture
def cached(kit, name, expected):
    return expected["options"] | {"build_cache_dir": kit / name / "cache", "require_cached": "true"}


def assert_greedy(checkpoint, prompt, tokens):
    """But for near-ties, which each CPU's bfloat16 decides in its own way. A wrong token is about 2.5 behind."""
    ids = ModelSource(str(checkpoint)).tokenizer().encode(prompt) + tokens[:-1]
    logits = load_model(checkpoint, torch.float32).logits(torch.tensor([ids]))[0, -len(tokens) :]
    gaps, scheme = logits.amax(1) - logits[range(len(tokens)), tokens], Checkpoint(checkpoint).scheme
    # Under 4-bit activations, a last bit's difference moves single logits by over a half.
    assert gaps.mean() < 0.3 if scheme.activations == "nvfp4" else gaps.max() < 0.15


def test_the_cache_hits_and_only_its_figures_are_renewed(run, kit, name, expected, cached, calibrations):
    def model_files():
        stored = contents(kit / name / "cache" / "checkpoints")
        return {
            path: data for path, data in stored.items() if not path.endswith(("entry.json", "report.json", ".html"))
        }

    before, built = model_files(), run("build", kit / expected["source"], **cached)
    assert built.json["cached"] == {"checkpoint": True, "deployment": True}
    assert built.checkpoint.name == expected["checkpoint_key"] and "Scoring the stored" in built.log
    assert built.json["report"]["quality"]["kl"] == pytest.approx(expected["kl"], rel=0.6)  # on other tokens
    assert model_files() == before and not calibrations
    again = run("build", kit / expected["source"], **cached)
    assert again.json["report"] == built.json["report"] and "Scoring the stored" not in again.log


def test_everything_stored_opens_and_answers_as_it_did(run, kit, name, expected, cached, calibrations):
    stored = kit / name
    checkpoint = stored / "cache" / "checkpoints" / expected["checkpoint_key"]
    folders = {
        stored / "output": {},
        stored / "packed": {},
        next(stored.glob("cache/deployments/*")): {},
        checkpoint: {"runtime": "embedded", "build_cache_dir": kit / "another-cache"},
        kit / expected["source"]: cached,
    }
    answers = []
    for folder, options in folders.items():
        assert run("check", folder, **options).json["method"].startswith(expected["options"]["quantize"]), folder
        report = run("build", folder, **options).json["report"]
        assert report["verdict"] == "passed", folder
        if options is not cached:  # without its data, a folder keeps the figures that it has
            assert report["quality"]["kl"] == expected["kl"] and "0.1.0" in figures.summary(report["quality"]), folder
        answer = run("generate", folder, "--prompt", expected["prompt"], "--max-new-tokens", 12, **options)
        answers.append(answer.json["token_ids"])
    assert answers == [answers[0]] * len(folders) and len(answers[0]) == len(expected["token_ids"])
    for tokens in (expected["token_ids"], answers[0]):
        assert_greedy(checkpoint, expected["prompt"], tokens)
    assert not calibrations


def test_a_new_build_loses_no_more(run, kit, expected, cached):
    stored = run("build", kit / expected["source"], **cached).json["report"]["quality"]["kl"]
    built = run("build", kit / expected["source"], **expected["options"])
    assert not built.json["cached"]["checkpoint"]
    assert built.json["report"]["quality"]["kl"] < 1.3 * stored
