"""Which of a table's rows have expired, and which are next to be evicted.

Both follow from the rows' ids and stamps, never from their slots, so a table that was saved and loaded decides alike.
An expired row keeps its slot until a sweep comes by, and every reader must leave it out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numba import int64
from numpy.typing import NDArray

from embedshard.compiled import array_type, compiled_for
from embedshard.errors import Full
from embedshard.hashing import GOLDEN
from embedshard.policies import AfterSeconds, LeastFrequent
from embedshard.spec import TableSpec
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.cpu import HostRows
from embedshard_server.kernels.loops import SLOT
from embedshard_server.store.admission import Counters
from embedshard_server.store.clock import Clock
from embedshard_server.store.index import RECORD, Index, Numbers, Places

_BATCH = 16  # an eviction frees this part of the cap, which pays for its pass over the slots
_SWEEP = 8  # slots that are swept for each row written, so about this part of them hold expired rows at most
_LEAST_SWEEP = 1024
_SAMPLE = 4096
_MOST_WRITES = 2**23 - 1  # so that they and a step fit in one key
_ANY = 2**63 - 1
_NO_COLUMN = np.empty(0, np.int64)


class Surroundings(NamedTuple):
    """What a family and its policies need of the store. `steps`, `rows` and `salts` are by table number."""

    steps: Numbers
    rows: Numbers
    salts: NDArray[np.uint64]
    clock: Clock
    budget: Budget
    shard: int
    shards: int

    def share(self, total: int) -> int:
        """The shards' shares add up to `total`."""
        return (total + self.shards - 1 - self.shard) // self.shards


class _Key(NamedTuple):
    """A row's key is `per_step` times its step, plus `per_unit` times its value in a column, if one is named."""

    per_step: int = 1
    column: str | None = None
    per_unit: int = 0


