import json

import pytest

from djl_neo.errors import InputError
from djl_neo.planning.planner import make_plan
from djl_neo.planning.summary import as_text, describe
from djl_neo.settings.properties import write_properties
from djl_neo.settings.sources import load_settings, settings_from_server


def test_the_command_line_beats_the_file_which_beats_the_environment(host):
    host.environment(OPTION_CALIB_SIZE="1", OPTION_EVAL_SIZE="1", OPTION_RANDOM_SEED="1")
    settings = host.properties("option.calib_size=2", "option.eval_size=2").settings("calib_size=3")
    assert (settings.options.calib_size, settings.options.eval_size, settings.options.random_seed) == (3, 2, 1)
    places = [settings.written[field].where for field in ("calib_size", "eval_size", "random_seed")]
    assert places == ["the command line", "serving.properties line 2", "from OPTION_RANDOM_SEED"]


@pytest.mark.parametrize("variable", ["OPTION_QUANTIZE", "OPTION_QUANTIZATION", "OPTION_QUANT_ALGO"])
def test_a_rewritten_file_keeps_every_spelling_of_the_method_out(host, variable):
    host.environment(**{variable: "fp8", "OPTION_DTYPE": "fp8"}).properties("option.quantize=None", "option.dtype=bf16")
    assert host.plan().method == "none"


def test_an_overruled_quant_algo_leaves_nothing_behind(host):
    plan = host.properties("option.quant_algo=w4a8_awq").plan("quantize=awq")
    assert plan.method == "awq_w4a16"


def test_an_empty_value_unsets(host):
    assert "quantize" not in host.properties("option.quantize=awq").settings("quantize=").written


def test_a_key_without_its_prefix_counts_as_it_does_in_the_server(host):
    host.properties("quantize=awq")
    assert host.plan().method == "awq_w4a16"
    assert "lacks its prefix" in host.warning()


@pytest.mark.parametrize(
    ("in_file", "in_environment", "passed_on"),
    [("2", None, "2"), (None, "4", "4"), ("2", "4", "4"), (None, None, None), ("2", "max", "max")],
)
def test_a_neo_job_passes_on_only_a_degree_that_the_user_gave(host, in_file, in_environment, passed_on):
    host.gpus(*["H100"] * 8).environment(TENSOR_PARALLEL_DEGREE="max", PIPELINE_PARALLEL_DEGREE="1")
    host.properties(f"option.tensor_parallel_degree={in_file}" if in_file else "")
    host.environment(OPTION_TENSOR_PARALLEL_DEGREE=in_environment or "")
    plan = host.plan("runtime=vllm", environment_wins=True)
    assert plan.serving.passthrough == ({"option.tensor_parallel_degree": passed_on} if passed_on else {})
    assert plan.tensor_parallel_given == (passed_on in ("2", "4"))
    assert plan.tensor_parallel == (int(passed_on) if plan.tensor_parallel_given else 1)


def test_a_number_in_the_images_variable_is_the_users_weakest_word(host):
    host.environment(TENSOR_PARALLEL_DEGREE="2")
    assert host.settings().options.tensor_parallel_degree == 2
    assert host.environment(OPTION_TENSOR_PARALLEL_DEGREE="4").settings().options.tensor_parallel_degree == 4


def test_properties_use_names_that_their_readers_know(host):
    host.environment(OPTION_ENTRYPOINT="djl_neo", OPTION_ENGINE="Python")
    settings = host.settings("quantization=AWQ max_num_seqs=4 max_model_len=99 enable_kv_cache_reuse=true revision=v2")
    assert settings.passthrough == {
        "engine": "Python",
        "option.entryPoint": "djl_neo",
        "option.max_rolling_batch_size": "4",
        "option.max_model_len": "99",
        "option.enable_block_reuse": "true",
    }
    assert settings.properties == {**settings.passthrough, "option.quantize": "AWQ", "option.revision": "v2"}


