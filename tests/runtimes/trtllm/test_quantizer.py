"""`option.quantizer=tensorrt_llm`, over a stand-in for NVIDIA's quantizer."""

import json

import pytest

from djl_neo import pipeline
from djl_neo.errors import NeoError
from djl_neo.settings.sources import load_settings
from tests.standins import trtllm_quantizer

NATIVE = {"runtime": "trtllm", "quantizer": "tensorrt_llm", "trust_remote_code": "true"}


def set_architecture(model, name):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"architectures": [name]}))


@pytest.fixture
def model(tiny_model, builder):
    """An architecture that we lack, under a path with every word that NVIDIA's loaders take as a switch."""
    trtllm_quantizer.install(builder)
    set_architecture(tiny_model, "CohereForCausalLM")
    return tiny_model.rename(tiny_model.with_name("prompts-vila-cnn_dailymail-lambada"))


def build(model, **options):
    built = pipeline.build(load_settings(model, NATIVE | {"calib_size": 6, "calib_max_seq_length": 64} | options))
    return built, json.loads((built.deployment / "config.json").read_text())["pretrained_config"]


def test_it_calibrates_on_the_packed_text_without_padding(model):
    built, config = build(model, quantize="awq", tensor_parallel_degree=2, kv_cache_quant_algo="fp8")
    assert (built.deployment / "rank1.engine").is_file()
    assert config["quantization"].items() >= {"quant_algo": "W4A16_AWQ", "kv_cache_quant_algo": "FP8"}.items()

    seen, packed = config["seen"], (model / "calibration.jsonl").read_text()
    assert (seen["calib_batches"], seen["calib_max_seq_length"], len(set(seen["rows"]))) == (6, 64, 6)
    tokenizer = load_settings(model).source.tokenizer()
    for row in seen["rows"]:
        assert max(row.replace("<s>", "").split("</s>"), key=len) in packed
        ids = tokenizer(row).input_ids
        assert len(ids) >= 64
        assert ids[0] == tokenizer.bos_token_id != ids[1]
    assert built.report["quality"] is None
    assert built.report["calibration"].items() >= {"source": "calibration.jsonl", "tokens": 6 * 64}.items()


def test_new_text_quantizes_again(model):
    assert [build(model, quantize="fp8")[0].cached["deployment"] for _ in range(2)] == [False, True]
    with open(model / "calibration.jsonl", "a") as file:
        file.write('{"text": "one more row"}\n')
    assert not build(model, quantize="fp8")[0].cached["deployment"]


@pytest.mark.parametrize(
    ("options", "expected", "rows"),
    [
        ({"quantize": "fp8", "fp8_scheme": "fp8_dynamic"}, {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, 0),
        ({"quantize": "smoothquant"}, {"quant_algo": "W8A8_SQ_PER_CHANNEL"}, 6),
        (
            {"quant_algo": "w8a8_sq_per_tensor_per_token_plugin", "smoothquant_alpha": 0.7},
            {"quant_algo": "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN", "smoothquant_val": 0.7},
            512,
        ),
    ],
)
def test_each_method_takes_its_own_route(model, options, expected, rows):
    built, config = build(model, tensor_parallel_degree=2, **options)
    assert (built.deployment / "rank1.engine").is_file()
    assert config["quantization"].items() >= expected.items()
    assert len(config.get("seen", {}).get("rows", [])) == rows


@pytest.mark.parametrize(
    ("fault", "message"), [("silent", "left no complete rank files"), ("plain", "wrote unquantized weights where FP8")]
)
def test_quiet_failures_are_caught(model, monkeypatch, fault, message):
    monkeypatch.setenv("STANDIN_QUANTIZER", fault)
    with pytest.raises(NeoError, match=message):
        build(model, quantize="fp8")


def test_its_own_error_is_quoted(model):
    set_architecture(model, "UnheardOfForCausalLM")
    with pytest.raises(NeoError, match="exited with 1: NotImplementedError: UnheardOfForCausalLM is not supported"):
        build(model, quantize="fp8")
