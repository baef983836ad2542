import shutil
from functools import partial

import pytest

from tests.command_line import calibrations, run
from tests.standins import spoiled_scale
from tests.tuned_model import chats, make_tuned_model, write_chats

__all__ = ["calibrations", "run"]


@pytest.fixture(scope="session")
def tuned_once(tmp_path_factory):
    return make_tuned_model(tmp_path_factory.mktemp("tuned"))


@pytest.fixture
def tuned(tuned_once, tmp_path):
    folder = shutil.copytree(tuned_once, tmp_path / "tuned")
    (folder / "serving.properties").write_text("option.runtime=embedded\n")
    return folder


@pytest.fixture
def spoil(monkeypatch):
    monkeypatch.setattr(spoiled_scale, "FACTOR", 500)
    return partial(spoiled_scale.install, layer=0)


@pytest.fixture
def held_out(tuned):
    """The rows of `held-out.jsonl`."""
    rows = chats(60, seed=1)
    write_chats(tuned / "held-out.jsonl", rows)
    return rows
