"""Kills, full disks, crowds and damage."""

import errno
import json
import logging
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

from djl_neo.store.entry import KINDS
from djl_neo.store.local import LocalCache
from djl_neo.store.location import Location
from tests.command_line import configure, contents, flip_byte
from tests.pipeline import doomed
from tests.standins import trtllm_build

# They hold timings.
UNSTEADY = ("report.json", "report.html", "entry.json", "djl_neo_deployment.json", "djl_neo_output.json")


class KillRange:
    """Builds that end in an engine and an output folder, so that a kill can fall in any stage."""

    def __init__(self, run, model, tmp_path):
        self.run, self.model, self.cache = run, model, model / "djl_neo_cache"
        self.output = tmp_path / "exports" / "output"
        self.arguments = ["build", model, "--output", self.output]
        self.source = contents(model)
        process, steps = doomed.start(self.arguments)
        started = time.monotonic()
        process.join()
        assert process.exitcode == 0
        self.steps, self.seconds = steps.value, time.monotonic() - started
        self.engine = (self.output / "rank0.engine").read_bytes()
        self.names = set(contents(self.output))

    def kill(self, step=None, after=None):
        """Whether the build was still running. Either way, nothing may be partial and the next start must finish."""
        shutil.rmtree(self.cache)
        shutil.rmtree(self.output)
        process, _ = doomed.start(self.arguments, killed_at=step)
        process.join(after)
        process.kill()
        process.join()

        cache = LocalCache(Location(self.cache))
        published = [(kind, folder.name) for kind in KINDS for folder in cache.folders(kind)]
        assert all(cache.find(kind, key) for kind, key in published)
        assert not os.path.lexists(self.cache / "current") or (self.cache / "current" / "rank0.engine").exists()
        assert not self.output.exists() or set(contents(self.output)) == self.names

        outcome = self.run(*self.arguments)
        assert sum(outcome.json["cached"].values()) == len(published)
        assert (self.output / "rank0.engine").read_bytes() == self.engine
        assert os.listdir(self.cache / "staging") == [] and os.listdir(self.output.parent) == ["output"]
        assert contents(self.model, but=["djl_neo_cache"]) == self.source
        return process.exitcode == -signal.SIGKILL


@pytest.fixture
def kills(run, model, tmp_path, monkeypatch):
    trtllm_build.activate(monkeypatch, tmp_path / "tensorrt")
    return KillRange(run, configure(model, runtime="trtllm"), tmp_path)


def test_a_few_kills_lose_nothing(kills):
    for share in (0.25, 0.5, 0.75, 0.9):
        assert kills.kill(step=int(kills.steps * share))


@pytest.mark.stress
def test_thirty_kills_at_random_moments_lose_nothing(kills):
    chance, killed = random.Random(0), 0
    while killed < 30:
        killed += kills.kill(after=chance.uniform(0, kills.seconds))


@pytest.mark.stress
def test_a_kill_before_any_write_loses_nothing(kills):
    landed = [kills.kill(step=step) for step in range(1, kills.steps + 1)]
    assert sum(landed) > 0.9 * kills.steps  # the count varies a little with what is remembered


def test_of_eight_starts_one_builds(model):
    command = [sys.executable, "-m", "djl_neo", "build", model, "--json"]
    starts = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(8)]
    outputs = [start.communicate() for start in starts]

    assert [start.returncode for start in starts] == [0] * 8, outputs
    results = [json.loads(out) for out, _ in outputs]
    assert len({result["deployment"] for result in results}) == 1
    for step in ("checkpoint", "deployment"):
        assert sum(not result["cached"][step] for result in results) == 1


def test_a_waiter_takes_over_from_a_lock_holder_that_dies(run, model):
    key = run("build", model).checkpoint.name
    run("cache", "prune", model, "--all")
    program = (
        "import sys; from pathlib import Path; from djl_neo.store.cache import open_cache\n"
        "cache = open_cache(None, Path(sys.argv[1]))\n"
        "with cache.building(sys.argv[2]), cache.local.staged(sys.argv[2]) as staging:\n"
        "    print(staging, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, model, key], **pipes) as holder:
        staging = holder.stdout.readline().strip()
        run("build", model, quantize="none")
        assert os.path.isdir(staging)  # a living builder's work is no leftover

        waiting = logging.Handler()
        waiting.emit = lambda record: "Waiting" in record.getMessage() and holder.kill()
        logging.getLogger("djl_neo").addHandler(waiting)
        try:
            outcome = run("build", model)
        finally:
            logging.getLogger("djl_neo").removeHandler(waiting)

    assert holder.returncode == -signal.SIGKILL
    assert outcome.checkpoint.name == key and not os.path.exists(staging)


def test_a_file_that_cannot_grow_ends_with_the_remedy(run, model):
    """The kernel refuses the write, as on a full disk, and whichever library was writing reports it in its own way."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard))
    try:
        outcome = run("build", model, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

    assert "disk" in outcome.last_line and "option.build_cache_dir" in outcome.last_line
    assert "Traceback" not in outcome.log and not list(model.glob("djl_neo_cache/*/*/*"))
    assert run("build", model).json["cached"]["checkpoint"] is False


def test_a_full_disk_does_not_stop_a_warm_start(run, model, monkeypatch):
    run("build", model)
    (model / "djl_neo_cache" / "digests.json").write_text("{ damaged")
    (model / "djl_neo_cache" / "current").unlink()

    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "mkdir", full)
    monkeypatch.setattr(shutil, "disk_usage", full)
    assert run("build", model).json["cached"] == {"checkpoint": True, "deployment": True}


def test_too_little_disk_is_refused_before_calibrating(run, model, monkeypatch, calibrations):
    usage = shutil.disk_usage(model)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))

    for command in ("check", "build"):
        assert "option.build_cache_dir" in run(command, model, status=2).last_line
    assert calibrations == []


def test_a_damaged_entry_is_built_again(run, model):
    first = run("build", model)
    sound = contents(first.deployment, but=UNSTEADY)
    flip_byte(max(first.checkpoint.glob("*.safetensors"), key=lambda path: path.stat().st_size))

    second = run("build", model)
    assert second.json["cached"] == {"checkpoint": False, "deployment": False}
    assert "does not match its digest" in second.log

    (second.deployment / "tokenizer.json").unlink()
    third = run("build", model)
    assert third.json["cached"] == {"checkpoint": True, "deployment": False}
    assert contents(third.deployment, but=UNSTEADY) == sound
