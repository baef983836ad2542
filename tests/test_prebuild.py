import json
import logging
from itertools import product

import pytest

from djl_neo import cli, pipeline
from djl_neo.settings.sources import load_settings

# hidden size, intermediate size, layers, heads, KV heads; then batch sizes and core counts
LLAMA_2 = {
    "7b": ((4096, 11008, 32, 32, 32), [*product((1, 4), (2, 8, 24)), *product((8, 16), (8, 24))]),
    "13b": ((5120, 13824, 40, 40, 40), [*product((1, 4, 8), (8, 24))]),
    "70b": ((8192, 28672, 80, 64, 8), [*product((1, 4), (24,))]),
}
QUICK = "option.quantize=fp8\noption.calib_size=4\noption.calib_max_seq_length=64\noption.eval_size=0\n"


@pytest.fixture
def prebuild(tmp_path, capsys, monkeypatch):
    """Runs the command on a list, given as a value or as the file's bytes. Returns its status and its JSON."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(matrix, *flags):
        path = tmp_path / "matrix.json"
        path.write_bytes(matrix if isinstance(matrix, bytes) else json.dumps(matrix).encode())
        status = cli.main(["prebuild", str(path), "--json", *flags])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def model(tiny_model):
    (tiny_model / "serving.properties").write_text(QUICK)
    return tiny_model


def statuses(result):
    return [entry["status"] for entry in result["entries"]]


@pytest.mark.parametrize("runtime", ["trtllm", "vllm"])
def test_a_dry_run_plans_18_llama_2_entries_from_their_configs_alone(prebuild, tmp_path, runtime):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    common = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16"}
    matrix = {}
    for size, (shape, configurations) in LLAMA_2.items():
        config = {
            **common,
            "vocab_size": 32000,
            "max_position_embeddings": 4096,
            **dict(zip(names, shape, strict=True)),
        }
        (tmp_path / size).mkdir()
        (tmp_path / size / "config.json").write_text(json.dumps(config))
        matrix[size] = [
            {"batch_size": batch, "sequence_length": 4096, "num_cores": cores, "auto_cast_type": "fp16"}
            for batch, cores in configurations
        ]

    status, result = prebuild(matrix, "--dry-run", "-o", "quantize=fp8", "-o", f"runtime={runtime}")
    assert (status, len(result["entries"]), statuses(result).count("refused")) == (2, 18, 9)
    for entry in result["entries"]:
        if entry["configuration"]["num_cores"] == 24:
            assert entry["status"] == "refused"
            assert "valid degrees: 1, 2, 4" in entry["reason"]
        else:
            assert (entry["status"], entry["method"], entry["reason"]) == ("planned", "fp8", None)
    assert not list(tmp_path.glob("*/djl_neo_cache"))


def test_shapes_share_one_calibration_and_a_matching_start_is_a_hit(prebuild, model, caplog):
    (model / "serving.properties").write_text(QUICK + "option.runtime=vllm\noption.require_cached=true\n")
    shapes = [
        {"batch_size": 1, "sequence_length": 256, "num_cores": 1, "auto_cast_type": "fp16"},
        {"batch_size": 4, "sequence_length": 512, "num_cores": 3, "auto_cast_type": "fp16"},
        {"batch_size": 4, "sequence_length": 512, "tensor_parallel_size": 2, "auto_cast_type": "fp16"},
    ]
    with caplog.at_level(logging.INFO, "djl_neo"):
        status, result = prebuild({model.name: shapes}, "-o", "max_model_len=64")
    assert (status, statuses(result)) == (2, ["built", "refused", "built"])
    assert caplog.text.count("Quantizing to") == 1

    start = {"max_rolling_batch_size": "4", "max_seq_len": "512", "tensor_parallel_degree": "2", "dtype": "fp16"}
    assert pipeline.build(load_settings(model, start)).cached == {"checkpoint": True, "deployment": True}
    status, result = prebuild({str(model): shapes[::2]})
    assert (status, statuses(result)) == (0, ["cached", "cached"])


def test_a_failed_build_does_not_stop_the_others(prebuild, model, monkeypatch):
    build = pipeline.build_plan

    def out_of_memory_for_batch_8(plan, settings, **how):
        if settings.options.max_rolling_batch_size == 8:
            raise MemoryError
        return build(plan, settings, **how)

    monkeypatch.setattr(pipeline, "build_plan", out_of_memory_for_batch_8)
    status, result = prebuild({"model": [{"batch_size": 8}, {"batch_size": 1}]}, "-o", "quantize=none")
    assert (status, statuses(result)) == (1, ["failed", "built"])
    assert "MemoryError" in result["entries"][0]["reason"]


def test_a_cast_type_never_changes_the_method(prebuild, model):
    flags = ["--dry-run", "-o", "quantize=smoothquant", "-o", "dtype=fp8"]
    [entry] = prebuild({"model": [{"auto_cast_type": "fp16"}]}, *flags)[1]["entries"]
    assert entry["method"] == "smoothquant_fp8"
    assert any("auto_cast_type fp16 has no effect" in warning for warning in entry["warnings"])


@pytest.mark.parametrize(
    ("configuration", "reason"),
    [
        ({"batch_size": 0}, "batch_size 0 is not valid"),
        ({"batch_size": True}, "batch_size true is not valid"),
        ({"batch_size": 1.5}, "batch_size 1.5 is not valid"),
        ({"batch_size": float("nan")}, "batch_size NaN is not valid"),
        ({"num_cores": 3}, "tensor_parallel_degree=3 (the prebuild list) cannot work"),
        ({"batch_size": [1, 4]}, "batch_size [1, 4] is not valid"),
        ({"sequence_length": "4k"}, 'sequence_length "4k" is not valid'),
        ({"auto_cast_type": "int8"}, "must be fp16, bf16 or fp32"),
        ({"batchSize": 4}, "did you mean batch_size"),
        ({"quantize": "awq"}, "put it in serving.properties or -o"),
        ({"task": "feature-extraction"}, "text-generation only"),
        (4, "must be an object"),
    ],
)
def test_a_bad_configuration_refuses_its_entry_alone(prebuild, model, configuration, reason):
    status, result = prebuild({"model": [configuration, {"batch_size": 1}]}, "--dry-run")
    assert (status, statuses(result)) == (2, ["refused", "planned"])
    assert reason in result["entries"][0]["reason"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not valid JSON"),
        (b'{"model": [{"batch_size": 1},]}', "line 1 column"),
        (b'{"model": [{"batch_size": 1, "batch_size": 2}]}', "'batch_size' is given twice"),
        (b"{}", "does not map models"),
        (b'[{"batch_size": 1}]', "does not map models"),
        (b'{"batch_size": 1}', "does not map models"),
        (b'{"model": []}', "gives 'model' no list"),
    ],
)
def test_a_file_of_another_form_is_refused_whole(prebuild, content, cause):
    status, result = prebuild(content)
    assert status == 2
    assert cause in result["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_forms_that_editors_and_exports_produce(prebuild, model, encoding):
    text = """{
        "model": [{"batch_size": "4", "sequence_length": 512.0, "num_cores": null, "auto_cast_type": " BF16"}],
        "model": [{"instance_type": "trn1", "task": "text-generation", "owner": "search"}],
        "./model/": {"num_cores": 3, "tensor_parallel_size": 1}
    }"""
    status, result = prebuild(text.encode(encoding), "--dry-run")
    assert (status, statuses(result)) == (0, ["planned"] * 3)
    assert [entry["warnings"] for entry in result["entries"]] == [
        [],
        ["'owner' is not a key of this list, and was ignored"],
        ["num_cores and tensor_parallel_size disagree, and tensor_parallel_size was taken"],
    ]
