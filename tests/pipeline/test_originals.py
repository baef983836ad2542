"""How much of the original weights a start downloads and hashes."""

import json
import shutil

import pytest
from huggingface_hub import HfApi, constants, file_download, hf_hub_url
from safetensors.torch import load_file, save_file

from djl_neo.progress import Progress
from djl_neo.store import digests
from tests.command_line import QUICK, contents, flip_byte
from tests.standins import hub

NAME = "some/model"
HIT = {"checkpoint": True, "deployment": True}


def shard(model):
    """Into three files: what is outside the layers, and each layer."""
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    files = {name: f"model-{int(name.split('.')[2]) + 2 if '.layers.' in name else 1}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, model / file, {"format": "pt"})
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


class Fleet:
    """Replicas of one Hub model. They share a build cache, and each has a Hub cache of its own."""

    def __init__(self, run, model, tmp_path, monkeypatch):
        self.run, self.tmp_path, self.monkeypatch, self.sent, self.replicas = run, tmp_path, monkeypatch, [], 0
        self.files = contents(model, but=["serving.properties", "calibration.jsonl"])
        self.options = QUICK | {"calib_dataset": model / "calibration.jsonl", "build_cache_dir": tmp_path / "cache"}

    def new_replica(self):
        self.replicas += 1
        self.monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.tmp_path / f"hub{self.replicas}"))
        self.sent.clear()

    def start(self, **options):
        return self.run("build", NAME, **self.options | options)

    @property
    def weights_sent(self):
        return sorted(name for name in self.sent if name.endswith(".safetensors"))


@pytest.fixture
def fleet(run, model, tmp_path, monkeypatch):
    shard(model)
    fleet = Fleet(run, model, tmp_path, monkeypatch)
    with hub.serve({NAME: fleet.files}, fleet.sent) as address:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for module in (constants, file_download):  # older clients keep a copy in the latter
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        for name, value in {
            "ENDPOINT": address,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        assert hf_hub_url(NAME, "config.json").startswith(address) and HfApi().endpoint == address
        fleet.new_replica()
        yield fleet


def test_a_replica_finds_what_a_folder_of_the_same_files_built_without_fetching_weights(run, model, fleet, monkeypatch):
    built = run("build", model, **fleet.options)
    for deployment in (fleet.tmp_path / "cache" / "deployments").iterdir():
        shutil.rmtree(deployment)  # as a bucket has none

    replica = fleet.start(require_cached="true")
    assert (replica.checkpoint, fleet.weights_sent) == (built.checkpoint, [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fleet.start().json["cached"] == HIT  # from the listing that it kept


def test_weights_are_fetched_on_a_miss_unless_calibrating_is_forbidden(fleet):
    assert "forbids calibrating" in fleet.start(require_cached="true", status=2).last_line
    assert fleet.weights_sent == []
    first = fleet.start()
    assert fleet.weights_sent == [f"model-{number}.safetensors" for number in (1, 2, 3)]
    fleet.new_replica()
    assert (fleet.start().checkpoint, fleet.weights_sent) == (first.checkpoint, [])


def test_a_build_is_stored_under_the_bytes_that_arrived(run, model, fleet, monkeypatch):
    listed = {name: hub.entry_of(name, data) for name, data in fleet.files.items()}
    monkeypatch.setattr(hub, "entry_of", lambda name, _: listed[name])
    flip_byte(model / "model-3.safetensors")
    fleet.files["model-3.safetensors"] = (model / "model-3.safetensors").read_bytes()

    outcome = fleet.start()
    inputs = json.loads((outcome.checkpoint / "entry.json").read_text())["inputs"]
    assert inputs["model"]["model-3.safetensors"] == digests.hash_file(model / "model-3.safetensors")
    assert "model-3.safetensors is not the file that the Hub lists" in outcome.log


def test_a_hub_that_lists_no_digests_still_hits(run, model, fleet, monkeypatch):
    real = hub.entry_of
    monkeypatch.setattr(hub, "entry_of", lambda name, data: real(name, data) | {"lfs": None})
    built = run("build", model, **fleet.options)
    assert (fleet.start().checkpoint, len(fleet.weights_sent)) == (built.checkpoint, 3)


def test_a_shard_is_hashed_when_the_build_reaches_it_unless_an_entry_could_match(run, model, monkeypatch):
    events, hash_file = [], digests.hash_file

    def hashing(path):
        events.extend([path.stem] * path.name.startswith("model-"))
        return hash_file(path)

    monkeypatch.setattr(digests, "hash_file", hashing)
    monkeypatch.setattr(digests, "_is_settled", lambda changed: True)
    monkeypatch.setattr(Progress, "show", lambda _, done: events.append(done))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # a GPU reads a layer ahead
    shard(model)
    first = run("build", model)
    assert events == ["model-1", "model-2", 1, "model-3", 2]

    events.clear()
    for file in model.glob("*.safetensors"):
        file.touch()
    assert run("build", model).checkpoint == first.checkpoint
    assert sorted(events) == ["model-1", "model-2", "model-3"]

    events.clear()
    for file in model.glob("*.safetensors"):  # a new fine-tune in the same folder
        flip_byte(file)
    assert run("build", model).checkpoint != first.checkpoint
    assert events == ["model-1", "model-2", 1, "model-3", 2]
