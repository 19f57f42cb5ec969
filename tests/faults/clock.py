"""A time of day that the test sets for the server's processes."""

import datetime
import sys
import time
from pathlib import Path

YEAR = 365 * 86_400

_real_ns = time.time_ns


class SimulatedClock:
    def __init__(self, folder):
        self._link = Path(folder, "clock")  # a symbolic link, since that is read and replaced in one call

    def set(self, offset):
        """So many seconds from the real time."""
        draft = self._link.with_suffix(".draft")
        draft.symlink_to(str(offset))
        draft.replace(self._link)

    def patches(self):
        """Each is a module, a name in it, and what to put there.

        gRPC's Python code keeps the real time: it hands deadlines to its C core, whose clock no patch reaches. After
        a real jump the two would agree.
        """

        def shifted_ns():
            is_grpc = sys._getframe(2).f_globals.get("__name__", "").startswith("grpc")
            return _real_ns() + (0 if is_grpc else int(self._link.readlink().name) * 10**9)

        class ShiftedDatetime(datetime.datetime):
            @classmethod
            def now(cls, tz=None):
                return cls.fromtimestamp(shifted_ns() / 1e9, tz)

        yield time, "time", lambda: shifted_ns() / 1e9
        yield time, "time_ns", lambda: shifted_ns()
        yield datetime, "datetime", ShiftedDatetime
