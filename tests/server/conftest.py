import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

from tests.server.real_server import Server
from tests.server.worker import Worker

PUBLISHED = "0.34.0"
ON_A_CPU = {
    "SERVING_FEATURES": "vllm",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "AWS_DEFAULT_REGION": "us-east-1",
}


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


@pytest.fixture(scope="session")
def python():
    assert os.environ.get("LMI_PYTHON"), "run these with `make test-lmi`"
    return os.environ["LMI_PYTHON"]


@pytest.fixture(scope="session")
def lmi(python, installation, installed_engine, tmp_path_factory):
    """The server unpacks its jar's handlers only where it finds none, so LMI's are put there first."""
    where = "import importlib.util as u; print(u.find_spec('djl_python').submodule_search_locations[0])"
    handlers = subprocess.run([python, "-c", where], capture_output=True, text=True, check=True).stdout.strip()
    with zipfile.ZipFile(next(installation.glob("lib/python-*.jar"))) as jar:
        version = jar.read("native/lib/python.properties").decode().partition("version=")[2].split()[0]
    cache = tmp_path_factory.mktemp("cache")
    shutil.copytree(handlers, cache / "python" / version / "djl_python")
    shutil.copy(installed_engine / "djl_python_engine.py", cache / "python" / version)
    return ON_A_CPU | {"PYTHON_EXECUTABLE": python, "DJL_CACHE_DIR": str(cache)}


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
