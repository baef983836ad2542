"""An adapter gives what the model with that adapter merged into it gives."""

import json
import shutil
from contextlib import closing

import pytest

from djl_neo.errors import InputError
from djl_neo.runtimes.embedded.endpoint import Endpoint
from djl_neo.runtimes.serving import ServingOptions
from tests.tiny_models import edit_weights, make_model, save_adapter


@pytest.fixture
def endpoint(float_model):
    with closing(Endpoint(float_model, ServingOptions(max_seq_len=64))) as endpoint:
        yield endpoint


def scores(endpoint, **fields):
    body = {"prompt": "the river", "temperature": 0, "max_tokens": 4, "logprobs": 0, **fields}
    reply = json.loads("".join(endpoint.submit(json.dumps(body).encode())))
    return reply["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(("settings", "gain"), [({}, 1), ({"use_rslora": True}, 8**0.5)])
def test_it_applies_to_the_requests_that_name_it(endpoint, float_model, tmp_path, settings, gain):
    added = save_adapter(tmp_path / "french", float_model, **settings)
    merged = shutil.copytree(float_model, tmp_path / "merged")
    edit_weights(merged, lambda tensors: [tensors[name].add_(gain * change) for name, change in added.items()])
    before = scores(endpoint)
    endpoint.register("french", tmp_path / "french")
    with closing(Endpoint(merged, ServingOptions(max_seq_len=64))) as other:
        expected = scores(other)
    assert expected != pytest.approx(before, abs=0.01)
    for fields in ({"adapters": "french"}, {"adapters": ["french"]}, {"model": "french"}):
        assert scores(endpoint, **fields) == pytest.approx(expected, abs=1e-3)
        assert scores(endpoint, model="lmi") == before


def test_what_is_more_than_plain_lora_or_for_another_model_is_refused(endpoint, float_model, tmp_path):
    save_adapter(tmp_path / "dora", float_model, use_dora=True)
    save_adapter(tmp_path / "narrow", make_model(tmp_path / "a", intermediate_size=128))
    save_adapter(tmp_path / "deep", make_model(tmp_path / "b", num_hidden_layers=3))
    (tmp_path / "coded").mkdir()
    (tmp_path / "coded/model.py").write_text("@output_formatter\ndef shout(reply): ...")
    causes = {"dora": "use_dora", "narrow": "does not fit", "deep": "adapts no linear", "coded": "output_formatter"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            endpoint.register(name, tmp_path / name)
    assert not endpoint.engine.adapters
