"""The catalog of tables: shard 0 decides it, and the others follow."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import fields, replace

from embedshard.errors import Conflict, Error, InvalidArgument, NotFound, StateLost, Unavailable
from embedshard.limits import TABLES
from embedshard.optimizers import SGD
from embedshard.spec import TableSpec, words_spec
from embedshard.threads import Threads
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.endpoint import Endpoint, deadline
from embedshard.wire.jobs import within
from embedshard.wire.messages import optimizer_message, optimizer_of, spec_message, spec_of
from embedshard_server.durability.history import outdated_error
from embedshard_server.durability.state import ShardState, entry_of
from embedshard_server.failures import contained
from embedshard_server.logs import event
from embedshard_server.rpc.guard import caller
from embedshard_server.rpc.waits import Waits
from embedshard_server.store.store import Entry

_SHORT_WAIT = 3.0  # seconds for a call to another shard that will be repeated if it fails
_RETRY_INTERVAL = 1.0


class Catalog:
    """All but `version`, `find`, `catch_up` and `keep_in_step` are for shard 0 alone."""

    def __init__(self, state: ShardState, peers: Sequence[Endpoint]) -> None:
        self._state = state
        self._peers = peers
        self.changing = state.changing
        self.waits = Waits()
        # Decided and on disk. During a restore it runs ahead of the one in force, so that all shards load at once.
        self._decided = state.catalog
        self._announced = 0  # every shard is known to have this version
        self._restoring = ""  # the restore that is running

    @property
    def version(self) -> int:
        return self._state.catalog.version

    def find(self, name: str) -> Entry:
        """The table of this name."""
        for table, entry in self._state.entries.values():
            if entry.spec.name == name and not table.words and not table.pending:
                return entry
        answer = self._peers[0].call("GetCatalog", pb.GetCatalogRequest(name=name))
        self.catch_up(answer.version)
        return entry_of(answer.tables[0])

    def catch_up(self, version: int) -> None:
        """Have a catalog in force that is at least this new."""
        if version > self.version:
            with self.changing:
                if version > self.version and self._state.store.shard:
                    with within(_SHORT_WAIT):  # so that the client hears which shard is to blame
                        newest = self._peers[0].call("GetCatalog", pb.GetCatalogRequest())
                    if newest.version > self.version:
                        self._state.install(newest)
                if version > self.version:
                    raise StateLost(
                        f"the client has seen version {version} of the list of tables, but shard 0 has {self.version}"
                    )

    def keep_in_step(self, stopping: threading.Event, fail: Callable[[Error], None]) -> None:
        """Finish the changes that a crash or an unreachable shard has cut short. It runs on a thread of its own."""
        while not stopping.is_set():
            with suppress(Error), contained("comparing catalogs"):
                if self._state.store.shard:
                    return self._rejoin(fail)
                self._end_abandoned_restore()
                if self._announced < self.version:
                    self._announce(self.version)
            stopping.wait(_RETRY_INTERVAL)

    def _rejoin(self, fail: Callable[[Error], None]) -> None:
        own = self.version
        decided = self._peers[0].call("GetCatalog", pb.GetCatalogRequest()).version
        if decided < own:  # it would give new tables the ids of tables that this shard has rows of
            fail(outdated_error(0, f"shard {self._state.store.shard}"))
        self.catch_up(decided)

    @contextmanager
    def restoring(self, job: str) -> Iterator[None]:
        """Name a restore in the catalog, so that shards keep memory for it, until it commits or the block ends."""
        self._restoring = job
        try:
            with self.changing:
                # Each shard's part brings the version.
                self.commit([], [], None, lambda _: None, restoring=job)
            yield
        finally:
            self._restoring = ""
            with suppress(Error):  # `keep_in_step` tries again
                self._end_abandoned_restore()

    def _end_abandoned_restore(self) -> None:
        if self._decided.restoring not in ("", self._restoring):
            with self.changing, within(_SHORT_WAIT):
                if self._decided.restoring not in ("", self._restoring):
                    self.commit([], [], None, restoring="")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold `changing`, unless the caller would have given up by then: its change must not happen later."""
        seconds = min(max(deadline.get() - time.monotonic(), 0), threading.TIMEOUT_MAX)
        if not self.changing.acquire(timeout=seconds):
            if awaited := self.waits.names():
                raise Unavailable(f"{awaited[0]} did not answer within {seconds:.3g} s")
            raise Unavailable("it is busy with an earlier change of the tables, such as a restore")
        try:
            yield
        finally:
            self.changing.release()

    def get(self, name: str | None) -> pb.Catalog:
        decided = self._decided
        if name is None:
            return decided
        if not (tables := self.named(name)):
            names = (
                ", ".join([repr(table.spec.name) for table in self.visible() if not table.words][:20])
                or "none"
            )
            raise NotFound(f"there is no table {name!r:.300}; create it, or use one of these: {names}")
        return pb.Catalog(version=decided.version, tables=tables)

    def visible(self) -> list[pb.Table]:
        return [table for table in self._decided.tables if not table.pending]

    def named(self, name: str, *, pending: bool = False) -> list[pb.Table]:
        """Its rows, and then its words if it has any."""
        tables = (
            table for table in self._decided.tables if table.spec.name == name and table.pending == pending
        )
        return sorted(tables, key=lambda table: table.words)

    def create(self, message: pb.TableSpec) -> pb.Catalog:
        spec = spec_of(message)
        if not (existing := self.named(spec.name)):
            with self._turn():
                if not (existing := self.named(spec.name)):
                    return self.commit(self.numbered([_new_table(spec)]), [], spec.name)
        check_same(existing[0], message)
        # A shard that lacks the table catches up when a request names this version.
        return pb.Catalog(version=self._decided.version, tables=existing)

    def set_optimizer(self, request: pb.SetOptimizerRequest) -> pb.Catalog:
        optimizer = optimizer_of(request.optimizer)
        with self._turn():
            table, entry = self._state.entries[self._state.store.table(request.table_id).id]
            name, first = entry.spec.name, entry.first_optimizer
            if optimizer is None or first is None or optimizer.kind != first.kind:
                raise InvalidArgument(
                    f"table {name!r} was created with {first or 'no optimizer'}, and its kind cannot change to "
                    f"{optimizer}; copy its rows to a new table"
                )
            if (
                isinstance(first, SGD)
                and isinstance(optimizer, SGD)
                and optimizer.momentum
                and not first.momentum
            ):
                raise InvalidArgument(
                    f"table {name!r} was created without momentum, so its rows have no room for it; "
                    "create it with momentum, which can then be set to 0 and back"
                )
            changed = _copy(table)
            changed.spec.CopyFrom(spec_message(replace(entry.spec, optimizer=optimizer)))
            return self.commit([changed] if optimizer != entry.spec.optimizer else [], [], name)

    def drop(self, table_id: int) -> pb.Catalog:
        with self._turn():
            if table_id not in self._state.entries:
                return self.commit([], [], None)
            table = self._state.entries[table_id][0]
            pending = self.named(table.spec.name, pending=True)
            return self.commit(
                [], pending if table.pending else [*self.named(table.spec.name), *pending], None
            )

    def begin_import(self, message: pb.TableSpec) -> pb.Catalog:
        spec = spec_of(message)
        with self._turn():
            tables = [
                _new_table(spec, pending=True),
                _new_table(words_spec(spec.name), pending=True, words=True),
            ]
            answer = self.commit(self.numbered(tables), self.named(spec.name, pending=True), None)
            answer.tables.extend(tables)
            return answer

    def finish_import(self, request: pb.FinishImportRequest) -> pb.Catalog:
        with self._turn():
            for table in self.visible():
                if not table.source.job and table.source.table_id == request.table_id > 0:
                    return self.commit([], [], table.spec.name)
            filled = next((t for t in self._decided.tables if t.id == request.table_id and t.pending), None)
            if filled is None:
                raise NotFound("this import was given up, or a later one of the same table took its place")
            name = filled.spec.name
            pending = self.named(name, pending=True)
            tables = [_copy(table) for table in pending[: 1 + request.with_words]]
            for table in tables:
                table.pending = False
                table.source.CopyFrom(pb.Source(table_id=table.id))
            return self.commit(self.numbered(tables), [*pending, *self.named(name)], name)

    def numbered(self, tables: Sequence[pb.Table]) -> Sequence[pb.Table]:
        """Give each the id and the next epoch of the table that it will replace, or else a new id."""
        current = {(table.spec.name, table.words): table for table in self.visible()}
        last_id, added = self._decided.last_table_id, 0
        for table in tables:
            if not table.pending and (replaced := current.get((table.spec.name, table.words))):
                table.id, table.epoch = replaced.id, replaced.epoch + 1
            else:
                added += not table.HasField("source") or bool(table.source.job)
                table.id, table.epoch = (last_id := last_id + 1), 1
        if len(self._decided.tables) + added > TABLES:
            raise InvalidArgument(f"a server holds at most {TABLES} tables; drop one first")
        return tables

    def commit(
        self,
        changed: Sequence[pb.Table],
        dropped: Iterable[pb.Table],
        name: str | None,
        announce: Callable[[int], object] | None = None,
        *,
        restoring: str | None = None,
    ) -> pb.Catalog:
        """Drop tables and put others in, if there are any; tell every shard; and return the tables of `name`.

        Hold `changing`. `announce` tells the other shards of a version, if they may take longer than a call lasts.
        """
        before = self._decided
        gone = {table.id for table in (*dropped, *changed)}
        restoring = before.restoring if restoring is None else restoring
        with Threads(1) as thread:
            announced: list[Future[object]] = []

            def decide(catalog: pb.Catalog) -> None:
                self._decided = catalog
                announced.append(
                    thread.submit(copy_context().run, announce or self._announce, catalog.version)
                )

            if gone or restoring != before.restoring:
                after = pb.Catalog(
                    version=before.version + 1,
                    last_table_id=max([before.last_table_id, *(table.id for table in changed)]),
                    tables=[*(table for table in before.tables if table.id not in gone), *changed],
                    restoring=restoring,
                )
                self._state.install(after, lambda: decide(after))
                _log_changes(before, after, gone)
            else:
                decide(before)
            announced[0].result()
        return pb.Catalog(version=self._decided.version, tables=self.named(name) if name else [])

    def _announce(self, version: int) -> None:
        def tell(peer: Endpoint) -> None:
            with self.waits.on(peer):
                peer.call("SyncCatalog", pb.SyncCatalogRequest(version=version))

        with Threads(len(self._peers)) as pool:
            for told in [pool.submit(copy_context().run, tell, peer) for peer in self._peers[1:]]:
                told.result()
        self._announced = max(self._announced, version)


