"""Append to the log. Requests only queue their records: one thread copies, writes and fsyncs them in groups."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from embedshard.errors import Error, Full, Unavailable
from embedshard.memory_limits import is_tmpfs
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import disk, frames, tmpfs
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.frame_writer import FrameWriter
from embedshard_server.durability.frames import FRAME_BYTES, Mark
from embedshard_server.faults import fatal_on_error
from embedshard_server.metrics.counts import counts

_DELAY = 0.02  # how long records wait for company when nobody waits for them
_BACKLOG_BYTES = 2**28
_PATIENCE = 30.0
REPLAY_COST = 2**15  # replaying a record takes about as long as replaying this many bytes


class _Queued(NamedTuple):
    parts: Sequence[Any]
    room: int  # the most log space that it can take
    marked: Future[Mark] | None = None


class NoLog:
    """For a shard in memory, and during replay: every record is as safe as it will get, at once."""

    appended = durable = weight = 0
    is_full = False  # the disk had no room the last time that the log had to grow

    def make_room(self, size: int, backlog: int = _BACKLOG_BYTES) -> None:
        pass

    def append(self, record: stored.LogRecord, data: Sequence[Any] = (), *, essential: bool = False) -> int:
        return 0

    def wait(self, count: int) -> None:
        pass

    def close(self) -> None:
        pass


class Log(NoLog):
    """Records are counted from 1: `appended` are queued, and the first `durable` of them are on disk.

    Disk space is allocated before a record is accepted, so a full disk refuses records and never fails a write.
    """

    def __init__(self, folder: ShardFolder, end: Mark, weight: int) -> None:
        self.weight = weight  # what replaying every record so far would cost, in bytes
        self._folder = folder
        self._segment_bytes = folder.head.segment_bytes
        self._reserve = self._segment_bytes // 2  # for essential records
        self._changed = threading.Condition(threading.Lock())
        self._growing = threading.Lock()
        self._queue: list[_Queued] = []
        self._queued_bytes = 0
        self._promised = end.position  # the position after every queued record, at most
        self._wanted = 0
        self._closing = False
        self._writer = FrameWriter(folder, end)
        if end.position > folder.head.durable:
            # Clients will be told that it is, perhaps with no frame after it.
            with suppress(Full):
                folder.update(durable=end.position)
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    @property
    def position(self) -> int:
        """The log is on disk up to here."""
        return self._writer.synced

    def make_room(self, size: int, backlog: int = _BACKLOG_BYTES) -> None:
        """Do the waiting that an append of this size might need, before the caller takes the store's lock.

        `backlog` is the most memory that the shard can spare for queued records.
        """
        if self._promised - self._writer.mark.position > min(backlog, _BACKLOG_BYTES):
            self.wait(self.appended)
        if self._free() < _room(size) + self._reserve:
            with suppress(Error):
                self._grow(_room(size) + self._reserve)

    def append(self, record: stored.LogRecord, data: Sequence[Any] = (), *, essential: bool = False) -> int:
        """Queue a record and return its number, or raise `Full`. One thread at a time; `data` must not change.

        `essential` records, which are small, may use space that is kept for them.
        """
        data_size = sum(map(len, data))
        prefix = frames.record_prefix(record, data_size)
        room = _room(len(prefix) + data_size)
        needed = room if essential else room + self._reserve
        if self._free() < needed:
            self._grow(needed)
        self.weight += data_size + REPLAY_COST
        return self._enqueue(_Queued((prefix, *data), room))

    def mark(self) -> Future[Mark]:
        """The place after every record so far, known once they are on disk."""
        marked: Future[Mark] = Future()
        self._enqueue(_Queued((), 0, marked))
        return marked

    def wait(self, count: int) -> None:
        """Until the first `count` records are on disk."""
        if self.durable < count:
            with self._changed:
                self._wanted = max(self._wanted, count)
                self._changed.notify_all()
                if not self._changed.wait_for(lambda: self.durable >= count, _PATIENCE):
                    raise Unavailable(f"its disk has not finished a write in {_PATIENCE:g} s")

    def close(self) -> None:
        """Put every record on disk, and note where the log ends."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        self._writer.close()
        with suppress(Error), self._growing:
            self._folder.update(durable=self._writer.synced)

    def _enqueue(self, item: _Queued) -> int:
        with self._changed:
            if self._closing:
                raise Unavailable("it is stopping")
            self._queue.append(item)
            self._promised += item.room
            self._queued_bytes += item.room
            self.appended += 1
            if len(self._queue) == 1 or self._queued_bytes >= FRAME_BYTES:
                self._changed.notify_all()
            return self.appended

    def _free(self) -> int:
        return self._folder.head.end_segment * self._segment_bytes - self._promised

    def _grow(self, needed: int) -> None:
        """Add segments until `needed` bytes are free, or add none. Raises `Full`, or else `Unavailable`."""
        folder = self._folder
        with self._growing:
            first = folder.head.end_segment
            numbers = range(first, first - (self._free() - needed) // self._segment_bytes)
            try:
                for number in numbers:
                    title = frames.segment_title(folder.head, number)
                    with tmpfs.room_for(folder.segment(number), self._segment_bytes):
                        disk.write_file(folder.segment(number), title, size=self._segment_bytes)
                if numbers:
                    folder.update(end_segment=numbers.stop, durable=self._writer.synced)
                    self.is_full = False
            except (Error, OSError, MemoryError) as error:
                for number in numbers:
                    with suppress(OSError):
                        folder.segment(number).unlink()
                if not isinstance(error, Full):  # no record is harmed, so the writer may try again
                    raise Unavailable(f"its log cannot grow: {error}") from None
                self.is_full = self._free() < _room(0) + self._reserve
                if is_tmpfs(Path(folder.root)):  # the error says what takes the room
                    raise
                raise Full(
                    f"the disk is full: the log in {folder.location} cannot grow; free some space"
                ) from None

    def _run(self) -> None:
        # After a failed write or fsync nobody knows what is on the disk. Recovery finds out.
        with fatal_on_error("the log"):
            while batch := self._next_batch():
                started, position = time.monotonic(), self._writer.mark.position
                self._write(batch)
                counts.syncs.add(time.monotonic() - started)
                counts.logged_bytes += self._writer.mark.position - position
                if self._free() < self._segment_bytes:
                    with suppress(Error):
                        self._grow(2 * self._segment_bytes)

    def _next_batch(self) -> list[_Queued]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            self._changed.wait_for(
                lambda: self._wanted > self.durable or self._queued_bytes >= FRAME_BYTES or self._closing,
                _DELAY,
            )
            batch, self._queue, self._queued_bytes = self._queue, [], 0
            return batch

    def _write(self, batch: list[_Queued]) -> None:
        writer = self._writer
        start, count, room, marks = writer.mark.position, 0, 0, []
        for position, item in enumerate(batch):
            if item.marked:
                writer.end_frame()
                marks.append((item.marked, writer.mark))
            else:
                writer.add_record(item.parts)
            batch[position] = _Queued((), 0)  # let its memory go
            count, room = count + 1, room + item.room
            if position == len(batch) - 1 or room >= frames.UNSYNCED_BYTES:
                writer.end_frame()
                writer.sync()
                if room and not self._queue and position == len(batch) - 1:
                    writer.witness()
                with self._changed:
                    self._promised -= room - (writer.mark.position - start)
                    self.durable += count
                    self._changed.notify_all()
                start, count, room = writer.mark.position, 0, 0
        for marked, mark in marks:
            marked.set_result(mark)


def _room(size: int) -> int:
    """With frames' headers and padding, segments' first pages, and a witness."""
    return size + size // 32 + 5 * disk.PAGE
