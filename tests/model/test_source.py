"""Hub models, with stand-ins for the Hub client's two downloads."""

import shutil

import huggingface_hub

from djl_neo.model.source import ModelSource
from tests.tiny_models import make_model

OLD, NEW = "a" * 40, "b" * 40


def test_the_weights_come_from_the_commit_whose_config_was_checked(tmp_path, monkeypatch):
    shutil.copytree(make_model(tmp_path / OLD), tmp_path / NEW)
    branches = {"release": OLD}

    def snapshot_stand_in(_, revision, **__):
        return tmp_path / branches.get(revision, revision)

    def file_stand_in(name, file, revision):
        return snapshot_stand_in(name, revision) / file

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_stand_in)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", file_stand_in)
    source = ModelSource("some/model", "release")
    source.config()
    branches["release"] = NEW
    assert source.folder() == tmp_path / OLD
    assert ModelSource("some/model", "release").folder() == tmp_path / NEW
