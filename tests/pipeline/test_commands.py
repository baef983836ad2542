import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import djl_neo
from djl_neo import cli, commands
from djl_neo.settings.properties import read_properties
from tests.command_line import contents
from tests.tiny_models import edit_config, make_model


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "COMMAND"),
        (["biuld"], "biuld"),
        (["build"], "MODEL"),
        (["build", "/no/such/folder"], "/no/such/folder"),
        (["build", "{}", "-o", "quantize"], "KEY=VALUE"),
        (["build", "{}", "-o", "quantize=gguf"], "option.quantize=gguf"),
        (["build", "{}", "-o", "smoothquant_alpha=3"], "option.smoothquant_alpha=3"),
        (["build", "{}", "-o", "calib_dataset=absent.jsonl"], "option.calib_dataset"),
        (["build", "{}", "-o", "build_cache_dir=gs://bucket"], "option.build_cache_dir"),
        (["build", "{}", "-o", "build_cache_dir={}/config.json"], "is a file"),
        (["build", "{}", "--output", ""], "--output"),
        (["build", "{}", "--output", "{}"], "would destroy"),
        (["build", "{}", "--output", "{}/config.json"], "not a folder"),
        (["generate", "{}", "--prompt", ""], "--prompt"),
        (["generate", "{}", "--prompt", "a", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["serve", "{}", "--port", "70000"], "--port"),
        (["cache", "prune", "{}", "--older-than", "nan"], "--older-than"),
        (["cache", "prune", "{}", "--key", "abcdef"], "--key"),
    ],
)
def test_a_wrong_request_exits_with_2_and_changes_nothing(run, model, arguments, named):
    before = contents(model)
    outcome = run(*(argument.replace("{}", str(model)) for argument in arguments), status=2)

    assert named in outcome.last_line and "Traceback" not in outcome.log
    assert outcome.json == {"error": outcome.last_line.removeprefix("error: "), "exit_status": 2}
    assert contents(model) == before


