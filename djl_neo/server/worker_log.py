"""Writes our log lines to a worker's output, which the server parses, and reads a failed start back from it."""

import logging
import re
import sys

from djl_neo import logs
from djl_neo.errors import InputError, NeoError, QualityError

# The server acts on these texts in a worker's output, so they are logged in lower case: it matches case exactly.
# The first marks the worker as ready, the second is parsed as a metric (a bad one stops the worker), and the third
# drops the line. File names and requests can contain any of them.
PARSED_BY_THE_SERVER = re.compile(r"Python engine started\.|\[METRICS\]|ModelServerTelemetry:")

FAILURES = {failure.__name__: failure for failure in (NeoError, InputError, QualityError)}
FAILED_START = re.compile(rf"ERROR::djl_neo cannot start \(({'|'.join(FAILURES)})\): (.*)")

logger = logging.getLogger("djl_neo")


def defuse(text: str) -> str:
    return PARSED_BY_THE_SERVER.sub(lambda match: match[0].lower(), text)


class _WorkerFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return defuse(logs.mask(super().format(record))).encode(errors="backslashreplace").decode()


def configure() -> None:
    """Logs to stdout in the worker's format. Only our logger changes, since a user's code may log real metrics."""
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(_WorkerFormatter("%(levelname)s::%(message)s"))
        logger.addHandler(handler)
        logger.propagate = False


def log_failed_start(failure: NeoError) -> None:
    logger.error("djl_neo cannot start (%s): %s", type(failure).__name__, failure)


def read_failed_start(line: str) -> NeoError | None:
    """The failure that `log_failed_start` wrote, if this line of the server's log holds it."""
    match = FAILED_START.search(line)
    return FAILURES[match[1]](match[2]) if match else None
