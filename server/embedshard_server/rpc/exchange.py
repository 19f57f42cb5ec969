"""The shard's side of one stream."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from embedshard.errors import Error, Full, InvalidArgument, ProtocolError, StateLost, detached
from embedshard.limits import MESSAGE_BYTES, REQUEST_BYTES, REQUEST_OPERATIONS, WRITE_BLOCKS
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.framing import MESSAGE_TARGET, Data, Encoder, decode
from embedshard.wire.messages import error_message
from embedshard.wire.read_only import read_only_error
from embedshard_server.durability.journal import Journal, Writer
from embedshard_server.metrics.counts import counts
from embedshard_server.rpc.catalog import Catalog
from embedshard_server.rpc.groups import Assembly, Groups, Member
from embedshard_server.rpc.intake import Intake
from embedshard_server.rpc.lent import Lent
from embedshard_server.rpc.payloads import Arrays, read_block, start_read, written_block
from embedshard_server.rpc.streams import Seat, Streams
from embedshard_server.store.step import Share
from embedshard_server.store.store import Store
from embedshard_server.store.write import Kind, Write

OTHER_SHARD = "it is not the shard that this client knew: the server has started again without its state"

_NOTICE = 0.1  # seconds between the replies that say what a group is waiting for
_KINDS = {kind.value: kind for kind in Kind}


class Exchanges:
    """What a shard's streams share."""

    def __init__(
        self,
        cluster_id: str,
        store: Store,
        journal: Journal,
        catalog: Catalog,
        intake: Intake,
        streams: Streams | None = None,
    ) -> None:
        self.cluster_id = cluster_id
        self.store = store
        self.journal = journal
        self.catalog = catalog
        self.intake = intake
        self.streams = streams or Streams()
        self.groups = Groups(store, journal)
        self.offer_door: Callable[[bool], pb.Door] | None = None  # given whether the stream may write

    def serve(
        self,
        requests: Iterable[bytes],
        cancel: Callable[[], object],
        *,
        writable: bool,
        lent: Lent | None = None,
    ) -> Generator[bytes, None, None]:
        """The replies to a stream's requests. An `Error` ends the stream; `cancel` ends it from outside.

        Unless it is `writable`, it can only read. A stream through the door has segments `lent` to it.
        """
        exchange, seat = None, self.streams.enter(cancel)
        try:
            for raw in requests:
                seat.resume(size := len(raw))
                if size > REQUEST_BYTES:
                    raise ProtocolError(
                        f"a request has {size:,} bytes; send at most {REQUEST_BYTES:,} in each"
                    )
                request, data = decode(pb.Request, raw)
                if request.HasField("hello") != (exchange is None):
                    raise ProtocolError("a stream's first request, and no other, must have a hello")
                reads, writes = len(request.reads), len(request.writes)
                if reads + writes > REQUEST_OPERATIONS:
                    raise ProtocolError(
                        f"a request has {reads + writes:,} reads and writes; send at most {REQUEST_OPERATIONS:,}"
                    )
                if not writable:
                    _confine(request)
                if exchange is None:
                    # A client waits for its welcome. A shard that relays a plain call does not.
                    self.streams.admit(seat, relayed=bool(reads or writes))
                    exchange = self._greet(request.hello, seat)
                    exchange.lent = lent or Lent()
                    if request.hello.nearby and self.offer_door:
                        exchange.door = self.offer_door(writable)
                for reply in exchange.handle(request, data):
                    seat.send(len(reply))
                    yield reply
                    del reply
                    seat.resume()
                seat.finish(
                    "read" if reads else "flush" if request.awaited else "write" if writes else "other"
                )
                if request.goodbye:
                    break
                del raw, request, data  # an idle stream holds no message
        finally:
            self.streams.leave(seat)
            if exchange:
                exchange.close()
                exchange.lent.unpin()

    def _greet(self, hello: pb.Hello, stream: Seat) -> "_Exchange":
        if hello.cluster_id != self.cluster_id or hello.store_id not in ("", self.journal.store_id):
            raise StateLost(OTHER_SHARD)
        if hello.shard != self.store.shard:
            raise StateLost(f"it is shard {self.store.shard}, not shard {hello.shard}")
        if hello.HasField("member"):
            return _GroupExchange(self, *self.groups.join(hello, stream), stream)
        in_doubt = hello.in_doubt if hello.HasField("in_doubt") else None
        return _Exchange(
            self, self.journal.attach(hello.writer, hello.acknowledged, stream, in_doubt), stream
        )


