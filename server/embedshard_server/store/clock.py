"""The time by which rows expire."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# In milliseconds. A shard that serves ticks every two seconds, so in a longer gap it was frozen.
_LONGEST_GAP = 5000


class Clock:
    """Counts the milliseconds for which the shard has served. It never reads the time of day, which can jump.

    It moves only under the store's lock. So the log can note `latest` beside a write, and a replay can stop the clock
    and set it from the log.
    """

    def __init__(self) -> None:
        self.latest = 0
        self._running = True
        self._ticked = _now()

    def tick(self) -> None:
        if self._running:
            before, self._ticked = self._ticked, _now()
            self.latest += min(max(self._ticked - before, 0), _LONGEST_GAP)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """The time since the last tick does not count either."""
        running, self._running = self._running, False
        try:
            yield
        finally:
            self._running, self._ticked = running, _now()

    def reach(self, moment: int) -> None:
        self.latest = max(self.latest, moment)


def _now() -> int:
    return time.monotonic_ns() // 10**6
