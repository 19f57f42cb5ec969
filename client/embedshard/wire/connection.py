"""A client's session with a cluster: one writer, and a link to every shard."""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import util
from queue import Empty, SimpleQueue
from typing import Any

from embedshard.background import Background
from embedshard.errors import Error, InvalidArgument, NotFound, Replaced, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import Access, Endpoint
from embedshard.wire.link import Link, PendingRead
from embedshard.wire.read_only import ReadOnlyWindow
from embedshard.wire.routing import Piece, ShardMap
from embedshard.wire.segments import SMALLEST, Segment
from embedshard.wire.window import PendingWrite, Window

_POLL = 0.1  # how often a wait looks at the state of the links
_FEW_BLOCKS = 3  # beyond one a shard
_LAZY_BYTES = 2**18  # a larger write is sent at once

_CLOSED = "this client is closed"
_FORKED = (
    "gRPC does not work in a process that was forked while a client was open; start the process with the "
    "'spawn' method and call es.connect in it, or fork before connecting"
)
_MAY_COMPILE = ("CreateTable", "BeginImport")
_COMPILING = (
    "the first table of its kind makes the server compile code, which can take minutes on a slow CPU and goes on "
    "after this error; try again, or connect with a larger timeout="
)

_open: set["Connection"] = set()
_inherited: list["Connection"] = []


class Outdated(Exception):
    """A read failed with `args[0]`, perhaps only because the client's idea of a table is old."""


