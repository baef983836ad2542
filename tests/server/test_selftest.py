"""The self-test, on small builds that are served soundly or with a fault."""

import asyncio
import json
import logging
import re
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch

from djl_neo import pipeline
from djl_neo.evaluate.distance import Prediction
from djl_neo.evaluate.probes import compute_probes, probe_prompts
from djl_neo.model.source import ModelSource
from djl_neo.pipeline.marker import MARKER, read_marker
from djl_neo.runtimes.embedded import serve
from djl_neo.runtimes.embedded.model import load_model
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions
from djl_neo.server.selftest import SelfTestError, judge, measure, self_test, served_loss
from djl_neo.settings.sources import load_settings
from tests.tiny_models import edit_weights, make_model

QUICK = {
    "runtime": "embedded",
    "rounding": "nearest",
    "calib_size": "2",
    "calib_max_seq_length": "64",
    "eval_size": "0",
}
RELEASED = Path(__file__).parents[1] / "released"


class Rehearsal(Runtime):
    """Prefills with one model's logits and decodes with another's, and lists so many tokens."""

    answer = close = None
    decoding_steps = 8

    def __init__(self, prefilling, decoding=None, listed=20, longest_prompt=100):
        self.prefilling, self.decoding, self.listed = prefilling, decoding or prefilling, listed
        self.longest_prompt = longest_prompt

    def predict(self, logits):
        values, ids = logits.float().log_softmax(-1).topk(self.listed)
        return Prediction(int(logits.argmax()), dict(zip(ids.tolist(), values.tolist(), strict=True)))

    async def prefill(self, ids, ends):
        assert len(ids) <= self.longest_prompt
        logits = self.prefilling.logits(torch.tensor([ids]))[0]
        return [self.predict(logits[end - 1]) for end in ends]

    async def decode(self, prompt_ids, count):
        assert len(prompt_ids) + count - 1 <= self.longest_prompt
        found = await self.prefill(prompt_ids, [len(prompt_ids)])
        while len(found) < count:
            ids = prompt_ids + [each.token for each in found]
            found.append(self.predict(self.decoding.logits(torch.tensor([ids]))[0, -1]))
        return found


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("source"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    options = QUICK | {"build_cache_dir": tmp_path_factory.mktemp("cache")}
    return cache(lambda method: pipeline.build(load_settings(source, options | {"quantize": method})).deployment)


def probes_of(deployment):
    return read_marker(deployment).probes


def sound(deployment):
    return load_model(deployment, torch.float32)


def swapped(deployment, tmp_path, one="layers.0.", other="layers.1."):
    def swap(tensors):
        for name in [name for name in tensors if one in name]:
            tensors[name], tensors[name.replace(one, other)] = tensors[name.replace(one, other)], tensors[name]

    for file in deployment.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_weights(tmp_path, swap)
    return sound(tmp_path)


def failures(runtime, probes):
    return {check.name for check in judge(asyncio.run(measure(runtime, probes))) if check.fails}


@pytest.mark.parametrize("method", ["awq", "fp8", "nvfp4"])
def test_a_sound_runtime_passes_with_room_and_swapped_layers_fail(built, tmp_path, method):
    deployment = built(method)
    runtime = asyncio.run(serve.load(deployment, {}, ServingOptions(dtype="bf16")))
    checks = judge(asyncio.run(measure(runtime, probes_of(deployment))))
    runtime.close()
    assert len(checks) == 4 and all(check.value < 0.75 * check.limit for check in checks), checks
    assert "prefill KL" in failures(Rehearsal(swapped(deployment, tmp_path)), probes_of(deployment))


@pytest.mark.parametrize("method", ["awq", "fp8"])
def test_gate_and_up_swapped_in_one_layer_fail(built, tmp_path, method):
    model = swapped(built(method), tmp_path, "layers.1.mlp.gate_proj", "layers.1.mlp.up_proj")
    assert "prefill KL" in failures(Rehearsal(model), probes_of(built(method)))


@pytest.mark.parametrize("listed", [20, 1, 0], ids=["scored", "only the chosen token", "tokens alone"])
def test_a_fault_is_found_in_the_phase_that_has_it(built, tmp_path, listed):
    deployment, probes = built("fp8"), probes_of(built("fp8"))
    good, bad = sound(deployment), swapped(deployment, tmp_path)
    prefill, decoding = {"prefill regret"}, {"share of decoded tokens changed"}
    if listed == 20:
        prefill, decoding = prefill | {"prefill KL"}, decoding | {"decoding KL"}
    assert not failures(Rehearsal(good, listed=listed), probes)
    assert failures(Rehearsal(bad, listed=listed), probes) == prefill
    assert failures(Rehearsal(good, bad, listed), probes) == decoding


def test_the_served_loss_is_near_the_kl_over_the_whole_vocabulary(built, source, caplog):
    deployment, probes = built("awq"), probes_of(built("awq"))
    ids = torch.tensor(probe_prompts(ModelSource(str(source)).tokenizer()))
    original, served = (
        model.logits(ids)[:, 7:].float().log_softmax(-1)
        for model in (load_model(source, torch.float32), sound(deployment))
    )
    with caplog.at_level(logging.INFO, "djl_neo"):
        asyncio.run(self_test(Rehearsal(sound(deployment)), probes, reported_kl=0.0123))
    found = re.search(r"Served loss: KL (\S+) .* checkpoint has (\S+); the report has KL 0.0123", caplog.text)
    whole = float((original.exp() * (original - served)).sum(-1).mean())
    assert list(map(float, found.groups())) == pytest.approx([whole] * 2, rel=0.2)


def test_a_runtime_that_rounds_less_than_the_checkpoint_says_passes(built, source):
    quiet = [probe | {"noise": {"kl": 0, "regret": 0}} for probe in probes_of(built("nvfp4"))]
    checks = judge(asyncio.run(measure(Rehearsal(sound(source)), quiet)))
    assert checks[0].name == "served KL" and not any(check.fails for check in checks)


def test_a_runtime_that_quantizes_by_itself_is_measured_against_the_original(built, source):
    probes = compute_probes(source, probe_prompts(ModelSource(str(source)).tokenizer()), is_original=True)
    found = asyncio.run(measure(Rehearsal(sound(built("awq"))), probes))
    assert [check.fails for check in judge(found)] == [False]
    own = served_loss(asyncio.run(measure(Rehearsal(sound(built("awq"))), probes_of(built("awq")))))
    assert served_loss(found) == ("KL", pytest.approx(own.served, rel=0.01), None)


def test_a_setting_that_changes_the_model_leaves_the_gross_check_and_says_so(built, caplog):
    runtime = Rehearsal(sound(built("awq")))  # another checkpoint's, and so beyond the usual limits
    with pytest.raises(SelfTestError, match=r"self-test failed.*prefill KL \S+ \(limit"):
        asyncio.run(self_test(runtime, probes_of(built("fp8"))))
    runtime.unsimulated = "option.hf_overrides"
    with caplog.at_level(logging.INFO, "djl_neo"):
        asyncio.run(self_test(runtime, probes_of(built("fp8"))))
    assert "only a gross fault would show, because of option.hf_overrides" in caplog.text


@pytest.mark.parametrize(("longest", "asked", "checks"), [(8, 4, 1), (20, 52, 1), (31, 96, 4)])
def test_no_request_passes_the_runtimes_limit(built, longest, asked, checks):
    found = asyncio.run(measure(Rehearsal(sound(built("fp8")), longest_prompt=longest), probes_of(built("fp8"))))
    assert len(found.probes) == asked and [check.fails for check in judge(found)] == [False] * checks


def test_a_test_that_cannot_run_says_so(built, caplog):
    for probes, longest in ([], 100), (probes_of(built("fp8")), 7):
        caplog.clear()
        asyncio.run(self_test(Rehearsal(None, longest_prompt=longest), probes))
        assert "not self-tested" in caplog.text


def test_wrong_tokens_fail_beside_right_log_probabilities(built, source):
    runtime = Rehearsal(sound(source))  # whose KL from the original is the best there is
    right = runtime.predict
    runtime.predict = lambda logits: Prediction(int(logits.argmin()), right(logits).logprobs)
    assert failures(runtime, probes_of(built("fp8"))) == {"prefill regret"}


def test_output_that_is_not_finite_fails(built):
    runtime = Rehearsal(sound(built("fp8")))
    runtime.predict = lambda _: Prediction(0, dict.fromkeys(range(20), float("nan")))
    assert failures(runtime, probes_of(built("fp8"))) == {"prefill regret"}


@pytest.mark.parametrize("archive", ["764cb64.tar.gz", pytest.param("3d6cfe4.tar.xz", marks=pytest.mark.transformers5)])
def test_the_probes_of_earlier_releases_pass_their_deployments_and_fail_another_model(built, tmp_path, archive):
    with tarfile.open(RELEASED / archive) as file:
        file.extractall(tmp_path, filter="data")
    markers = list(tmp_path.glob(f"*/cache/deployments/*/{MARKER}"))
    for marker in markers:
        probes = json.loads(marker.read_text())["probes"]
        runtime = asyncio.run(serve.load(marker.parent, {}, ServingOptions()))
        assert [check.fails for check in judge(asyncio.run(measure(runtime, probes)))] == [False], marker
        runtime.close()
    assert markers and failures(Rehearsal(sound(built("fp8"))), probes) == {"share of implausible tokens"}
