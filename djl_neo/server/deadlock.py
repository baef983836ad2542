"""Stops DJL Serving when a load fails in async mode, where it would otherwise deadlock.

In plain mode a model that fails at startup stops the server. In async mode the server closes the worker's connection
twice while it holds a lock that the first closing waits for. It then neither opens its port nor ends, and an endpoint
would keep its GPUs until the platform's health check gives up.
"""

import logging
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

MAIN_CLASS = b"ai.djl.serving.ModelServer"
# For each table of sockets in /proc: the column and the value that mean "listening", and the column of the inode.
SOCKET_TABLES = {"tcp": (3, "0A", 9), "tcp6": (3, "0A", 9), "unix": (3, "00010000", 6)}
LOG_SECONDS = 1  # for the server to copy the cause into its log


def stop_starting_server() -> None:
    """Stop our parent if it is a server that is still starting. One that already listens may hold other models."""
    parent = os.getppid()
    with suppress(OSError):  # no /proc, or the server has ended
        if is_starting_server(parent):
            logger.error("Stopping the server, which would hang after a failed load in async mode")
            time.sleep(LOG_SECONDS)
            os.kill(parent, signal.SIGTERM)


def is_starting_server(process_id: int) -> bool:
    process = Path("/proc", str(process_id))
    if MAIN_CLASS not in (process / "cmdline").read_bytes().split(b"\0"):
        return False
    listening = set()
    for name, (column, value, inode) in SOCKET_TABLES.items():
        if (table := process / "net" / name).exists():
            rows = (line.split() for line in table.read_text(errors="replace").split("\n")[1:])
            listening |= {f"socket:[{row[inode]}]" for row in rows if len(row) > inode and row[column] == value}
    return not any(Path(os.path.realpath(file)).name in listening for file in (process / "fd").iterdir())
