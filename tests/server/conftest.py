import os
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.server.real_server import Server
from tests.server.worker import Worker

PUBLISHED = "0.34.0"


def _unpack(jar, folder):
    with zipfile.ZipFile(jar) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith("djl_python")])
    return folder


@pytest.fixture(scope="session")
def published_engine():
    """The Python half of DJL Serving, from its published jar. Maven fetches it once for each user."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "djl_neo_tests"
    folder = cache / f"python-{PUBLISHED}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
        if not folder.is_dir():
            artifact = f"-Dartifact=ai.djl.python:python:{PUBLISHED}"
            subprocess.run(
                ["mvn", "-B", "-q", "dependency:copy", artifact, "-DoutputDirectory=."], cwd=scratch, check=True
            )
            _unpack(next(Path(scratch).rglob("python-*.jar")), Path(scratch) / "engine").rename(folder)
    return folder


@pytest.fixture(scope="session")
def installation():
    assert os.environ.get("DJL_SERVING_HOME"), "set DJL_SERVING_HOME to a DJL Serving installation"
    return Path(os.environ["DJL_SERVING_HOME"]).absolute()


@pytest.fixture(scope="session")
def installed_engine(installation, tmp_path_factory):
    return _unpack(next(installation.glob("lib/python-*.jar")), tmp_path_factory.mktemp("engine"))


@pytest.fixture
def start_worker(request):
    def start(model, environment=None, engine=None):
        worker = Worker(engine or request.getfixturevalue("published_engine"), model, environment)
        request.addfinalizer(worker.kill)
        return worker

    return start


@pytest.fixture
def start_server(request, installation):
    def start(model, environment=None):
        server = Server(installation, model, environment)
        request.addfinalizer(server.stop)
        return server

    return start
