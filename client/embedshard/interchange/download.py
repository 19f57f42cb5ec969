"""Receive a table's rows from all shards, as they are at one moment."""

import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import grpc
import numpy as np

from embedshard.arrays import Ids, Values
from embedshard.errors import ProtocolError, StateLost, Unavailable
from embedshard.interchange.progress import Report
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.connection import Connection
from embedshard.wire.endpoint import RETRY_PAUSE, error_of
from embedshard.wire.routing import Known

Pages = Iterator[tuple[Ids, Values]]
Result = TypeVar("Result")

_ATTEMPTS = 10
_AHEAD = 2  # replies of one shard that may wait in memory
_POLL = 0.1


class _Broken(Exception):
    """A shard's stream broke. The arguments are the shard and the error."""


def download(connection: Connection, table: Known, take: Callable[[Pages], Result], report: Report) -> Result:
    """Give `take` every row once, in no order, with exactly this client's pushes so far.

    If a shard restarts or a connection breaks, the pages raise, and `take` is called anew for a later moment.
    """
    attempt = 0
    while True:
        attempt += 1
        streams = _Streams(connection, table)
        try:
            with connection.paused():
                streams.begin()
            return take(streams.pages(report))
        except _Broken as broken:
            shard, error = broken.args
        finally:
            streams.close()
        connection.call("GetCluster", pb.GetClusterRequest(), shard)  # waits for it, or says why it is lost
        if attempt == _ATTEMPTS:
            name = connection.links[shard].endpoint.name
            raise Unavailable(f"the export broke off {attempt} times, the last time at {name}: {error}")
        time.sleep(RETRY_PAUSE * attempt)


class _Streams:
    """An `Export` call to each shard, and a thread that reads it."""

    def __init__(self, connection: Connection, table: Known) -> None:
        self._connection, self._table = connection, table
        self._calls: list[Any] = []
        self._arrived: SimpleQueue[tuple[int, pb.ExportReply | Exception | None]] = SimpleQueue()
        self._credits: list[SimpleQueue[bool]] = [SimpleQueue() for _ in connection.links]
        self._due: dict[int, int] = {}  # by shard whose stream is open: the rows that it has yet to send

    def begin(self) -> None:
        """Wait until every shard has fixed its moment."""
        shards = set(range(len(self._connection.links)))
        for shard, link in enumerate(self._connection.links):
            request = pb.ExportRequest(
                table_id=self._table.id, epoch=self._table.epoch, catalog_version=link.catalog_version
            )
            self._calls.append(link.endpoint.replies("Export", request))
            threading.Thread(target=self._read, args=(shard,), name="embedshard-export", daemon=True).start()
        while awaited := shards - self._due.keys():
            shard, reply = self._next(min(awaited))
            if reply is None:
                raise ProtocolError(f"shard {shard} ended an export without a reply")
            self._due[shard] = reply.rows

    def pages(self, report: Report) -> Pages:
        spec, total, received = self._table.spec, sum(self._due.values()), 0
        for credits in self._credits * _AHEAD:
            credits.put(True)
        while self._due:
            shard, reply = self._next(min(self._due))
            if reply is None:
                if missing := self._due.pop(shard):
                    raise ProtocolError(
                        f"the rows that shard {shard} exported are {-missing:+,} off its count"
                    )
                continue
            self._credits[shard].put(True)
            ids = np.frombuffer(reply.ids, np.int64)
            self._due[shard] -= len(ids)
            received += len(ids)
            yield ids, np.frombuffer(reply.values, spec.real).reshape(len(ids), spec.width)
            report(received / max(total, received, 1))

    def close(self) -> None:
        for call, credits in zip(self._calls, self._credits, strict=False):
            call.cancel()
            credits.put(False)

    def _read(self, shard: int) -> None:
        try:
            for reply in self._calls[shard]:
                self._arrived.put((shard, reply))
                if not self._credits[shard].get():
                    return
            self._arrived.put((shard, None))
        except Exception as error:
            self._arrived.put((shard, error))

    def _next(self, awaited: int) -> tuple[int, pb.ExportReply | None]:
        """Any shard's next reply, or None at its end. If all are silent for too long, the error names `awaited`."""
        links, started = self._connection.links, time.monotonic()
        while True:
            try:
                shard, reply = self._arrived.get(timeout=_POLL)
                break
            except Empty:
                links[awaited].endpoint.check_patience(started)
        if isinstance(reply, grpc.RpcError):
            error = error_of(reply)
            if isinstance(error, Unavailable):
                raise _Broken(shard, error)
            raise links[shard].endpoint.ended_by(error) if isinstance(error, StateLost) else error
        if isinstance(reply, Exception):
            raise reply
        return shard, reply
