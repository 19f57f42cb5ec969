"""Between a store's rows and the files of a snapshot or a checkpoint."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import pairwise
from typing import Any, Self

import numpy as np

from embedshard.checkpoints.layers import RowFile, Rows, resolve
from embedshard.checkpoints.place import Place
from embedshard.checkpoints.tensors import Columns, encode_tensors
from embedshard.errors import StorageError
from embedshard.threads import Threads
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability.buffers import Buffers
from embedshard_server.durability.storage import Storage
from embedshard_server.store.capture import Capture, Page
from embedshard_server.store.family import Family
from embedshard_server.store.index import Numbers
from embedshard_server.store.loading import fits, load_counters, load_rows
from embedshard_server.store.plan import Table
from embedshard_server.store.store import Store

FILE_BYTES = 2**24
_IN_FLIGHT = 2
_SCRAP_BYTES = 2**14

Progress = Callable[[], None]


class RowWriter:
    """Collects pages into files named `PREFIX-N.safetensors`, which other threads write meanwhile."""

    def __init__(
        self,
        storage: Storage,
        folder: str,
        prefix: str,
        *,
        with_cuts: bool = False,
        file_bytes: int = FILE_BYTES,
    ) -> None:
        self._storage, self._folder, self._prefix = storage, folder, prefix
        self._with_cuts, self._file_bytes = with_cuts, file_bytes
        self._pages: list[Page] = []
        self._size = 0
        self._files: list[stored.File] = []
        self._writing: deque[tuple[Future[stored.File], list[int]]] = deque()
        self._buffers = Buffers()
        self._threads = Threads(_IN_FLIGHT)

    def add(self, page: Page) -> None:
        self._pages.append(page)
        self._size += page.size
        if self._size >= self._file_bytes:
            self._start_file()

    def add_file(self, file: stored.File, raw: bytes | memoryview) -> None:
        """Copy a file as it is."""
        self._write(raw, list(file.tables), file.xxh3)

    def finish(self) -> list[stored.File]:
        """The files, once they are safe."""
        if self._pages:
            self._start_file()
        self._await_files(0)
        self._storage.sync(self._folder, self._prefix.rpartition("/")[0])
        return self._files

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()

    def _start_file(self) -> None:
        tensors: dict[str, list[Any]] = {}
        tables = set()
        for table_id, columns in _by_table(self._pages):
            tables.add(table_id)
            for name, column in columns.items():
                if name != "cut" or self._with_cuts:
                    tensors.setdefault(f"{table_id}/{name}", []).append(column)
        self._pages, self._size = [], 0
        self._write(encode_tensors(tensors, self._buffers.take), sorted(tables))

    def _write(self, raw: bytes | memoryview, tables: list[int], xxh3: str = "") -> None:
        self._await_files(_IN_FLIGHT - 1)
        path = f"{self._prefix}-{len(self._files) + len(self._writing):06}.safetensors"
        self._writing.append(
            (self._threads.submit(self._storage.write, self._folder, path, raw, xxh3), tables)
        )

    def _await_files(self, but: int) -> None:
        while len(self._writing) > but:
            written, tables = self._writing.popleft()
            self._files.append(written.result())
            self._files[-1].tables.extend(tables)


def _by_table(pages: Sequence[Page]) -> Iterator[tuple[int, Columns]]:
    """Pages that mix many tables are joined before they are split, so that they do not make many scraps."""
    mixed: dict[Any, list[Page]] = {}
    for page in pages:
        if np.count_nonzero(page.tables[1:] != page.tables[:-1]) <= page.size // _SCRAP_BYTES:
            yield from _runs(page.tables, page.columns)
        else:
            layout = tuple((name, column.dtype, column.shape[1:]) for name, column in page.columns.items())
            mixed.setdefault(layout, []).append(page)
    for alike in mixed.values():
        tables = np.concatenate([page.tables for page in alike])
        order = tables.argsort(kind="stable")
        columns = {
            name: np.concatenate([page.columns[name] for page in alike]).take(order, 0)
            for name in alike[0].columns
        }
        yield from _runs(tables[order], columns)


def _runs(tables: Numbers, columns: Columns) -> Iterator[tuple[int, Columns]]:
    bounds = [0, *(np.flatnonzero(tables[1:] != tables[:-1]) + 1).tolist(), len(tables)]
    for start, end in pairwise(bounds):
        yield int(tables[start]), {name: column[start:end] for name, column in columns.items()}


def save(capture: Capture, writer: RowWriter, store_id: str, progress: Progress) -> stored.Part:
    """Write out a capture, and close both."""
    try:
        with writer:
            for page in capture.pages():
                writer.add(page)
                progress()
            files = writer.finish()
    finally:
        capture.close()
    return stored.Part(
        store_id=store_id,
        cut=capture.cut,
        files=files,
        steps=capture.steps,
        rows=capture.rows,
        time=capture.time,
        writes=capture.writes,
    )


def check_fit(place: Place, read: RowFile, rows: Rows, family: Family, table_name: str) -> None:
    if not fits(family, rows.columns):
        raise StorageError(
            f"{place.shown(read.folder, read.file.path)} does not have the columns that table {table_name!r} and its "
            "optimizer need here; start the server with the optimizer that it was saved with"
        )


def load(
    store: Store,
    place: Place,
    layers: Sequence[stored.Layer],
    tables: Mapping[int, Table],
    progress: Progress,
) -> None:
    """Fill empty tables, given by their ids in the files, with rows that are all this shard's. Hold its lock."""
    for read in resolve(place, layers):
        for rows in read.tables:
            if table := tables.get(rows.table_id):
                check_fit(place, read, rows, table.family, table.spec.name)
                load_rows(store, table, {name: rows.column(name) for name in rows.columns})
        for table_id in read.counters.keys() & tables.keys():
            load_counters(store, tables[table_id], read.counters[table_id])
        progress()
    for table in tables.values():  # rows from another number of shards may exceed this one's share of a cap
        store.evict(table.family, table.number)
