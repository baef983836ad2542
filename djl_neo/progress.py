"""Progress with the time remaining: a bar on a terminal, plain lines in a server's log."""

import logging
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self.label, self.total = label, total
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(desc=label, total=total, unit="layer", disable=None)  # off unless stderr is a terminal

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def show(self, done: int) -> None:
        finished = done == self.total
        if not self._bar.disable:
            self._bar.update(done - self._bar.n)
            if finished:
                self._bar.close()
        elif done == 1 or finished or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            remaining = self.elapsed / done * (self.total - done)
            timing = f"took {clock(self.elapsed)}" if finished else f"{clock(remaining)} left"
            log.info("%s %d/%d, %s", self.label, done, self.total, timing)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}"
