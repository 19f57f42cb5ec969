"""Shares a shard's budget among its families: what one frees serves any other, and a restore keeps what it needs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from embedshard.errors import Full
from embedshard_server.devices.budget import Budget
from embedshard_server.store.capture import Capture
from embedshard_server.store.family import Family, reserve
from embedshard_server.store.index import Numbers

_SPARSE = 4  # a family is compacted at once when fewer than one slot in so many holds a row


class Promise(NamedTuple):
    """The rows that a restore will add to a family, and the numbers of the family's tables that it will replace."""

    rows: int
    replaced: set[int]
    counted: bool = False  # whether it brings admission's counters


class Memory:
    """Hold the store's lock. `rows` is by table number, and `sweep` frees the slots of all expired rows."""

    def __init__(
        self,
        budgets: Iterable[Budget],
        families: Mapping[object, Family],
        rows: Numbers,
        captures: list[Capture],
        sweep: Callable[[], None],
    ) -> None:
        self.promises: dict[Family, Promise] = {}
        self._budgets, self._families, self._rows = set(budgets), families, rows
        self._captures, self._sweep = captures, sweep
        self._logged = False
        self._rows_at_refusal = -1

    def note_refusal(self) -> None:
        """A write has found no room."""
        self._rows_at_refusal = int(self._rows.sum())

    def is_full(self) -> bool:
        """Whether a budget is exceeded, or no row has come or gone since a write found no room. It needs no lock."""
        refusing = int(self._rows.sum()) == self._rows_at_refusal
        # With half of the budget free, the write was too large rather than the shard full.
        return any(b.used > b.limit or (refusing and b.used > b.limit // 2) for b in self._budgets)

    def reserve(self, new_rows: Mapping[Family, int]) -> None:
        """Make room for these rows beside those that are promised; or raise `Full`, having taken no memory."""
        reserve({family: count + self._promised(family) for family, count in new_rows.items()})

    def insist(self, take_memory: Callable[[], object]) -> None:
        """Call `take_memory`. If it raises `Full`, collect all free memory and call it again; rows may move between."""
        try:
            take_memory()
        except Full:
            self._sweep()
            for family in list(self._families.values()):
                self._compact(family)
            with ExitStack() as stack:
                for budget in self._budgets if self._logged else ():
                    stack.enter_context(budget.overdraft())
                take_memory()

    @contextmanager
    def for_logged_rows(self) -> Iterator[None]:
        """Rows that the log has accepted cannot be refused any more, so `insist` may exceed the budgets for them."""
        before, self._logged = self._logged, True
        try:
            yield
        finally:
            self._logged = before

    def promise(self, promises: dict[Family, Promise]) -> None:
        """Keep room for a restore's rows until `withdraw`; or raise `Full`."""

        def take_memory() -> None:
            self.reserve(dict.fromkeys(promises, 0))
            for family, promise in promises.items():
                retention = family.retention
                if promise.counted and retention and not promise.replaced & retention.counters.keys():
                    retention.reserve_counters()

        self.promises = promises
        try:
            self.insist(take_memory)
        except BaseException:
            with self.withdraw():
                raise

    @contextmanager
    def withdraw(self) -> Iterator[None]:
        """End the promises. The block may use their room, and what it leaves is given back afterwards."""
        promises, self.promises = self.promises, {}
        try:
            yield
        finally:
            for family in promises:
                if family.retention:
                    family.retention.release_counters()
                with suppress(Full):
                    family.trim(0)

    def shrink(self, families: Iterable[Family]) -> None:
        """After deletions, give back the memory of those families that are mostly empty."""
        for family in families:
            if _SPARSE * (family.index.stored + self._promised(family)) < family.index.slots_for(0):
                self._compact(family)

    def _promised(self, family: Family) -> int:
        if not (promise := self.promises.get(family)):
            return 0
        return max(promise.rows - int(self._rows[np.fromiter(promise.replaced, np.int64)].sum()), 0)

    def _compact(self, family: Family) -> None:
        """Move the last rows into free slots, and shorten the arrays. If that lacks memory itself, no row is harmed."""
        index = family.index
        with suppress(Full, MemoryError):
            if index.stored < index.slots_for(0):
                sources, targets = index.gaps()
                family.copy_rows(sources, targets)
                for capture in self._captures:
                    capture.follow(family, sources, targets)
                index.close_gaps(sources, targets)
        with suppress(Full):
            family.trim(self._promised(family))
