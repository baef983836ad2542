"""Progress with the time remaining: a bar on a terminal, plain lines in a server's log."""

import logging
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, label: str, total: int, done_before: int = 0, unit: str = "layer") -> None:
        self.label, self.total, self._done_before = label, total, done_before
        self._started = self._last_line = time.monotonic()
        # Off unless stderr is a terminal.
        self._bar = tqdm(desc=label, total=total, initial=done_before, unit=unit, disable=None)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def show(self, done: int) -> None:
        finished, timed = done == self.total, done - self._done_before
        if not self._bar.disable:
            self._bar.update(done - self._bar.n)
            if finished:
                self._bar.close()
        elif timed == 1 or finished or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            remaining = self.elapsed / timed * (self.total - done)
            timing = f"took {clock(self.elapsed)}" if finished else f"{clock(remaining)} left"
            log.info("%s %d/%d, %s", self.label, done, self.total, timing)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}"
