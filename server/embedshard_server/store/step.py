"""The ranks' shares of a group's step, and the one push that they add up to."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numba import carray

from embedshard.arrays import Ids, Values, address_of
from embedshard.compiled import compiled, pointer
from embedshard.errors import Error, Full, InvalidArgument, NotFound, Replaced, detached
from embedshard.limits import LARGEST_VALUE
from embedshard_server.devices.base import SMALL_BYTES
from embedshard_server.store.blocks import Block, check_ids, check_values, split
from embedshard_server.store.index import Numbers
from embedshard_server.store.plan import Plan
from embedshard_server.store.stale import stale_tables, without_stale
from embedshard_server.store.store import Store
from embedshard_server.store.write import Kind, Write

# The columns of a run, which is the rows that one block has for one table. The last two are addresses.
_TABLE, _RANK, _COUNT, _IDS, _VALUES = range(5)
_LARGEST_ID = 2**63 - 1


class Share:
    """One rank's part of a step: checked blocks in host memory. It is filled like a `Write`."""

    kind = Kind.PUSH

    def __init__(self, store: Store) -> None:
        self.refusal: Error | None = None
        self.blocks: list[Block] = []
        self._store = store

    def refuse(self, error: Error) -> None:
        if self.refusal is None or isinstance(self.refusal, Full):
            self.refusal = detached(error)

    def add(self, block: Block) -> None:
        try:
            self._check(block)
        except Error as error:
            self.refuse(error)
            return
        if self.refusal:  # keep only what counting the step needs
            block = block._replace(counts=bytes(len(block.counts)), data=b"")
        self.blocks.append(block)

    def _check(self, block: Block) -> None:
        """The rows of tables that were dropped or replaced need no check, since `merged` leaves them out."""
        store = self._store
        try:
            plan = store.plan(block.tables)
        except (NotFound, Replaced):
            if rest := without_stale(store, block, {}, with_values=True):
                self._check(rest)
            return
        for part in split(plan, block, with_values=True):
            check_ids(part, store.owners, store.shard, ascending=True)
            check_values(part, gradient=True)


class _Held(NamedTuple):
    rank: int
    plan: Plan
    block: Block


def merged(store: Store, shares: Sequence[Share], *, mean: bool) -> Write:
    """The push that steps each table that any rank names, by the ranks' gradients added in rank order."""
    write = Write(store, Kind.PUSH)
    alike: dict[object, list[_Held]] = {}
    for rank, share in enumerate(shares):
        if share.refusal:
            write.refuse(type(share.refusal)(f"rank {rank}: {share.refusal}"))
    try:
        for own in _current_blocks(store, shares, write.stale):
            alike.setdefault((own.plan.width, own.plan.real), []).append(own)
        for held in alike.values():
            for block in _blocks(store, held, len(shares), len(shares) if mean else 1):
                write.add(block)
    except Error as error:
        write.refuse(error)
    return write


def _current_blocks(store: Store, shares: Sequence[Share], stale: dict[int, Error]) -> list[_Held]:
    """A table that is stale for any rank is left out for all of them, and noted in `stale`."""
    blocks = [(rank, block) for rank, share in enumerate(shares) for block in share.blocks]
    with suppress(NotFound, Replaced):
        return [_Held(rank, store.plan(block.tables), block) for rank, block in blocks]
    with store.lock:
        for _, block in blocks:
            stale |= stale_tables(store, block)
        rests = ((rank, without_stale(store, block, stale, with_values=True)) for rank, block in blocks)
        return [_Held(rank, store.plan(rest.tables), rest) for rank, rest in rests if rest]


