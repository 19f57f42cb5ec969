"""A lookup that starts early, and is brought up to date when its rows are needed."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from embedshard.arrays import as_ids
from embedshard.batch import Batch
from embedshard.outputs import outputs_for
from embedshard.transfer import Fetch
from embedshard.wire.connection import Outdated

if TYPE_CHECKING:
    from embedshard.client import Client
    from embedshard.table import Table


class Prefetch:
    """From `Client.prefetch`."""

    def __init__(
        self, client: "Client", ids: Mapping[str, Any], out: Mapping[str, Any] | None, missing: str
    ) -> None:
        self._client, self._missing = client, missing
        self._tables = tables = client._named(ids, "ids")
        self._out = dict(outputs_for(tables, out))
        self._ids = {name: as_ids(ids[name], table._ids_noun).copy() for name, table in tables.items()}
        self._epochs = _epochs(tables)
        self._lock = threading.Lock()  # held while either trip is under way
        self._asked = False
        self._fetched: Fetch | None = None
        self._batch: Batch | None = None
        client._connection.background.submit(self._fetch_early)

    def result(self) -> Batch:
        """What `Client.lookup` would give now. Only rows that have changed travel again. Later calls give the same."""
        if self._batch is None:
            self._abandon()
            self._client._connection.check_open()  # in a forked child, the lock may be held for good
        with self._lock:
            early, self._fetched = self._fetched, None
            if self._batch is None and early:
                self._batch = self._updated(early)
            if self._batch is None:
                self._batch = self._client.lookup(self._ids, out=self._out, missing=self._missing)
            return self._batch

    def _abandon(self) -> None:
        """Fetch nothing early, unless that has begun."""
        self._asked = True

    def _fetch_early(self) -> None:
        """The plain lookup will report a failure, if it still stands."""
        with self._lock, suppress(Exception):
            if not self._asked:
                routes = self._client._routes([table._known for table in self._tables.values()], self._ids)
                fetch = Fetch(self._client._connection, routes, self._ids, self._out, self._missing)
                fetch.changes()
                self._fetched = fetch

    def _updated(self, fetch: Fetch) -> Batch | None:
        if _epochs(self._client._named(self._ids, "ids")) != self._epochs:
            return None
        with suppress(Outdated):
            fetch.changes()
            return Batch(self._client, self._tables, fetch.routes, fetch.finish())
        return None


def _epochs(tables: Mapping[str, "Table"]) -> list[tuple[int, int]]:
    return [(table._known.id, table._known.epoch) for table in tables.values()]
