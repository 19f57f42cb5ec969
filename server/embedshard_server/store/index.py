"""Which slot holds which (table, id): a hash table on the host.

An entry is 8 bytes: the hash's top 32 bits, and the slot plus one. Its home is given by the hash's top bits and
probing is linear, so the table grows in one sequential pass that never looks at an id. Each slot has a record
of whose row it is. Together they cost 35 to 46 bytes a row.

Each table hashes its ids with a salt of its own. A scan goes through the hashes in ascending order, which does not
depend on slots, and so survives restarts and compaction. Without the salts, filling one table from the scan of another
would put every new entry into the same cluster.
"""

from typing import Any

import numba
import numpy as np
from numba import int64
from numpy import uint64
from numpy.typing import NDArray

from embedshard.arrays import Ids
from embedshard.compiled import array_type, compiled_for, inlined, prefetch, prefetch_line
from embedshard.errors import Full
from embedshard.hashing import mix
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.cpu import HostRows
from embedshard_server.kernels.loops import AGE, SLOT, TABLE

Places = NDArray[np.int32]
Numbers = NDArray[np.int64]

# `step` and `cut` are the table's step and the store's cut at the row's last write. A free slot has no table, and
# its `id` is the next free slot.
RECORD = np.dtype([("id", np.int64), ("step", np.int64), ("table", np.int32), ("cut", np.int32)], align=True)
MOST_SLOTS = 2**31 - 2

_NONE = -1
_USED, _FREE, _STORED = range(3)  # slots ever used, the first free one among them, and rows stored
_LOAD = 0.75
_AHEAD = 32
_SCANNED = 2**18  # the most entries that one page of a scan looks at
_LOW = uint64(0xFFFFFFFF)
_HALF = uint64(32)

_ENTRIES, _RECORDS = array_type(np.uint64, writable=True), array_type(RECORD, writable=True)
_INTEGERS, _COUNTERS = array_type(np.int64), array_type(np.int64, writable=True)
_PLACES, _SALTS = array_type(np.int32, 2, writable=True), array_type(np.uint64)


