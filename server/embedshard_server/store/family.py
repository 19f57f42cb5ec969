"""The tables of one width, dtype and optimizer rule. They share an index, arrays and kernel calls.

A table with a policy has a family to itself, so that the others pay nothing for it.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from embedshard.arrays import Ids, Values, dtype_named
from embedshard.errors import Full
from embedshard.limits import BLOCK_BYTES, BLOCK_ROWS
from embedshard.spec import TableSpec
from embedshard_server.devices.base import Device, Rows
from embedshard_server.devices.budget import Budget
from embedshard_server.devices.cpu import HostRows
from embedshard_server.kernels import initializers, loops
from embedshard_server.kernels.optimizers import NO_OPTIMIZER
from embedshard_server.kernels.rule import COEFFICIENTS
from embedshard_server.kernels.variant import Kernel, Variant
from embedshard_server.store.index import MOST_SLOTS, RECORD, Index, Numbers, Places, places_of
from embedshard_server.store.retention import Retention, Surroundings

_GROWTH = 8  # capacity grows by at least this part of itself, while the budget allows


class Family:
    def __init__(
        self, variant: Variant, device: Device, around: Surroundings, policies: TableSpec | None
    ) -> None:
        dtype_named(variant.dtype)  # now, rather than while rows are being saved
        self.variant = variant
        self.device = device
        self.index = Index(around.budget, around.rows, around.salts)
        self.retention = Retention(policies, self.index, around) if policies else None
        self.policy_columns: dict[str, HostRows] = self.retention.columns if self.retention else {}
        self.kernels: dict[Kernel, Kernel] = {}
        self.block_rows = min(BLOCK_ROWS, max(BLOCK_BYTES // 2 // (variant.width * variant.real.itemsize), 1))
        self._copiers: dict[tuple[Variant, Kernel], Kernel] = {}
        self._capacity = 0
        # The weights, then the optimizer's state.
        self._arrays = [device.rows(array.columns or 0, array.dtype) for array in variant.stored()]
        self.row_bytes = sum((array.columns or 0) * array.dtype.itemsize for array in variant.stored())
        self._costs = (
            (device.budget, self.row_bytes),
            (around.budget, RECORD.itemsize + 8 * len(self.policy_columns)),
        )

    @cached_property
    def columns(self) -> dict[str, Variant]:
        """The weights and each state array by name, each described as if it were a table of its own."""
        variant, rule = self.variant, self.variant.rule
        states = zip((*rule.state, *rule.row_state), rule.state_columns(variant.width), strict=False)
        return {"weights": Variant(variant.dtype, variant.width, NO_OPTIMIZER)} | {
            f"state.{name}": Variant(variant.real.name, columns, NO_OPTIMIZER) for name, columns in states
        }

    def compile_copiers(self) -> None:
        """For `export` and `load`."""
        for variant in self.columns.values():
            for kernel in (loops.gather, loops.scatter):
                if (variant, kernel) not in self._copiers:
                    self._copiers[variant, kernel] = self.device.compile(kernel, variant)

    def compile(self, kernel: Kernel) -> None:
        if kernel not in self.kernels:
            self.kernels[kernel] = self.device.compile(kernel, self.variant)

    def _reserve(self, new_rows: int, *, spare: bool) -> None:
        slots = self.index.slots_for(new_rows)
        if slots > MOST_SLOTS:
            raise Full(f"the shard is full: it holds at most {MOST_SLOTS} rows of one kind; add shards")
        if slots > self._capacity:
            roomy = min(self._capacity + self._capacity // _GROWTH, MOST_SLOTS) if spare else 0
            self._resize(max(slots, roomy))
        self.index.make_room(new_rows)

    def copy_rows(self, sources: Numbers, targets: Numbers) -> None:
        """Copy weights, state and the policies' columns from slot to slot. The index does not change."""
        self.compile_copiers()
        for start in range(0, len(sources), self.block_rows):
            chunk = slice(start, start + self.block_rows)
            self.load(places_of(targets[chunk]), self.export(sources[chunk]))

    def trim(self, new_rows: int) -> None:
        """Give back all memory that is not needed for the slots in use and for `new_rows` more rows."""
        self._resize(min(self._capacity, self.index.slots_for(new_rows)))
        self.index.make_room(new_rows, shrink=True)

    def release(self) -> None:
        self._resize(0)
        self.index.release()

    def _resize(self, capacity: int) -> None:
        before = self._capacity
        if capacity == before:
            return
        claimed: list[tuple[Budget, int]] = []
        arrays: list[Rows] = [*self._arrays, self.index.records, *self.policy_columns.values()]
        try:
            for budget, row_bytes in self._costs:
                budget.claim((capacity - before) * row_bytes)
                claimed.append((budget, (capacity - before) * row_bytes))
            for array in arrays:
                array.resize(capacity)
        except Full:
            for array in arrays:
                array.resize(before)
            for budget, size in claimed:
                budget.claim(-size)
            raise
        self._capacity = capacity

    # Each of these takes at least one row, and at most a block's.

    def read(
        self, places: Places, ids: Ids, keys: Any, initial: Values, out: Values | None = None
    ) -> Callable[[], Values]:
        gather = self.kernels[loops.gather]
        return self.device.fetch(
            gather, self.variant, self._arrays[0].array, places, ids, keys, initial, len(ids), out=out
        )

    def first_values(self, places: Places, ids: Ids, keys: Any, initial: Values) -> Any:
        """For rows that have no slot. The result is the device's scratch."""
        out = self.device.scratch(len(ids), self.variant)
        self.kernels[loops.gather](out, self._arrays[0].array, places, ids, keys, initial, len(ids))
        return out

    def assign(self, places: Places, values: Any, hyper: Values) -> None:
        self.kernels[loops.assign](*[rows.array for rows in self._arrays], places, values, hyper, len(places))

    def clipped(self, places: Places, values: Any, limits: Values) -> Any:
        """The result is the device's scratch."""
        out = self.device.scratch(len(places), self.variant)
        self.kernels[loops.clip](out, places, values, limits, len(places))
        return out

    def update(self, places: Places, values: Any, hyper: Values, ids: Ids, keys: Any) -> None:
        self.kernels[loops.update](
            *[rows.array for rows in self._arrays], places, values, hyper, ids, keys, len(ids)
        )

    def export(self, slots: Numbers) -> dict[str, Any]:
        """Copies of these rows' weights and state, by the names and in the types that they are stored under."""
        places, reads = places_of(slots), {}
        for (name, variant), rows in zip(self.columns.items(), self._arrays, strict=False):
            unused = slots, np.zeros(1, np.uint64), np.zeros((1, initializers.PARAMETERS), variant.real)
            gather = self._copiers[variant, loops.gather]
            reads[name] = self.device.fetch(gather, variant, rows.array, places, *unused, len(slots))
        fetched = {name: read() for name, read in reads.items()}  # a GPU's are views of its few buffers
        return {
            name: rows.astype(self.columns[name].dtype, copy=not rows.flags.owndata)
            for name, rows in fetched.items()
        } | {name: column.array[slots] for name, column in self.policy_columns.items()}

    def load(self, places: Places, columns: Mapping[str, Any]) -> None:
        """The inverse of `export`, for rows that have slots."""
        if self.retention:
            self.retention.loaded(columns)
        for name, column in self.policy_columns.items():
            column.array[places[:, loops.SLOT]] = columns[name]
        for (name, variant), rows in zip(self.columns.items(), self._arrays, strict=False):
            values = self.device.hold(columns[name].astype(variant.real, copy=False))
            if variant.dtype == variant.real.name:
                self._copiers[variant, loops.scatter](rows.array, places, values, len(places))
            else:
                self.assign(places, values, np.zeros((1, COEFFICIENTS), variant.real))

    def renorm(self, places: Places, limits: Values) -> None:
        self.kernels[loops.renorm](self._arrays[0].array, places, limits, len(places))


def reserve(new_rows: Mapping[Family, int]) -> None:
    """Make sure that each family can store that many more rows; or raise `Full`, having taken no memory."""
    before = [(family, family._capacity, family.index.size) for family in new_rows]
    for spare in (True, False):
        try:
            for family, count in new_rows.items():
                family._reserve(count, spare=spare)
            return
        except Full:
            for family, capacity, size in before:
                family._resize(capacity)
                family.index.resize(size)
            if not spare:
                raise
