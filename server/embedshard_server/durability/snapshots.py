"""Snapshots, which bound the log and the time that recovery takes."""

import logging
import secrets
import threading
import time
from contextlib import ExitStack, suppress

from embedshard.checkpoints.place import MANIFEST
from embedshard.errors import Error, Unavailable
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import forgotten, row_files, tmpfs
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.log import Log
from embedshard_server.durability.row_files import RowWriter
from embedshard_server.durability.state import ShardState
from embedshard_server.failures import contained
from embedshard_server.logs import event
from embedshard_server.metrics.counts import counts

SMALLEST_LIMIT = 2**29
_LOG_PER_SNAPSHOT = 4  # so snapshots add at most a quarter to what the disk writes
_CHECK_INTERVAL = 0.1
_RETRY_PAUSE = 5.0
_PREFIX = "snapshot-"


def new_name() -> str:
    return _PREFIX + secrets.token_hex(8)


def publish(folder: ShardFolder, snapshot: stored.Snapshot) -> None:
    """Make a snapshot whose files are safe the one that counts."""
    folder.publish(snapshot, snapshot.name, MANIFEST)
    folder.update(snapshot=snapshot.name)


class Snapshots:
    """A thread that takes one whenever the log has grown past `limit`, which by default follows the tables' size."""

    def __init__(self, state: ShardState, folder: ShardFolder, own_log: Log, limit: int | None) -> None:
        self._state, self._folder, self._log, self._limit = state, folder, own_log, limit
        self._covered = 0  # of the log's weight
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="snapshots", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(2)

    def _run(self) -> None:
        self._sweep()
        while not self._stopping.wait(_CHECK_INTERVAL):
            try:
                with contained("a snapshot"):
                    if self._is_due():
                        self._take()
            except Error as error:
                if not self._stopping.is_set():
                    message = f"a snapshot failed, and will be tried again: {error}"
                    event("snapshot_failed", message, level=logging.WARNING)
                self._sweep()
                self._stopping.wait(_RETRY_PAUSE)

    def _is_due(self) -> bool:
        grown, tables = self._log.weight - self._covered, self._state.store.device.budget.used
        if grown >= (self._limit or max(SMALLEST_LIMIT, _LOG_PER_SNAPSHOT * tables)):
            return True
        # On a small disk, take it while it still fits.
        segment = self._folder.head.segment_bytes
        return (
            grown >= max(tables // 2, 2 * segment)
            and tmpfs.free_bytes(self._folder.root) < 2 * tables + 8 * segment
        )

    def _take(self) -> None:
        state, snapshot = self._state, stored.Snapshot(name=new_name())
        started = time.monotonic()
        writer = RowWriter(self._folder, snapshot.name, "rows", with_cuts=True)
        with state.store.lock, ExitStack() as on_failure:
            snapshot.catalog.CopyFrom(state.catalog)
            snapshot.writers.extend(state.journal.writers())
            forgotten_writers = state.journal.forgotten.copy()
            capture = state.journal.capture(dict.fromkeys(state.store.tables, 0))
            on_failure.callback(capture.close)
            marked, weight, restores = self._log.mark(), self._log.weight, set(state.staging.loaded)
            on_failure.pop_all()
        snapshot.part.CopyFrom(row_files.save(capture, writer, state.journal.store_id, self._check_running))
        # A table that was dropped meanwhile is incomplete here, so the record of that must be safe first.
        self._log.wait(self._log.appended)
        snapshot.forgotten = forgotten.compressed(forgotten_writers)
        snapshot.position, snapshot.previous = marked.result()
        publish(self._folder, snapshot)
        self._covered = weight
        state.staging.remove(restores)
        self._sweep()
        counts.snapshots += 1
        seconds = round(time.monotonic() - started, 3)
        event("snapshot", f"took a snapshot in {seconds} s", seconds=seconds)

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise Unavailable("the shard is stopping")

    def _sweep(self) -> None:
        """Delete the snapshots that do not count, and the log before the one that does."""
        folder = self._folder
        with suppress(Error), contained("deleting old files"):
            current = folder.head.snapshot
            start = folder.document(stored.Snapshot, current, MANIFEST).position if current else 0
            first = folder.segment(start // folder.head.segment_bytes).name
            for name in folder.entries():
                if (name.startswith(_PREFIX) and name != current) or (
                    name.startswith("log-") and name < first
                ):
                    folder.remove(name)
