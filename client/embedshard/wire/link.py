"""A client's stream to one shard, opened again whenever it breaks."""

import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from embedshard.errors import Error, Full, ProtocolError, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import RETRY_PAUSE, Endpoint
from embedshard.wire.framing import Encoder, decode
from embedshard.wire.messages import error_from
from embedshard.wire.nearby import NearbyStream
from embedshard.wire.outgoing import Outgoing
from embedshard.wire.routing import Piece
from embedshard.wire.stream import Stream
from embedshard.wire.window import Window

_LINGER = 0.002  # seconds for which a busy client's small push waits for a lookup to share its message
_IDLE = 0.2  # after this long, a quiet client asks for the acknowledgements that no reply has brought
_HEARTBEAT = 1.0  # how often a quiet member of a group finds out whether it must connect again


class PendingRead(NamedTuple):
    """Its ticket and its data, or an error, will be put in `results`; twice if Ctrl-C strikes just then."""

    kind: Any
    missing: Any
    piece: Piece
    after: int  # the write that it must follow
    results: SimpleQueue[tuple[int, memoryview | Error]]
    streams: int  # how many its link had opened


class Delay(NamedTuple):
    """A shard's last word on a step that it cannot take yet."""

    waiting: pb.Waiting
    heard: float
    since: float  # when these ranks were first absent


@dataclass(slots=True)
class _Turn:
    since: float  # when its holder began to wait


class _Attempt:
    """What has passed over one stream."""

    def __init__(self, stream: Stream | NearbyStream, greeting: pb.Request) -> None:
        self.stream = stream
        self.nearby = isinstance(stream, NearbyStream)
        self.successor: NearbyStream | None = None  # through the door that this one was offered
        self.outbox = deque([(greeting, Encoder(), True)])  # each with whether it gets a reply
        self.welcomed = self.leaving = False
        self.stalled = False  # the last reply said that the group is waiting
        # Requests: sent, up to the last that gets a reply, and replied to.
        self.requests = self.owed = self.answered = 0
        self.written = self.asked = 0  # the last write that was packed, and that was awaited