def _blocks(store: Store, held: Sequence[_Held], size: int, divisor: int) -> Iterator[Block]:
    """Merge blocks whose rows are alike."""
    plan = held[0].plan
    references, tables = _union(tuple(own.block.tables for own in held))
    rates = _rates(store, held, references, tables) if any(own.block.rates for own in held) else b""
    counts = np.frombuffer(b"".join(own.block.counts for own in held), np.int64)
    sources = [
        (rank, own.count, address_of(np.frombuffer(block.data, np.uint8))) for rank, own, block in held
    ]
    runs, left = _runs(np.array(sources), tables, counts, plan.row_bytes)
    while True:
        room = min(left, plan.most_rows)
        needed = room * (8 + plan.row_bytes)
        data = store.device.host_buffer(needed) if needed >= SMALL_BYTES else np.empty(needed, np.uint8)
        ids, values = (
            np.ndarray(room, np.int64, data),
            np.ndarray((room, plan.width), plan.real, data, 8 * room),
        )
        taken = np.zeros(len(references) // 16, np.int64)
        rows, left = _merge(runs, size, divisor, ids, values, taken)
        own = data[8 * (room - rows) : 8 * room + rows * plan.row_bytes]
        yield Block(references, taken.tobytes(), rates, own.data)
        if not left:
            return


@functools.lru_cache(64)
def _union(references: tuple[bytes, ...]) -> tuple[bytes, Numbers]:
    """The references of all these blocks' tables, each once, and each block's tables' positions in them."""
    joined, positions = b"".join(references), dict[bytes, int]()
    tables = [positions.setdefault(joined[at : at + 16], len(positions)) for at in range(0, len(joined), 16)]
    return b"".join(positions), np.array(tables, np.int64)


def _rates(store: Store, held: Sequence[_Held], references: bytes, tables: Numbers) -> bytes:
    """Each table's learning rate, if the ranks that name it agree."""
    given = np.concatenate(
        [np.frombuffer(block.rates) if block.rates else np.full(plan.count, -1.0) for _, plan, block in held]
    )
    given[given < 0] = -1.0
    rates = np.empty(len(references) // 16)
    rates[tables] = given
    if (differs := rates[tables] != given).any():
        table = tables[differs.argmax()]
        ranks = np.repeat([own.rank for own in held], [own.plan.count for own in held])
        pair = sorted([differs.argmax(), ((tables == table) & ~differs).argmax()])
        name = store.table(int(np.frombuffer(references, np.int64)[2 * table])).spec.name
        said = (f"rank {ranks[k]} gave {'none' if given[k] < 0 else given[k]}" for k in pair)
        raise InvalidArgument(
            f"table {name!r}: ranks must push a step with the same lr, but {' and '.join(said)}"
        )
    return rates.tobytes()


@compiled
def _runs(sources: Numbers, tables: Numbers, counts: Numbers, row_bytes: int) -> tuple[Numbers, int]:
    """The runs that have rows, by table and then in the order of the blocks, and how many rows that is.

    `sources` has each block's rank, number of tables and address.
    """
    starts = np.zeros(len(tables) + 1, np.int64)
    for k in range(len(tables)):
        starts[tables[k] + 1] += counts[k] > 0
    for k in range(len(tables)):
        starts[k + 1] += starts[k]
    runs, first, total = np.empty((starts[-1], 5), np.int64), 0, 0
    for block in range(len(sources)):
        last, rows = first + sources[block, 1], 0
        for k in range(first, last):
            rows += counts[k]
        ids, values = sources[block, 2], sources[block, 2] + 8 * rows
        for k in range(first, last):
            if counts[k]:
                run = runs[starts[tables[k]]]
                starts[tables[k]] += 1
                run[_TABLE], run[_RANK], run[_COUNT] = tables[k], sources[block, 0], counts[k]
                run[_IDS], run[_VALUES] = ids, values
                ids, values = ids + 8 * counts[k], values + row_bytes * counts[k]
        first, total = last, total + rows
    return runs, total


@compiled
def _merge(
    runs: Numbers, size: int, divisor: int, ids: Ids, values: Values, counts: Numbers
) -> tuple[int, int]:
    """Take rows from `runs` until `values` is full. Returns how many it made, and how many the runs still have.

    Their ids are put at the end of `ids`. A sum saturates: a refusal would be this shard's alone.
    """
    width, rows, first = values.shape[1], 0, 0
    by, limit = values.dtype.type(divisor), values.dtype.type(LARGEST_VALUE)
    heads, upcoming = np.empty(size, np.int64), np.empty(size, np.int64)  # each rank's run, and its next id
    while first < len(runs):
        table, ranks = runs[first, _TABLE], 0
        while first < len(runs) and runs[first, _TABLE] == table:
            if runs[first, _COUNT] and (not ranks or runs[heads[ranks - 1], _RANK] != runs[first, _RANK]):
                heads[ranks] = first
                ranks += 1
            first += 1
        while ranks and rows < len(ids):
            least = _LARGEST_ID
            for k in range(ranks):
                upcoming[k] = carray(pointer(runs[heads[k], _IDS]), 1, ids.dtype)[0]
                least = min(least, upcoming[k])
            total, begun, kept = values[rows], False, 0
            for k in range(ranks):
                head = heads[k]
                if upcoming[k] == least:
                    row = carray(pointer(runs[head, _VALUES]), width, values.dtype)
                    if begun:
                        for column in range(width):
                            total[column] += row[column]
                    else:
                        for column in range(width):
                            total[column] = row[column]
                    begun = True
                    runs[head, _IDS] += 8
                    runs[head, _VALUES] += width * values.itemsize
                    runs[head, _COUNT] -= 1
                    if not runs[head, _COUNT]:
                        head += 1
                        if head == first or runs[head, _RANK] != runs[head - 1, _RANK]:
                            continue
                heads[kept] = head
                kept += 1
            for column in range(width):
                total[column] = min(max(total[column] / by, -limit), limit)
            ids[rows], ranks = least, kept
            counts[table] += 1
            rows += 1
    for k in range(rows):
        ids[len(ids) - 1 - k] = ids[rows - 1 - k]
    left = 0
    for k in range(len(runs)):
        left += runs[k, _COUNT]
    return rows, left
