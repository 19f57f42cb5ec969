"""Stream a table's rows as they were at one moment, at the reader's pace and without holding up writes.

A capture keeps the old value of each row that is written before it has been sent, and makes writes wait once those
take too much memory. So when a reader falls behind, a thread moves them to a temporary file.
"""

import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from embedshard.errors import Error, Full, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard_server.durability import disk, tmpfs
from embedshard_server.rpc.catalog import Catalog
from embedshard_server.store.capture import Capture
from embedshard_server.store.plan import Table
from embedshard_server.store.store import Store

_MEMORY_BYTES = 2**25  # of old values, which all of a shard's exports share
_CHECK_INTERVAL = 0.01


class Exports:
    """Temporary files go in `folder`, or else in the system's folder for them."""

    def __init__(self, store: Store, catalog: Catalog, folder: str | Path | None) -> None:
        self._store, self._catalog, self._folder = store, catalog, folder
        self._running: set[_Replies] = set()

    def serve(self, request: pb.ExportRequest) -> Iterator[bytes]:
        """Encoded `ExportReply` messages. Close the iterator to end the export."""
        self._catalog.catch_up(request.catalog_version)
        store, ended = self._store, threading.Event()
        with store.lock:
            table = store.table(request.table_id, request.epoch)
            store.tick()
            capture = store.capture({table.id: 0})
            replies = _Replies(capture, table, self._folder)
        try:
            self._running.add(replies)
            threading.Thread(target=self._relieve, args=(replies, ended), name="export", daemon=True).start()
            yield pb.ExportReply(rows=capture.rows[table.id]).SerializeToString()
            while True:
                reply = replies.take()
                store.table(table.id, table.epoch)  # a table that is gone leaves the capture incomplete
                if reply is None:
                    return
                yield reply
        finally:
            ended.set()
            self._running.discard(replies)
            replies.close(Unavailable("the export has ended"))

    def _relieve(self, replies: "_Replies", ended: threading.Event) -> None:
        while not ended.wait(_CHECK_INTERVAL):
            while replies.spill(_MEMORY_BYTES // max(len(self._running), 1)):
                pass


class _Replies:
    """The replies that have yet to be sent: some in a file, and the others still in the capture."""

    def __init__(self, capture: Capture, table: Table, folder: str | Path | None) -> None:
        self._capture, self._folder = capture, folder
        self._pages, self._real = capture.pages(), table.spec.real
        self._lock = threading.RLock()
        self._file: IO[bytes] | None = None
        self._sizes: list[int] = []  # of the replies in the file, which is used as a stack
        self._spilled = 0
        self._failure: Exception | None = None

    def take(self) -> bytes | None:
        """The next reply, unless all have been taken."""
        with self._lock:
            if self._failure:
                raise self._failure
            if not (self._file and self._sizes):
                while (reply := self._encode_next()) == b"":
                    pass
                return reply
            self._spilled -= self._sizes.pop()
            self._file.seek(self._spilled)
            reply = self._file.read()
            self._file.truncate(self._spilled)
            return reply

    def spill(self, most: int) -> bool:
        """Move a page to the file if the capture holds more than `most` bytes, and say whether it did."""
        with self._lock:
            if self._failure or self._capture.backlog <= most:
                return False
            try:
                if reply := self._encode_next():
                    self._append(reply)
            except Exception as error:  # a page may be lost, so the reader must get no further one
                self.close(error)
                return False
            return reply is not None

    def close(self, failure: Exception) -> None:
        """Free the memory and the file. `take` raises `failure` from now on."""
        with self._lock:
            self._failure = self._failure or failure
            self._capture.close()
            with suppress(Error):
                deque(self._pages, maxlen=0)
            if self._file:
                with suppress(OSError):  # it tries again to write what a full disk refused
                    self._file.close()

    def _encode_next(self) -> bytes | None:
        """Empty for a page that has no rows, such as one of admission's counters."""
        if (page := next(self._pages, None)) is None:
            return None
        if "weights" not in page.columns:
            return b""
        values = page.columns["weights"].astype(self._real, copy=False)
        return pb.ExportReply(ids=page.ids.tobytes(), values=values.tobytes()).SerializeToString()

    def _append(self, reply: bytes) -> None:
        folder = Path(self._folder or tempfile.gettempdir())
        with disk.writing(folder):
            if self._spilled + len(reply) > tmpfs.free_bytes(folder):  # the log needs room too
                raise Full(
                    f"the export fell behind the table's writes, and its rows would take over half of the free "
                    f"space in {folder}; free some space, or export while fewer rows are written"
                )
            self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._file.seek(self._spilled)
            self._file.write(reply)
            self._file.flush()
        self._sizes.append(len(reply))
        self._spilled += len(reply)