def test_an_unexpected_failure_has_a_traceback_and_then_one_line(run, model, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very/secret+value")

    def fail(settings):
        raise RuntimeError("denied for\nvery/secret+value")

    monkeypatch.setattr("djl_neo.planning.planner.make_plan", fail)
    outcome = run("check", model, status=1)

    assert "Traceback" in outcome.log and "very/secret+value" not in outcome.log
    assert outcome.last_line.startswith("error: RuntimeError: denied for ***;")


def test_json_is_alone_on_stdout_whatever_else_prints(capfd, monkeypatch):
    def noisy(arguments):
        print("a library")
        subprocess.run([sys.executable, "-S", "-c", "print('a child')"], check=True)
        return commands.Result({"done": True}, "text")

    monkeypatch.setattr(commands, "check", noisy)
    assert cli.main(["check", "x", "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out) == {"done": True} and "a library" in err and "a child" in err


def test_check_gives_the_plan_and_reads_no_weights(run, model):
    (model / "model.safetensors").unlink()
    plan = run("check", model, quantize="awq", runtime="vllm", smoothquant_alpha=0.5).json

    assert (plan["method"], plan["runtime"], plan["group_size"]) == ("awq_w4a16", "vllm", 128)
    assert plan["valid_tensor_parallel_degrees"] == [1, 2]
    assert any("option.smoothquant_alpha" in warning for warning in plan["warnings"])
    assert not (model / "djl_neo_cache").exists()


def test_every_command_has_a_text_form(model, capsys):
    for arguments, expected in [
        (["check"], "fp8"),
        (["build"], "top-1 agreement"),
        (["cache", "list"], "local, current"),
        (["cache", "prune", "--all"], "Removed 2 entries"),
    ]:
        assert cli.main([*arguments, str(model)]) == 0
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize("code", ["import helpers", "from djl_neo import handle"])
def test_an_output_holds_the_users_code_and_adapters(run, model, tmp_path, code):
    files = {"model.py": code, "helpers.py": "", "adapters/a/adapter_config.json": "{}", "notes.txt": "private"}
    for name, text in files.items():
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(text)
    output = run("build", model, "--output", tmp_path / "output", runtime="vllm", enable_lora="true").deployment
    assert [name for name in files if not (output / name).exists()] == ["notes.txt"]
    assert (output / "djl_neo/handler.py").exists() == ("djl_neo" in code)


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"djl-neo {djl_neo.__version__}\n"


def test_check_takes_hf_model_id_and_judges_only_this_hosts_disk(run, model, monkeypatch):
    assert "HF_MODEL_ID" in run("check", status=2).last_line
    monkeypatch.setenv("HF_MODEL_ID", str(model))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    assert "of disk" in run("check", status=2).last_line
    assert run("check", target_instance_type="ml.g6e.12xlarge").json["warnings"] == []


def test_vllm_is_told_both_names_of_experts_that_an_older_checkpoint_left_out(run, model, tmp_path):
    make_model(model, "mixtral", intermediate_size=128)
    older = shutil.copytree(run("build", model, exclude_modules="layers.0.*.experts").checkpoint, tmp_path / "older")
    stored = json.loads((older / "config.json").read_text())["quantization_config"]
    edit_config(older, quantization_config=stored | {"ignore": [n for n in stored["ignore"] if "_proj" not in n]})
    served = json.loads((run("build", older, runtime="vllm").deployment / "config.json").read_text())
    expert = "model.layers.0.block_sparse_moe.experts.0."
    assert {f"{expert}w1", f"{expert}gate_proj", f"{expert}down_proj"} < set(served["quantization_config"]["ignore"])


def test_an_output_folder_stands_alone(run, model, tmp_path):
    output = tmp_path / "new" / "output"
    built = run("build", model, "--output", output, bucket_size=64)
    expected = run("generate", model, "--prompt", "the river", "--max-new-tokens", 5).json
    run("cache", "prune", model, "--all")
    moved = output.rename(tmp_path / "moved")

    assert built.deployment == output and all(path.stat().st_nlink == 1 for path in moved.iterdir())
    assert read_properties(moved / "serving.properties")["option.bucket_size"] == "64"
    generated = run("generate", moved, "--prompt", "the river", "--max-new-tokens", 5).json
    assert generated["token_ids"] == expected["token_ids"] and len(generated["token_ids"]) == 5
    assert run("build", moved).json["report"] == built.json["report"]
    assert run("check", moved).json["method"] == "fp8"
    assert not (moved / "djl_neo_cache").exists()

    assert "cannot change" in run("build", moved, status=2, quantize="awq").last_line
    assert "cannot serve" in run("build", moved, status=2, runtime="vllm").last_line
    run("build", moved, status=3, max_kl=0)


def test_generate_needs_no_engine(run, model):
    outcome = run("generate", model, "--prompt", "the", "--max-new-tokens", 2, runtime="trtllm")

    assert len(outcome.json["token_ids"]) == 2
    assert not (model / "djl_neo_cache" / "deployments").exists()


def test_a_chat_model_answers_a_question_with_chat_and_says_so_without(run, smollm, tmp_path):
    question = ("generate", smollm, "--prompt", "What is the capital of France?", "--max-new-tokens", 10)
    options = {"runtime": "embedded", "dtype": "fp32", "build_cache_dir": tmp_path / "cache"}

    assert "Paris" in run(*question, "--chat", **options).json["generated_text"]
    silent = run(*question, **options)
    assert silent.json["generated_text"] == "" and "--chat" in silent.last_line


def test_prune_keeps_what_the_current_deployment_uses(run, model):
    old = run("build", model, calib_size=4)
    run("build", model)
    current = run("build", model, predict_timeout=5)
    cache = model / "djl_neo_cache"
    (cache / "checkpoints" / "my notes").mkdir()

    planned = run("cache", "prune", cache, "--dry-run").json["removed"]
    assert {entry["key"] for entry in planned} == {old.checkpoint.name, old.deployment.name} and old.checkpoint.exists()
    assert run("cache", "prune", model, "--older-than", 1).json["removed"] == []
    assert run("cache", "prune", model).json["removed"] == planned and not old.checkpoint.exists()
    assert run("build", model, predict_timeout=5).json["cached"] == {"checkpoint": True, "deployment": True}

    run("cache", "prune", model, "--key", current.deployment.name[:8])
    assert not os.path.lexists(cache / "current")
    run("cache", "prune", model, "--all")
    assert run("cache", "list", model).json["entries"] == [] and (cache / "checkpoints" / "my notes").exists()