class Retention:
    """For a family of one table, which an import that will replace it may join. Hold the store's lock."""

    def __init__(self, spec: TableSpec, index: Index, around: Surroundings) -> None:
        self.admit, self._expire, self._index, self._around = spec.admit, spec.expire, index, around
        self._cap = around.share(spec.evict.rows) if spec.evict else _ANY
        self._age = _Key(0, "time", 1) if isinstance(spec.expire, AfterSeconds) else _Key()
        self._rank = _Key(1, "writes", 2**40) if isinstance(spec.evict, LeastFrequent) else _Key()
        # By slot, and under the names that they are saved with.
        names = self._age.column, self._rank.column, "assign" if spec.evict else None
        self.columns = {name: HostRows((), np.dtype(np.int64)) for name in names if name}
        self._assigns = 0  # the number of the last one: they are no steps, so steps cannot order them
        self.counters: dict[int, Counters] = {}  # by table number, from the first push of a new id on
        self._spare: Counters | None = None
        self._swept = 0

    # Admission

    def make_counters(self, number: int) -> Counters:
        """Raises `Full`."""
        if number not in self.counters:
            self.counters[number] = self._spare or self._new_counters()
            self._spare = None
        return self.counters[number]

    def reserve_counters(self) -> None:
        """Have counters ready for the next table that needs some. Raises `Full`."""
        if self.admit and not self._spare:
            self._spare = self._new_counters()

    def release_counters(self) -> None:
        """Undo `reserve_counters`, unless a table has taken them."""
        if self._spare:
            self._around.budget.claim(-self._spare.size)
            self._spare = None

    def _new_counters(self) -> Counters:
        assert self.admit
        try:
            counters = Counters(self._around.share(self.admit.counters))
        except MemoryError:
            raise Full("the shard is full: the host has no memory for admission's counters") from None
        self._around.budget.claim(counters.size)
        return counters

    def forget(self, number: int) -> None:
        if counters := self.counters.pop(number, None):
            self._around.budget.claim(-counters.size)

    # Expiry

    def horizon(self, number: int) -> int:
        """Rows that were last written at this step or time, or before it, have expired."""
        if isinstance(self._expire, AfterSeconds):
            return self._around.clock.latest - round(1000 * self._expire.seconds)
        return int(self._around.steps[number]) - self._expire.steps if self._expire else -1

    def alive(self, slots: NDArray[Any], horizon: Any) -> NDArray[np.bool_]:
        stamps = self.columns["time"].array if self._age.column else self._index.records.array["step"]
        return stamps[slots] > horizon

    def hide_expired(self, number: int, places: Places) -> Numbers:
        """Make expired rows look absent in `places`, and return the slots that they had."""
        if not self._expire:
            return _NO_COLUMN
        stored = (places[:, SLOT] >= 0).nonzero()[0]
        expired = stored[~self.alive(places[stored, SLOT], self.horizon(number))]
        slots = places[expired, SLOT].astype(np.int64)
        places[expired, SLOT] = -1
        return slots

    def expired(self, number: int, slots: range | None = None) -> Numbers:
        """The slots of expired rows, among these or all."""
        if not self._expire:
            return _NO_COLUMN
        return self._find(self._age, number, self.horizon(number), self._used() if slots is None else slots)[
            0
        ]

    def next_sweep(self, written: int) -> range:
        """The slots to look through after a write of so many rows."""
        used = self._used()
        stretch = used[self._swept :][: _LEAST_SWEEP + _SWEEP * written]
        self._swept = stretch.stop if stretch.stop < used.stop else 0
        return stretch

    # Eviction

    def count_assign(self) -> None:
        self._assigns += 1

    def loaded(self, columns: Mapping[str, Any]) -> None:
        """Number later assigns after those of these saved rows, and let no row be from the future.

        Only format 1, whose clock gave the time of day, has such rows.
        """
        if "time" in self.columns:
            self._around.clock.reach(int(columns["time"].max(initial=0)))
        if "assign" in self.columns:
            self._assigns = int(columns["assign"].max(initial=self._assigns))

    def stamp(self, places: Places, new: Numbers, *, push: bool) -> None:
        """Note a write of these rows, of which those at the positions `new` have just got their slots."""
        slots = places[:, SLOT]
        if self._age.column:
            self.columns["time"].array[slots] = self._around.clock.latest
        if column := self.columns.get("assign"):
            column.array[slots[new] if push else slots] = 0 if push else self._assigns
        if self._rank.column:
            _count_writes(self.columns["writes"].array, places, new)

    def overfull(self, number: int) -> bool:
        return bool(self._around.rows[number] > self._cap)

    def victims(self, number: int) -> Numbers:
        """The slots to free in a table that is `overfull`: by key, then by last assign, then by a hash of the id."""
        rows, used = int(self._around.rows[number]), self._used()
        count = rows - (self._cap - self._cap // _BATCH)
        # The sample only narrows the search. What is found does not depend on it.
        sample = np.sort(self._find(self._rank, number, _ANY, used[:: len(used) // _SAMPLE | 1])[1])
        guess = int(1.1 * len(sample) * count / rows) + 32
        slots, keys = self._find(self._rank, number, sample[guess] if guess < len(sample) else _ANY, used)
        if len(slots) < count:
            slots, keys = self._find(self._rank, number, _ANY, used)
        lower, tied = _lowest(slots, keys, count)
        earlier, tied = _lowest(tied, self.columns["assign"].array[tied], count - len(lower))
        hashes = self._index.records.array["id"][tied].view(np.uint64) * GOLDEN
        return np.concatenate([lower, earlier, *_lowest(tied, hashes, count - len(lower) - len(earlier))])

    def _used(self) -> range:
        return range(self._index.slots_for(0))

    def _find(self, key: _Key, number: int, bound: int, among: range) -> tuple[Numbers, Numbers]:
        """The table's slots whose keys are at most `bound`, and those keys."""
        slots, keys = np.empty(len(among), np.int64), np.empty(len(among), np.int64)
        column = self.columns[key.column].array if key.column else _NO_COLUMN
        weights, span = (key.per_step, key.per_unit), (among.start, among.stop, among.step)
        found = _find(self._index.records.array, column, *weights, number, bound, *span, slots, keys)
        return slots[:found], keys[:found]


def _lowest(slots: Numbers, keys: NDArray[Any], count: int) -> tuple[Numbers, Numbers]:
    """The slots whose keys are below the `count`-th lowest, and those whose keys equal it."""
    last = np.partition(keys, count - 1)[count - 1]
    return slots[keys < last], slots[keys == last]


_INTEGERS, _OUT = array_type(np.int64), array_type(np.int64, writable=True)


@compiled_for(array_type(RECORD), _INTEGERS, *[int64] * 7, _OUT, _OUT)
def _find(
    records: Any,
    column: Numbers,
    per_step: int,
    per_unit: int,
    number: int,
    bound: int,
    start: int,
    stop: int,
    stride: int,
    slots: Numbers,
    keys: Numbers,
) -> int:
    found = 0
    for slot in range(start, stop, stride):
        key = per_step * records[slot].step + (per_unit * column[slot] if per_unit else 0)
        slots[found], keys[found] = slot, key  # kept only if it counts: a branch would be hard to predict
        found += (key <= bound) & (records[slot].table == number)
    return found


@compiled_for(_OUT, array_type(np.int32, 2), _INTEGERS)
def _count_writes(writes: Numbers, places: Places, new: Numbers) -> None:
    for i in new:
        writes[places[i, SLOT]] = 0
    for i in range(len(places)):
        writes[places[i, SLOT]] = min(writes[places[i, SLOT]] + 1, _MOST_WRITES)
