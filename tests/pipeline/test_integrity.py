"""Stored folders prove themselves, and no command loses its own input or another's."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from djl_neo import cli
from djl_neo.calibration import sequences
from djl_neo.pipeline import quantize
from djl_neo.store import digests
from tests.command_line import configure, contents, flip_byte
from tests.tiny_models import edit_config


def largest(folder):
    return max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("command", [["build"], ["pack"], ["pack", "--built"]])
@pytest.mark.parametrize("way", ["itself", "a link to it", "model_id", "linked weights", "its text"])
def test_no_output_replaces_an_input(run, model, tmp_path, command, way):
    packed, options = tmp_path / "packed", {}
    run("pack", model, "--output", packed)
    source, output = packed, packed
    if way == "a link to it":
        (output := tmp_path / "link").symlink_to(packed)
    elif way == "model_id":
        source, options = model, {"model_id": packed}
    elif way == "its text":
        source, options = model, {"calib_dataset": packed / "calibration.jsonl"}
    elif way == "linked weights":
        source = model
        (model / "model.safetensors").unlink()
        (model / "model.safetensors").symlink_to(packed / "model.safetensors")
    before = contents(packed)
    assert "would destroy" in run(*command, source, "--output", output, status=2, **options).last_line
    assert contents(packed) == before


@pytest.mark.parametrize("command", [["build"], ["pack", "--built"]])
def test_a_flipped_byte_is_never_served(run, model, tmp_path, monkeypatch, command):
    folder = tmp_path / "out"
    run(*command, model, "--output", folder)
    assert run("verify", folder).json["problems"] == {}
    monkeypatch.setattr(digests, "_is_settled", lambda _: True)
    run("build", folder)
    with monkeypatch.context() as patch:  # a warm start hashes nothing
        patch.setattr(digests, "hash_file", None)
        run("build", folder)

    (folder / "tokenizer_config.json").write_text((folder / "tokenizer_config.json").read_text() + "\n")
    assert "tokenizer_config.json is changed" in run("build", folder).log
    shutil.copyfile(largest(folder), folder / "stray.safetensors")
    assert "stray.safetensors is added" in run("build", folder, status=2).last_line
    (folder / "stray.safetensors").unlink()
    flip_byte(weights := largest(folder))
    for again in (["build"], ["generate", "--prompt", "a"], ["pack", "--output", tmp_path / "next"]):
        assert f"{weights.name} is changed" in run(*again, folder, status=2).last_line
    outcome = run("verify", folder, status=2)
    assert weights.name in outcome.last_line and outcome.json["problems"]["tokenizer_config.json"] == "changed"


EDITS = {
    "config.json": lambda folder: edit_config(folder, rms_norm_eps=0.5),
    "tokenizer_config.json": lambda folder: (folder / "tokenizer_config.json").unlink(),
    "added_tokens.json": lambda folder: (folder / "added_tokens.json").write_text("{}"),
    "additional_chat_templates/tools.jinja": lambda folder: (
        (folder / "additional_chat_templates").mkdir(),
        (folder / "additional_chat_templates/tools.jinja").write_text("{{ messages }}"),
    ),
    "report.json": lambda folder: (folder / "report.json").write_text((folder / "report.json").read_text() + " "),
    "djl_neo_output.json": lambda folder: (folder / "djl_neo_output.json").unlink(),
}


@pytest.mark.parametrize("command", [["build"], ["pack", "--built"]])
def test_figures_vouch_only_for_the_bytes_that_gave_them(run, model, tmp_path, command):
    run(*command, model, "--output", tmp_path / "made")
    for number, (name, edit) in enumerate(EDITS.items()):
        folder = shutil.copytree(tmp_path / "made", tmp_path / f"edited-{number}")
        (folder / "notes.txt").write_text("No loader reads this.")
        assert run("build", folder, max_kl=1).json["report"]["verdict"] == "passed"
        edit(folder)
        copies = [tmp_path / f"{copier}-{number}" for copier in ("pack", "build")]
        for copy in copies:
            run(copy.name.partition("-")[0], folder, "--output", copy)
            assert json.loads((copy / "report.json").read_text())["quality"] is None
            assert "Passed" not in (copy / "report.html").read_text()
        for each in (folder, *copies):
            served = run("build", each)
            assert served.json["report"]["verdict"] == "unmeasured" and f"{name} is " in served.log
            assert name in run("build", each, status=3, max_kl=1).last_line


def test_a_file_that_a_loader_would_read_spoils_a_cache_entry(run, model):
    (run("build", model).deployment / "added_tokens.json").write_text("{}")
    again = run("build", model)
    assert "added_tokens.json is not in" in again.log and not (again.deployment / "added_tokens.json").exists()


def test_verify_names_the_damaged_files_of_a_cache(run, model, tmp_path):
    checkpoint = run("build", model).checkpoint
    assert run("verify", model).json["files"] == run("verify", model / "djl_neo_cache").json["files"] > 0
    (checkpoint / "config.json").unlink()
    problems = run("verify", model / "djl_neo_cache", status=2).json["problems"]
    assert problems == {f"checkpoints/{checkpoint.name}/config.json": "missing"}
    assert "to check it against" in run("verify", tmp_path, status=2).last_line


@pytest.mark.parametrize("name", ["calibration.jsonl", "model.safetensors"])
def test_an_input_that_is_replaced_and_put_back_poisons_nothing(run, model, monkeypatch, name):
    module, function = (sequences, "make_sequences") if name.startswith("calib") else (quantize, "build_checkpoints")
    real, path = getattr(module, function), model / name

    def meanwhile(*arguments):
        kept = path.rename(model / "kept")
        shutil.copyfile(kept, path)
        flip_byte(path)
        try:
            return real(*arguments)
        finally:
            kept.replace(path)

    monkeypatch.setattr(module, function, meanwhile)
    assert "changed during the build" in run("build", model, status=2).last_line
    assert not list(model.glob("djl_neo_cache/checkpoints/*"))


def test_an_entry_in_use_is_not_pruned(run, model):
    run("build", model)
    program = (
        "import sys; from djl_neo import pipeline; from djl_neo.settings.sources import load_settings\n"
        "print(pipeline.build(load_settings(sys.argv[1])).deployment, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, model], **pipes) as user:
        deployment = user.stdout.readline().strip()
        kept = run("cache", "prune", model, "--all")
        assert (len(kept.json["in_use"]), kept.json["removed"]) == (2, []) and os.path.isdir(deployment)
    assert len(run("cache", "prune", model, "--all").json["removed"]) == 2


@pytest.mark.parametrize(
    ("made", "asked"),
    [
        ({"quantize": "awq"}, {"awq_block_size": 32}),
        ({"quantize": "awq"}, {"awq_zero_point": "true"}),
        ({"quantize": "awq"}, {"dtype": "fp8"}),
        ({"quantize": "awq"}, {"module_formats": "down_proj:int8"}),
        ({}, {"kv_cache_quant_algo": "fp8"}),
        ({}, {"fp8_scheme": "FP8_DYNAMIC"}),
        ({}, {"exclude_modules": "down_proj"}),
        ({"quantize": "smoothquant"}, {"smoothquant_per_token": "false"}),
    ],
)
def test_a_finished_deployment_refuses_what_contradicts_it(run, model, made, asked):
    folder = run("build", model, **made).deployment
    assert f"option.{next(iter(asked))}=" in run("check", folder, status=2, **made | asked).last_line
    run("check", run("build", model, **made | asked).deployment, **made | asked)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "model.py", "adapters/one"])
def test_a_dangling_link_is_named(run, model, tmp_path, name):
    (model / name).parent.mkdir(exist_ok=True)
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("../blobs/gone")
    assert f"{name} is a link to" in run("pack", model, "--output", tmp_path / "out", status=2).last_line


def test_an_edit_that_keeps_a_large_files_size_is_not_overwritten(run, model, tmp_path):
    (model / "README.md").write_text("words " * 400_000)
    output = run("build", model, "--output", tmp_path / "out").deployment
    flip_byte(output / "README.md")
    assert "README.md, which was changed" in run("build", model, "--output", output, status=2).last_line


def test_attention_values_that_overflow_float16_fail_the_gate(run, model):
    weights = load_file(model / "model.safetensors")
    for name, factor in (("input_layernorm", 1e3), ("self_attn.v_proj", 1e3), ("self_attn.o_proj", 1e-6)):
        weights[f"model.layers.0.{name}.weight"] *= factor
    for name in ("q_proj", "k_proj"):
        weights[f"model.layers.0.self_attn.{name}.weight"] *= 1e-3
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    options = {"quantize": "smoothquant", "exclude_modules": "self_attn"}
    run("build", model, dtype="bf16", **options)
    assert "option.dtype=bf16" in run("build", model, dtype="fp16", status=3, **options).last_line


def test_new_prose_a_new_gate_or_other_held_out_text_calibrates_nothing(run, model, calibrations):
    run("build", model, max_kl=1e-9, status=3)
    first = run("build", model, require_cached="true")
    (model / "README.md").write_text("A better card.")
    (model / "other.txt").write_text("the quiet river runs under seven winter markets " * 20)
    edited, longer, other = (
        run("build", model, **more) for more in ({}, {"eval_size": 4}, {"eval_dataset": "other.txt"})
    )
    assert len(calibrations) == 1 and (edited.deployment / "README.md").read_text() == "A better card."
    assert {largest(each.checkpoint).read_bytes() for each in (edited, longer, other)} == {
        largest(first.checkpoint).read_bytes()
    }
    assert edited.json["report"]["quality"] == first.json["report"]["quality"]
    assert longer.json["report"]["quality"]["tokens"] == 4 * 48 and other.json["report"]["evaluation"] == "other.txt"
    assert run("build", model, eval_size=4).json["cached"] == {"checkpoint": True, "deployment": True}


@pytest.mark.parametrize("calib_size", [10_000, 8])
def test_weights_that_saw_all_the_text_are_not_scored_on_other_text(run, model, tmp_path, calib_size):
    if calib_size == 8:  # just enough to calibrate on
        (model / "calibration.jsonl").write_text(
            "".join((model / "calibration.jsonl").read_text().splitlines(True)[:4])
        )
    configure(model, calib_size=calib_size, rounding="nearest")
    run("build", model, eval_size=0)
    again, anew = (run("build", model, eval_size=4, **more) for more in ({}, {"build_cache_dir": tmp_path / "new"}))
    assert again.json["report"]["quality"] == anew.json["report"]["quality"]
    assert again.json["report"]["evaluation"] == "held out from the calibration data" and "built-in" not in again.log


def test_a_report_names_the_built_in_text_where_that_scored_it(run, model):
    (model / "calibration.jsonl").write_text('{"text": "the quiet river runs under seven winter markets"}\n' * 40)
    assert run("build", model).json["report"]["evaluation"] == "built-in"


@pytest.mark.parametrize("method", ["fp8", "awq"])
def test_scoring_again_gives_the_figures_of_a_build(run, model, tmp_path, calibrations, method):
    (model / "other.txt").write_text("the quiet river runs under seven winter markets " * 20)
    configure(model, quantize=method, eval_dataset="other.txt")
    assert run("build", model, eval_size=0).json["report"]["quality"] is None
    again, anew = (run("build", model, **more).json["report"] for more in ({}, {"build_cache_dir": tmp_path / "new"}))
    assert len(calibrations) == 2 and "note" not in again
    assert again["quality"]["kl"] == pytest.approx(anew["quality"]["kl"], rel=0.02)
    losses = (torch.tensor([row["loss"] for row in report["quality"]["layers"]]) for report in (again, anew))
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


@pytest.mark.stress
def test_starts_survive_pruning(model):
    def start(*arguments):
        command = [sys.executable, "-m", "djl_neo", *map(str, arguments), "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    pruned = 0
    for _ in range(3):
        starts = [start("generate", model, "--prompt", "the", "--max-new-tokens", 2) for _ in range(3)]
        while any(each.poll() is None for each in starts):
            pruned += len(json.loads(start("cache", "prune", model, "--all").communicate()[0])["removed"])
        logs = [each.communicate()[1] for each in starts]
        assert [each.returncode for each in starts] == [0] * 3, logs
        pruned += len(json.loads(start("cache", "prune", model, "--all").communicate()[0])["removed"])
    assert pruned >= 6


@pytest.mark.stress
def test_inputs_replaced_at_random_moments_never_poison_the_cache(run, model, tmp_path):
    def weights(**options):
        return contents(run("build", model, **options).checkpoint, but=("report.json", "report.html", "entry.json"))

    sound, chance, refused = weights(build_cache_dir=tmp_path / "clean"), random.Random(0), 0
    started = time.monotonic()
    weights()
    seconds = time.monotonic() - started
    for name in ("calibration.jsonl", "model.safetensors") * 15:
        shutil.rmtree(model / "djl_neo_cache", ignore_errors=True)
        kept, other = (shutil.copyfile(model / name, tmp_path / copy) for copy in ("kept", "other"))
        flip_byte(other)
        swap = threading.Timer(chance.uniform(0, seconds) * chance.random(), os.replace, (other, model / name))
        swap.start()
        refused += cli.main(["build", str(model)]) != 0
        swap.join()
        os.replace(kept, model / name)
        assert weights() == sound
    assert refused
