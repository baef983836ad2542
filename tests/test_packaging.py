"""The package installs from a wheel and from a git URL, and works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
FROM_THIS_SOURCE_ALONE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def source(tmp_path):
    shutil.copytree(ROOT / "djl_neo", tmp_path / "source/djl_neo", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def wheel(source):
    subprocess.run([*PIP, "wheel", *FROM_THIS_SOURCE_ALONE, "--wheel-dir", source.parent, source], check=True)
    return next(source.parent.glob("djl_neo-*.whl"))


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Test"]):
        subprocess.run([*git, *command], check=True)
    return f"git+{source.as_uri()}"


def files_under(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_is_whole_and_runs(requirement, source, tiny_model, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *FROM_THIS_SOURCE_ALONE, "--target", site, requirement(source)], check=True)
    assert files_under(site / "djl_neo") == files_under(ROOT / "djl_neo")

    (tiny_model / "calibration.jsonl").unlink()  # so that the built-in text must have been installed too
    command = [site / "bin/djl-neo", "check", tiny_model, "-o", "quantize=fp8", "-o", "runtime=embedded", "--json"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    process = subprocess.run(command, cwd=tiny_model, env=environment, capture_output=True, check=True)
    assert json.loads(process.stdout)["method"] == "fp8"
