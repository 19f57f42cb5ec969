"""A restore's rows wait on the shard's own disk until shard 0 commits it, so a table is never in memory twice.

They stay there until the next snapshot, because replaying the log loads them again.
"""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from embedshard.arrays import Ids
from embedshard.checkpoints.layers import Mask, resolve
from embedshard.checkpoints.place import MANIFEST, Place
from embedshard.errors import StorageError
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard_server.durability import row_files
from embedshard_server.durability.row_files import Progress, RowWriter
from embedshard_server.durability.storage import Storage
from embedshard_server.store.capture import Page
from embedshard_server.store.family import Family
from embedshard_server.store.loading import owners_of
from embedshard_server.store.store import Store

_PREFIX = "restore-"


class Staging:
    def __init__(self, store: Store, store_id: str, storage: Storage, progress: Progress) -> None:
        self._store_id = store_id
        self.loaded: set[str] = set()  # jobs whose rows went into the store
        self._store, self._storage, self._progress = store, storage, progress
        self._lock = threading.Lock()

    def stage(
        self,
        job: str,
        request: stored.StagePart,
        source: Place,
        families: Mapping[int, Family],
        check: Progress,
    ) -> stored.StagePart:
        """Check and copy this shard's share of the files, and describe the copy. `check` may raise after each file.

        `families` is by id in the files. Of a chain, only the rows that count are copied, so the copy is no larger
        than the tables, and is known to be whole.
        """
        folder, names = _PREFIX + job, {table.source.table_id: table.spec.name for table in request.tables}
        layer, counted = stored.Layer(name=folder), set[int]()
        with self._lock, RowWriter(self._storage, folder, "rows") as writer:
            for read in resolve(source, request.layers, self._owns):
                for rows in read.tables:
                    row_files.check_fit(source, read, rows, families[rows.table_id], names[rows.table_id])
                    count = int(rows.counting.sum())
                    layer.rows[rows.table_id] += count
                    if not read.pure:  # copies, as views would keep whole files in memory
                        share = {
                            name: column.compress(rows.counting, 0) for name, column in rows.columns.items()
                        }
                        writer.add(Page(np.full(count, rows.table_id), share))
                for table_id, counters in read.counters.items():
                    if len(counters):
                        counted.add(table_id)
                        writer.add(Page(np.full(len(counters), table_id), {"counters": counters}))
                if read.pure:
                    writer.add_file(read.file, read.raw)
                self._progress()
                check()
            layer.files.extend(writer.finish())
        staged = stored.StagePart(
            tables=request.tables,
            layers=[layer],
            store_id=self._store_id,
            relative_times=True,
            unwritten=request.unwritten,
            counted=sorted(counted),
        )
        return staged

    def publish(self, job: str, staged: stored.StagePart) -> None:
        """Once its memory is reserved. A restart then reserves it again."""
        self._storage.publish(staged, _PREFIX + job, MANIFEST)

    def is_staged(self, job: str) -> bool:
        return self._storage.exists(_PREFIX + job, MANIFEST)

    def staged(self, job: str) -> stored.StagePart:
        staged = self._storage.document(stored.StagePart, _PREFIX + job, MANIFEST)
        if staged.store_id != self._store_id:
            shown = self._storage.shown(_PREFIX + job, MANIFEST)
            raise StorageError(f"{shown} is from another shard; {self._storage.advice}")
        return staged

    def _owns(self, ids: Ids) -> Mask:
        return owners_of(ids, self._store.owners) == self._store.shard

    def load(self, job: str, tables: Iterable[pb.Table]) -> int:
        """Fill these empty tables. Returns the bytes read. Hold the store's lock."""
        store, staged = self._store, self.staged(job)
        steps = {table.source.table_id: table.source.step for table in staged.tables}
        targets = {}
        for table in tables:
            targets[table.source.table_id] = target = store.table(table.id)
            store.steps[target.number] = steps[table.source.table_id]
        files = [file for layer in staged.layers for file in layer.files]
        for file in files if staged.relative_times else ():  # they count back from the moment of the restore
            file.time_shift = store.clock.latest
        with store.memory.for_logged_rows():
            row_files.load(store, self._storage, staged.layers, targets, self._progress)
        self.loaded.add(job)
        return sum(file.bytes for file in files)

    def remove(self, jobs: Iterable[str]) -> None:
        """What cannot be deleted now is left to the next `sweep`."""
        for job in list(jobs):
            self.loaded.discard(job)
            with suppress(StorageError):
                self._storage.remove(_PREFIX + job)

    def sweep(self, restoring: str) -> None:
        """Delete the files of restores that were given up."""
        with suppress(StorageError):
            jobs = {
                name.removeprefix(_PREFIX) for name in self._storage.entries() if name.startswith(_PREFIX)
            }
            self.remove(jobs - self.loaded - {restoring})
