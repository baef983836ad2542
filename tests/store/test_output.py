import os

import pytest

from djl_neo.errors import InputError
from djl_neo.store import digests
from djl_neo.store.output import check_output, filled
from tests.command_line import contents


def fill(output, **files):
    with filled(output) as staging:
        for name, text in files.items():
            (staging / name).write_text(text)


@pytest.fixture(params=["renamed", "in place"])
def output(request, tmp_path, monkeypatch):
    folder = tmp_path / "output"
    if request.param == "in place":
        folder.mkdir()
        monkeypatch.chdir(folder)
    return folder


def test_our_own_folder_is_replaced_whole(output):
    fill(output, a="1", b="1")
    fill(output, a="2")

    assert sorted(os.listdir(output)) == ["a", "djl_neo_output.json"] and (output / "a").read_text() == "2"
    assert os.listdir(output.parent) == ["output"]


def test_a_failure_leaves_the_earlier_output(output):
    fill(output, a="1")
    before = contents(output)
    with pytest.raises(OSError, match="full"), filled(output) as staging:
        (staging / "a").write_text("2")
        raise OSError("full")

    assert contents(output.parent) == {f"output/{name}": text for name, text in before.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda output: (output / "notes").write_text("mine"), "notes, which was added"),
        (lambda output: (output / "data").symlink_to(output.parent), "data, which was added"),
        (lambda output: (output / "a").write_text("2"), "a, which was changed"),
        (lambda output: (output / "djl_neo_output.json").unlink(), "did not put there"),
    ],
)
def test_the_users_work_is_never_overwritten(output, change, message):
    fill(output, a="1")
    change(output)
    before = sorted(os.listdir(output)), (output / "a").read_text()

    with pytest.raises(InputError, match=message):
        fill(output, a="3")
    assert (sorted(os.listdir(output)), (output / "a").read_text()) == before


def test_two_writers_do_not_mix(output):
    with filled(output) as staging:
        (staging / "a").write_text("first")
        with pytest.raises(InputError, match="Another process"):
            fill(output, a="second")
    assert (output / "a").read_text() == "first"


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    fill(tmp_path / "link", a="1")

    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk" / "a").read_text() == "1"


def test_an_earlier_output_is_hashed_once(output, monkeypatch):
    fill(output, a="1")
    hashed, real = [], digests.hash_file
    monkeypatch.setattr(digests, "hash_file", lambda path: hashed.append(path) or real(path))
    monkeypatch.setattr(digests, "_is_settled", lambda changed: True)
    check_output(output)
    fill(output, a="2")

    assert hashed.count(output / "a") == 1