def test_effective_properties_load_again_to_the_same_options(host):
    host.environment(OPTION_QUANT_ALGO="w8a8_sq_per_tensor_plugin", OPTION_SMOOTHQUANT_VAL="0.3")
    host.properties("option.smoothquant_per_token=true", "option.awq_ignore_layers=down,o_proj")
    before = host.settings("smoothquant_alpha=0.6 max_batch_size=3")
    host.environment(OPTION_QUANT_ALGO="", OPTION_SMOOTHQUANT_VAL="")
    write_properties(host.folder / "serving.properties", before.properties)
    assert host.settings().options == before.options


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OPTION_HF_TOKEN", "hunter2"),
        ("OPTION_API_KEY", "hunter2"),
        ("OPTION_AWS_ACCESS_KEY_ID", "hunter2"),
        ("OPTION_DB_PASSWORD", "hunter2"),
        ("OPTION_ENV", "A=hunter2"),
        ("OPTION_PROXY", "http://me:hunter2@proxy.invalid"),
        ("OPTION_CALIB_DATASET", "s3://me:hunter2@bucket/data"),
    ],
)
def test_secrets_in_the_environment_are_neither_passed_on_nor_shown(host, variable, value):
    plan = host.environment(**{variable: value}).plan()
    assert "hunter2" not in json.dumps([dict(host.settings().properties), describe(plan), as_text(plan)])


def test_ordinary_options_that_mention_tokens_are_no_secrets(host):
    host.environment(OPTION_SMOOTHQUANT_PER_TOKEN="no", OPTION_SINK_TOKEN_LENGTH="4", OPTION_TOKENIZER_MODE="slow")
    assert len(host.settings().properties) == 3


def test_what_the_server_would_misread_is_pointed_out(host):
    settings = host.properties("\ufeffengine=Python", "option.entryPoint=djl_neo ", "option.note= kept ").settings()
    assert settings.passthrough == {"engine": "Python", "option.entryPoint": "djl_neo", "option.note": "kept "}
    assert ["byte-order mark" in settings.warnings[0], "trailing spaces" in settings.warnings[1]] == [True, True]


def test_model_id_is_a_folder_beside_the_properties_or_a_hub_id(host):
    (host.folder / "wéights").mkdir()
    assert host.properties("option.model_id=wéights").settings().source.local == host.folder / "wéights"
    source = host.properties("option.model_id=org/name", "option.revision=v1").settings().source
    assert (source.location, source.revision, source.local) == ("org/name", "v1", None)
    assert "neither a folder nor a Hub id" in host.refusal("model_id=/no/such/folder")
    assert "only DJL Serving downloads" in host.refusal("model_id=s3://bucket/model")


def test_a_bare_hub_id_has_no_home(host):
    host.environment(OPTION_MODEL_ID="other/model")
    settings = load_settings("org/name")
    assert (settings.home, settings.location, settings.properties) == (
        None,
        "org/name",
        {"option.model_id": "org/name"},
    )


@pytest.mark.parametrize(("model", "message"), [("config.json", "is a file"), ("no/such", "neither a folder")])
def test_a_wrong_model_argument_is_named(host, model, message):
    with pytest.raises(InputError, match=message):
        load_settings(str(host.folder / model))


def test_paths_on_the_command_line_may_be_relative_to_the_shell(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mine.txt", "calibration.jsonl"):
        (tmp_path / name).touch()
    options = host.settings("eval_dataset=mine.txt calib_dataset=calibration.jsonl build_cache_dir=cache").options
    assert (options.eval_dataset, options.build_cache_dir) == (str(tmp_path / "mine.txt"), str(tmp_path / "cache"))
    assert options.calib_dataset == "calibration.jsonl"


def test_the_server_and_the_commands_come_to_the_same_settings(host):
    host.environment(OPTION_QUANTIZATION="fp8").properties("option.quantize=awq", "option.calib_dataset=données.txt")
    received = {
        "model_dir": str(host.folder),
        "quantize": "awq",
        "quantization": "fp8",
        "calib_dataset": "données.txt".encode().decode("latin-1"),
        "max_rolling_batch_size": "32",
        "pipeline_parallel_degree": 1,
        "tensor_parallel_degree": "max",
        "handler": "handle",
        "device_id": "-1",
        "cluster_size": 1,
        "output_formatter": print,
    }
    served, commanded = settings_from_server(received), host.settings()
    assert (served.options, served.properties, served.warnings) == (commanded.options, commanded.properties, ())


def test_options_that_only_the_server_knows_are_taken(host):
    host.properties("option.quantize=awq")
    received = {"model_dir": str(host.folder), "quantize": "fp8", "max_rolling_batch_size": "7"}
    options = settings_from_server(received).options
    assert (options.quantize, options.max_rolling_batch_size) == ("fp8", 7)


def test_the_servers_download_stands_in_for_an_s3_model(host, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "serving.properties").write_text("option.model_id=s3://bucket/model\noption.quantize=fp8")
    settings = settings_from_server({"model_dir": str(home), "model_id": str(host.folder)})
    plan = make_plan(settings)
    assert (plan.source.local, plan.data.label) == (host.folder, "calibration.jsonl")
    assert settings.properties["option.model_id"] == "s3://bucket/model"
