"""Check a block as it came from a client, and split it into one part for each family."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import boolean, float64, int64
from numpy.typing import NDArray

from embedshard.arrays import Ids, Values
from embedshard.compiled import array_type, compiled_for, inlined
from embedshard.errors import DimensionMismatch, Error, InvalidArgument, InvalidState
from embedshard.hashing import bucket_of
from embedshard.limits import BLOCK_ROWS, LARGEST_RATE
from embedshard.sparse.merging import first_beyond
from embedshard_server.store.index import Numbers
from embedshard_server.store.plan import Plan, Section

_INTEGERS = array_type(np.int64)


class Block(NamedTuple):
    """The fields of the protocol's message, and its data."""

    tables: bytes
    counts: bytes
    rates: bytes
    data: Any


@dataclass(slots=True)
class Part:
    """The rows that a block has for one section of its plan."""

    section: Section
    counts: Numbers
    ids: Ids
    values: Any = None
    rates: Values | None = None

    def spec_at(self, row: int) -> Any:
        return self.section.specs[np.searchsorted(self.counts.cumsum(), row, "right")]


def split(plan: Plan, block: Block, *, with_values: bool) -> list[Part]:
    """Views of the block's data, once its sizes are found to agree."""
    counts = _counts(block, plan.count)
    rows = _total(counts, plan.most_rows)
    name = plan.sections[0].specs[0].name
    if rows < 0:
        raise InvalidArgument(f"table {name!r}: a block must have 0 to {plan.most_rows} rows, not {counts}")
    size = rows * (8 + plan.row_bytes * with_values)
    if len(block.data) != size:
        raise DimensionMismatch(
            f"table {name!r} has width {plan.width}, so a block of {rows} rows has {size} bytes, not {len(block.data)}"
        )
    rates = np.frombuffer(block.rates) if block.rates else None
    if rates is not None and not (rates <= LARGEST_RATE).all():
        raise InvalidArgument(
            f"table {name!r}: lr must be a number, at most {LARGEST_RATE:g}, not {rates.max()}"
        )
    ids = np.frombuffer(block.data, np.int64, rows)
    values = (
        np.frombuffer(block.data, plan.real, -1, 8 * rows).reshape(rows, plan.width) if with_values else None
    )
    if len(plan.sections) == 1:
        return [Part(plan.sections[0], counts, ids, values, rates)]
    parts, first = [], 0
    for section in plan.sections:
        own = counts[section.tables]
        span = slice(first, first := first + int(own.sum()))
        own_rates = None if rates is None else rates[section.tables]
        parts.append(Part(section, own, ids[span], None if values is None else values[span], own_rates))
    return parts


def only_tables(block: Block, kept: NDArray[np.bool_], row_bytes: int) -> Block:
    """A copy of the block with only the tables that are `kept`. `row_bytes` is 0 if the block has no values."""
    counts = _counts(block, len(kept))
    rows = _total(counts, BLOCK_ROWS)
    if rows < 0 or len(block.data) != rows * (8 + row_bytes):
        raise DimensionMismatch(f"a block with the counts {counts} cannot have {len(block.data)} bytes")
    data, chosen = np.frombuffer(block.data, np.uint8), kept.repeat(counts)
    ids, values = data[: 8 * rows].reshape(rows, 8), data[8 * rows :].reshape(rows, row_bytes)
    return Block(
        np.frombuffer(block.tables, np.int64).reshape(-1, 2)[kept].tobytes(),
        counts[kept].tobytes(),
        block.rates and np.frombuffer(block.rates)[kept].tobytes(),
        np.concatenate([ids[chosen], values[chosen]], axis=None).data,
    )


def _counts(block: Block, tables: int) -> Numbers:
    if len(block.counts) != 8 * tables or len(block.rates) not in (0, 8 * tables):
        raise InvalidArgument(
            f"a block of {tables} tables must have as many counts, and as many rates or none"
        )
    return np.frombuffer(block.counts, np.int64)


def check_ids(part: Part, owners: NDArray[np.int32], shard: int, *, ascending: bool) -> None:
    row = _first_stray(part.ids, part.counts, part.section.ranges, owners, shard, ascending)
    if row < 0:
        return
    spec, row_id = part.spec_at(row), int(part.ids[row])
    if not spec.id_range[0] <= row_id <= spec.id_range[1]:
        raise spec.id_error(row_id)
    if (
        _first_stray(
            part.ids[row : row + 1], np.ones(1, np.int64), np.array([spec.id_range]), owners, shard, False
        )
        < 0
    ):
        raise order_error(spec.name, int(part.ids[row - 1]), row_id)
    raise InvalidArgument(f"table {spec.name!r}: id {row_id} does not belong to shard {shard}")


def order_error(name: str, before: int, after: int) -> Error:
    return InvalidState(
        f"table {name!r}: ids must ascend strictly, but {after} follows {before}; sort them and sum duplicates"
    )


def check_values(part: Part, *, gradient: bool) -> None:
    flat = part.values.reshape(-1)
    fault = _FIRST_BEYOND[flat.itemsize](flat, part.section.specs[0].largest(gradient=gradient))
    if fault >= 0:
        row = fault // part.values.shape[1]
        raise part.spec_at(row).value_error(part.ids[row], flat[fault], gradient=gradient)


@compiled_for(_INTEGERS, int64)
def _total(counts: Numbers, most: int) -> int:
    total = 0
    for count in counts:
        if not 0 <= count <= most - total:
            return -1
        total += count
    return total


@inlined
def _belongs(row_id: int, low: int, high: int, owners: Any, shard: int) -> bool:
    return (low <= row_id) & (row_id <= high) & (owners[np.uint64(bucket_of(row_id))] == shard)


@compiled_for(_INTEGERS, _INTEGERS, array_type(np.int64, 2), array_type(np.int32), int64, boolean)
def _first_stray(ids: Ids, counts: Numbers, ranges: Numbers, owners: Any, shard: int, ascending: bool) -> int:
    first = 0
    for table in range(len(counts)):
        own, low, high = ids[first : first + counts[table]], ranges[table, 0], ranges[table, 1]
        sound = True  # loops that cannot end early are vectorised
        for i in range(len(own)):
            sound &= _belongs(own[i], low, high, owners, shard)
        for i in range(len(own) - 1 if ascending else 0):
            sound &= own[np.uint64(i)] < own[np.uint64(i + 1)]
        for i in range(0 if sound else len(own)):
            if not _belongs(own[i], low, high, owners, shard) or (ascending and i and own[i] <= own[i - 1]):
                return first + i
        first += counts[table]
    return -1


@compiled_for(array_type(np.float32), float64)
def _first_beyond_float32(values: Values, limit: float) -> int:
    return first_beyond(values, limit)


@compiled_for(array_type(np.float64), float64)
def _first_beyond_float64(values: Values, limit: float) -> int:
    return first_beyond(values, limit)


_FIRST_BEYOND = {4: _first_beyond_float32, 8: _first_beyond_float64}
