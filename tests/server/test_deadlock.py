import os
import sys

import pytest

from djl_neo.host.processes import tethered
from djl_neo.server.deadlock import is_starting_server

LISTENERS = {
    "none": "",
    "tcp": "server = socket.create_server(('127.0.0.1', 0))",
    "unix": "server = socket.socket(socket.AF_UNIX); server.bind('socket'); server.listen()",
}


@pytest.mark.parametrize("listener", LISTENERS)
def test_only_a_server_that_does_not_listen_yet_may_be_stopped(listener, tmp_path):
    program = (
        f"import signal, socket\nworker = socket.socketpair()\n{LISTENERS[listener]}\nprint(flush=True)\nsignal.pause()"
    )
    with tethered([sys.executable, "-c", program, "ai.djl.serving.ModelServer"], os.environ, tmp_path) as standin:
        assert standin.stdout.readline() == "\n"
        assert is_starting_server(standin.pid) == (listener == "none")


def test_no_other_parent_is_taken_for_the_server():
    assert not is_starting_server(os.getpid())
