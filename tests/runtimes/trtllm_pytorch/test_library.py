"""Our calls of the library, against a stand-in for each generation of it. What one would ignore is refused."""

import asyncio
import json
import sys
from dataclasses import replace

import pytest
import torch

from djl_neo.errors import InputError
from djl_neo.runtimes.requests.job import Job, Sampling
from djl_neo.runtimes.requests.replies import text_of
from djl_neo.runtimes.requests.schemas import RequestError
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.runtimes.trtllm_pytorch import serve
from tests.standins import runtimes, trtllm_build
from tests.standins.unified_reader import load_model

RELEASES = ("1.0.0", "1.1.0rc5", "1.1.0", "1.2.1", "1.3.0rc10", "1.3.0rc26", "1.3.0", "1.4.0rc4")


@pytest.fixture
def library(tiny_model, tmp_path, monkeypatch):
    """Starts our side of it, under any release."""
    runtimes.install(tmp_path / "image", "tensorrt_llm", "tensorrt_llm_pytorch")
    monkeypatch.setenv("STANDIN_EVENTS", str(tmp_path / "events.jsonl"))

    def start(release, properties=None, **options):
        trtllm_build.activate(monkeypatch, tmp_path / "image", release)
        return serve.Library(tiny_model, properties or {}, ServingOptions(**options))

    yield start
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
        del sys.modules[name]


def generated(library, job):
    async def collect():
        return [token async for token in library.generate(job)]

    library.check(job)
    return asyncio.run(collect())


@pytest.mark.parametrize("release", ["1.2.0", "1.3.0rc10"])
def test_a_folders_code_is_not_run_untrusted(host, release):
    host.install("tensorrt_llm", release).model("tinyllama", auto_map={"AutoConfig": "mine.Config"})
    with pytest.raises(InputError, match="auto_map"):
        serve.Library(host.folder, {}, ServingOptions())
    assert "would run the code" in host.refusal("trust_remote_code=false")
    assert host.install("tensorrt_llm", "1.3.0").plan("trust_remote_code=false").runtime == "trtllm_pytorch"


def test_a_field_is_refused_by_name_until_the_library_obeys_it(library):
    since = [
        ("temperature", "1.1.0", Sampling(temperature=0.7), None),
        ("top_k", "1.1.0", Sampling(temperature=1, top_k=5, top_p=0.9), None),
        ("top_logprobs", "1.2.1", Sampling(), 2),
        ("top_logprobs", "1.2.1", Sampling(temperature=1), 1),
        ("presence_penalty", "1.3.0rc26", Sampling(presence_penalty=1), None),
        ("frequency_penalty", "1.3.0rc26", Sampling(frequency_penalty=1), None),
        ("repetition_penalty", "1.3.0rc26", Sampling(repetition_penalty=1.1), None),
        ("min_p", "1.3.0rc26", Sampling(temperature=1, min_p=0.1), None),
        ("seed", "1.3.0rc26", Sampling(temperature=1, seed=0), None),
        ("", "1.0.0", Sampling(temperature=1, top_k=5), 0),
        ("", "1.0.0", Sampling(temperature=1, top_p=0.9), None),
        ("", "1.0.0", Sampling(seed=0, min_p=0.1), 1),  # neither matters to a greedy choice
    ]
    for place, release in enumerate(RELEASES):
        started = library(release)
        for name, first, sampling, alternatives in since:
            job = Job([1, 50], 2, sampling, alternatives=alternatives)
            if place >= RELEASES.index(first):
                assert len(generated(started, job)) == 2
            else:
                with pytest.raises(RequestError, match=f"{release} .*{name}"):
                    generated(started, job)


@pytest.mark.parametrize("release", ["1.0.0", "1.3.0"])
def test_scores_are_the_models_own_with_or_without_streaming(library, tiny_model, release):
    tokens = generated(library(release), Job([1, 50, 60], 35, alternatives=0))
    ids = torch.tensor([1, 50, 60, *(token.id for token in tokens)])
    expected = load_model(tiny_model)(ids[None, :-1]).logits[0, 2:].log_softmax(-1).max(-1)
    assert ids[3:].tolist() == expected.indices.tolist() and tokens[-1].finish_reason == "length"
    assert [token.score.logprob for token in tokens] == pytest.approx(expected.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("release", ["1.0.0", "1.3.0"])
def test_a_schema_holds_from_the_start_or_from_the_end_of_reasoning(library, release):
    started, long_answer = library(release), "a" * 20  # more than one call gives where the library cannot stream
    free = Job([1, 50, 60], 40, stop_ids=started.eos_ids, alternatives=0)
    guided = replace(free, schema=json.dumps({"const": long_answer}))
    tokens = generated(started, guided)
    assert json.loads(text_of(tokens)) == long_answer and tokens[-1].finish_reason == "stop"

    if release != "1.0.0":
        (token,) = generated(started, replace(guided, max_new_tokens=1, alternatives=5))
        assert [each.id for each in token.score.alternatives] == [token.id]  # the opening quote alone is possible

    first = next(token.text for token in generated(started, free) if token.text)
    assert text_of(generated(started, replace(guided, schema_after="(?s)."))) == f'{first}"{long_answer}"'
    with pytest.raises(RequestError, match="guided_decoding_backend=none"):
        generated(library(release, {"guided_decoding_backend": "none"}), guided)


def test_a_score_from_after_a_filter_is_withheld(library):
    job = Job([1, 50], 1, Sampling(temperature=1, top_k=5), alternatives=0)
    assert not generated(library("1.0.0"), job)[0].score and generated(library("1.3.0"), job)[0].score


def test_a_finished_deployment_is_split_only_as_its_report_allows(library, tiny_model, tmp_path, monkeypatch):
    (tiny_model / "report.json").write_text(json.dumps({"valid_tensor_parallel_degrees": [1, 2]}))
    monkeypatch.setattr(serve, "read_report", lambda folder: json.loads((folder / "report.json").read_text()))
    library("1.3.0", {"tensor_parallel_degree": "4"})
    assert runtimes.events(tmp_path / "events.jsonl", "load")[0]["tensor_parallel_size"] == 2
    with pytest.raises(InputError, match="valid degrees: 1, 2"):
        library("1.3.0", {"tensor_parallel_degree": "4"}, tensor_parallel_degree=4)
