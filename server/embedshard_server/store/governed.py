"""What a table's policies add to one write."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from embedshard_server.kernels.loops import SLOT
from embedshard_server.store.blocks import Part
from embedshard_server.store.family import Family
from embedshard_server.store.index import Numbers, Places
from embedshard_server.store.store import Store


class GovernedWrite:
    """Call `prepare` for each of the table's parts; once the write is decided, `admit` for each; then `finish`."""

    def __init__(self, store: Store, family: Family, number: int) -> None:
        assert family.retention
        self._store, self._family, self._number, self.retention = store, family, number, family.retention
        self._expired: list[Numbers] = []  # the slots of rows that this write starts afresh
        self._rows = 0

    def prepare(self, places: Places, *, push: bool) -> int:
        """Make expired rows absent in `places`, and count them. It changes no row. Raises `Full`."""
        self._rows += len(places)
        self._expired.append(self.retention.hide_expired(self._number, places))
        if push and self.retention.admit and (places[:, SLOT] < 0).any():
            self.retention.make_counters(self._number)
        return len(self._expired[-1])

    def admit(self, part: Part, places: Places, *, push: bool) -> Iterator[tuple[Part, Places]]:
        """The rows that are to be written."""
        while self._expired:
            self._store.discard_expired(self._family, self._number, self._expired.pop())
        policy, counters = self.retention.admit, self.retention.counters.get(self._number)
        if not (policy and counters and push):
            if counters:
                counters.forget(part.ids)
            yield part, places
            return
        step, most = self._store.steps[self._number], self._family.block_rows
        admitted = counters.admit(part.ids, places, policy.pushes, step).nonzero()[0]
        for start in range(0, len(admitted), most):
            # The values go with the launch, which has room for so many.
            chosen = admitted[start : start + most]
            ids, values = part.ids[chosen], part.values.take(chosen, 0)
            yield replace(part, counts=np.array([len(ids)]), ids=ids, values=values), places.take(chosen, 0)

    def finish(self) -> None:
        """The cap is on rows that have not expired, so all others go before any is evicted."""
        retention = self.retention
        among = None if retention.overfull(self._number) else retention.next_sweep(self._rows)
        self._store.sweep(self._family, self._number, among)
        self._store.evict(self._family, self._number)
