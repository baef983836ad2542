import os
import signal
import subprocess
import sys

import pytest

from djl_neo.host.processes import describe_exit, rankless_environment, tethered
from tests.server.worker import REPOSITORY, assert_gone

FAMILY = ["/bin/sh", "-c", "sleep 600 & echo $$ $!; wait"]  # prints its own id and its child's


def test_descendants_end_with_the_block():
    with pytest.raises(KeyError), tethered(FAMILY, os.environ) as process:
        ids = process.stdout.readline().split()
        raise KeyError
    assert len(ids) == 2
    assert_gone(ids)


def test_descendants_end_when_their_owner_is_killed():
    program = f"""
import os, signal
from djl_neo.host.processes import tethered
with tethered({FAMILY!r}, os.environ) as process:
    print(process.stdout.readline(), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    owner = subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, capture_output=True, text=True)
    assert owner.returncode == -signal.SIGKILL
    assert len(owner.stdout.split()) == 2
    assert_gone(owner.stdout.split())


def test_a_descendant_that_holds_the_output_does_not_keep_the_reader_waiting():
    with tethered(["/bin/sh", "-c", "sleep 600 & echo $!; exit 3"], os.environ) as process:
        ids = process.stdout.read().split()
        assert process.wait() == 3
    assert_gone(ids)


def test_an_exit_is_told_from_a_signal():
    assert describe_exit(3) == "exited with 3"
    assert describe_exit(-9).startswith("was ended by signal 9")


def test_a_child_is_no_rank_but_may_still_run_as_root(monkeypatch):
    kept = {"OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "RANKING"}
    dropped = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_SIZE", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"}
    for name in kept | dropped:
        monkeypatch.setenv(name, "1")
    assert rankless_environment().keys() & (kept | dropped) == kept
