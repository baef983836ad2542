"""Runs the commands in this process, on a tiny model with few tokens."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from djl_neo import cli

QUICK = {"runtime": "embedded", "quantize": "fp8", "calib_size": 8, "calib_max_seq_length": 48, "eval_size": 2}


@dataclass
class Outcome:
    status: int
    json: dict
    log: str

    @property
    def last_line(self):
        return self.log.splitlines()[-1]

    @property
    def deployment(self):
        return Path(self.json["deployment"])

    @property
    def checkpoint(self):
        return Path(self.json["checkpoint"])


def flags(options):
    return [part for name, value in options.items() for part in ("-o", f"{name}={value}")]


def configure(model, **options):
    lines = {"engine": "Python", "option.entryPoint": "djl_neo"}
    lines |= {f"option.{name}": value for name, value in (QUICK | options).items()}
    (model / "serving.properties").write_text("".join(f"{key}={value}\n" for key, value in lines.items()))
    return model


def contents(folder, but=()):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    named = ((path.relative_to(folder), path) for path in files)
    return {str(name): path.read_bytes() for name, path in named if name.parts[0] not in but}


def flip_byte(path):
    """In the middle, with the size and the modification time as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 4 * 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(tiny_model):
    return configure(tiny_model)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """`run("build", model, max_kl=1)`: keywords are options. The command must exit with `status`."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))

    def run(*arguments, status=0, **options):
        capsys.readouterr()
        ended = cli.main([*map(str, arguments), *flags(options), "--json"])
        out, log = capsys.readouterr()
        assert ended == status, log
        return Outcome(ended, json.loads(out), log)

    return run


@pytest.fixture
def calibrations(monkeypatch):
    """Records the methods of each calibration pass, which still takes place."""
    from djl_neo.pipeline import quantize

    passes, real = [], quantize.build_checkpoints

    def recorded(folder, targets, *arguments):
        passes.append([recipe.method for recipe, _ in targets])
        return real(folder, targets, *arguments)

    monkeypatch.setattr(quantize, "build_checkpoints", recorded)
    return passes
