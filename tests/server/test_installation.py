"""DJL's download site is a file server on loopback here."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from djl_neo.errors import InputError, NeoError
from djl_neo.server import installation
from djl_neo.server.installation import find_installation, find_java
from djl_neo.store.digests import hash_file

NETTY = "netty-transport-native-epoll-4.1.119.Final-linux-x86_64.jar"
JARS = ("serving-0.36.0.jar", NETTY, "pytorch-model-zoo-0.36.0.jar")


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    for variable in ("DJL_SERVING_HOME", "JAVA_HOME", "DJL_SERVING_URL", "DJL_SERVING_SHA256"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(installation, "RELEASE_URL", (tmp_path / "unpublished").as_uri())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(installation, "USUAL_PARENT", tmp_path / "local")


def install(folder, *jars):
    (folder / "lib").mkdir(parents=True)
    for jar in jars:
        (folder / "lib" / jar).touch()
    return folder


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Publishes a release in the given kind of archive, and returns that file."""
    (tmp_path / "site").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def publish(kind, jars=JARS):
        install(tmp_path / "release/serving-0.36.0", *jars)
        archive = Path(shutil.make_archive(tmp_path / "site/serving-0.36.0", kind, tmp_path / "release"))
        monkeypatch.setattr(installation, "RELEASE_URL", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        monkeypatch.setattr(installation, "RELEASE_SHA256", hash_file(archive))
        return archive

    yield publish
    server.shutdown()
    server.server_close()


def test_the_flag_beats_the_variable_which_beats_the_newest_usual_place(tmp_path, monkeypatch):
    usual = [install(tmp_path / f"local/djl-serving-{v}", f"serving-{v}.jar", NETTY) for v in ("0.9.0", "0.36.0")]
    named, flagged = (install(tmp_path / name, "serving-0.33.0-SNAPSHOT.jar", NETTY) for name in "ab")
    assert find_installation(None) == usual[1]
    monkeypatch.setenv("DJL_SERVING_HOME", str(named))
    assert find_installation(None) == named
    assert find_installation(flagged) == flagged


@pytest.mark.parametrize(
    ("jars", "cause"),
    [([], "has no lib/serving"), (["serving-0.32.0.jar", NETTY], "0.33 or later"), (["serving-0.36.0.jar"], "Netty")],
)
def test_a_named_folder_that_cannot_serve_is_refused_and_nothing_replaces_it(tmp_path, jars, cause):
    install(tmp_path / "local/djl-serving-0.36.0", "serving-0.36.0.jar", NETTY)
    with pytest.raises(InputError, match=f"--djl-home .*named .*{cause}"):
        find_installation(install(tmp_path / "named", *jars))


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_release_is_downloaded_once_without_its_other_engines(site, kind):
    archive = site(kind)
    home = find_installation(None)
    assert {jar.name for jar in home.glob("lib/*")} == set(JARS[:2])
    archive.unlink()
    assert find_installation(None) == home


def test_a_mirror_is_checked_only_against_a_checksum_of_its_own(site, monkeypatch, caplog):
    monkeypatch.setenv("DJL_SERVING_URL", site("zip").as_uri())
    with monkeypatch.context() as patch, pytest.raises(NeoError, match="SHA-256 is not 00"):
        patch.setenv("DJL_SERVING_SHA256", "00")
        find_installation(None)
    assert find_installation(None).is_dir() and "was not checked" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "cause"), [(Path.unlink, "404"), (lambda archive: archive.write_bytes(b"<html>"), "SHA-256")]
)
def test_a_failed_download_is_one_line_and_no_installation(site, tmp_path, spoil, cause):
    spoil(site("tar"))
    with pytest.raises(NeoError, match=f"^No DJL Serving installation.*{cause}.*DJL_SERVING_HOME$"):
        find_installation(None)
    assert not list((tmp_path / "cache").rglob("*.jar"))


def test_missing_java_is_named():
    with pytest.raises(NeoError, match="install Java 17"):
        find_java()
