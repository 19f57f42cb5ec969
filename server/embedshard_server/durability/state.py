"""All that a shard must not lose: its catalog, rows and writers, and how they come back after a crash."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress

from embedshard.checkpoints.place import MANIFEST, Place
from embedshard.errors import Conflict, Full, StorageError, Unavailable
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard.wire.messages import optimizer_of, spec_of
from embedshard_server.durability import row_files
from embedshard_server.durability.folder import ShardFolder
from embedshard_server.durability.frames import LogReader, Mark
from embedshard_server.durability.journal import Journal
from embedshard_server.durability.log import REPLAY_COST
from embedshard_server.durability.staging import Staging
from embedshard_server.durability.storage import Storage
from embedshard_server.faults import fatal_on_error
from embedshard_server.logs import event
from embedshard_server.store.family import Family
from embedshard_server.store.memory import Promise
from embedshard_server.store.store import Entry, Store


def entry_of(table: pb.Table) -> Entry:
    adopts = table.source.table_id if table.HasField("source") and not table.source.job else None
    spec, first_optimizer = spec_of(table.spec), optimizer_of(table.first_optimizer)
    return Entry(table.id, table.epoch, spec, first_optimizer, adopts, table.salt)


def meanwhile_error(name: str) -> Conflict:
    return Conflict(
        f"table {name!r} is not one of the checkpoint's own, and was created, changed or written to during the "
        "restore; name the tables to restore with tables= (--table)"
    )


class ShardState:
    """`storage` is the shard's folder, or for a shard in memory a temporary one that only restores use."""

    def __init__(self, store: Store, storage: Storage) -> None:
        self.store = store
        self.folder = storage if isinstance(storage, ShardFolder) else None
        self.journal = Journal(store, self.folder.head.store_id if self.folder else secrets.token_hex(16))
        self.staging = Staging(store, self.journal.store_id, storage, self.note_progress)
        self.catalog = pb.Catalog()  # the one in force
        self.entries: dict[int, tuple[pb.Table, Entry]] = {}
        self.changing = threading.RLock()  # held while the catalog changes, before the store's lock
        self.progress = 0  # moves whenever a long job does

    def note_progress(self) -> None:
        self.progress += 1

    def is_full(self) -> bool:
        """Whether the shard is refusing writes for lack of memory or of disk space. It takes no lock."""
        return self.store.memory.is_full() or self.journal.log.is_full

    def install(self, catalog: pb.Catalog, on_safe: Callable[[], object] = lambda: None) -> None:
        """Log a newer catalog and put it in force. `on_safe` runs between the two, which a restore puts far apart."""
        with self.changing:
            entries, changed = self._prepared(catalog)
            change = stored.CatalogChange(
                changed=pb.Catalog(
                    version=catalog.version,
                    last_table_id=catalog.last_table_id,
                    tables=changed,
                    restoring=catalog.restoring,
                ),
                dropped=self.entries.keys() - entries.keys(),
            )
            with self.store.lock:
                self.store.tick()
                try:
                    record = stored.LogRecord(catalog=change, time=self.store.clock.latest)
                    count = self.journal.log.append(record, essential=True)
                except Full as error:  # what shard 0 has decided cannot be refused, only put off
                    raise (Unavailable(str(error)) if self.store.shard else error) from None
                with fatal_on_error("a change of the catalog"), self.store.clock.stopped():
                    self.journal.log.wait(count)
                    on_safe()
                    self._apply(catalog, entries, changed)
            if not self.folder:
                self.staging.remove(self.staging.loaded)
            self.staging.sweep(catalog.restoring)

    def stage(self, job: str, request: stored.StagePart, source: Place) -> None:
        """Get ready for a restore, so that it cannot fail here once shard 0 has committed it."""

        def check() -> None:
            if self.catalog.restoring != job:
                raise Unavailable("the restore was given up")

        try:
            with self.changing:
                check()
                families = {table.source.table_id: self._family(entry_of(table)) for table in request.tables}
            staged = self.staging.stage(job, request, source, families, check)
            with self.changing:
                check()
                self._promise(staged)
            self.staging.publish(job, staged)
        except BaseException:
            self.staging.remove({job} - self.staging.loaded)
            raise

    def _promise(self, staged: stored.StagePart) -> None:
        """Keep memory for a restore's rows for as long as the catalog names it."""
        store, rows = self.store, Counter[Family]()
        for table in staged.tables:
            rows[self._family(entry_of(table))] += staged.layers[0].rows[table.source.table_id]
        with store.lock:
            unwritten = [store.tables[table_id] for table_id in store.tables.keys() & set(staged.unwritten)]
            if written := [table for table in unwritten if store.writes[table.number]]:
                raise meanwhile_error(written[0].spec.name)
            counted = {
                self._family(entry_of(x)) for x in staged.tables if x.source.table_id in staged.counted
            }
            promises = {family: Promise(count, set(), family in counted) for family, count in rows.items()}
            for table in staged.tables:
                # A table that is new here has no id yet: another may be created under the one that it was given.
                replaced = store.tables.get(table.id) if table.epoch > 1 else None
                if replaced and replaced.family in promises:
                    promises[replaced.family].replaced.add(replaced.number)
            store.memory.promise(promises)
            self.journal.held_back = {table.id for table in unwritten}

    def _renew_promise(self) -> None:
        """Shard 0 may have heard before the restart that this shard was ready."""
        if (job := self.catalog.restoring) and self.staging.is_staged(job):
            with suppress(Full):  # the budget was lowered; the restore may never be committed
                self._promise(self.staging.staged(job))

    def recover(self) -> Mark:
        """Load the snapshot and replay the log. Returns where the log ends."""
        assert self.folder
        started, records = time.monotonic(), 0
        try:
            with self.store.lock, self.store.memory.for_logged_rows(), self.store.clock.stopped():
                reader = LogReader(self.folder, self._load_snapshot(self.folder))
                for record, data, size in reader:
                    self.journal.log.weight += size + REPLAY_COST
                    self.store.clock.reach(record.time)
                    match record.WhichOneof("kind"):
                        case "write":
                            self.journal.replay(record.write, data)
                        case "catalog":
                            self.replay_catalog(self._changed(record.catalog))
                        case "goodbye":
                            self.journal.forget(record.goodbye)
                        case "cut":
                            self.store.cut = record.cut
                    records += 1
                    self.note_progress()
                self._renew_promise()
        except Full as error:
            raise Full(f"the rows in {self.folder.location} do not fit: {error}") from None
        self.store.usage.clear()
        self.journal.forget_oldest()
        if self.store.memory.is_full():
            message = "the rows in the data folder exceed the memory budget, so new rows will be refused"
            event("over_budget", message, level=logging.WARNING)
        rows, seconds = int(self.store.rows.sum()), round(time.monotonic() - started, 3)
        message = f"recovered {rows:,} rows in {seconds} s, replaying {records:,} log records"
        event("recovery", message, rows=rows, records=records, seconds=seconds)
        return reader.end

    def _load_snapshot(self, folder: ShardFolder) -> Mark:
        name = folder.head.snapshot
        if not name:
            return Mark()
        snapshot = folder.document(stored.Snapshot, name, MANIFEST)
        if snapshot.part.store_id != folder.head.store_id or snapshot.name != name:
            raise StorageError(
                f"{folder.shown(name, MANIFEST)} is from another shard or snapshot; {folder.advice}"
            )
        self.entries, _ = self._prepared(snapshot.catalog)
        self.catalog = snapshot.catalog
        store = self.store
        store.install((entry for _, entry in self.entries.values()), self.catalog.last_table_id)
        for table in store.tables.values():
            store.steps[table.number] = snapshot.part.steps[table.id]
            store.writes[table.number] = snapshot.part.writes.get(table.id, 1)  # format 1 did not count them
        layers = [stored.Layer(name=name, files=snapshot.part.files)]
        row_files.load(store, folder, layers, store.tables, self.note_progress)
        store.cut = snapshot.part.cut
        store.clock.reach(snapshot.part.time)
        self.journal.remember(snapshot)
        return Mark(snapshot.position, snapshot.previous)

    def replay_catalog(self, catalog: pb.Catalog) -> None:
        """Put a catalog in force, and write nothing."""
        self._apply(catalog, *self._prepared(catalog))

    def _changed(self, change: stored.CatalogChange) -> pb.Catalog:
        tables = {table.id: table for table in (*self.catalog.tables, *change.changed.tables)}
        return pb.Catalog(
            version=change.changed.version,
            last_table_id=change.changed.last_table_id,
            restoring=change.changed.restoring,
            tables=[table for table in tables.values() if table.id not in change.dropped],
        )

    def _family(self, entry: Entry) -> Family:
        family = self.store.prepare(entry)
        family.compile_copiers()
        return family

    def _prepared(self, catalog: pb.Catalog) -> tuple[dict[int, tuple[pb.Table, Entry]], list[pb.Table]]:
        """The catalog's entries, with their kernels compiled, and the tables that are new or changed."""
        entries, changed = {}, []
        for table in catalog.tables:
            known = self.entries.get(table.id)
            if known is None or known[0] != table:
                copy = pb.Table()
                copy.CopyFrom(table)  # or it would keep the whole of this version alive
                known = copy, entry_of(table)
                self._family(known[1])
                changed.append(copy)
            entries[table.id] = known
        return entries, changed

    def _apply(
        self, catalog: pb.Catalog, entries: dict[int, tuple[pb.Table, Entry]], changed: Iterable[pb.Table]
    ) -> None:
        restored: dict[str, list[pb.Table]] = {}
        for table in changed:
            before = self.store.tables.get(table.id)
            if table.source.job and (before is None or before.epoch != table.epoch):
                restored.setdefault(table.source.job, []).append(table)
        store = self.store
        store.install((entry for _, entry in entries.values()), catalog.last_table_id)
        ended = bool(store.memory.promises) and catalog.restoring != self.catalog.restoring
        with store.memory.withdraw() if ended else nullcontext():
            for job, tables in restored.items():
                self.journal.log.weight += self.staging.load(job, tables)
        if ended:
            store.release_unused_families()
            self.journal.held_back = set()
        self.entries, self.catalog = entries, catalog
