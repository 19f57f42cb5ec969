"""Each writer's position on this shard. Every write passes through `Journal.commit`, in the log's order."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from embedshard.errors import Conflict, Error, Full, InvalidArgument, StateLost, Unavailable
from embedshard.limits import IDLE_WRITERS, UNACKNOWLEDGED_WRITES
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard.wire.framing import Data
from embedshard.wire.messages import error_message, split_references, table_reference
from embedshard_server.durability.forgotten import Forgotten
from embedshard_server.durability.log import Log, NoLog
from embedshard_server.faults import fatal_on_error
from embedshard_server.metrics.counts import counts
from embedshard_server.store.blocks import Block
from embedshard_server.store.capture import Capture
from embedshard_server.store.store import Store
from embedshard_server.store.write import Kind, Write

WRITER_BYTES = 64

# The log's clock may lag by this part of the shortest life, or by a minute if that is less.
_CLOCK_PRECISION = 100

Stream = Callable[[], object]  # stands for a stream, and ends it


@dataclass(slots=True)
class Writer:
    name: str
    applied: int = 0
    confirmed: int = 0
    # The log's numbers for its last writes, if not yet on disk.
    unsynced: deque[int] = field(default_factory=deque)
    refusals: list[pb.Refusal] = field(default_factory=list)  # until the client confirms them
    stream: Stream | None = None  # the only one that may commit
    stepped: dict[bytes, int] = field(default_factory=dict)  # a group's last step with each table

    def advance(self, write: Write, refusal: pb.Error | None) -> None:
        self.applied += 1
        if _is_group(self.name):
            for references in {block.tables for block in write.effective_blocks()}:
                self.stepped.update(dict.fromkeys(split_references(references), self.applied))
        if self.refusals:
            self.refusals = [earlier for earlier in self.refusals if earlier.sequence > self.confirmed]
        if refusal is not None:
            self.refusals.append(pb.Refusal(sequence=self.applied, error=refusal))


def _is_group(name: str) -> bool:
    return len(name) > WRITER_BYTES


class Journal:
    def __init__(self, store: Store, store_id: str) -> None:
        self.store_id = store_id
        self.log = NoLog()
        self.backlog = 2**63  # bytes that the shard can spare for the log's queue, and for each capture's
        self._store = store
        self._writers: dict[str, Writer] = {}
        # The names of those that have no stream, oldest first: ordinary writers, and then groups.
        self._idle: tuple[dict[str, None], ...] = {}, {}
        self.forgotten = Forgotten()
        self.held_back: set[int] = set()  # the ids of tables that must stay unwritten until a restore ends
        self._logged_time = 0

    def attach(
        self, name: str, acknowledged: int, stream: Stream, in_doubt: pb.SequenceRange | None = None
    ) -> Writer:
        """Make `stream` the writer's own, and end its earlier one. A writer with no name is always new."""
        if len(name.encode()) > WRITER_BYTES:
            raise InvalidArgument(f"a writer's name has at most {WRITER_BYTES} bytes")
        with self._store.lock:
            writer = self._writers.get(name) or Writer(name, self._last_write(name, in_doubt))
            if writer.applied < acknowledged:
                raise StateLost(
                    f"it acknowledged {acknowledged} of this client's writes, but has {writer.applied}"
                )
            earlier = self._take_over(writer, stream)
        if earlier:
            earlier()
        return writer

    def attach_group(self, name: str, stream: Stream) -> Writer:
        """The writer that stands for a group. Its name is too long to be any client's."""
        own = "group".ljust(WRITER_BYTES) + name
        with self._store.lock:
            if own not in self._writers and self.forgotten.has(own):
                raise Conflict(
                    f"group {name!r} was forgotten, because {IDLE_WRITERS:,} other groups have trained since; "
                    "choose a new name"
                )
            writer = self._writers.get(own) or Writer(own)
            self._take_over(writer, stream)
        return writer

    def _last_write(self, name: str, in_doubt: pb.SequenceRange | None) -> int:
        """Of a writer that is not in the table. Raises if it was forgotten with a write whose outcome it needs."""
        forgotten = self.forgotten
        if not name or not forgotten.has(name):
            return 0
        if in_doubt is not None and in_doubt.through - in_doubt.after <= UNACKNOWLEDGED_WRITES:
            if not in_doubt.through:  # it has sent nothing, so the filter has mistaken it for another
                return 0
            later = range(in_doubt.after + 1, in_doubt.through + 1)
            resumable = in_doubt.after and forgotten.has(name, in_doubt.after)
            if resumable and not any(forgotten.has(name, sequence) for sequence in later):
                forgotten.add(name, in_doubt.after + 1)  # so that it cannot resume from here twice
                return in_doubt.after
        raise StateLost(
            f"it has forgotten this writer, because {IDLE_WRITERS:,} others have come and gone since its last "
            "write, and cannot tell what became of that write"
        )

    def _take_over(self, writer: Writer, stream: Stream) -> Stream | None:
        earlier, writer.stream = writer.stream, stream
        if writer.name:
            self._writers[writer.name] = writer
            self._idle[_is_group(writer.name)].pop(writer.name, None)
        return earlier

    def detach(self, writer: Writer, stream: Stream, *, forever: bool) -> None:
        """A stream has ended. Nothing is kept of a writer that only read, or that has said goodbye."""
        with self._store.lock:
            if writer.stream is not stream:
                return
            writer.stream = None
            if forever or not writer.applied:
                self.forget(writer.name)
            elif writer.name:
                self._keep(writer)
                self.forget_oldest()
            if forever and writer.applied:
                with suppress(Error):  # then it is remembered, which does no harm
                    self.log.append(stored.LogRecord(goodbye=writer.name))

    def _keep(self, writer: Writer) -> None:
        """As the latest of the writers that have no stream."""
        self.forget(writer.name)
        self._writers[writer.name] = writer
        self._idle[_is_group(writer.name)][writer.name] = None

    def forget_oldest(self) -> None:
        """It needs no record: until a snapshot has the filter, recovery brings the writers themselves back."""
        for idle in self._idle:
            while len(idle) > IDLE_WRITERS:
                name = next(iter(idle))
                self.forgotten.add(name, self._writers[name].applied)
                self.forget(name)

    def commit(self, writer: Writer, stream: Stream, write: Write) -> None:
        """Log the writer's next write, and apply it or refuse it."""
        for capture in self._store.captures.copy():
            capture.wait_for_room(self.backlog)
        self.log.make_room(write.size, self.backlog)
        with self._store.lock:
            if writer.stream is not stream:
                raise Unavailable("a newer stream of this writer has replaced this one")
            obstacle = self._apply(writer, write)
        if obstacle:
            time.sleep(0.2)  # the client will be back at once
            raise Unavailable(obstacle)
        if error := write.error:
            # The client should hear of it soon, and may only once it cannot be taken back.
            counts.refuse("a write", error)
            self.wait(writer, writer.applied)

    def _apply(self, writer: Writer, write: Write) -> str | None:
        """Returns why the write must be sent again later, if it must."""
        if self.held_back and not self.held_back.isdisjoint(write.table_ids()):
            return "a restore is about to replace one of the write's tables"
        write.prepare()
        with fatal_on_error("a write", Unavailable):  # from its place in the log on, a write must be applied
            if not self._log(writer, write):
                return "its disk is so full that it cannot even record a refusal; free some space"
            write.apply()
            error = write.error
            writer.advance(write, error_message(error) if error else None)
        return None

    def _log(self, writer: Writer, write: Write) -> bool:
        if not isinstance(self.log, Log):
            return True
        record, data = stored.LogRecord(time=self._store.clock.latest), []
        logged = record.write
        logged.writer, logged.sequence, logged.confirmed = writer.name, writer.applied + 1, writer.confirmed
        logged.kind = write.kind  # type: ignore[assignment]
        for block in write.effective_blocks():
            size = len(block.data)
            logged.blocks.add(tables=block.tables, counts=block.counts, rates=block.rates, size=size)
            data += [block.data, bytes(-size % 8)] if size % 8 else [block.data]
        if error := write.error:
            logged.refusal.CopyFrom(error_message(error))
        try:
            writer.unsynced.append(self.log.append(record, data, essential=bool(write.refusal)))
        except Full as full:
            if write.refusal:
                return False
            write.refuse(full)
            return self._log(writer, write)
        return True

    def wait(self, writer: Writer, sequence: int) -> None:
        """Until the writer's writes up to `sequence`, as far as they have come, can be acknowledged."""
        with self._store.lock:
            later = max(writer.applied - sequence, 0)
            count = writer.unsynced[-1 - later] if later < len(writer.unsynced) else 0
        self.log.wait(count)

    def settled(self, writer: Writer) -> pb.Reply:
        """A reply that says what has become of the writer's writes."""
        with self._store.lock:
            unsynced, durable = writer.unsynced, self.log.durable
            while unsynced and unsynced[0] <= durable:
                unsynced.popleft()
            reply = pb.Reply(acknowledged=writer.applied - len(unsynced))
            for refusal in writer.refusals:
                if writer.confirmed < refusal.sequence <= reply.acknowledged:
                    reply.refusals.append(refusal)
            return reply

    def stepped_tables(self, writer: Writer) -> list[pb.SteppedTable]:
        """Of a group. Those that were dropped or replaced since are forgotten."""
        with self._store.lock:
            if writer.stepped:
                current = {table_reference(table.id, table.epoch) for table in self._store.tables.values()}
                writer.stepped = {table: step for table, step in writer.stepped.items() if table in current}
            return [pb.SteppedTable(reference=table, step=step) for table, step in writer.stepped.items()]

    def capture(self, since: Mapping[int, int]) -> Capture:
        """`Store.capture`, logged so that rows get the same cuts in a replay."""
        store = self._store
        with store.lock:
            for table_id in since:
                store.table(table_id)
            store.tick()
            self.log.append(stored.LogRecord(cut=store.cut + 1, time=store.clock.latest), essential=True)
            return store.capture(since)

    def log_clock(self, *, at_once: bool = False) -> None:
        """Keep the clock in the log while no write does, so that rows which have expired stay so after a restart."""
        store = self._store
        if not store.shortest_life:
            return
        with store.lock, suppress(Error):
            store.tick()
            interval = 0 if at_once else min((store.shortest_life or 0) / _CLOCK_PRECISION, 60)
            if store.clock.latest - self._logged_time > 1000 * interval:
                self.log.append(stored.LogRecord(time=store.clock.latest))
                self._logged_time = store.clock.latest

    # Snapshots and recovery. Hold the store's lock.

    def writers(self) -> list[stored.WriterState]:
        return [
            stored.WriterState(
                writer=writer.name,
                sequence=writer.applied,
                refusals=writer.refusals,
                tables=self.stepped_tables(writer),
            )
            # Those that have a stream come last, so that recovery counts them as the latest.
            for writer in sorted(self._writers.values(), key=lambda writer: writer.stream is not None)
            if writer.applied
        ]

    def remember(self, snapshot: stored.Snapshot) -> None:
        self.forgotten = Forgotten(snapshot.forgotten)
        for state in snapshot.writers:
            stepped = {table.reference: table.step for table in state.tables}
            self._keep(Writer(state.writer, state.sequence, refusals=list(state.refusals), stepped=stepped))

    def forget(self, name: str) -> None:
        self._writers.pop(name, None)
        self._idle[_is_group(name)].pop(name, None)

    def replay(self, logged: stored.LoggedWrite, data: Data) -> None:
        write = Write(self._store, Kind(logged.kind))
        for block in logged.blocks:
            write.add(Block(block.tables, block.counts, block.rates, data.take(block.size)))
        write.prepare()
        if error := write.error:
            raise error
        write.apply()
        if logged.writer:
            self._keep(writer := self._writers.get(logged.writer) or Writer(logged.writer))
            writer.applied, writer.confirmed = logged.sequence - 1, logged.confirmed
            writer.advance(write, logged.refusal if logged.HasField("refusal") else None)