class _Exchange:
    lent: Lent
    door: pb.Door | None = None

    def __init__(self, shard: Exchanges, writer: Writer, stream: Seat) -> None:
        self._shard = shard
        self._writer = writer
        self._stream = stream
        self._welcomed = False
        self._goodbye = False
        self._requests = 0
        self._write: Write | Share | None = None  # half received
        self._declared = 0  # the bytes of it that are still to come
        self._blocks = 0  # that have come
        self._reserved = 0

    def handle(self, request: pb.Request, data: Data) -> Iterator[bytes]:
        shard = self._shard
        shard.catalog.catch_up(request.catalog_version)
        self._writer.confirmed = max(self._writer.confirmed, min(request.confirmed, self._writer.applied))
        self._goodbye = request.goodbye
        self._requests += 1
        must_reply = not self._welcomed
        for piece in request.writes:
            self._receive(piece, data)
            must_reply |= piece.end != pb.Write.MORE
        if request.awaited:
            shard.journal.wait(self._writer, request.awaited)
            must_reply = True
        if request.reads:
            yield from self._answer(request.reads, data)
        elif must_reply:
            yield Encoder().finish(self._reply())

    def close(self) -> None:
        self._end_write()
        self._shard.journal.detach(self._writer, self._stream, forever=self._goodbye)

    def _reply(self) -> pb.Reply:
        reply = self._shard.journal.settled(self._writer)
        reply.answered = self._requests
        if not self._welcomed:
            reply.store_id, self._welcomed = self._shard.journal.store_id, True
            if self.door:
                reply.door.CopyFrom(self.door)
        return reply

    def _receive(self, piece: pb.Write, data: Data) -> None:
        expected, end = self._due(), piece.end
        alone = end != pb.Write.MORE and not self._write
        block = written_block(piece, data, self.lent, self._shard.store.device, alone=alone)
        if 0 < piece.sequence < expected and not self._write:
            return
        if piece.sequence != expected:
            raise ProtocolError(f"write {piece.sequence} came where write {expected} was due")
        if piece.kind not in _KINDS or end not in (pb.Write.COMMIT, pb.Write.MORE, pb.Write.ABORT):
            raise ProtocolError(f"write {expected} has an unknown kind or end")
        write = self._write or self._begin_write(piece)
        self._declared -= len(block.data)
        if self._declared < 0 or piece.kind != write.kind:
            raise ProtocolError(f"write {expected} is larger than it declared, or changed its kind")
        self._blocks += 1
        # A block keeps the whole of its request in memory.
        if self._blocks > WRITE_BLOCKS or (self._stream.carried or 0) > 2 * self._reserved + MESSAGE_BYTES:
            raise ProtocolError(
                f"write {expected} has over {WRITE_BLOCKS:,} blocks, or its requests are far larger than it declared"
            )
        if end == pb.Write.ABORT:
            write.refuse(InvalidArgument("the write was aborted"))
        elif block.tables or block.data:
            write.add(block)
        if end != pb.Write.MORE:
            self._commit(expected, write)
            self._end_write()

    def _due(self) -> int:
        return self._writer.applied + 1

    def _new_write(self, kind: Kind) -> Write | Share:
        return Write(self._shard.store, kind)

    def _commit(self, sequence: int, write: Any) -> None:
        self._shard.journal.commit(self._writer, self._stream, write)

    def _begin_write(self, piece: pb.Write) -> Write | Share:
        self._write = self._new_write(_KINDS[piece.kind])
        self._declared, self._blocks = piece.block.size * (1 + piece.block.bfloat16), 0
        if piece.end == pb.Write.MORE:
            self._declared = piece.declared_bytes
            try:
                self._shard.intake.reserve(self._declared, self._stream)
                self._reserved = self._declared
            except Full as error:
                self._write.refuse(error)
        return self._write

    def _end_write(self) -> None:
        self._write = None
        if self._stream.carried is not None:
            self._shard.intake.release(self._stream)
            self._reserved = 0

    def _answer(self, reads: Sequence[pb.Read], data: Data) -> Iterator[bytes]:
        """On a GPU each read starts before the one ahead of it is sent, so that the two overlap."""
        reply, encoder, carried = self._reply(), Encoder(), 0
        ahead, started = self._shard.store.device.name != "cpu", deque[Arrays | Error]()
        for position, read in enumerate(reads, 1):
            for upcoming in reads[position - 1 + len(started) : position + ahead]:
                started.append(self._start(upcoming, data))
            if isinstance(answer := started.popleft(), Error):
                reply.results.add(ticket=read.ticket, error=error_message(answer))
            else:
                arrays, placed = answer(), read.HasField("place")
                size = sum(array.nbytes for array in arrays)
                if not placed:
                    encoder.add(arrays, size)
                reply.results.add(ticket=read.ticket, size=size, placed=placed)
                carried += size
            if position == len(reads):
                yield encoder.finish(reply)
            elif carried + 256 * len(reply.results) >= MESSAGE_TARGET // 2:
                reply.answered -= 1
                yield encoder.finish(reply)
                reply, encoder, carried = self._reply(), Encoder(), 0

    def _start(self, read: pb.Read, data: Data) -> Arrays | Error:
        block, room = read_block(read, data, self.lent, self._shard.store.device)
        try:
            return start_read(self._shard.store, read, block, room)
        except Error as error:
            counts.refuse("a read", error)
            return detached(error)