class Link:
    """Whoever has the turn waits for the stream's events. For a small read that is the caller, which saves two
    hand-overs between threads. The link's own thread does the rest, and keeps a waiting caller to its deadline.
    """

    def __init__(self, endpoint: Endpoint, hello: pb.Hello, window: Window) -> None:
        self.endpoint = endpoint
        self.catalog_version = 0
        self._awaited = 0  # the write whose acknowledgement is wanted now
        self.fatal: Error | None = None
        self.reads: dict[int, PendingRead] = {}
        self.delay: Delay | None = None
        self._grouped = hello.HasField("member")
        self._beat = False  # a request is due, even an empty one
        self._heard = 0.0  # when the shard last said that it waits for other ranks
        self._hello, self._shard, self._window = hello, hello.shard, window
        self._tickets: deque[int] = deque()  # of the reads that are still to be sent
        self._state = threading.Lock()
        self._turn: _Turn | None = None  # not a lock, which Ctrl-C could strike between `acquire` and `try`
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._due = 0  # the last write that no longer waits for company
        self._used = False  # since the thread last looked
        self._lingering = False  # the thread will look soon without being woken
        self._closing = threading.Event()
        self.streams = 0  # opened so far
        self._seeks_door = hello.nearby
        self._attempt = self._open(None)
        self._thread = threading.Thread(target=self._run, name=f"embedshard-{hello.shard}", daemon=True)
        self._thread.start()

    @property
    def welcomed(self) -> bool:
        return self._attempt.welcomed

    @property
    def nearby(self) -> bool:
        """Whether the stream is one over which segments can be lent."""
        return self._attempt.nearby

    def disown(self) -> None:
        """In a forked child."""
        if self._attempt.nearby:
            self._attempt.stream.release()

    def check_patience(self, started: float) -> None:
        """Raise if the shard is overdue. Time for which it waited for other ranks does not count."""
        self.endpoint.check_patience(max(started, self._heard))

    def read(self, ticket: int, read: PendingRead) -> None:
        """Queue a read, for `wake`, or for `send` and then `receive`."""
        with self._state:
            self.reads[ticket] = read
            self._tickets.append(ticket)

    def await_acknowledgement(self, sequence: int) -> None:
        """Have the link's thread ask for it."""
        self._awaited = max(self._awaited, sequence)
        self._wake.put(None)

    def wake(self, *, urgent: bool = True) -> None:
        """Have the link's thread send what is waiting, at once or else soon."""
        self._used = True
        if urgent:
            self._due = self._window.newest
            if self._turn or self._attempt.nearby:  # its holder is waiting for an event, or it takes no time
                self.send()
                urgent = not self._attempt.nearby or self._attempt.stream.sending or bool(self.reads)
        if urgent or not self._lingering:
            self._wake.put(None)

    def send(self) -> None:
        """Start whatever can be started, without waiting."""
        self._step(None)

    def receive(self, ticket: int, started: float, *, last: bool) -> None:
        """After `send`: handle replies on this thread until that read's, unless another thread does."""
        turn = _Turn(started)
        try:
            if self._take(turn):
                self.wake(urgent=False)
                self._pump(ticket)
        finally:
            if self._turn is turn:
                self._turn = None
        if (last or ticket in self.reads) and self._has_work():
            self._wake.put(None)

    def begin_close(self) -> None:
        self._closing.set()
        self._wake.put(None)

    def finish_close(self) -> None:
        if self._attempt.welcomed:
            self._thread.join(1)  # for the goodbye
        if self._attempt.nearby:
            self._attempt.stream.cancel(Unavailable("closed"))
        self.endpoint.close()
        self._thread.join(1)

    def _take(self, turn: _Turn) -> bool:
        with self._state:
            self._turn = self._turn or turn
            return self._turn is turn

    def _run(self) -> None:
        self._wake.put(None)
        window, looked, seen = self._window, 0.0, 0
        quiet = _HEARTBEAT if self._grouped else None
        while not self.fatal:
            lingering = self._lingering or self._used or self._turn or window.newest > self._due
            unsettled = window.acknowledged[self._shard] < window.newest
            try:
                self._wake.get(timeout=_LINGER if lingering else _IDLE if unsettled else quiet)
            except Empty:
                if not lingering and self._grouped:  # `awaited` would hold up the next lookup
                    self._beat = True
                elif not lingering:
                    self._awaited = max(self._awaited, self._attempt.written)
            if (now := time.monotonic()) - looked >= _LINGER:
                self._due = max(self._due, seen)
                looked, seen = now, window.newest
                self._lingering, self._used = self._used or bool(self._turn), False
            if turn := self._turn:
                self._keep_to_deadline(turn.since)
            elif self._has_work() and self._take(_Turn(now)):
                try:
                    if not self._work():
                        return
                finally:
                    self._turn = None

    def _keep_to_deadline(self, since: float) -> None:
        try:
            self.check_patience(since)
        except Unavailable:
            self._attempt.stream.cancel(Unavailable(""))

    def _work(self) -> bool:
        """Until all is sent and answered. False once the link has ended."""
        while True:
            attempt = self._attempt
            try:
                self.send()
                self._pump(None)
            except Exception as error:  # whatever it is, callers must hear of it rather than wait
                attempt.stream.error = error if isinstance(error, Error) else ProtocolError(repr(error))
            if not attempt.stream.over:
                return True
            attempt.stream.release()
            failure = attempt.stream.error or Unavailable("")
            if self._closing.is_set():
                if attempt.successor:
                    attempt.successor.release()
                return False
            if attempt.nearby and isinstance(failure, Full):  # it cannot map segments
                self._seeks_door, failure = False, Unavailable(str(failure))
            if not isinstance(failure, Unavailable):
                self.fatal = self.endpoint.ended_by(failure)
                return False
            if not attempt.successor:
                self.endpoint.failed(failure)
                if not attempt.welcomed and self._closing.wait(RETRY_PAUSE):
                    return False
            with self._state, suppress(ValueError):  # the channel was closed just now
                self._attempt = self._open(attempt)

    def _open(self, last: _Attempt | None) -> _Attempt:
        """A door that was open but gave no welcome is not tried again at once."""
        self.streams += 1
        successor = last and last.successor
        self._hello.nearby = (
            self._seeks_door and not successor and not (last and last.nearby and not last.welcomed)
        )
        self._hello.acknowledged = self._window.acknowledged[self._shard]
        in_doubt = self._hello.in_doubt
        in_doubt.after, in_doubt.through = (
            self._hello.acknowledged,
            max(in_doubt.through, last.written if last else 0),
        )
        self._tickets, self.delay = deque(list(self.reads)), None
        # With the catalog's version, a shard that cannot catch up gives no welcome, and so its reason is reported.
        greeting = pb.Request(hello=self._hello, catalog_version=self.catalog_version)
        return _Attempt(successor or self.endpoint.stream(), greeting)

    def _has_work(self) -> bool:
        attempt = self._attempt
        return bool(
            attempt.stream.busy
            or attempt.stream.over
            or attempt.outbox
            or self._is_due(attempt)
            or self._closing.is_set()
        )

    def _is_due(self, attempt: _Attempt) -> bool:
        acknowledged = self._window.acknowledged[self._shard]
        unsent = self._due > max(attempt.written, acknowledged)
        unasked = self._awaited > max(attempt.asked, acknowledged)
        return bool(self._tickets) or unsent or unasked or self._beat

    def _pump(self, ticket: int | None) -> None:
        """Handle events until there are no more to come, or that read is answered or has to wait for other ranks."""
        attempt = self._attempt
        stream = attempt.stream
        try:
            while stream.busy and (ticket is None or (ticket in self.reads and not attempt.stalled)):
                self._step(stream.wait())
        except BaseException:
            self._abandon()
            raise

    def _step(self, event: Any) -> None:
        with self._state:
            attempt = self._attempt
            try:
                if event is not None and (raw := attempt.stream.finish(event)) is not None:
                    self._take_reply(attempt, raw)
                self._advance(attempt)
            except BaseException:
                self._abandon()  # before another thread can send the rest of a write that has lost a piece
                raise

    def _abandon(self) -> None:
        self._attempt.stream.abandon(Unavailable("interrupted"))
        self._wake.put(None)

    def _advance(self, attempt: _Attempt) -> None:
        stream = attempt.stream
        if not stream.sending:
            if attempt.welcomed and not attempt.outbox and not attempt.leaving:
                self._pack(attempt)
            while attempt.outbox and not stream.sending and not stream.over:
                request, encoder, gets_reply = attempt.outbox.popleft()
                attempt.requests += 1
                alone = attempt.answered >= attempt.owed and not attempt.outbox and bool(request.reads)
                if gets_reply:
                    attempt.owed = attempt.requests
                if encoder.segments:
                    stream.lend(encoder.segments)  # type: ignore[union-attr]
                stream.start(encoder.finish(request), receive=alone)
        if not stream.receiving and attempt.answered < attempt.owed:
            stream.start(None, receive=True)

    def _pack(self, attempt: _Attempt) -> None:
        """Put what is waiting into requests, in the order in which it was asked for."""
        if self._closing.is_set():
            attempt.leaving = True
            # The end of the stream is its reply.
            attempt.outbox.append((pb.Request(goodbye=True), Encoder(), True))
            return
        if not self._is_due(attempt):
            return
        outgoing = Outgoing(attempt.nearby)
        acknowledged, awaited = self._window.acknowledged[self._shard], self._awaited
        attempt.written, self._beat = max(attempt.written, acknowledged), False
        while self._tickets:
            if read := self.reads.get(ticket := self._tickets.popleft()):
                self._pack_writes(outgoing, attempt, read.after)
                outgoing.read(ticket, read.kind, read.missing, read.piece, again=read.streams != self.streams)
        self._pack_writes(outgoing, attempt, self._window.newest)
        requests = outgoing.requests()
        if awaited > max(attempt.asked, acknowledged):
            requests[-1][0].awaited = attempt.asked = awaited
        for request, encoder in requests:
            request.catalog_version, request.confirmed = self.catalog_version, acknowledged
            gets_reply = (
                request.reads or request.awaited or any(w.end != pb.Write.MORE for w in request.writes)
            )
            attempt.outbox.append((request, encoder, bool(gets_reply) or self._grouped))

    def _pack_writes(self, outgoing: Outgoing, attempt: _Attempt, last: int) -> None:
        attempt.written = max(attempt.written, self._window.settled)  # a group's first push moves it
        while attempt.written < last:
            attempt.written += 1
            write = self._window.writes[attempt.written]
            outgoing.write(attempt.written, write.kind, write.pieces[self._shard])

    def _take_reply(self, attempt: _Attempt, raw: bytes) -> None:
        reply, data = decode(pb.Reply, raw)
        if not attempt.welcomed and reply.HasField("door"):
            with suppress(OSError):  # it is on another host, or in another container
                attempt.successor = NearbyStream(reply.door)
                self._hello.store_id = reply.store_id
                attempt.stream.abandon(Unavailable("moved"))
                return
        attempt.answered = reply.answered
        if reply.acknowledged > self._window.acknowledged[self._shard] or not attempt.welcomed:
            self._window.acknowledge(self._shard, reply)
        if not attempt.welcomed:
            self._hello.store_id = reply.store_id
            self.endpoint.answered()
            attempt.welcomed = True
            self._window.changed.notify_all()
        if self._grouped:
            self._note_delay(attempt, reply)
        for result in reply.results:
            payload, ticket = data.take(0 if result.placed else result.size), result.ticket
            if read := self.reads.get(ticket):
                if result.placed and (segment := read.piece.segment) and (place := read.piece.place):
                    payload = segment.view[place.rows : place.rows + result.size]
                failed = result.HasField("error")
                read.results.put(
                    (ticket, error_from(result.error.code, result.error.message) if failed else payload)
                )
                self.reads.pop(ticket, None)

    def _note_delay(self, attempt: _Attempt, reply: pb.Reply) -> None:
        delay, waiting = self.delay, reply.waiting
        attempt.stalled = reply.HasField("waiting")
        if attempt.stalled:
            self._heard = since = time.monotonic()
            if (
                delay
                and delay.waiting.step == waiting.step
                and set(delay.waiting.absent) & set(waiting.absent)
            ):
                since = delay.since
            self.delay = Delay(waiting, self._heard, since)
        elif delay and reply.acknowledged >= delay.waiting.step:
            self.delay = None
        if attempt.answered >= attempt.owed and attempt.asked > reply.acknowledged:
            attempt.asked = self._awaited = 0  # whoever still waits asks again
            self._window.changed.notify_all()
