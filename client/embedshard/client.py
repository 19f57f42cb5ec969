"""Connect to a server, manage its tables, and use several of them in one round trip."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from embedshard import transfer
from embedshard.arrays import Ids, as_ids
from embedshard.batch import Batch
from embedshard.checkpoints import calls
from embedshard.checkpoints.calls import CheckpointInfo
from embedshard.errors import InvalidArgument
from embedshard.gradients import gradient_rows
from embedshard.group import Group
from embedshard.initializers import Initializer
from embedshard.limits import check_name, check_number
from embedshard.optimizers import Optimizer
from embedshard.outputs import outputs_for
from embedshard.policies import Policy
from embedshard.prefetch import Prefetch
from embedshard.spec import TableSpec
from embedshard.status import ShardStatus, Status, TableStatus
from embedshard.table import Table
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.connection import Connection, Outdated
from embedshard.wire.credentials import TlsChoice, channel_credentials, client_token
from embedshard.wire.endpoint import Access, split_address
from embedshard.wire.member import MemberConnection
from embedshard.wire.messages import missing_code, spec_message, spec_of
from embedshard.wire.routing import Bundle, Known, Route

DEFAULT_PORT = 7400
_CACHED_SELECTIONS = 256

Result = TypeVar("Result")


def connect(
    address: str = f"localhost:{DEFAULT_PORT}",
    *,
    token: str | None = None,
    tls: TlsChoice = None,
    timeout: float = 60.0,
    transport: str = "auto",
    group: Group | None = None,
    wire_dtype: str | None = None,
) -> "Client":
    """Connect to any one shard, as `HOST:PORT`, and through it to the others.

    `token` defaults to `EMBEDSHARD_TOKEN`, or else the contents of `EMBEDSHARD_TOKEN_FILE`. `tls` is a `Tls`, True
    for the system's certificate authorities, the path of one's certificate, `grpc.ChannelCredentials`, or False; it
    defaults to `EMBEDSHARD_TLS_CA`, `_CERT` and `_KEY`. `timeout` bounds, in seconds, every wait for a shard,
    also for a server that is still starting.
    With a `group`, every push is this worker's part of a step that all the group's ranks take together.
    `transport` "auto" uses shared memory with shards on this host, and gRPC with the others. `wire_dtype="bfloat16"`
    rounds looked-up rows and merged gradients to 16 bits on their way, except those of float64 tables.
    """
    if transport not in ("auto", "grpc"):
        raise InvalidArgument(f"transport must be 'auto' or 'grpc', not {transport!r}")
    if wire_dtype not in (None, "float32", "bfloat16"):
        raise InvalidArgument(f"wire_dtype must be 'bfloat16', or None for no rounding, not {wire_dtype!r}")
    split_address(address)
    if not isinstance(group, Group | None):
        raise InvalidArgument(f"group must be es.Group(name, rank=..., size=...), not {group!r:.200}")
    access = Access(
        check_number("timeout", timeout, 1e-3, 1e7),
        client_token(token),
        channel_credentials(tls),
        nearby=transport == "auto" and sys.platform == "linux",
        narrow=wire_dtype == "bfloat16",
        awaits_start=True,
    )
    return Client(MemberConnection(address, access, group) if group else Connection(address, access), group)


class Client:
    """From `connect`. Safe to use from several threads; each process needs its own.

    Closing it, leaving its `with` block or a normal interpreter exit waits for its pushes.
    """

    def __init__(self, connection: Connection, group: Group | None = None) -> None:
        self.group = group
        self._connection = connection
        self._lock = threading.Lock()
        self._by_name: dict[str, Table] = {}
        self._opened: set[str] = set()  # every table that it has had a handle on, for checkpoints
        self._restored: list[str] = []
        self._bundles: dict[tuple[tuple[int, int], ...], list[Bundle]] = {}
        self._changes = 0  # to the handles
        # Not `close`: collection can happen on the very threads that closing waits for.
        weakref.finalize(self, connection.close_soon).atexit = False

    def create_table(
        self,
        name: str,
        width: int,
        *,
        optimizer: Optimizer | None = None,
        initializer: Initializer | None = None,
        rows: int | None = None,
        seed: int = 0,
        dtype: Any = "float32",
        admit: Policy | None = None,
        expire: Policy | None = None,
        evict: Policy | None = None,
    ) -> Table:
        """Create a table, or get the one of this name if it has these settings, so every worker may call it.

        Without an `optimizer` it refuses pushes. The default `initializer` is uniform within ±1/√width. Any
        int64 is an id, unless `rows` limits them to `0 <= id < rows`. Memory is taken only as rows are written.
        `admit`, `expire` and `evict` bound a table whose ids never end; see `docs/endless-ids.md`.
        """
        spec = TableSpec.checked(name, width, optimizer, initializer, rows, seed, dtype, admit, expire, evict)
        return self._adopt(self._connection.call("CreateTable", spec_message(spec)).tables[0])

    def table(self, name: str) -> Table:
        """The table that has this name now."""
        return self._adopt(self._find(name))

    def tables(self) -> list[str]:
        """The tables' names, sorted."""
        return sorted(table.spec.name for table in self._catalog())

    def drop_table(self, name: str) -> None:
        """Delete a table and free its memory. Handles on it stop working, even if the name is used again."""
        self.flush()
        self._connection.call("DropTable", pb.DropTableRequest(table_id=self._find(name).id))
        self._by_name.pop(name, None)

    def lookup(
        self, ids: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, missing: str = "init"
    ) -> Batch:
        """`Table.lookup` for several tables, by name, in one round trip to each shard."""
        return self._read(lambda: self._lookup(ids, out, missing))

    def _lookup(self, ids: Mapping[str, Any], out: Mapping[str, Any] | None, missing: str) -> Batch:
        tables = self._named(ids, "ids")
        out = outputs_for(tables, out)
        arrays = {name: as_ids(ids[name], table._ids_noun) for name, table in tables.items()}
        routes = self._routes([table._known for table in tables.values()], arrays)
        return Batch(self, tables, routes, transfer.lookup(self._connection, routes, arrays, out, missing))

    def prefetch(
        self, ids: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, missing: str = "init"
    ) -> Prefetch:
        """Start a `lookup` in the background. Its `result()` is exact: it has every push made until that call.

        Leave `out` alone until then; so a loop needs two sets of arrays, in turn.
        """
        missing_code(missing)
        return Prefetch(self, ids, out, missing)

    def push(self, gradients: Mapping[str, Any], *, lr: transfer.Rate = None) -> None:
        """`Table.push` for several tables, by name: each a pair of ids and rows, a sparse gradient or a block.

        If any of it is invalid, none of it is sent. `lr` is one rate for all, or rates by table name.
        """
        tables = self._named(gradients, "gradients")
        self._push([table._known for table in tables.values()], gradients, lr)

    def _push(self, tables: Sequence[Known], gradients: Mapping[str, Any], lr: transfer.Rate) -> None:
        """To the tables as they were when their gradients' rows were read, so that the shards refuse stale ones."""
        self._check()
        ids, rows = {}, {}
        for _, _, spec in tables:
            ids[spec.name], rows[spec.name] = gradient_rows(spec, gradients[spec.name])
        if tables or self.group:
            transfer.write(self._connection, pb.Write.PUSH, self._routes(tables, ids), rows, lr)

    def flush(self) -> None:
        """Wait until every shard has acknowledged every earlier push; raise the first that failed."""
        self._connection.flush()

    def checkpoint(
        self,
        name: str,
        *,
        tables: Sequence[str] | None = None,
        extra: bytes | None = None,
        incremental: bool = False,
        overwrite: bool = False,
    ) -> CheckpointInfo:
        """Save tables, by default all, with their optimizer state and your `extra` bytes, and wait for that.

        It holds exactly this client's pushes so far; other clients go on meanwhile. An `incremental` checkpoint
        holds only the rows written since the newest checkpoint of these tables, and needs that one.
        Its own tables, which `restore` and `prune_checkpoints` go by, are `tables`, or else those that this client
        has opened, or else all.
        """
        return calls.save(self._connection, name, tables, extra, incremental, overwrite, self._own_tables())

    def restore(self, name: str, *, tables: Sequence[str] | None = None) -> bytes | None:
        """Put back a checkpoint's tables, by default all, for every client, and return its `extra`.

        All of them are restored or none. Other tables stay. Pushes that were made for the earlier rows are refused.
        Without `tables`, it raises `Conflict` rather than discard writes to a table that is not the checkpoint's own.
        """
        extra, restored = calls.restore(self._connection, name, tables)
        self._restored += restored
        self._refresh()
        return extra

    def checkpoints(self) -> list[CheckpointInfo]:
        """The checkpoints in the server's checkpoint folder, oldest first."""
        return calls.listed(self._connection)

    def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint, unless an incremental one builds on it."""
        calls.delete(self._connection, name)

    def prune_checkpoints(self, keep_last: int) -> list[str]:
        """Delete all but the newest `keep_last` checkpoints of each table and their bases, and return the names.

        If this client has opened any tables, it leaves alone the checkpoints that were saved for others.
        """
        return calls.prune(self._connection, keep_last, self._own_tables())

    def import_table(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        duplicates: str = "error",
        rows_from: str | None = None,
        ids_from: str | None = None,
        words_from: str | None = None,
        numeric_ids: bool = False,
        encoding: str | None = None,
        progress: bool | Callable[[float], object] = False,
        **settings: Any,
    ) -> Table:
        """Create or replace a table from a file of any size, for every client in one step, or change nothing.

        `settings` are `create_table`'s options; an existing table keeps those that are left out. `progress` is
        True for a bar on a terminal, or a function of the share that is done. See `docs/import-export.md`.
        """
        from embedshard.interchange.importing import import_table

        columns = rows_from, ids_from, words_from
        return import_table(
            self, name, path, settings, format, duplicates, columns, numeric_ids, encoding, progress
        )

    def export_table(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        overwrite: bool = False,
        numeric_ids: bool = False,
        skip_wordless: bool = False,
        progress: bool | Callable[[float], object] = False,
    ) -> int:
        """Write a table's rows, ids and words to a file, which appears whole or not at all. Returns the row count.

        It holds one moment of the table, with exactly this client's pushes so far, and no optimizer state. Other
        clients go on meanwhile.
        """
        from embedshard.interchange.exporting import export_table

        return export_table(self, name, path, format, overwrite, numeric_ids, skip_wordless, progress)

    def unfinished_imports(self) -> dict[str, int]:
        """By table name, the rows held for imports that are under way, or whose client was killed."""
        from embedshard.interchange.importing import unfinished

        return unfinished(self)

    def cancel_import(self, name: str) -> None:
        """Give up a table's unfinished import, and free its rows. The table stays as it is."""
        from embedshard.interchange.importing import cancel

        cancel(self, name)

    def status(self) -> Status:
        """Each shard's device and memory, and each table's size and step. Flushes first."""
        catalog, statuses = self._catalog(), self._shard_statuses()
        shards = (
            ShardStatus(
                index,
                link.endpoint.address,
                status.device,
                status.device_name,
                status.memory_used,
                status.memory_budget,
                status.memory_total,
                sum(status.rows.values()),
            )
            for index, (link, status) in enumerate(zip(self._connection.links, statuses, strict=True))
        )
        tables = (
            TableStatus(
                table.spec.name,
                spec_of(table.spec),
                sum(status.rows.get(table.id, 0) for status in statuses),
                max(status.steps.get(table.id, 0) for status in statuses),
            )
            for table in sorted(catalog, key=lambda table: table.spec.name)
        )
        return Status(tuple(shards), tuple(tables))

    def close(self) -> None:
        """Flush, and disconnect even if that raises."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_tables(self) -> set[str]:
        """Those that it restored count only while it has opened none, since a checkpoint may own every table."""
        return set(self._opened or self._restored)

    def _find(self, name: str) -> pb.Table:
        return self._connection.call("GetCatalog", pb.GetCatalogRequest(name=check_name(name))).tables[0]

    def _catalog(self) -> Sequence[pb.Table]:
        tables = self._connection.call("GetCatalog", pb.GetCatalogRequest()).tables
        return [table for table in tables if not table.words and not table.pending]

    def _check(self) -> None:
        """Raise an earlier push's failure, and learn from it before the next call."""
        self._connection.check()
        if self._connection.window.outdated:
            self._refresh()

    def _read(self, attempt: Callable[[], Result]) -> Result:
        """Read again if it turns out that a table was replaced, or that its name is now another table's."""
        while True:
            changes = self._changes
            try:
                return attempt()
            except Outdated as outdated:
                error = outdated.args[0]
            self._refresh()
            if self._changes == changes:
                raise error

    def _refresh(self) -> None:
        self._connection.check()  # first, so that the need to refresh outlasts an earlier push's error
        self._connection.window.outdated = False
        current = {table.id: table for table in self._catalog()}
        for name, table in list(self._by_name.items()):
            if table._known.id in current:
                self._adopt(current[table._known.id])
            elif self._by_name.pop(name, None):
                self._changes += 1

    def _shard_statuses(self) -> list[pb.ShardStatus]:
        self.flush()
        links = self._connection.links
        request = pb.GetStatusRequest(catalog_version=links[0].catalog_version)
        return [self._connection.call("GetStatus", request, shard) for shard in range(len(links))]

    def _adopt(self, message: pb.Table) -> Table:
        """This client's one handle on a table, brought up to date."""
        known = Known(message.id, message.epoch, spec_of(message.spec))
        with self._lock:
            self._opened.add(known.spec.name)
            table = self._by_name.get(known.spec.name)
            if table is None or table._known.id != known.id:
                table = self._by_name[known.spec.name] = Table(self, known)
            elif table._known != known and table._known.epoch <= known.epoch:
                table._learn(known)
                self._bundles = {}
                self._changes += 1
        return table

    def _named(self, given: Mapping[str, Any], noun: str) -> dict[str, Table]:
        self._check()
        if not isinstance(given, Mapping):
            raise InvalidArgument(f"expected {noun} by table name, not {type(given).__name__}")
        return {name: self._by_name.get(name) or self.table(name) for name in given}

    def _routes(self, tables: Sequence[Known], ids: Mapping[str, Ids]) -> list[Route]:
        cache, selection = self._bundles, tuple([table[:2] for table in tables])
        bundles = cache.get(selection)
        if bundles is None:
            alike: dict[Any, list[Known]] = {}
            # A shard makes one kernel call for neighbours that are stored and trained alike.
            for table in sorted(tables, key=lambda table: (table.spec.dtype, repr(table.spec.optimizer))):
                alike.setdefault((table.spec.width, table.spec.real), []).append(table)
            if len(cache) >= _CACHED_SELECTIONS:
                cache.clear()
            bundles = cache[selection] = [
                Bundle(known, self._connection.shard_map, self._connection.narrow) for known in alike.values()
            ]
        return [Route(bundle, [ids[name] for name in bundle.names]) for bundle in bundles]