def _log_changes(before: pb.Catalog, after: pb.Catalog, touched: set[int]) -> None:
    old, new = (
        {t.spec.name: t for t in catalog.tables if t.id in touched and not t.pending and not t.words}
        for catalog in (before, after)
    )
    for name in old | new:
        if name in old and name in new:
            change = "changed" if old[name].epoch == new[name].epoch else "replaced"
        else:
            change = "created" if name in new else "dropped"
        event(
            "table",
            f"{change} table {name!r} for {caller.get()}",
            table=name,
            change=change,
            caller=caller.get(),
        )


def _new_table(spec: TableSpec, *, pending: bool = False, words: bool = False) -> pb.Table:
    return pb.Table(
        spec=spec_message(spec),
        first_optimizer=optimizer_message(spec.optimizer),
        pending=pending,
        words=words,
        salt=secrets.randbits(64),
        lineage=secrets.randbits(64),
    )


def _copy(table: pb.Table) -> pb.Table:
    return pb.Table.FromString(table.SerializeToString())


def check_same(table: pb.Table, spec: pb.TableSpec) -> None:
    entry, asked = entry_of(table), spec_of(spec)
    if asked.optimizer == entry.first_optimizer:
        asked = replace(asked, optimizer=entry.spec.optimizer)
    differences = [
        f"{field.name}={getattr(entry.spec, field.name)!r}, not {getattr(asked, field.name)!r}"
        for field in fields(TableSpec)
        if getattr(entry.spec, field.name) != getattr(asked, field.name)
    ]
    if differences:
        retuned = len(differences) == 1 and asked.optimizer != entry.spec.optimizer
        raise Conflict(
            f"table {asked.name!r} exists with {'; '.join(differences)}; use client.table(name)"
            f"{' and its set_optimizer for new hyperparameters' if retuned else ''}, or client.drop_table(name) first"
        )
