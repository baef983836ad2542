"""Runs child processes that cannot outlive this one, and that do not join its MPI job."""

import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

# Reads a process group's id, waits for its input to close, and kills the group. The kernel closes that pipe however
# we end, SIGKILL included, which is how the server stops a worker.
GUARD = 'read group && { read _; kill -s KILL -- "-$group"; }'
RANK_VARIABLE = "OMPI_COMM_WORLD_RANK"
# With these, TensorRT-LLM and torch would take a child for one of the server's ranks, and wait for the others.
# Open MPI's permission to run as root stays, since TensorRT-LLM's tools start MPI themselves.
_OF_A_RANK = re.compile(r"(OMPI_(?!ALLOW_RUN_AS_ROOT)|PMIX_|PMI_).*|(LOCAL_)?RANK|WORLD_SIZE|MASTER_(ADDR|PORT)")


def is_spare_rank() -> bool:
    """Whether this is an MPI rank other than 0. The server starts one for each GPU, and sends requests to rank 0.

    A build and both GPU runtimes start a process for each GPU themselves, so a second rank would do it all again.
    """
    return os.environ.get(RANK_VARIABLE, "0") != "0"


def leave_mpi_job() -> None:
    """Removes MPI's variables from the environment.

    With them, importing TensorRT-LLM joins that job and waits for ranks that never come. Without, it starts its own.
    """
    if RANK_VARIABLE in os.environ:
        for name in os.environ.keys() - rankless_environment().keys():
            del os.environ[name]


def rankless_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}


@contextmanager
def tethered(
    command: Sequence[str], environment: Mapping[str, str], folder: Path | None = None, given: str = ""
) -> Iterator["subprocess.Popen[str]"]:
    """Run `command` on the input `given`, with both of its outputs in `.stdout`.

    The process and its descendants end with the block, or with us.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", GUARD],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that a signal to our own group spares it
    ) as guard:
        assert guard.stdin
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=folder,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            guard.stdin.write(b"%d\n" % process.pid)
            guard.stdin.flush()
            # Descendants may hold the output open, and would keep its reader waiting after the process has ended.
            threading.Thread(target=_release_after, args=(process, guard.stdin), daemon=True).start()
            try:
                assert process.stdin
                with suppress(BrokenPipeError), process.stdin:  # if it exits unread, its exit status gives the cause
                    process.stdin.write(given)
                yield process
            finally:
                guard.stdin.close()


def _release_after(process: "subprocess.Popen[str]", tether: IO[bytes]) -> None:
    process.wait()
    tether.close()


def describe_exit(status: int) -> str:
    return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
