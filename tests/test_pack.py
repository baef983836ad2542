import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from djl_neo import cli
from djl_neo.calibration.source import find_data
from djl_neo.settings.properties import read_properties
from djl_neo.store.files import list_files
from tests.s3_server import BUCKET, running_s3

IMAGE_PACKAGES = ("torch", "transformers", "safetensors", "datasets", "pydantic", "filelock", "jinja2")
RECIPE = "option.quantize=smoothquant\noption.calib_size=4\noption.calib_max_seq_length=64\noption.eval_size=2\n"


@pytest.fixture
def model(tiny_model):
    (tiny_model / "serving.properties").write_text(RECIPE)
    return tiny_model


@pytest.fixture
def packed(tmp_path):
    return tmp_path / "packed"


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        ended = cli.main([*map(str, arguments), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert ended == status, result
        return result

    return run


def properties_of(folder):
    return read_properties(folder / "serving.properties")


def image_site_packages(folder):
    """A site-packages of links to the images' packages and what those require, and to nothing else."""
    folder.mkdir()
    waiting, seen = [Requirement(name) for name in IMAGE_PACKAGES], set()
    while waiting:
        wanted = waiting.pop()
        distribution = importlib.metadata.distribution(wanted.name)
        for extra in {"", *wanted.extras}:
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                required = map(Requirement, distribution.requires or [])
                waiting += [other for other in required if not other.marker or other.marker.evaluate({"extra": extra})]
        for name in {file.parts[0] for file in distribution.files} - {"..", *os.listdir(folder)}:
            (folder / name).symlink_to(distribution.locate_file(name))
    return folder


def test_a_packed_folder_builds_and_answers_with_only_the_images_packages(command, model, packed, tmp_path):
    arguments = ["--prompt", "the river", "--max-new-tokens", "4"]
    command("pack", model, "--output", packed)
    shutil.rmtree(model)
    container = packed.rename(tmp_path / "container")
    site = image_site_packages(tmp_path / "site")
    assert not {"djl_neo", "compressed_tensors", "boto3", "pytest"} & set(os.listdir(site))

    # -S leaves out the real site-packages, and with it any installed djl_neo.
    result = subprocess.run(
        [sys.executable, "-S", "-m", "djl_neo", "generate", ".", *arguments, "--json"],
        cwd=container,
        env={"PYTHONPATH": str(site), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["token_ids"]) == 4
    assert json.loads((container / "djl_neo_cache/current/report.json").read_text())["method"] == "smoothquant_int8"
    assert (container / "djl_neo/calibration/builtin").is_dir()


def test_weights_and_data_from_elsewhere_come_along_and_keep_their_cache_key(command, model, packed, tmp_path):
    home, cache = tmp_path / "home", f"build_cache_dir={tmp_path / 'cache'}"
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows.jsonl").write_text((model / "calibration.jsonl").read_text().replace("river", name))
    home.mkdir()
    data = f"option.calib_dataset=../train\noption.eval_dataset={tmp_path}/test/rows.jsonl\n"
    (home / "serving.properties").write_text(f"{RECIPE}option.model_id={model}\n{data}")
    command("build", home, "-o", cache)
    command("pack", home, "--output", packed, "-o", cache)
    for folder in (home, model, tmp_path / "train", tmp_path / "test"):
        shutil.rmtree(folder)

    assert str(tmp_path) not in (packed / "serving.properties").read_text()
    assert command("build", packed, "-o", cache, "-o", "require_cached=true")["cached"]["checkpoint"]


def test_built_packs_the_checkpoint_and_neither_the_source_nor_the_text(command, model, packed, monkeypatch):
    built = command("build", model)
    assert command("pack", model, "--output", packed, "--built")["method"] == "smoothquant_int8"

    for weights in Path(built["checkpoint"]).glob("*.safetensors"):
        assert (packed / weights.name).read_bytes() == weights.read_bytes()
    assert not (packed / "calibration.jsonl").exists()
    assert not [key for key in properties_of(packed) if "calib" in key]
    monkeypatch.setenv("OPTION_QUANTIZE", "awq")  # the endpoint's environment must not reopen the choice
    served = command("build", packed, "-o", "require_cached=true")["report"]
    assert (served["method"], served["quality"]) == ("smoothquant_int8", built["report"]["quality"])


def test_a_finished_deployment_gains_the_package(command, model, packed, tmp_path):
    command("build", model, "--output", tmp_path / "deployment")
    command("pack", tmp_path / "deployment", "--output", packed)
    assert (packed / "djl_neo/handler.py").is_file()
    assert command("build", packed)["deployment"] == str(packed)


@pytest.mark.parametrize(
    ("runtime", "backend", "workers"),
    [("trtllm", "pytorch", None), ("vllm", None, None), ("embedded", None, "1"), ("auto", "pytorch", None)],
)
def test_the_lines_that_each_image_needs(command, model, packed, runtime, backend, workers):
    own = "engine=MPI\noption.rolling_batch=trtllm\noption.model_loading_timeout=900\noption.note=a\\\\b \\u00e9\n"
    own += "option.pass_through=note\n"
    (model / "serving.properties").write_text(RECIPE + own)
    command("pack", model, "--output", packed, "-o", f"runtime={runtime}")
    properties = properties_of(packed)
    assert (properties.get("option.backend"), properties.get("maxWorkers")) == (backend, workers)
    expected = {
        "engine": "Python",
        "option.entryPoint": "djl_neo",
        "option.rolling_batch": "disable",
        "option.async_mode": "true",
        "option.model_loading_timeout": "900",
        "option.note": "a\\b é",
    }
    assert properties.items() >= expected.items()
    assert (model / "serving.properties").read_text() == RECIPE + own


def test_the_servers_files_are_packed_and_private_ones_are_not(command, model, packed, monkeypatch):
    wanted = {"model.py", "helpers/__init__.py", "adapters/a/adapter_config.json", "prompts/chat.jinja"}
    private = {".env", "credentials.json", "old/model.safetensors", "prompts/draft.txt", "djl_neo_cache/x"}
    for name in wanted | private:
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text("{}")
    monkeypatch.setenv("OPTION_HF_TOKEN", "hf_private")
    command("pack", model, "--output", packed, "-o", "quantize=fp8", "-o", "chat_template=prompts/chat.jinja")
    assert {*list_files(packed)} & (wanted | private) == wanted
    assert "hf_private" not in (packed / "serving.properties").read_text()


@pytest.mark.oracle
def test_data_in_a_bucket_becomes_a_file_with_the_same_rows(command, model, packed, monkeypatch):
    rows = [{"id": 1, "body": "plain é text"}, {"id": 2, "body": [{"role": "user", "content": "Hello"}]}]
    with running_s3(monkeypatch) as s3:
        s3.put_object(Bucket=BUCKET, Key="rows.jsonl", Body="\n".join(map(json.dumps, rows)))
        address = f"s3://{BUCKET}/rows.jsonl"
        expected = list(find_data(address, None, None, column="body").rows())
        command("pack", model, "--output", packed, "-o", f"calib_dataset={address}", "-o", "calib_column=body")
    properties = properties_of(packed)
    assert "option.calib_column" not in properties
    assert list(find_data(properties["option.calib_dataset"], packed, None).rows()) == expected


def test_a_refusal_leaves_nothing_behind_and_no_folder_is_overwritten(command, model, packed):
    assert (
        "smoothquant_alpha"
        in command("pack", model, "--output", packed, "-o", "smoothquant_alpha=3", status=2)["error"]
    )
    native = ["-o", "runtime=trtllm", "-o", "quantizer=tensorrt_llm", "-o", "trust_remote_code=true"]
    assert "without --built" in command("pack", model, "--output", packed, "--built", *native, status=2)["error"]
    assert not packed.exists()
    before = list_files(model)
    assert "would destroy" in command("pack", model, "--output", model, status=2)["error"]
    assert list_files(model) == before
