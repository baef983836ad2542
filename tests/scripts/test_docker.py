"""The two shell scripts, over stand-ins for `docker` and for LMI's entry point. No container is started."""

import csv
import os
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def stand_in(path, body):
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return str(path)


def run(script, tmp_path, *arguments, **variables):
    environment = {"PATH": f"{tmp_path}:{os.defpath}", **variables}
    return subprocess.run([SCRIPTS / script, *arguments], env=environment, capture_output=True, text=True, timeout=30)


def docker_run(tmp_path, properties, **variables):
    stand_in(tmp_path / "docker", r'printf "%s\n" "$@"')
    folder = tmp_path / 'my "best", $model'
    folder.mkdir()
    (folder / "serving.properties").write_text(properties)
    return folder, run("docker_run.sh", tmp_path, folder, **variables)


@pytest.mark.parametrize(
    ("line", "image", "gpus"),
    [
        ("option.runtime=trtllm", "tensorrtllm", True),
        (" option.runtime : vLLM \r", "lmi", True),
        ("option.runtime=embedded", "lmi", False),
    ],
)
def test_the_folder_is_mounted_read_only_in_its_runtimes_image(tmp_path, line, image, gpus):
    folder, result = docker_run(tmp_path, f"#option.runtime=other\n{line}\n", HF_TOKEN="hf_private")
    arguments = result.stdout.splitlines()
    [mount] = csv.reader([arguments[arguments.index("--mount") + 1]])
    assert mount == ["type=bind", f"source={folder}", "target=/opt/ml/model", "readonly"]
    assert arguments[arguments.index("--publish") + 1] == "127.0.0.1:8080:8080"
    assert image in arguments[-2]
    assert ("--gpus" in arguments) == gpus
    assert "HF_TOKEN" in arguments
    assert "hf_private" not in result.stdout


def test_a_folder_without_a_runtime_needs_an_image(tmp_path):
    folder, result = docker_run(tmp_path, "engine=Python\n")
    assert (result.returncode, result.stdout) == (2, "")
    assert "set IMAGE" in result.stderr
    assert run("docker_run.sh", tmp_path, folder, IMAGE="mine").stdout.splitlines()[-2:] == ["mine", "serve"]


STOCK_ENTRY_POINT = """
echo "Setting up"; export LD_LIBRARY_PATH=/compat
[[ -z $SM_NEO_EXECUTION_CONTEXT ]] || { echo stock job; exit; }
export TENSOR_PARALLEL_DEGREE=$SM_NUM_GPUS
if [[ $1 = serve ]]; then echo server; else eval "$@"; fi
"""


@pytest.mark.parametrize(
    ("context", "output", "status"), [("1", "/compat python3 -m djl_neo neo", 3), ("", "Setting up\nserver", 0)]
)
def test_the_derived_image_runs_our_job_only_in_a_neo_context(tmp_path, context, output, status):
    stand_in(tmp_path / "python3", 'echo $LD_LIBRARY_PATH $TENSOR_PARALLEL_DEGREE python3 "$@"; exit 3')
    variables = {"LMI_ENTRYPOINT": stand_in(tmp_path / "stock", STOCK_ENTRY_POINT), "SM_NUM_GPUS": "8"}
    result = run("docker_entrypoint.sh", tmp_path, "serve", SM_NEO_EXECUTION_CONTEXT=context, **variables)
    assert (result.stdout.strip(), result.returncode) == (output, status)
