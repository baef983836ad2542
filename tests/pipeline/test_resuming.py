"""A build that is stopped goes on from its saved state."""

import errno
import os
import shutil
import stat

import pytest
import torch

from djl_neo.checkpoint import writer
from djl_neo.progress import Progress
from djl_neo.quantize import snapshots
from djl_neo.store.cache import Cache, open_cache
from tests.architectures import save_architecture
from tests.command_line import configure, contents, flip_byte
from tests.tiny_models import make_model

SMALL = {"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 128}
RESUMED = "Resuming an interrupted build"


@pytest.fixture
def model(model):
    return make_model(model, **SMALL)


@pytest.fixture
def interrupt(run, monkeypatch):
    """Stops a build as SIGTERM does, with one layer written since its last save. Returns what it leaves."""
    monkeypatch.setattr(snapshots, "_SHARE_OF_TIME", 1e6)

    def interrupt(model, after=2, **options):
        def show(progress, done):
            if progress.label == "Quantizing layer" and done == after:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Progress, "show", show)
            run("build", model, status=1, **options)
        (folder,) = model.glob("djl_neo_cache/unfinished/*")
        return folder

    return interrupt


def result(outcome):
    report = outcome.json["report"]
    figures = {name: report.get(name) for name in ("quality", "budget", "starved_experts")}
    return contents(outcome.checkpoint, but=["report.json", "report.html", "entry.json"]), figures


def uninterrupted(run, model, **options):
    expected = result(run("build", model, **options))
    shutil.rmtree(model / "djl_neo_cache")
    return expected


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (None, {"quantize": "awq", "rounding": "thorough", "bits_per_weight": 5.5}),
        ("qwen3-moe", {"quantize": "nvfp4", "head_format": "int4", "embedding_format": "int8"}),
        pytest.param("shared-kv", {}, marks=pytest.mark.transformers5),
    ],
)
def test_a_resumed_build_has_the_same_bytes_and_figures(run, model, interrupt, monkeypatch, architecture, options):
    if architecture:
        save_architecture(model, architecture)
    monkeypatch.setattr(writer, "_SHARD_BYTES", 100_000)
    configure(model, max_kl=100, **options)
    expected, after = uninterrupted(run, model), 3 if architecture == "shared-kv" else 2
    interrupt(model, after)
    monkeypatch.setattr("djl_neo.quantize.gradients._last_gradient", None)  # no backward pass is repeated
    outcome = run("build", model)
    assert f"{RESUMED}, after {after - 1} of" in outcome.log
    assert result(outcome) == expected
    assert not list(model.glob("djl_neo_cache/unfinished/*"))


def test_it_goes_on_from_a_new_copy_of_the_weights_and_after_its_files_were_finished(
    run, model, interrupt, monkeypatch
):
    def killed(*_):
        raise KeyboardInterrupt

    expected = uninterrupted(run, model)
    interrupt(model)
    shutil.copyfile(model / "model.safetensors", model / "copy")
    (model / "copy").replace(model / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "commit", killed)
        assert f"{RESUMED}, after 1 of" in run("build", model, status=1).log
    outcome = run("build", model)
    assert f"{RESUMED}, after 2 of" in outcome.log and result(outcome) == expected


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("change", ["weights", "state", "shard", "release", "format", "planted"])
def test_a_state_is_not_used_after_a_change(run, model, interrupt, monkeypatch, change):
    folder = interrupt(model)
    (state,), (shard,) = folder.glob("rank-0/state-*"), folder.glob("checkpoint-0/*")
    if change == "weights":  # by a byte that no fingerprint samples
        data = bytearray((model / "model.safetensors").read_bytes())
        data[-2] ^= 1
        (model / "model.safetensors").write_bytes(data)
    elif change == "release":
        monkeypatch.setattr(snapshots, "_software", lambda: ["other"])
    elif change == "format":
        monkeypatch.setattr(snapshots, "FORMAT_VERSION", 2)
    elif change == "planted":
        torch.save(Planted(model / "ran"), state)
    else:
        flip_byte(state if change == "state" else shard)
    log = run("build", model).log
    assert "cannot be continued" in log and RESUMED not in log and not (model / "ran").exists()


def test_a_state_is_private_serves_no_other_request_and_is_pruned(run, model, interrupt):
    folder = interrupt(model)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.glob("rank-0/*"))] == [0o700, 0o600]
    assert RESUMED not in run("build", model, random_seed=7).log
    assert "unfinished" in [entry["kind"] for entry in run("cache", "list", model).json["entries"]]
    with open_cache(None, model).local.locked(folder.name):  # as its build would hold it
        assert len(run("cache", "prune", model).json["in_use"]) == 1 and folder.exists()
    assert [entry["kind"] for entry in run("cache", "prune", model).json["removed"]] == ["unfinished"]
    assert not folder.exists()

    os.utime(folder := interrupt(model), (0, 0))
    open_cache(None, model)
    assert not folder.exists()


def test_a_link_among_the_saved_files_is_not_followed(run, model, interrupt, tmp_path):
    folder, elsewhere = interrupt(model) / "checkpoint-0", tmp_path / "elsewhere"
    folder.rename(elsewhere)
    folder.symlink_to(elsewhere)
    before = contents(elsewhere)
    assert RESUMED not in run("build", model).log and contents(elsewhere) == before


def test_a_state_that_does_not_fit_on_the_disk_does_not_stop_the_build(run, model, interrupt, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(snapshots, "_write", full)
    assert run("build", model).log.count("cannot be saved") == 1


def test_saving_takes_under_a_twentieth_of_the_time(run, model, monkeypatch):
    """On a clock by which a layer takes 10 s and a save 0.7 s."""
    now, saves, write = [0.0], [], snapshots._write

    def slow_write(*arguments):
        now[0] += 0.7
        saves.append(now[0])
        write(*arguments)

    monkeypatch.setattr(
        snapshots, "time", type("Clock", (), {"monotonic": lambda: now[0], "time_ns": snapshots.time.time_ns})
    )
    monkeypatch.setattr(snapshots, "_write", slow_write)
    monkeypatch.setattr(Progress, "show", lambda *_: now.__setitem__(0, now[0] + 10))
    run("build", make_model(model, **SMALL | {"num_hidden_layers": 8}), max_kl=100)
    assert 3 <= len(saves) < 0.05 * now[0] / 0.7
