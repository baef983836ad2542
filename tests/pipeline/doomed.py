"""A command in a process that is about to be killed. It is forked from one that has imported torch already."""

import multiprocessing
import os
import signal
import sys
from unittest import mock

HEAVY = ["djl_neo.cli", "djl_neo.pipeline", "djl_neo.pipeline.quantize", "transformers.models.llama.modeling_llama"]
WRITES = ("os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "subprocess.Popen")


def start(arguments, killed_at=None):
    """The process, and a count of its changes to the disk. It kills itself just before the one numbered `killed_at`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*HEAVY, "transformers.models.auto.tokenization_auto"])
    with mock.patch("tempfile.tempdir", None):  # a test's own folder has too long a path for the fork server's socket
        steps = context.RawValue("i", 0)
        process = context.Process(target=_run, args=([*map(str, arguments)], dict(os.environ), steps, killed_at))
        process.start()
    return process, steps


def _run(arguments, environment, steps, killed_at):
    from djl_neo import cli

    def count(event, details):
        if event in WRITES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            steps.value += 1
            if steps.value == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = True
    sys.addaudithook(count)
    sys.exit(cli.main(arguments))