class Connection:
    def __init__(self, address: str, access: Access, member: pb.Member | None = None) -> None:
        if _inherited:
            raise InvalidArgument(_FORKED)
        first = Endpoint(address, access, "the server")
        try:
            cluster = first.call("GetCluster", pb.GetClusterRequest(), connecting=True)
        except BaseException:
            first.close()
            raise
        # The address that was dialled may be a proxy's, so on one machine it stands for that shard. With several,
        # it may be a name for all of them.
        hosts = cluster.hosts or [address.rpartition(":")[0]] * len(cluster.ports)
        addresses = [f"{host}:{port}" for host, port in zip(hosts, cluster.ports, strict=True)]
        reused = cluster.shard if not cluster.hosts or addresses[cluster.shard] == address else None
        first.name = f"shard {cluster.shard} at {address}"
        if reused is None:
            first.close()
        self.timeout, self.narrow = access.timeout, access.narrow
        self.cluster_id, self.read_only = cluster.cluster_id, cluster.read_only
        self.shard_map = ShardMap(cluster)
        self.window = (ReadOnlyWindow if cluster.read_only else Window)(self.shard_map.shards)
        self._unusable: str | None = None
        self._writable = True  # until `close` begins
        self._closing = threading.Lock()
        self._tickets = itertools.count()
        self.background = Background("embedshard-prefetch")
        self.links = []
        writer = "" if member else secrets.token_hex(16)
        for shard, own in enumerate(addresses):
            endpoint = first if shard == reused else Endpoint(own, access, f"shard {shard}")
            endpoint.belongs_to(cluster.cluster_id, restarts=cluster.durable)
            hello = pb.Hello(
                cluster_id=cluster.cluster_id, shard=shard, writer=writer, member=member, nearby=access.nearby
            )
            self.links.append(Link(endpoint, hello, self.window))
        _open.add(self)
        # Unlike atexit, this also runs at the end of a multiprocessing child.
        self._at_exit = util.Finalize(None, self.close, exitpriority=100)

    def call(self, method: str, request: Any, shard: int = 0) -> Any:
        """A unary call that is safe to repeat."""
        self.check()
        endpoint = self.links[shard].endpoint
        try:
            reply = endpoint.call(method, request)
        except Unavailable as error:
            if method in _MAY_COMPILE and endpoint.is_silent:
                raise Unavailable(f"{error}; {_COMPILING}") from None
            raise
        except ValueError:  # grpcio's, if another thread has closed the channel
            if self._unusable:
                raise InvalidArgument(self._unusable) from None
            raise
        if isinstance(reply, pb.Catalog):
            self.saw(reply)
        return reply

    def saw(self, catalog: pb.Catalog) -> None:
        """From now on, have shards catch up with this catalog before they serve this client."""
        with self.window.changed:
            for link in self.links:
                link.catalog_version = max(link.catalog_version, catalog.version)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Flush, and hold back other threads' writes until the block ends."""
        self.check()
        window, pause = self.window, object()
        try:
            with window.changed:
                window.pauses.add(pause)
            self.flush()
            yield
        finally:
            window.pauses.discard(pause)
            window.changed.notify_all()

    def check_open(self) -> None:
        if self._unusable:
            raise InvalidArgument(self._unusable)

    def check(self) -> None:
        """Raise if the connection cannot be used, or with the first failed push that is not yet reported."""
        self.check_open()
        window = self.window
        if window.refused > window.settled:  # the error says what the other shards did
            self._settle(window.refused)
        if window.failures:
            with window.changed:
                if failures := window.failures:
                    more = f" ({len(failures) - 1} later pushes failed too)" if len(failures) > 1 else ""
                    error = type(failures[0])(f"{failures[0]}{more}")
                    window.failures = []
                    raise error
        for link in self.links:
            if link.fatal:
                raise link.fatal.with_traceback(None)

    def segment(self, size: int) -> Segment | None:
        """Shared memory for this many bytes of blocks, if that pays and some shard can use it."""
        worthwhile = size >= SMALLEST and any(link.nearby for link in self.links)
        return self.window.segments.take(size) if worthwhile else None

    def write(self, write: PendingWrite) -> None:
        """Hand a write over, waiting only for room in the window, or if it is `awaited` for its outcome."""
        window = self.window
        while True:
            with window.changed:
                if self._unusable or not self._writable:
                    raise InvalidArgument(self._unusable or _CLOSED)
                if window.has_room(write.size):
                    sequence = window.add(write)
                    break
            self._wait(lambda: window.has_room(write.size), 0)
        for link in self.links:
            link.wake(urgent=write.size > _LAZY_BYTES)
        if write.awaited:
            try:
                self._settle(sequence)
            except BaseException:
                write.awaited = False
                raise
            if write.refusals:
                raise write.error()

    def read(self, kind: Any, missing: Any, pieces: Sequence[Piece]) -> Iterator[tuple[int, memoryview]]:
        """Yield each piece's position in `pieces` and its data, as they arrive. They see all earlier writes.

        The data is valid until the iteration ends, which gives the pieces' segment back.
        """
        results: SimpleQueue[tuple[int, memoryview | Error]] = SimpleQueue()
        waiting: dict[int, int] = {}
        after, started = self.window.newest, time.monotonic()
        streams = [link.streams for link in self.links]
        try:
            last_ticket: dict[Link, int] = {}
            for position, piece in enumerate(pieces):
                if piece.block.size:
                    link = self.links[piece.shard]
                    last_ticket[link] = ticket = next(self._tickets)
                    waiting[ticket] = position
                    link.read(ticket, PendingRead(kind, missing, piece, after, results, streams[piece.shard]))
            # Otherwise the links' threads receive while this one expands.
            driving = len(waiting) <= len(last_ticket) + _FEW_BLOCKS or bool(
                pieces[0].segment and all(link.nearby for link in last_ticket)
            )
            for link in last_ticket:
                link.send() if driving else link.wake()
            while waiting:
                if driving and results.empty():
                    ticket = next(iter(waiting))
                    link = self.links[pieces[waiting[ticket]].shard]
                    link.receive(ticket, started, last=ticket == last_ticket[link])
                try:
                    ticket, data = results.get(timeout=_POLL)
                except Empty:
                    self._check_patience({pieces[position].shard for position in waiting.values()}, started)
                    continue
                if ticket not in waiting:
                    continue
                if isinstance(data, Error):
                    raise Outdated(data) if isinstance(data, NotFound | Replaced) else data
                yield waiting.pop(ticket), data
                started = time.monotonic()
            if pieces and pieces[0].segment and streams == [link.streams for link in self.links]:
                self.window.segments.give_back(pieces[0].segment)
        finally:
            for ticket, position in waiting.items():
                link = self.links[pieces[position].shard]
                link.reads.pop(ticket, None)
                link.wake(urgent=False)

    def flush(self) -> None:
        if not self._unusable:
            self._settle(self.window.newest)
        self.check()

    def close(self) -> None:
        """Refuse further writes, flush, and end the streams even if that fails."""
        if self not in _open:
            return
        with self._closing:
            try:
                with self.window.changed:
                    self._writable = False
                if not self._unusable and (self.window.writes or self.window.failures):
                    self.flush()
            finally:
                self._unusable = _CLOSED
                for link in self.links:
                    link.begin_close()
                for link in self.links:
                    link.finish_close()
                self.background.close(self.timeout)
                self.window.segments.close()
                _open.discard(self)
                self._at_exit.cancel()

    def close_soon(self) -> None:
        """Close on another thread."""
        if not self._unusable:
            threading.Thread(target=self.close, name="embedshard-close").start()

    def _settle(self, sequence: int) -> None:
        self._wait(lambda: self.window.settled >= sequence, sequence)

    def _wait(self, done: Callable[[], bool], sequence: int) -> None:
        """Ask for acknowledgements up to `sequence`, or else one by one, until `done`.

        Each write that settles starts the timeout anew.
        """
        window, started = self.window, time.monotonic()
        waiter: SimpleQueue[None] = SimpleQueue()
        try:
            window.changed.waiters.add(waiter)
            while not done():
                settled = window.settled
                for link in self.links:
                    link.await_acknowledgement(sequence or min(settled + 1, window.newest))
                with suppress(Empty):
                    waiter.get(timeout=_POLL)
                if window.settled > settled:
                    started = time.monotonic()
                elif not done():
                    least = min(acknowledged := window.acknowledged.copy())
                    behind = {shard for shard, newest in enumerate(acknowledged) if newest == least}
                    self._check_patience(behind, started)
        finally:
            window.changed.waiters.discard(waiter)

    def _check_patience(self, shards: set[int], started: float) -> None:
        self.check_open()
        for shard in sorted(shards):
            link = self.links[shard]
            if link.fatal:
                raise link.fatal.with_traceback(None)
            link.check_patience(started)


def close_all(cluster_id: str) -> None:
    """Close this process's connections to a cluster that is about to stop; raise the first failed push."""
    failures = []
    for connection in list(_open):
        if connection.cluster_id == cluster_id:
            try:
                connection.close()
            except Error as error:
                failures.append(error)
    if failures:
        raise failures[0]


def _disown() -> None:
    """In a forked child. The parent's sockets must not be used, nor closed by a destructor."""
    for connection in _open:
        connection._unusable = _FORKED
        for link in connection.links:
            link.disown()
    _inherited.extend(_open)
    _open.clear()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_disown)
