"""Two nodes under torchrun that share no folder, with gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.command_line import configure
from tests.tiny_models import make_model


@pytest.fixture
def two_nodes(model, tmp_path_factory, tmp_path):
    """Only the first has the model. Returns its output and log, and the files left on the second."""
    configure(make_model(model, "mixtral", intermediate_size=128, num_hidden_layers=3), quantize="awq", max_kl=1)
    homes = tmp_path, tmp_path_factory.mktemp("second-node")

    def two_nodes(*options, killed_after="", on_second=1):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        shared = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "DJL_NEO_THREADS": "1"}
        shared |= {"PYTHONPATH": str(Path(__file__).parents[2]), "KILLED_AFTER": killed_after}
        nodes = []
        for rank, home in enumerate(homes):
            command = [f"--master-port={port}", f"--node-rank={rank}", f"--nproc-per-node={on_second if rank else 1}"]
            own = {"XDG_CACHE_HOME": str(home), "HIDDEN": str(homes[1 - rank])}
            nodes.append(
                subprocess.Popen(
                    [*torchrun, *command, "-m", "tests.standins.other_node", "build", model, *options, "--json"],
                    cwd=home,
                    env=os.environ | shared | own,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        try:
            (out, log), (_, second_log) = (node.communicate(timeout=300) for node in nodes)
        finally:
            for node in nodes:
                node.terminate()
        assert [node.returncode == 0 for node in nodes] == [not killed_after] * 2, (log + second_log)[:3000]
        left = [path.name for path in homes[1].rglob("*") if path.is_file() and path.suffix != ".lock"]
        return json.loads(out or "null"), log, left

    return two_nodes


def test_a_node_needs_none_of_the_first_ones_files_and_keeps_none(two_nodes):
    outcome, log, left = two_nodes()
    assert "on 2 x " in log and outcome["report"]["quality"]["kl"] < 0.05
    assert left == []


@pytest.mark.stress
def test_two_nodes_go_on_after_a_kill_to_the_same_bytes(run, model, two_nodes):
    two_nodes = partial(two_nodes, "-o", "rounding=thorough", on_second=2)
    expected = Path(two_nodes()[0]["checkpoint"], "model.safetensors").read_bytes()
    run("cache", "prune", model, "--all")
    assert any(name.startswith("state-") for name in two_nodes(killed_after="2")[2])
    outcome, log, left = two_nodes()
    assert "Resuming an interrupted build, after 1 of 3" in log and left == []
    assert Path(outcome["checkpoint"], "model.safetensors").read_bytes() == expected