class _GroupExchange(_Exchange):
    """A rank's stream. It takes from the intake only while a share arrives, and never while it waits for others."""

    def __init__(self, shard: Exchanges, assembly: Assembly, member: Member, stream: Seat) -> None:
        super().__init__(shard, assembly.writer, stream)
        self._assembly, self._member = assembly, member

    def handle(self, request: pb.Request, data: Data) -> Iterator[bytes]:
        member, staleness = self._member, self._member.settings.staleness
        self._shard.catalog.catch_up(request.catalog_version)
        member.confirmed = request.confirmed
        self._requests += 1
        for piece in request.writes:
            if not self._write:  # this bounds the shares that are held
                yield from self._until(member.pushed - staleness)
            self._receive(piece, data)
        waiting = None
        if request.awaited:
            waiting = self._assembly.wait(member, min(request.awaited, member.pushed), _NOTICE)
            self._shard.journal.wait(self._writer, request.awaited)
        if request.reads:
            yield from self._until(member.pushed - staleness)
            yield from self._answer(request.reads, data)
        elif not request.goodbye:
            yield self._notice(waiting, self._requests)

    def close(self) -> None:
        self._end_write()
        self._shard.groups.leave(self._assembly, self._member)

    def _until(self, step: int) -> Iterator[bytes]:
        while waiting := self._assembly.wait(self._member, step, _NOTICE):
            yield self._notice(waiting, self._requests - 1)

    def _notice(self, waiting: pb.Waiting | None, answered: int) -> bytes:
        reply = self._reply()
        reply.answered = answered
        if waiting:
            reply.waiting.CopyFrom(waiting)
        return Encoder().finish(reply)

    def _due(self) -> int:
        return max(self._writer.applied, self._member.pushed) + 1

    def _new_write(self, kind: Kind) -> Share:
        if kind != Kind.PUSH:
            raise ProtocolError(
                "a group's stream takes only pushes; assign and delete as a writer of your own"
            )
        return Share(self._shard.store)

    def _commit(self, sequence: int, write: Any) -> None:
        self._assembly.deliver(self._member, sequence, write)


def _confine(request: pb.Request) -> None:
    if request.writes:
        raise read_only_error("push, assign or delete")
    if request.hello.HasField("member"):
        raise read_only_error("join a group")
    if request.hello.writer:  # under a writer's name it could end that one's stream, or have it forgotten
        request.hello.writer = ""
