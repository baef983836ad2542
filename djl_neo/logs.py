"""What reaches the log: no secrets, and a last line that gives the cause and the remedy."""

import errno
import logging
import os
import re
import sys

from djl_neo.errors import InputError, NeoError, QualityError

# TOKEN as a whole word only: OPTION_MAX_NUM_TOKENS and TOKENIZERS_PARALLELISM are no secrets.
SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|APIKEY|(API|ACCESS|PRIVATE)_KEY)(_|$)", re.I)
SHORTEST_SECRET = 8  # masking a value such as "true" would garble the log and hide nothing
SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=X-Amz-Signature=)[^&\s]+|(?<=X-Amz-Security-Token=)[^&\s]+")
LONGEST_LINE = 2000

DISK_FULL = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def mask(text: str) -> str:
    """Hide the values of secret environment variables, and credentials in addresses."""
    secrets = {value for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return SECRET_IN_URL.sub("***", text)


def remedy(error: BaseException) -> str | None:
    """What to do about a failure of the host. Libraries wrap these in types of their own, so the text decides."""
    text = str(error)
    if any(message in text for message in DISK_FULL):
        return (
            "the disk is full: free some space (djl-neo cache prune), or point option.build_cache_dir at a larger disk"
        )
    if isinstance(error, MemoryError) or re.search(r"out of memory|(can't|cannot) allocate memory", text, re.I):
        return "lower option.calib_batch_size or option.calib_size, or build ahead of time on a host with more memory"
    if isinstance(error, ImportError):
        return "install that package; under the server, add it to the image or to requirements.txt"
    if isinstance(error, PermissionError) or os.strerror(errno.EROFS) in text:
        return "give this user access to it, or name another folder"
    return None


def is_explained(error: BaseException) -> bool:
    """Whether `one_line` says all there is to say, so that a traceback would only bury it."""
    return isinstance(error, NeoError) or remedy(error) is not None


def one_line(error: BaseException) -> str:
    """Any failure as its cause and remedy, fit for the log's last line and for an HTTP reason phrase."""
    cause = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", mask(str(error))).split())
    if len(cause) > LONGEST_LINE:  # a message of ours ends with its remedy
        cause = f"{cause[: LONGEST_LINE // 2]} ... {cause[-LONGEST_LINE // 2 :]}"
    if isinstance(error, NeoError):
        return cause
    advice = remedy(error) or "djl_neo did not expect this: please report it, with the traceback in the log"
    return f"{type(error).__name__}: {cause}; {advice}" if cause else f"{type(error).__name__}; {advice}"


def explain(error: BaseException) -> NeoError:
    """Any failure as one of our three kinds, told in one line. An unexpected one leaves its traceback in the log."""
    if not is_explained(error):
        logging.getLogger("djl_neo").error("Unexpected failure", exc_info=error)
    kind = next((kind for kind in (InputError, QualityError) if isinstance(error, kind)), NeoError)
    return kind(one_line(error))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return mask(label + super().format(record))


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, which `logging.StreamHandler` would fix at its creation."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:  # a log on a full disk, or a closed pipe, must not end the build
            self.handleError(record)


def configure(level: int = logging.INFO) -> None:
    """Send the package's log to stderr. For the commands: inside DJL Serving the worker has set up logging."""
    logger = logging.getLogger("djl_neo")
    logger.setLevel(level)
    if not any(isinstance(handler, _StandardError) for handler in logger.handlers):
        handler = _StandardError()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
