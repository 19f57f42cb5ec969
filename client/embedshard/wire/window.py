"""The writes that a client keeps until every shard has acknowledged them."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedshard.errors import Error, NotFound, Replaced
from embedshard.limits import UNACKNOWLEDGED_WRITES
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.interrupts import Monitor
from embedshard.wire.messages import refusal_error
from embedshard.wire.routing import Piece
from embedshard.wire.segments import Segment, Segments

_MOST_BYTES = 2**28
_POOLED_BYTES = 2**17  # from here up, a fresh buffer costs more in page faults than filling it does
_POOLED_BUFFERS = 32


@dataclass(slots=True)
class PendingWrite:
    kind: Any
    tables: Iterable[str]
    pieces: list[list[Piece]]  # by shard
    buffer: NDArray[np.uint8]  # holds the pieces' values
    size: int
    awaited: bool  # its caller waits for the outcome, so no other call reports it
    segment: Segment | None = None  # that the buffer is in
    refusals: dict[int, pb.Error] = field(default_factory=dict)

    def error(self) -> Error:
        names = ", ".join(map(repr, self.tables))
        verb = pb.Write.Kind.Name(self.kind).lower()
        what = f"{'the' if self.awaited else 'an earlier'} {verb} ({names or 'no tables':.200})"
        return refusal_error(what, self.refusals, len(self.pieces))


class Window:
    """Writes `settled + 1` to `newest`. Hold `changed` to alter it; it is notified when writes settle.

    Ctrl-C strikes only at calls and at the ends of loops, so changes that belong together have neither between them.
    """

    def __init__(self, shards: int) -> None:
        self.changed = Monitor()
        self.writes: dict[int, PendingWrite] = {}
        self.newest = 0
        self.settled = 0
        self.acknowledged = [0] * shards
        self.refused = 0  # the newest write that some shard refused
        self.failures: list[Error] = []
        self.outdated = False  # a refusal has shown that the client's idea of some table is old
        self.pauses: set[object] = set()  # while there are any, no write is added
        self.segments = Segments()
        self._bytes = 0
        self._pool: deque[NDArray[np.uint8]] = deque()

    def buffer(self, size: int) -> NDArray[np.uint8]:
        """Memory for a write's values, reused from a settled write if it is large."""
        if size < _POOLED_BYTES:
            return np.empty(size, np.uint8)
        with self.changed:
            for position, spare in enumerate(self._pool):
                if size <= len(spare) <= 2 * size:
                    del self._pool[position]
                    return spare
        return np.empty(size + size // 8, np.uint8)

    def has_room(self, size: int) -> bool:
        if self.pauses:
            return False
        return not self.writes or (
            self._bytes + size <= _MOST_BYTES and len(self.writes) < UNACKNOWLEDGED_WRITES
        )

    def add(self, write: PendingWrite) -> int:
        """Number a write. One assignment hands it to every shard's stream, so an interrupt leaves no gap."""
        self.writes[self.newest + 1] = write
        self._bytes += write.size
        self.newest += 1
        return self.newest

    def acknowledge(self, shard: int, reply: pb.Reply) -> None:
        """If this is interrupted, the next call finishes its work."""
        with self.changed:
            # In a group, a shard may have taken steps before this client came.
            acknowledged = max(min(reply.acknowledged, self.newest), self.acknowledged[shard])
            for refusal in reply.refusals:
                if self.acknowledged[shard] < refusal.sequence <= acknowledged:
                    self.writes[refusal.sequence].refusals[shard] = refusal.error
                    self.refused = max(self.refused, refusal.sequence)
            self.acknowledged[shard] = acknowledged
            for sequence in range(self.settled + 1, min(self.acknowledged) + 1):
                write = self.writes[sequence]
                if write.refusals:
                    error = write.error()
                    self.outdated |= isinstance(error, NotFound | Replaced)
                    if not write.awaited:
                        self.failures += [error]
                del self.writes[sequence]
                self._bytes -= write.size
                self.settled = sequence
                if write.segment:
                    self.segments.give_back(write.segment)
                elif _POOLED_BYTES <= len(write.buffer) <= _MOST_BYTES:
                    self._keep(write.buffer)
        self.changed.notify_all()

    def _keep(self, buffer: NDArray[np.uint8]) -> None:
        self._pool.appendleft(buffer)
        while len(self._pool) > _POOLED_BUFFERS or sum(map(len, self._pool)) > _MOST_BYTES:
            self._pool.pop()
