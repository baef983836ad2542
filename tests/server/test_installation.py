"""Maven is a stand-in here, so that nothing is downloaded."""

import sys
from xml.etree import ElementTree

import pytest

from djl_neo.errors import InputError, NeoError
from djl_neo.server import installation
from djl_neo.server.installation import find_installation, find_java

NETTY = "netty-transport-native-epoll-4.1.119.Final-linux-x86_64.jar"
STANDIN_MAVEN = """
import pathlib, re, sys
pom = pathlib.Path("pom.xml").read_text()
version = re.search("serving</artifactId><version>(.*?)<", pom)[1]
with open({calls!r}, "a") as calls:
    print(version, file=calls)
pathlib.Path("lib").mkdir()
pathlib.Path("lib", f"serving-{{version}}.jar").touch()
if version not in {held!r}:
    sys.exit("[ERROR] Could not find artifact")
pathlib.Path("lib", {netty!r}).touch()
"""


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    for variable in ("DJL_SERVING_HOME", "JAVA_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(installation, "USUAL_PARENT", tmp_path / "local")


def install(folder, *jars):
    (folder / "lib").mkdir(parents=True)
    for jar in jars:
        (folder / "lib" / jar).touch()
    return folder


def install_maven(folder, *held):
    program = STANDIN_MAVEN.format(calls=str(folder / "calls"), held=held, netty=NETTY)
    (folder / "mvn").write_text(f"#!{sys.executable}\n{program}")
    (folder / "mvn").chmod(0o755)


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


def test_maven_fetches_the_newest_version_that_it_finds_once(tmp_path):
    install_maven(tmp_path, "0.34.0", "0.33.0")
    home = find_installation(None)
    assert (home / "lib/serving-0.34.0.jar").exists()
    assert find_installation(None) == home
    assert (tmp_path / "calls").read_text().split() == ["0.36.0", "0.34.0"]
    excluded = ElementTree.parse(home / "pom.xml").findall(".//exclusion/artifactId")
    assert "pytorch-model-zoo" in [artifact.text for artifact in excluded]


def test_a_failed_download_is_never_taken_for_an_installation(tmp_path):
    install_maven(tmp_path)
    with pytest.raises(NeoError, match=r"Maven could not fetch.*DJL_SERVING_HOME"):
        find_installation(None)
    assert not list((tmp_path / "cache").rglob("*.jar"))


def test_missing_tools_are_named():
    with pytest.raises(NeoError, match=r"no Maven.*--djl-home"):
        find_installation(None)
    with pytest.raises(NeoError, match="install Java 17"):
        find_java()
