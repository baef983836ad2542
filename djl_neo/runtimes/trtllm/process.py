"""Runs TensorRT-LLM's tools as child processes, whose output joins our log and whose GPU memory ends with them."""

import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from djl_neo.errors import NeoError
from djl_neo.host.cores import allowed_cores
from djl_neo.host.processes import describe_exit, rankless_environment, tethered

logger = logging.getLogger(__name__)

_TENSORRT_ERROR = re.compile(r"\[E\]|\[ERROR\]")
_PYTHON_ERROR = re.compile(r"[\w.]*(Error|Exception)\b|[\w-]+: error:")
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|insufficient memory", re.IGNORECASE)


def run_tool(name: str, command: Sequence[str], folder: Path, variables: Mapping[str, str] | None = None) -> None:
    """Runs `command` in `folder`. A failure becomes one line that quotes the tool's first complaint."""
    environment = rankless_environment()
    environment |= {"OMP_NUM_THREADS": str(allowed_cores()), "PYTHONUNBUFFERED": "1", **(variables or {})}
    logger.info("Running %s", shlex.join(command))
    first_error = last_exception = last_line = ""
    with tethered(command, environment, folder) as process:
        assert process.stdout
        for line in filter(None, map(str.rstrip, process.stdout)):
            logger.info("%s: %s", name, line)
            # TensorRT reports the cause, and Python then fails with a line that only points back at it.
            first_error = first_error or (line if _TENSORRT_ERROR.search(line) else "")
            last_exception = line if _PYTHON_ERROR.match(line) else last_exception
            last_line = line
        status = process.wait()
    if status:
        cause = " / ".join(filter(None, (first_error, last_exception))) or last_line or "no output"
        raise NeoError(f"{name} {describe_exit(status)}: {cause[:600].rstrip('.')}; {_remedy(status, cause)}")


def _remedy(status: int, cause: str) -> str:
    if _OUT_OF_MEMORY.search(cause):
        return (
            "lower option.max_num_tokens, option.max_seq_len or option.max_rolling_batch_size, or raise "
            "option.tensor_parallel_degree."
        )
    if status == -9:
        return "the host probably ran out of memory, so set option.num_engine_workers=1 or use a larger instance."
    return "its full output is in the log above."
