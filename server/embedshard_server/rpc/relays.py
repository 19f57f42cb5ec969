"""Streams to other shards that are kept between plain calls. Opening one costs more than a round trip on it."""

import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from embedshard.errors import Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import Endpoint
from embedshard.wire.framing import Data, Encoder, decode
from embedshard.wire.stream import Stream

# A shard that ended an idle stream so lately is not back yet, so a new stream would fare no better than the kept one.
_KEPT = 0.25  # seconds
_CHECK_INTERVAL = 0.05

Replies = Generator[tuple[pb.Reply, Data], None, None]


@dataclass(eq=False)
class _Relay:
    stream: Stream
    until: float = 0.0  # its call's deadline, or when it has been idle for too long
    requests: int = 0
    writes: int = 0


class Relays:
    """Each stream is a writer with no name, and serves one call at a time."""

    def __init__(self, peers: Sequence[Endpoint]) -> None:
        self._peers = peers
        self._lock = threading.Lock()
        self._idle: list[list[_Relay]] = [[] for _ in peers]
        self._busy: set[_Relay] = set()
        self._watched = False

    def start(self, request: pb.Request, encoder: Encoder, until: float) -> Replies:
        """Send a request that has a hello with no writer, and reads or one write. Exhaust or close the replies."""
        replies = self._run(request, encoder, until)
        next(replies)  # which sends it
        return replies  # type: ignore[return-value]

    def _run(
        self, request: pb.Request, encoder: Encoder, until: float
    ) -> Generator[tuple[pb.Reply, Data] | None, None, None]:
        shard, answered = request.hello.shard, False
        relay = self._take(shard, until)
        stream = relay.stream
        try:
            if relay.requests:
                request.ClearField("hello")
            relay.requests += 1
            if request.writes:
                request.confirmed = relay.writes
                request.awaited = relay.writes = relay.writes + 1
                for write in request.writes:
                    write.sequence = relay.writes
            stream.start(encoder.finish(request), receive=True)
            yield None
            while not answered:
                if not stream.busy:
                    raise stream.error or Unavailable("the stream ended")
                if (raw := stream.finish(stream.wait())) is not None:
                    reply, data = decode(pb.Reply, raw)
                    if not (answered := reply.answered == relay.requests):
                        stream.start(None, receive=True)
                    yield reply, data
        finally:
            with self._lock:
                self._busy.remove(relay)
                if kept := answered and not stream.error:
                    relay.until = time.monotonic() + _KEPT
                    self._idle[shard].append(relay)
            if not kept:
                _close(relay)

    def _take(self, shard: int, until: float) -> _Relay:
        with self._lock:
            if not self._watched:
                threading.Thread(target=self._watch, name="relays", daemon=True).start()
                self._watched = True
            idle = self._idle[shard]
            fresh = idle and idle[-1].until > time.monotonic()
            relay = idle.pop() if fresh else _Relay(self._peers[shard].stream())
            relay.until = until
            self._busy.add(relay)
        return relay

    def _watch(self) -> None:
        """For as long as there are any, end those that are overdue."""
        watching = True
        while watching:
            time.sleep(_CHECK_INTERVAL)
            with self._lock:
                now, unused = time.monotonic(), []
                for relay in self._busy:
                    if relay.until < now:
                        relay.stream.cancel(Unavailable("it did not answer in time"))
                for idle in self._idle:
                    while idle and idle[0].until < now:
                        unused.append(idle.pop(0))
                watching = self._watched = bool(self._busy) or any(self._idle)
            for relay in unused:
                _close(relay)


def _close(relay: _Relay) -> None:
    relay.stream.abandon(Unavailable("closed"))
    relay.stream.release()
