"""Progress with the time remaining: a bar on a terminal, plain lines in a server's log."""

import logging
import sys
import time

log = logging.getLogger(__name__)

_BAR_WIDTH = 30
_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self.label, self.total = label, total
        self._started = self._last_line = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def show(self, done: int) -> None:
        finished = done == self.total
        remaining = self.elapsed / done * (self.total - done)
        timing = f"took {clock(self.elapsed)}" if finished else f"{clock(remaining)} left"
        if sys.stderr.isatty():
            bar = ("#" * (_BAR_WIDTH * done // self.total)).ljust(_BAR_WIDTH, "-")
            # The cursor returns to the start, so that a log line in between replaces the bar.
            ending = "\n" if finished else "\r"
            print(f"\x1b[K{self.label} [{bar}] {done}/{self.total}, {timing}", end=ending, file=sys.stderr, flush=True)
        elif done == 1 or finished or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s %d/%d, %s", self.label, done, self.total, timing)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}"
