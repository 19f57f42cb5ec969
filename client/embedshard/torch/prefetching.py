"""Lookups that start before their layer is called, and the loader that starts them a batch ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np

from embedshard.arrays import Ids, Values
from embedshard.batch import Batch
from embedshard.errors import InvalidArgument, NotFound
from embedshard.prefetch import Prefetch
from embedshard.table import Table
from embedshard.torch.staging import pinned_rows

Item = TypeVar("Item")

_MOST_UNUSED = 8  # of a layer's prefetches that no loader looks after

_collecting: ContextVar[_Wave | None] = ContextVar("collecting", default=None)


class Source:
    """Where a layer's rows come from: a prefetch of the same ids if there is one, or else a lookup."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.names = [table.name for table in tables]
        self._tables, self._client = tables, tables[0].client
        self._pending: dict[Prefetch, _Wave | None] = {}  # oldest first

    def prefetch(self, ids: Sequence[Ids], *, pinned: bool = False) -> None:
        """With each table's ids, as `lookup` will get them."""
        named = dict(zip(self.names, ids, strict=True))
        if (wave := _collecting.get()) is not None:
            wave.wanted.append((self, {name: own.copy() for name, own in named.items()}, pinned))
            return
        self.start(named, pinned, None)
        for oldest in [x for x, owner in self._pending.copy().items() if owner is None][:-_MOST_UNUSED]:
            self.drop(oldest)

    def start(self, ids: Mapping[str, Ids], pinned: bool, wave: _Wave | None) -> Prefetch:
        self._pending[prefetch := self._client.prefetch(ids, out=self._pinned(ids) if pinned else None)] = (
            wave
        )
        return prefetch

    def drop(self, prefetch: Prefetch) -> None:
        self._pending.pop(prefetch, None)
        prefetch._abandon()

    def lookup(self, ids: Mapping[str, Ids], *, missing: str = "init", pinned: bool = False) -> Batch:
        """With `pinned`, the ids are flat, and rows that were not prefetched arrive in pinned memory."""
        batch = self._prefetched(ids) if self._pending else None
        if batch is None:
            batch = self._client.lookup(ids, out=self._pinned(ids) if pinned else None, missing=missing)
        for table, found in zip(self._tables, batch._tables.values(), strict=True):
            if found._known.id != table._known.id:
                raise NotFound(f"table {table.name!r} was dropped; make a new layer on the one with its name")
        return batch

    def _pinned(self, ids: Mapping[str, Ids]) -> dict[str, Values]:
        return {x.name: pinned_rows(len(ids[x.name]), x.spec.width, x.spec.real) for x in self._tables}

    def _prefetched(self, ids: Mapping[str, Ids]) -> Batch | None:
        for prefetch, wave in self._pending.copy().items():
            same = all(np.array_equal(prefetch._ids[name], own) for name, own in ids.items())
            if same and self._pending.pop(prefetch, self) is wave:  # unless another thread was first
                batch = prefetch.result()
                if wave is not None:
                    wave.used(prefetch)
                return batch
        return None


class _Wave:
    """One batch's prefetches. They start once the last batch's are used, which would otherwise queue behind them."""

    def __init__(self) -> None:
        self.wanted: list[tuple[Source, dict[str, Ids], bool]] = []
        self.following: _Wave | None = None
        self._unused: dict[Prefetch, Source] = {}

    def start(self) -> None:
        wanted, self.wanted = self.wanted, []
        for source, ids, pinned in wanted:
            self._unused[source.start(ids, pinned, self)] = source
        self.used(None)

    def used(self, prefetch: Any) -> None:
        self._unused.pop(prefetch, None)
        if not self._unused and self.following is not None:
            self.following.start()

    def drop(self) -> None:
        self.following = None
        while self._unused:
            prefetch, source = self._unused.popitem()
            source.drop(prefetch)


class PrefetchLoader(Generic[Item]):
    """`loader`'s batches, with the next one's rows on their way while the loop works on this one.

    `prefetch(batch)` calls the layers' `prefetch` with what their `forward` will get. It is called a batch ahead.
    """

    def __init__(self, loader: Iterable[Item], prefetch: Callable[[Item], object]) -> None:
        if not callable(prefetch) or hasattr(prefetch, "forward"):
            raise InvalidArgument(
                f"PrefetchLoader takes a loader and then a function, not a {type(prefetch).__name__}; write "
                "PrefetchLoader(loader, lambda batch: model.users.prefetch(batch['user']))"
            )
        self.loader, self._prefetch = loader, prefetch

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Item]:
        batches, current, following = iter(self.loader), _Wave(), _Wave()
        held: list[Item] = []  # the batch that `current` belongs to
        try:
            while True:
                try:
                    batch = next(batches)
                except Exception as error:  # it comes where it would without reading ahead
                    current.start()
                    yield from held
                    if isinstance(error, StopIteration):
                        return
                    raise
                current.following = following = self._wave(batch)
                current.start()
                yield from held
                current.drop()
                current, held = following, [batch]
        finally:
            current.drop()
            following.drop()

    def _wave(self, batch: Item) -> _Wave:
        token = _collecting.set(wave := _Wave())
        try:
            self._prefetch(batch)
        finally:
            _collecting.reset(token)
        return wave
