"""The log's format, and reading it.

The log is a row of equally large segment files, and a position is an offset into them as if they were one file. A
segment begins with a page that names it. Then come frames, each of whole pages so that no write touches a page that is
already on disk. The frames' payloads, end to end, are the records.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from xxhash import xxh3_64_intdigest

from embedshard.checkpoints.soundness import is_sound_record
from embedshard.errors import StorageError
from embedshard.files import drop_cached_pages
from embedshard.wire import storage_pb2 as stored
from embedshard.wire.framing import Data
from embedshard_server.durability.disk import PAGE
from embedshard_server.durability.folder import SHARD, ShardFolder

FRAME_BYTES = 2**22
UNSYNCED_BYTES = 2**24  # at most this much, and a frame, is written between two fsyncs

# The checksum of the rest, seeded with the position; the checksum of the frame before; a number that is new each time
# the shard starts; the position up to which the log was on disk; the payload's length; whether it begins with a record.
FRAME = struct.Struct("<QQQQII")
# The lengths of the record's message, which is then padded to a multiple of 8, and of its data.
RECORD = struct.Struct("<QQ")


class Mark(NamedTuple):
    """The place between two frames."""

    position: int = 0
    previous: int = 0


class _Frame(NamedTuple):
    checksum: int
    previous: int
    durable: int
    fresh: bool
    payload: memoryview


def segment_title(head: stored.ShardFile, number: int) -> bytes:
    return f"embedshard log, store {head.store_id}, segment {number}\n".encode()


def frame_start(position: int, segment_bytes: int) -> int:
    return position if position % segment_bytes else position + PAGE


def seal(frame: memoryview, mark: Mark, run: int, durable: int, fresh: bool) -> Mark:
    """Fill in the header of a frame that goes at `mark`. Returns the mark after it."""
    FRAME.pack_into(frame, 0, 0, mark.previous, run, durable, len(frame) - FRAME.size, fresh)
    checksum = xxh3_64_intdigest(frame[8:], mark.position)
    frame[:8] = checksum.to_bytes(8, "little")
    return Mark(mark.position + len(frame) + -len(frame) % PAGE, checksum)


def record_prefix(record: stored.LogRecord, data_size: int) -> bytes:
    message = record.SerializeToString()
    return RECORD.pack(len(message), data_size) + message + bytes(-len(message) % 8)


class LogReader:
    """Iterate over the records from `start` on. Then `end` is where the log goes on: a torn tail is left behind."""

    def __init__(self, folder: ShardFolder, start: Mark) -> None:
        self.end = start
        self._folder = folder
        self._size = folder.head.segment_bytes
        self._limit = folder.head.end_segment * self._size
        self._file: Any = None
        self._number = -1

    def __iter__(self) -> Iterator[tuple[stored.LogRecord, Data, int]]:
        """Each record, its data and its size."""
        try:
            for number in range(self.end.position // self._size, self._folder.head.end_segment):
                self._open(number)
            yield from self._records()
            self._check_tail()
        finally:
            if self._file:
                self._file.close()

    def _records(self) -> Iterator[tuple[stored.LogRecord, Data, int]]:
        pending: list[memoryview] = []
        have, need = 0, RECORD.size
        while (frame := self._frame(position := frame_start(self.end.position, self._size))) is not None:
            if frame.previous != self.end.previous:  # left over from before an earlier crash
                return
            size = FRAME.size + len(frame.payload)
            self.end = Mark(position + size + -size % PAGE, frame.checksum)
            if frame.fresh:  # what is pending was cut off by a crash
                pending, have, need = [], 0, RECORD.size
            pending.append(frame.payload)
            have += len(frame.payload)
            if have < need:
                continue
            rest = pending[0] if len(pending) == 1 else memoryview(b"".join(pending))
            while len(rest) >= (need := _record_size(rest)):
                yield *self._parse(rest[:need]), need
                rest = rest[need:]
            pending, have = [rest] if rest else [], len(rest)

    def _parse(self, raw: memoryview) -> tuple[stored.LogRecord, Data]:
        length, data_size = RECORD.unpack_from(raw)
        with suppress(DecodeError):
            record = stored.LogRecord.FromString(bytes(raw[RECORD.size : RECORD.size + length]))
            if is_sound_record(record):
                return record, Data(raw[len(raw) - data_size :])
        raise self._damage(self.end.position - 1)

    def _check_tail(self) -> None:
        """A crash can tear only what was not yet on disk. Any sign that more was, means damage."""
        end = frame_start(self.end.position, self._size)
        if self._folder.head.durable > self.end.position:
            raise self._damage(end)
        if self.end.position == self._limit and self._goes_on():
            raise StorageError(
                f"{self._folder.shown(SHARD)} is older than the log beside it; {self._folder.advice}"
            )
        for position in range(end + PAGE, min(end + 2 * (UNSYNCED_BYTES + FRAME_BYTES), self._limit), PAGE):
            if (frame := self._frame(position)) and frame.durable > end:
                raise self._damage(end)

    def _goes_on(self) -> bool:
        """Whether there are frames in a segment that does not count. A crash leaves only empty ones."""
        path = self._folder.segment(self._folder.head.end_segment)
        if not path.exists():
            return False
        with self._folder.trying("read", path.name), path.open("rb") as file:
            return any(file.read(PAGE + FRAME.size)[PAGE:])

    def _damage(self, position: int) -> StorageError:
        return StorageError(
            f"{self._folder.segment(position // self._size)} is damaged at byte {position % self._size}, among writes "
            f"that were acknowledged; {self._folder.advice}"
        )

    def _frame(self, position: int) -> _Frame | None:
        """The frame that was written at this position, if it is whole."""
        if position >= self._limit:
            return None
        number, offset = divmod(position, self._size)
        if number != self._number:
            self._open(number)
        try:
            self._file.seek(offset)
            checksum, previous, _, durable, length, fresh = FRAME.unpack(self._file.read(FRAME.size))
            if not checksum or FRAME.size + length > min(FRAME_BYTES, self._size - offset):
                return None
            self._file.seek(offset)
            raw = memoryview(self._file.read(FRAME.size + length))
        except OSError as error:
            raise StorageError(
                f"cannot read {self._file.name}: {error.strerror}; {self._folder.advice}"
            ) from None
        if xxh3_64_intdigest(raw[8:], position) != checksum:
            return None
        return _Frame(checksum, previous, durable, bool(fresh), raw[FRAME.size :])

    def _open(self, number: int) -> None:
        folder, path = self._folder, self._folder.segment(number)
        if self._file:
            self._file.close()
        with folder.trying("read", path.name):
            self._file, self._number = path.open("rb"), number
            # After a failed fsync, the cache may hold pages that will never reach the disk.
            drop_cached_pages(self._file)
            title = segment_title(folder.head, number)
            if (size := path.stat().st_size) != self._size:
                raise StorageError(
                    f"{path} has {size} bytes, but was made with {self._size}; {folder.advice}"
                )
            if self._file.read(len(title)) != title:
                raise StorageError(f"{path} is damaged, or is from another log; {folder.advice}")


def _record_size(raw: memoryview) -> int:
    if len(raw) < RECORD.size:
        return RECORD.size
    length, data_size = RECORD.unpack_from(raw)
    return RECORD.size + length + -length % 8 + data_size
