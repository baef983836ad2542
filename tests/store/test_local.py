import hashlib
import json
import os
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from djl_neo import __version__
from djl_neo.errors import NeoError
from djl_neo.store import digests
from djl_neo.store.cache import copy_entry, open_cache
from djl_neo.store.entry import CHECKPOINTS, DEPLOYMENTS, changed_inputs, is_inside, make_key
from djl_neo.store.location import locate

INPUTS = {"weights": "abc", "shape": {"degree": 2}}
KEY = make_key(INPUTS)


@pytest.fixture
def cache(tmp_path):
    return open_cache(str(tmp_path / "cache"), None)


@pytest.fixture
def entry(cache):
    with cache.building(KEY), cache.local.staged(KEY) as staging:
        (staging / "inner").mkdir()
        (staging / "inner" / "weights").write_bytes(b"12345")
        return cache.commit(staging, CHECKPOINTS, INPUTS)


def test_the_stored_format_does_not_drift(entry):
    assert json.loads((entry.folder / "entry.json").read_text()) == {
        "format_version": 1,
        "kind": "checkpoints",
        "key": hashlib.sha256(b'[1, {"shape": {"degree": 2}, "weights": "abc"}]').hexdigest()[:32],
        "inputs": INPUTS,
        "files": {"inner/weights": {"sha256": hashlib.sha256(b"12345").hexdigest(), "size": 5}},
        "release": __version__,
    }


def edit(entry, **changes):
    manifest = entry.folder / "entry.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def link_out(entry, outside):
    (entry.folder / "inner" / "weights").unlink()
    (entry.folder / "inner" / "weights").symlink_to(outside)


DAMAGE = {
    "has 2 bytes": lambda entry, _: (entry.folder / "inner" / "weights").write_bytes(b"12"),
    "does not match": lambda entry, _: (entry.folder / "inner" / "weights").write_bytes(b"12045"),
    "is missing": lambda entry, _: (entry.folder / "inner" / "weights").unlink(),
    "cannot be read": lambda entry, _: (entry.folder / "entry.json").write_text("[" * 100_000),
    "is not in entry.json": lambda entry, _: (entry.folder / "old.safetensors").touch(),
    "has format 2": lambda entry, _: edit(entry, format_version=2),
    "another entry": lambda entry, _: edit(entry, inputs={}),
    "(at files)": lambda entry, _: edit(entry, files=[]),
    "(at files.inner/weights)": lambda entry, _: edit(entry, files={"inner/weights": 5}),
    "'../../../outside', which is outside": lambda entry, _: edit(
        entry, files={"../../../outside": entry.files["inner/weights"]}
    ),
    "outside its folder": lambda entry, outside: edit(entry, files={str(outside): entry.files["inner/weights"]}),
    "a link that leads outside": link_out,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_its_removal_stays_inside(cache, entry, tmp_path, caplog, message):
    outside = tmp_path / "outside"
    outside.write_bytes(b"12345")
    assert cache.local.find(CHECKPOINTS, KEY) == entry
    cache.local.digests = digests.Digests(tmp_path / "another host's memory")

    DAMAGE[message](entry, outside)
    assert cache.local.find(CHECKPOINTS, KEY) is None
    assert message in caplog.text
    cache.local.remove(CHECKPOINTS, KEY)
    assert not entry.folder.exists() and outside.read_bytes() == b"12345"


def test_a_copied_entry_is_found_in_its_new_cache(entry, tmp_path):
    copy_entry(entry.folder, tmp_path / "shipped")
    assert open_cache(str(tmp_path / "shipped"), None).local.find(CHECKPOINTS, KEY).files == entry.files


def test_discarding_names_a_deployment_that_is_read_only(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with cache.building(KEY), cache.local.staged(KEY) as staging:
        folder = cache.commit(staging, DEPLOYMENTS, INPUTS).folder
    cache.local.folder.chmod(0o555)
    kept = open_cache(str(cache.local.folder), None).discard(folder)
    cache.local.folder.chmod(0o755)
    assert kept == folder
    assert cache.discard(folder) is None and not folder.exists()


def test_a_file_written_a_moment_ago_is_not_remembered(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"a")
    memory = digests.Digests(tmp_path / "digests.json")

    monkeypatch.setattr(digests.time, "time_ns", lambda: path.stat().st_ctime_ns + 1000)
    assert memory.of([path]) == {path: hashlib.sha256(b"a").hexdigest()} and not memory.learned
    monkeypatch.setattr(digests.time, "time_ns", lambda: path.stat().st_ctime_ns + 3 * 10**9)
    memory.of([path])
    assert list(memory.learned) == [str(path)]


def test_where_the_cache_lies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))

    assert locate(None, tmp_path).folder == tmp_path / "djl_neo_cache"
    assert locate("../shared", tmp_path / "model").folder == tmp_path / "shared"
    assert locate(None, None).folder == tmp_path / "user" / "djl_neo"
    assert (locate("s3://b/p", tmp_path).folder, locate("s3://b/p", tmp_path).bucket) == (
        tmp_path / "djl_neo_cache",
        "s3://b/p",
    )
    assert os.listdir(tmp_path) == []


def test_scratch_space_that_is_not_our_own_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "model").mkdir(0o555)
    (tmp_path / f"djl_neo_cache-{os.getuid()}").symlink_to(tmp_path)

    with pytest.raises(NeoError, match="not this user's folder"):
        locate(None, tmp_path / "model")


@given(st.lists(st.sampled_from(["a", "..", ".", "", "b.c", "..a"]), min_size=1, max_size=5).map("/".join))
def test_an_accepted_name_stays_inside(name):
    assert is_inside(name) == (os.path.normpath(os.path.join("/entry", name)) == f"/entry/{name}")


LEAVES = st.one_of(st.integers(0, 2), st.sampled_from(["a", "b"]))
TREES = st.dictionaries(st.sampled_from("xyz"), LEAVES | st.dictionaries(st.sampled_from("xy"), LEAVES))


@given(TREES, TREES)
def test_a_miss_always_has_a_cause(old, new):
    assert bool(changed_inputs(old, new)) == (make_key(old) != make_key(new))
