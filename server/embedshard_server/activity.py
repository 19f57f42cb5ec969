"""Tells a process that is slow from one that is stuck, by what Linux reports about its threads.

Total CPU time cannot tell them apart: a throttled process gets very little, and a stuck one still uses some, because
its timers fire and every thread that waits for the GIL wakes 200 times a second.
"""

from contextlib import suppress
from os import sysconf
from pathlib import Path
from typing import NamedTuple

_LEAST_WORK = 0.05  # seconds of CPU time; Linux counts in steps of 0.01
_COST_OF_A_WAKE_UP = 0.001  # a thread that uses less CPU time than this between sleeps is only polling


class _Thread(NamedTuple):
    state: str  # R if it runs or waits for a CPU, D if it waits for a disk or a driver
    cpu_seconds: float
    sleeps: int


_NEW = _Thread("", 0.0, 0)


class Activity:
    """Samples the threads of one process. Call `has_worked` about once a second."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._latest: dict[str, _Thread] = {}
        self._at_last_work: dict[str, _Thread] = {}

    def has_worked(self) -> bool:
        """Whether a thread has computed, waited for a CPU or finished disk I/O since this last returned true."""
        previous, self._latest = self._latest, _threads(self._pid)
        worked = not previous or any(
            _has_computed(self._at_last_work.get(tid, _NEW), now) or _is_held_up(previous.get(tid, _NEW), now)
            for tid, now in self._latest.items()
        )
        if worked:
            self._at_last_work = self._latest
        return worked

    @property
    def waits_for_device(self) -> bool:
        """Whether a thread was waiting for a disk or a driver at the latest sample."""
        return any(thread.state == "D" for thread in self._latest.values())


def _has_computed(then: _Thread, now: _Thread) -> bool:
    return now.cpu_seconds - then.cpu_seconds > _LEAST_WORK + _COST_OF_A_WAKE_UP * (now.sleeps - then.sleeps)


def _is_held_up(then: _Thread, now: _Thread) -> bool:
    """Whether the thread wanted a CPU all the time, or has gone from one wait for the disk to another."""
    return then.state == now.state == ("R" if then.sleeps == now.sleeps else "D")


def _threads(pid: int) -> dict[str, _Thread]:
    threads, tick = {}, sysconf("SC_CLK_TCK")
    with suppress(OSError):  # the process has ended
        for folder in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # the thread has ended
                stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                sleeps = (folder / "status").read_bytes().partition(b"\nvoluntary_ctxt_switches:")[2].split()
                cpu_seconds = (int(stat[11]) + int(stat[12])) / tick
                threads[folder.name] = _Thread(stat[0].decode(), cpu_seconds, int(sleeps[0]) if sleeps else 0)
    return threads
