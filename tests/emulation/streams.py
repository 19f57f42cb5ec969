"""Streams that do their work as late as CUDA allows: only when the host waits for it."""

import itertools
from collections import deque

_clock = itertools.count()


class Stream:
    def __init__(self):
        self._queue = deque()

    def add(self, action):
        self._queue.append((next(_clock), action))

    def complete(self, until=float("inf")):
        while self._queue and self._queue[0][0] < until:
            self._queue.popleft()[1]()


class Event:
    """Stands for the work that a stream had been given when it was last recorded; for none until then."""

    def __init__(self):
        self.record(Stream())

    def record(self, stream):
        self._stream, self._time = stream, next(_clock)

    def complete(self):
        self._stream.complete(self._time)