class Index:
    """Tables are known by small numbers. `numbers` lists those of a block, and `places` refers to that list."""

    def __init__(self, budget: Budget, rows_by_table: Numbers, salts: NDArray[np.uint64]) -> None:
        self._budget = budget
        self._rows_by_table, self._salts = rows_by_table, salts
        self._entries = np.zeros(1, np.uint64)
        self.records = HostRows((), RECORD)
        self._counters = np.array([0, _NONE, 0], np.int64)
        self.insertions = self.removals = 0  # calls so far; moving rows counts as a removal

    def slots_for(self, new_rows: int) -> int:
        """How many slots there must be before `new_rows` more can be inserted."""
        return int(max(self._counters[_USED], self._counters[_STORED] + new_rows))

    @property
    def stored(self) -> int:
        return int(self._counters[_STORED])

    def make_room(self, new_rows: int, *, shrink: bool = False) -> None:
        """Grow the entries for `new_rows` more, or `shrink` them to the fewest that have that room. Raises `Full`."""
        size = 1 if shrink else len(self._entries)
        while self._counters[_STORED] + new_rows > size * _LOAD:
            size *= 2
        self.resize(size)

    @property
    def size(self) -> int:
        return len(self._entries)

    def resize(self, size: int) -> None:
        """To a power of two that holds the stored rows. Raises `Full`."""
        if size == len(self._entries):
            return
        more = 8 * (size - len(self._entries))
        self._budget.claim(more)
        try:
            entries = np.zeros(size, np.uint64)
        except MemoryError:
            self._budget.claim(-more)
            raise Full("the shard is full: the host has no memory for a larger index") from None
        _rehash(self._entries, entries)
        self._entries = entries

    def release(self) -> None:
        self._budget.claim(-8 * (len(self._entries) - 1))

    def locate(self, numbers: Numbers, counts: Numbers, ids: Ids) -> tuple[Places, int]:
        """Each id's slot and table, and how many have no slot."""
        places = np.empty((len(ids), 3), np.int32)
        return places, _locate(self._entries, self.records.array, self._salts, numbers, counts, ids, places)

    def insert(self, numbers: Numbers, ids: Ids, places: Places) -> None:
        """Give a slot to each id that has none. There must be room."""
        self.insertions += 1
        _insert(*self._arrays(), self._rows_by_table, numbers, ids, places)

    def stamp(self, steps: Numbers, places: Places, cut: int = 0) -> None:
        """Note that these rows are written at their tables' `steps`, and fill in their ages."""
        _stamp(self.records.array, steps, places, cut)

    def written_after(self, steps: Numbers, places: Places) -> NDArray[np.bool_]:
        """Whether each row is stored, and was last written after its table's step in `steps`."""
        later = np.empty(len(places), bool)
        _written_after(self.records.array, steps, places, later)
        return later

    def remove(self, places: Places) -> None:
        self.removals += 1
        _remove(*self._arrays(), self._rows_by_table, places)

    def clear(self, number: int) -> None:
        """Remove all of a table's rows."""
        self.removals += 1
        if self._rows_by_table[number] < self._counters[_STORED]:
            tables = self.records.array["table"][: self._counters[_USED]]
            for start in range(0, len(tables), _SCANNED):
                self.remove(places_of(start + np.flatnonzero(tables[start : start + _SCANNED] == number)))
        elif used := self._counters[_USED]:  # no other table has any, so there is nothing to search for
            records = self.records.array[:used]
            records["table"], records["id"] = _NONE, np.arange(1, used + 1, dtype=np.int32)
            records["id"][-1] = _NONE
            self._entries.fill(0)
            self._counters[_FREE] = self._counters[_STORED] = self._rows_by_table[number] = 0

    def scan(self, number: int, cursor: int, most: int) -> tuple[Ids, Places, int | None]:
        """Up to `most` of a table's rows with hashes from `cursor` on, and the next cursor unless that was all."""
        size, rows = len(self._entries), int(self._rows_by_table[number])
        if not rows:
            return np.empty(0, np.int64), np.empty((0, 3), np.int32), None
        hashes_per_entry = 2**64 // size
        first = cursor // hashes_per_entry
        # Aim a little below `most`, since a page that turns out too large must be sorted.
        count = min(max(7 * most * size // (8 * rows), 1), _SCANNED)
        end, room = min(first + count, size) * hashes_per_entry, most
        while True:
            ids, slots = np.empty(room, np.int64), np.empty(room, np.int64)
            arguments = number, first, count, uint64(cursor), uint64(end - 1), ids, slots
            if (found := _scan(self._entries, self.records.array, self._salts, *arguments)) <= room:
                break
            room = found
        ids, slots = ids[:found], slots[:found]
        if found > most:
            order = (hashes := mix(ids.view(np.uint64) ^ self._salts[number])).argsort()
            ids, slots, end = ids[order[:most]], slots[order[:most]], int(hashes[order[most]])
        return ids, places_of(slots), end if end < 2**64 else None

    def gaps(self) -> tuple[Numbers, Numbers]:
        """The slots whose rows must move so that no free slot lies below a row, and the slots that they move to."""
        tables, stored = self.records.array["table"], self.stored
        beyond = np.flatnonzero(tables[stored : self._counters[_USED]] != _NONE)
        return stored + beyond, np.flatnonzero(tables[:stored] == _NONE)

    def close_gaps(self, sources: Numbers, targets: Numbers) -> None:
        """Note the moves that `gaps` gave."""
        self.removals += 1
        _close_gaps(*self._arrays(), sources, targets)

    def _arrays(self) -> tuple[Any, Any, Any, Numbers]:
        return self._entries, self.records.array, self._salts, self._counters


def places_of(slots: Numbers) -> Places:
    """For rows of one table, or for a kernel that does not look at the table."""
    places = np.zeros((len(slots), 3), np.int32)
    places[:, SLOT] = slots
    return places


@inlined
def _tag(salt: Any, row_id: int) -> Any:
    # Not the buckets' hash, which all ids of one shard have in common in part.
    return mix(uint64(row_id) ^ salt) >> _HALF


@inlined
def _home(entries: Any, tag: Any) -> Any:
    return (tag * uint64(len(entries))) >> _HALF


@inlined
def _next(entries: Any, position: Any) -> Any:
    return (position + uint64(1)) & uint64(len(entries) - 1)


@inlined
def _find(entries: Any, position: Any, tag: Any) -> Any:
    """The first position from `position` on that is empty or has this tag."""
    while entries[position] and entries[position] >> _HALF != tag:
        position = _next(entries, position)
    return position


@inlined
def _slot(entry: Any) -> Any:
    return np.int64(entry & _LOW) - 1


@inlined
def _prefetch_record(records: Any, slot: int) -> None:
    address = np.int64(records.ctypes.data) + records.itemsize * slot
    prefetch_line(address)
    prefetch_line(address + records.itemsize - 1)


@inlined
def _put(entries: Any, entry: Any) -> None:
    position = _home(entries, entry >> _HALF)
    while entries[position]:
        position = _next(entries, position)
    entries[position] = entry


@inlined
def _position_of(entries: Any, records: Any, salts: Any, slot: int) -> Any:
    position = _home(entries, _tag(salts[records[slot].table], records[slot].id))
    while _slot(entries[position]) != slot:
        position = _next(entries, position)
    return position


@inlined
def _search(entries: Any, records: Any, salts: Any, number: int, row_id: int) -> Any:
    tag = _tag(salts[number], row_id)
    position = _find(entries, _home(entries, tag), tag)
    slot = _slot(entries[position])
    while slot >= 0 and (records[slot].id != row_id or records[slot].table != number):
        position = _find(entries, _next(entries, position), tag)
        slot = _slot(entries[position])
    return slot


@compiled_for(_ENTRIES, _RECORDS, _SALTS, _INTEGERS, _INTEGERS, _INTEGERS, _PLACES)
def _locate(
    entries: Any, records: Any, salts: Any, numbers: Numbers, counts: Numbers, ids: Ids, places: Places
) -> int:
    # Three passes, so that each one's cache misses overlap. The tag waits in the column for the age.
    i = 0
    for table in range(len(counts)):
        salt = salts[numbers[table]]
        for _ in range(counts[table]):
            places[i, TABLE], places[i, AGE] = table, _tag(salt, ids[i])
            i += 1
    last = len(ids) - 1
    for i in range(len(ids)):
        ahead = _home(entries, uint64(places[min(i + _AHEAD, last), AGE]) & _LOW)
        prefetch(entries.ctypes.data + uint64(8) * ahead, 1)
        tag = uint64(places[i, AGE]) & _LOW
        places[i, SLOT] = _slot(entries[_find(entries, _home(entries, tag), tag)])
    missing = 0
    for i in range(len(ids)):
        _prefetch_record(records, places[min(i + _AHEAD, last), SLOT])
        slot, number = places[i, SLOT], numbers[places[i, TABLE]]
        if slot >= 0 and (records[slot].id != ids[i] or records[slot].table != number):
            places[i, SLOT] = slot = _search(entries, records, salts, number, ids[i])
        missing += slot < 0
    return missing


@compiled_for(_ENTRIES, _RECORDS, _SALTS, _COUNTERS, _COUNTERS, _INTEGERS, _INTEGERS, _PLACES)
def _insert(
    entries: Any,
    records: Any,
    salts: Any,
    counters: Numbers,
    rows: Numbers,
    numbers: Numbers,
    ids: Ids,
    places: Places,
) -> None:
    for i in range(len(ids)):
        ahead = min(i + _AHEAD, len(ids) - 1)
        if places[ahead, SLOT] < 0:
            home = _home(entries, _tag(salts[numbers[places[ahead, TABLE]]], ids[ahead]))
            prefetch(entries.ctypes.data + uint64(8) * home, 1)
        if places[i, SLOT] >= 0:
            continue
        slot, number = counters[_FREE], numbers[places[i, TABLE]]
        if slot == _NONE:
            slot = counters[_USED]
            counters[_USED] += 1
        else:
            counters[_FREE] = records[slot].id
        records[slot].id, records[slot].table, records[slot].step = ids[i], number, 0
        _put(entries, _tag(salts[number], ids[i]) << _HALF | uint64(slot + 1))
        places[i, SLOT] = slot
        counters[_STORED] += 1
        rows[number] += 1


@compiled_for(_RECORDS, _INTEGERS, _PLACES, int64)
def _stamp(records: Any, steps: Numbers, places: Places, cut: int) -> None:
    for i in range(len(places)):
        _prefetch_record(records, places[min(i + _AHEAD, len(places) - 1), SLOT])
        record, step = records[places[i, SLOT]], steps[places[i, TABLE]]
        places[i, AGE] = min(step - record.step, 2**31 - 1)
        record.step, record.cut = step, cut


@compiled_for(_RECORDS, _INTEGERS, _PLACES, array_type(np.bool_, writable=True))
def _written_after(records: Any, steps: Numbers, places: Places, later: NDArray[np.bool_]) -> None:
    for i in range(len(places)):
        later[i] = places[i, SLOT] >= 0 and records[places[i, SLOT]].step > steps[places[i, TABLE]]


@compiled_for(_ENTRIES, _RECORDS, _SALTS, _COUNTERS, _COUNTERS, _PLACES)
def _remove(entries: Any, records: Any, salts: Any, counters: Numbers, rows: Numbers, places: Places) -> None:
    mask = uint64(len(entries) - 1)
    last = len(places) - 1
    for i in range(len(places)):
        _prefetch_record(records, places[min(i + 2 * _AHEAD, last), SLOT])
        ahead = places[min(i + _AHEAD, last), SLOT]
        if ahead >= 0:
            home = _home(entries, _tag(salts[records[ahead].table], records[ahead].id))
            prefetch(entries.ctypes.data + uint64(8) * home, 1)
        slot = places[i, SLOT]
        if slot < 0:
            continue
        record, hole = records[slot], _position_of(entries, records, salts, slot)
        # Close the hole with any later entry whose home is not beyond it, so that no tombstones build up.
        later = _next(entries, hole)
        while entries[later]:
            if (later - _home(entries, entries[later] >> _HALF)) & mask >= (later - hole) & mask:
                entries[hole], hole = entries[later], later
            later = _next(entries, later)
        entries[hole] = 0
        rows[record.table] -= 1
        record.table, record.id = _NONE, counters[_FREE]
        counters[_FREE] = slot
        counters[_STORED] -= 1


@compiled_for(_ENTRIES, _ENTRIES)
def _rehash(entries: Any, larger: Any) -> None:
    for entry in entries:
        if entry:
            _put(larger, entry)


@compiled_for(_ENTRIES, _RECORDS, _SALTS, _COUNTERS, _INTEGERS, _INTEGERS)
def _close_gaps(
    entries: Any, records: Any, salts: Any, counters: Numbers, sources: Numbers, targets: Numbers
) -> None:
    for i in range(len(sources)):
        position = _position_of(entries, records, salts, sources[i])
        entries[position] = entries[position] & ~_LOW | uint64(targets[i] + 1)
        records[targets[i]] = records[sources[i]]
    counters[_USED], counters[_FREE] = counters[_STORED], _NONE


@compiled_for(
    _ENTRIES, _RECORDS, _SALTS, int64, int64, int64, numba.uint64, numba.uint64, _COUNTERS, _COUNTERS
)
def _scan(
    entries: Any,
    records: Any,
    salts: Any,
    number: int,
    first: int,
    count: int,
    low: Any,
    high: Any,
    ids: Ids,
    slots: Numbers,
) -> int:
    """Count the table's rows whose hashes are from `low` to `high`, and list as many as fit.

    Their homes are the `count` positions from `first` on, so they lie there or before the next empty entry.
    """
    found, last = 0, len(entries) - 1
    for i in range(len(entries)):
        slot = _slot(entries[(first + i) & last])
        if slot < 0 and i >= count:
            break
        _prefetch_record(records, _slot(entries[(first + i + _AHEAD) & last]))
        if (
            slot >= 0
            and records[slot].table == number
            and low <= mix(uint64(records[slot].id) ^ salts[number]) <= high
        ):
            if found < len(ids):
                ids[found], slots[found] = records[slot].id, slot
            found += 1
    return found
