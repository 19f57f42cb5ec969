"""Gradient accumulation over micro-batches."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from embedshard.arrays import address_of
from embedshard.gradients import gradient_rows
from embedshard.sparse.coo import CooGradient
from embedshard.wire.routing import Route

if TYPE_CHECKING:
    from embedshard.table import Table


class Accumulator:
    """Gradients that are merged locally, and pushed as one optimizer step."""

    def __init__(self, table: "Table") -> None:
        self._table = table
        self._lock = threading.Lock()
        self._parts: list[CooGradient] = []
        self._known = table._known  # as of the first part

    def add(self, ids: Any, gradients: Any = None) -> None:
        """Add what `Table.push` takes. The arrays may be reused at once; a bad gradient adds nothing."""
        if self._table._connection.window.outdated:
            self._table.client._refresh()
        known = self._table._known
        spec = known.spec
        ids, rows = gradient_rows(spec, ids if gradients is None else (ids, gradients))
        route = Route(self._table._bundle, [ids])
        merged = np.empty((len(route.ids), spec.width), spec.real)
        route.merge(np.array([address_of(rows)]), merged, gradient=True)
        part = CooGradient.from_unsorted(route.ids, merged)
        with self._lock:
            if not self._parts:
                self._known = known
            self._parts.append(part)
            # Merging whenever the entries have doubled bounds both the memory and the total work.
            if sum(later.nnz + 1 for later in self._parts[1:]) > self._parts[0].nnz:
                self._parts = [self._merged()]

    def gradient(self) -> CooGradient:
        """The sum so far."""
        with self._lock:
            return self._merged()

    def push(self, *, lr: float | None = None) -> None:
        """Push the sum, as a step even if it is empty, and start again. If the push raises, the sum is kept."""
        with self._lock:
            known = self._known if self._parts else self._table._known
            self._table.client._push([known], {known.spec.name: self._merged()}, lr)
            self._parts = []

    def clear(self) -> None:
        """Discard the sum."""
        with self._lock:
            self._parts = []

    def _merged(self) -> CooGradient:
        spec = self._table.spec
        if not self._parts:
            return CooGradient(np.empty(0, np.int64), np.empty((0, spec.width), spec.real))
        return CooGradient.merge(self._parts)
