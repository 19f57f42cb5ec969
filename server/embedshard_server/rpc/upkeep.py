"""A shard's small periodic tasks, on one thread."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from embedshard.errors import Error
from embedshard.threads import Threads
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.durability import history
from embedshard_server.durability.log import Log
from embedshard_server.durability.state import ShardState
from embedshard_server.failures import contained
from embedshard_server.rpc.roster import Roster

_FIRST_INTERVAL = 0.05  # short, so that machines that start together soon see each other's runs
_INTERVAL = 2.0


class Upkeep:
    def __init__(self, state: ShardState, roster: Roster, threads: Threads) -> None:
        self._state, self._roster, self._threads = state, roster, threads
        self._recording = threading.Lock()
        self._stopping = threading.Event()
        self._record(roster.histories(ask=False))
        threading.Thread(target=self._run, name="upkeep", daemon=True).start()

    def stop(self) -> None:
        """Close the log, with the clock and the history up to date."""
        self._stopping.set()
        self._state.journal.log_clock(at_once=True)
        self._state.journal.log.close()
        self._record(self._roster.histories(ask=False))

    def _run(self) -> None:
        interval, journal = _FIRST_INTERVAL, self._state.journal
        while not self._stopping.wait(interval):
            interval = min(2 * interval, _INTERVAL)
            with suppress(Error), contained("upkeep"):
                self._threads.grow()  # for calls that came while the system had no thread to give
                journal.log_clock()
                if journal.log.is_full:  # find out whether it still is
                    journal.log.make_room(0)
                self._record(self._roster.histories(ask=True))

    def _record(self, others: Mapping[int, pb.History]) -> None:
        folder, log = self._state.folder, self._state.journal.log
        if folder and isinstance(log, Log) and self._roster.identity.shards > 1:
            with self._recording:
                history.record(folder, log.position, others)
