import os

import pytest

from tests.command_line import run
from tests.standins.host import host

__all__ = ["host", "run"]

ROLE = "arn:aws:iam::123456789012:role/serving"


@pytest.fixture(autouse=True)
def _no_profile(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")


@pytest.fixture
def packed(host):
    """`packed("quantize=awq")`: Llama 8B's config.json with these options, and a stand-in for the package."""

    def packed(options=""):
        lines = f"entryPoint=djl_neo runtime=vllm quantize=awq max_seq_len=4096 {options}".split()
        (host.folder / "djl_neo/__pycache__").mkdir(parents=True, exist_ok=True)
        for name in ("__init__.py", "__pycache__/x.pyc"):
            (host.folder / "djl_neo" / name).touch()
        return host.properties(*(f"option.{line}" for line in lines)).folder

    host.model("llama-8b")
    return packed


@pytest.fixture
def deploy(run):
    def deploy(folder, *flags, status=0):
        required = ["--name", "demo", "--s3-uri", "s3://bucket/models/", "--role", ROLE]
        return run("deploy", folder, *required, "--instance-type", "ml.g5.2xlarge", *flags, status=status)

    return deploy
