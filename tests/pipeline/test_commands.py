import json
import os
import subprocess
import sys

import pytest

from djl_neo import cli, commands
from djl_neo.settings.properties import read_properties
from tests.command_line import contents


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
        (["build", "{}", "--output", "{}"], "did not put there"),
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
    plan = run("check", model, quantize="awq", runtime="vllm", calib_sise=3).json

    assert (plan["method"], plan["runtime"], plan["group_size"]) == ("awq_w4a16", "vllm", 128)
    assert plan["valid_tensor_parallel_degrees"] == [1, 2]
    assert any("option.calib_size" in warning for warning in plan["warnings"])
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


def test_server_files_left_out_of_an_output_are_named(run, model, tmp_path):
    (model / "model.py").write_text("")
    assert "does not hold your model.py" in run("build", model, "--output", tmp_path / "output").log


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
