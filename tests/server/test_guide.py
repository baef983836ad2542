"""Runs the commands of docs/guide.md, from a wheel installed outside the checkout.

The fine-tune is a tiny one that is trained here. GUIDE_MODEL names a folder to copy in its place.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from djl_neo.host.processes import tethered
from tests.server.real_server import free_port
from tests.server.worker import REPOSITORY, Log
from tests.test_packaging import FROM_THIS_SOURCE_ALONE, PIP, source, wheel
from tests.tuned_model import make_tool_caller

__all__ = ["source"]

pytestmark = pytest.mark.server


def test_the_guide_runs_as_written(source, installation, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    subprocess.run([*PIP, "install", *FROM_THIS_SOURCE_ALONE, "--target", site, wheel(source)], check=True)
    if given := os.environ.get("GUIDE_MODEL"):
        shutil.copytree(given, home / "bot", ignore=shutil.ignore_patterns("serving.properties", "djl_neo_cache"))
    else:
        make_tool_caller(home / "bot")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    environment |= {"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"}

    def run(*command):
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
        print(command[-1], done.stderr, done.stdout, sep="\n")
        assert done.returncode == 0, done.stderr
        return done

    assert run(sys.executable, "-c", "import djl_neo; print(djl_neo.__file__)").stdout.startswith(str(site))
    guide = (REPOSITORY / "docs/guide.md").read_text().replace("8080", str(free_port()))
    install, *blocks = re.findall(r"^```(\w+)\n(.*?)^```", guide, re.M | re.S)
    assert install[1].startswith("pip install")
    results = []
    with ExitStack() as running:
        for language, text in blocks:
            if text.startswith("djl-neo serve"):
                server = running.enter_context(tethered(["bash", "-c", f"exec {text}"], environment, home))
                running.callback((log := Log(server.stdout)).wait_for_end)
                running.callback(server.terminate)
                log.wait_for("Serving on")
            elif language == "text":
                assert results[-1].stdout == text
                running.close()
            else:
                shell = ["bash", "-e", "-o", "pipefail"] if language == "sh" else [sys.executable]
                results.append(run(*shell, "-c", text))

    assert "Quantizing" not in log, "the server did not find what `compare` stored"
    first, second = (json.loads(done.stdout[done.stdout.index("{") :]) for done in results[-2:])
    assert "create_endpoint" in first and "djl_neo/handler.py" in first["upload"]
    assert "CANARY" in json.dumps(second["update_endpoint"])
    assert re.search(r"verdict +passed +passed", results[-1].stderr)
    assert "option.tool_call_parser=hermes" in (home / "bot-v2/serving.properties").read_text()
