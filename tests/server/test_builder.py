"""The build's child process, and MPI ranks."""

import signal

import pytest

from djl_neo.errors import InputError, NeoError
from djl_neo.server import builder
from djl_neo.server.builder import build_in_child
from djl_neo.settings.sources import load_settings
from tests.server.folders import ASYNC, Image, configure
from tests.server.worker import assert_gone, descendants
from tests.standins import trtllm_build


def test_a_failure_keeps_its_kind_and_its_message(tiny_model):
    with pytest.raises(InputError, match=r"option\.calib_dataset.*absent\.jsonl"):
        build_in_child(load_settings(str(tiny_model), {"quantize": "fp8", "calib_dataset": "absent.jsonl"}))


@pytest.fixture
def building(start_worker, tiny_model, tmp_path):
    """Rank 0 of an MPI job, in the middle of an engine build that never ends."""
    image = Image(tmp_path / "image", "trtllm")
    ranks = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "0"}
    environment = image.environment | ranks | {"STANDIN_BUILD": "hang"}
    worker = start_worker(configure(tiny_model, **ASYNC), environment)
    worker.begin_load()
    worker.log.wait_for("hanging")
    return worker, image


def test_the_build_is_no_rank_and_dies_with_its_worker(building):
    worker, image = building
    started = descendants(worker.process)
    assert int((image.folder / "pid").read_text()) in started
    (call,) = trtllm_build.calls(image.folder)
    assert not [name for name in call["environment"] if name.startswith(("OMPI_", "PMIX_", "RANK", "WORLD_SIZE"))]
    worker.process.kill()
    assert_gone(started)


def test_a_killed_build_is_explained(tiny_model, monkeypatch):
    monkeypatch.setattr(builder, "PROGRAM", f"import os; os.kill(os.getpid(), {int(signal.SIGKILL)})")
    with pytest.raises(NeoError, match=r"signal 9.*out of memory"):
        build_in_child(load_settings(str(tiny_model)))


def test_the_childs_output_gives_the_server_no_orders(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(builder, "PROGRAM", "import sys; sys.exit('[METRICS]a.b:1')")
    with pytest.raises(NeoError, match="exited with 1"):
        build_in_child(load_settings(str(tiny_model)))
    assert capsys.readouterr().out == "[metrics]a.b:1\n"


def test_a_further_rank_neither_builds_nor_loads(start_worker, tiny_model, tmp_path):
    image = Image(tmp_path / "image", "trtllm")
    worker = start_worker(configure(tiny_model, **ASYNC), image.environment | {"OMPI_COMM_WORLD_RANK": "1"})
    assert worker.load().code == 204
    assert not (tiny_model / "djl_neo_cache").exists() and not image.events("load")
