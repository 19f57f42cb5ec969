"""Tables as they were at one moment, read out while writes go on.

A background thread walks the slots. A write that is about to change a row that the walk has not reached hands the
row's old value over first. Rows say in `cut` whether they were written since the moment, so each comes exactly once.
"""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from embedshard.errors import Error, StorageError
from embedshard.limits import BLOCK_ROWS, TABLES
from embedshard_server.kernels.loops import SLOT
from embedshard_server.store.admission import ID
from embedshard_server.store.family import Family
from embedshard_server.store.index import Numbers, Places
from embedshard_server.store.plan import Table

_BACKLOG_BYTES = 2**27  # of old values that wait to be saved, beyond which writes wait too
_PATIENCE = 20.0
_LEFT_OUT = -1


class Page(NamedTuple):
    """Rows of one family: each one's table id, and columns by name.

    The columns are "id", "step", "cut" and the family's own; or for rows that a base has already, "kept" ids alone; or
    admission's "counters" alone.
    """

    tables: Numbers
    columns: dict[str, Any]

    @property
    def ids(self) -> Numbers:
        """Of a page that is not of kept rows."""
        return self.columns["counters"][:, ID].copy() if "counters" in self.columns else self.columns["id"]

    @property
    def size(self) -> int:
        return sum(column.nbytes for column in self.columns.values())


class _Unread:
    """The slots of one family that the walk has yet to visit. Slots that were added later hold no row that is due."""

    def __init__(self, slots: int) -> None:
        self._visited = np.zeros(slots, bool)
        self._position = 0

    def among(self, slots: Numbers) -> Numbers:
        slots = slots[(slots >= 0) & (slots < len(self._visited))]
        return slots[~self._visited[slots]]

    def next(self, most: int, used: int) -> Numbers:
        """Visit up to `most` slots. Only the first `used` slots exist now."""
        start = self._position
        self._position = min(start + most, used)
        chunk = self._visited[start : self._position]
        slots = start + np.flatnonzero(~chunk)
        chunk[:] = True
        return slots

    def is_finished(self, used: int) -> bool:
        return self._position >= min(len(self._visited), used)

    def follow(self, sources: Numbers, targets: Numbers) -> None:
        known = sources < len(self._visited)
        self._visited[targets[known]] = self._visited[sources[known]]
        self._position = 0


class Capture:
    """Made by `Store.capture`. Read `pages`, and then `close` it, whatever happens."""

    def __init__(
        self,
        lock: AbstractContextManager[Any],
        captures: list["Capture"],
        cut: int,
        time: int,
        since: Mapping[Table, int],
        steps: Numbers,
        writes: Numbers,
        rows: dict[int, int],
    ) -> None:
        self.cut, self.time = cut, time
        self.steps = {table.id: int(steps[table.number]) for table in since}
        self.writes = {table.id: int(writes[table.number]) for table in since}
        self.rows = rows
        self.lost: list[str] = []  # tables that were dropped or replaced meanwhile, and so are incomplete
        self._lock, self._captures = lock, captures
        self._tables = {table.number: table for table in since}
        self._since = np.full(TABLES + 1, _LEFT_OUT)  # by number; the last is for free slots
        self._ids = np.zeros(TABLES, np.int64)
        for table, first_cut in since.items():
            self._since[table.number], self._ids[table.number] = first_cut, table.id
        self._unread = {table.family: _Unread(table.family.index.slots_for(0)) for table in since}
        self._ready: deque[Page] = deque()
        self._backlog = 0
        self._drained = threading.Condition()
        self._failure: Error | None = None
        self._horizons = np.zeros(TABLES + 1, np.int64)  # rows that had expired at the moment are left out
        for table in since:
            if retention := table.family.retention:
                self._horizons[table.number] = retention.horizon(table.number)
                if counters := retention.counters.get(table.number):
                    self._add_counters(table.id, counters.export())
        captures.append(self)

    @property
    def backlog(self) -> int:
        """The bytes of the pages that wait in memory to be read."""
        return self._backlog

    def pages(self) -> Iterator[Page]:
        while True:
            if not self._ready:
                with self._lock:
                    if self._failure:
                        raise self._failure
                    if not self._ready and not self._unread:
                        return
                    self._walk()
            while self._ready:
                page = self._ready.popleft()
                with self._drained:
                    self._backlog -= page.size
                    self._drained.notify_all()
                yield page

    def close(self) -> None:
        with self._lock:
            self._unread = {}
            if self in self._captures:
                self._captures.remove(self)
        with self._drained:
            self._backlog = 0
            self._drained.notify_all()

    def wait_for_room(self, backlog: int) -> None:
        """For writers, before they take the store's lock. Storage that stalls ends the capture, not the training.

        `backlog` is the most memory that the shard can spare for old values.
        """
        with self._drained:
            if self._drained.wait_for(lambda: self._backlog < min(backlog, _BACKLOG_BYTES), _PATIENCE):
                return
        self._failure = StorageError(f"the storage did not keep up with the writes for {_PATIENCE:g} s")
        self.close()

    # The store calls these, under its lock.

    def preserve(self, family: Family, places: Places) -> None:
        if unread := self._unread.get(family):
            self._take(family, unread.among(places[:, SLOT].astype(np.int64)))

    def follow(self, family: Family, sources: Numbers, targets: Numbers) -> None:
        """These rows are about to move to lower slots."""
        if unread := self._unread.get(family):
            unread.follow(sources, targets)

    def forget(self, table: Table) -> None:
        if self._tables.pop(table.number, None):
            self._since[table.number] = _LEFT_OUT
            if table.family in self._unread:
                self.lost.append(table.spec.name)
                if all(other.family is not table.family for other in self._tables.values()):
                    del self._unread[table.family]

    def _walk(self) -> None:
        for family, unread in self._unread.items():
            used = family.index.slots_for(0)
            self._take(family, unread.next(family.block_rows, used))
            if unread.is_finished(used):
                del self._unread[family]
            return

    def _take(self, family: Family, slots: Numbers) -> None:
        records = family.index.records.array.take(slots)
        since = self._since[records["table"]]
        due = (since != _LEFT_OUT) & (records["cut"] < self.cut)
        if family.retention:
            due &= family.retention.alive(slots, self._horizons[records["table"]])
        changed = due & (records["cut"] >= since)
        if len(kept := records[due & ~changed]):
            self._add(Page(self._ids[kept["table"]], {"kept": kept["id"].copy()}))
        if not changed.all():
            records, slots = records[changed], slots[changed]
        if len(slots):
            if (records["table"] != records["table"][0]).any():  # files keep each table's rows together
                order = records["table"].astype(np.int16).argsort(kind="stable")
                records, slots = records.take(order), slots[order]
            columns = {name: records[name].copy() for name in ("id", "step", "cut")}
            self._add(Page(self._ids[records["table"]], columns | family.export(slots)))

    def _add_counters(self, table_id: int, counters: Numbers) -> None:
        for start in range(0, len(counters), BLOCK_ROWS):
            stretch = counters[start : start + BLOCK_ROWS]
            self._add(Page(np.broadcast_to(table_id, len(stretch)), {"counters": stretch}))

    def _add(self, page: Page) -> None:
        with self._drained:
            self._backlog += page.size
        self._ready.append(page)
