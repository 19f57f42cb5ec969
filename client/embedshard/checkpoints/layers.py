"""Which rows of a checkpoint and its bases count.

The newest layer says which rows there are. Those that it only lists as kept take their values from the first base
that has one.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedshard.arrays import Ids
from embedshard.checkpoints.place import Chain, Place
from embedshard.checkpoints.tensors import Columns, decode_tensors
from embedshard.errors import NotFound, StorageError
from embedshard.threads import Threads
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored

_AHEAD = 2  # files that are read while another is worked on

Mask = NDArray[np.bool_]
# The parts of a manifest to read.
PartChoice = Callable[[stored.Manifest], Sequence[stored.Part]]


class Rows(NamedTuple):
    """A table's columns in one file, as views, and which of their rows count."""

    table_id: int
    columns: Columns
    counting: Mask

    def column(self, name: str) -> NDArray[Any]:
        """Of the rows that count. It may be a view."""
        return self.columns[name] if self.counting.all() else self.columns[name].compress(self.counting, 0)


class RowFile(NamedTuple):
    """A file that was found intact. It is `pure` if it holds nothing but rows that count.

    `counters` are admission's, by table id: those of the newest layer that are wanted.
    """

    folder: str
    file: stored.File
    raw: bytes | memoryview
    tables: list[Rows]
    pure: bool
    counters: dict[int, NDArray[np.int64]]


def saved_tables(manifest: stored.Manifest, names: Sequence[str] = ()) -> list[pb.Table]:
    """The tables of these names, or else all, and their words."""
    saved = sorted(table.spec.name for table in manifest.tables if not table.words)
    if missing := [name for name in names if name not in saved]:
        raise NotFound(f"checkpoint {manifest.name!r} has no table {missing[0]!r}; it has {saved[:20]}")
    return [table for table in manifest.tables if not names or table.spec.name in names]


def step_of(manifest: stored.Manifest, table_id: int) -> int:
    return max(part.steps[table_id] for part in manifest.parts)


def layers_of(chain: Chain, choose: PartChoice = lambda manifest: manifest.parts) -> list[stored.Layer]:
    """The files that have rows of the chain's tables."""
    layers = []
    for manifest, table_ids in chain:
        layers.append(layer := stored.Layer(name=manifest.name))
        for file in (file for part in choose(manifest) for file in part.files):
            if wanted := table_ids.intersection(file.tables):
                layer.files.add(path=file.path, bytes=file.bytes, xxh3=file.xxh3, tables=sorted(wanted))
    manifest, table_ids = chain[0]
    for table_id in table_ids:
        layers[0].rows[table_id] = sum(part.rows[table_id] for part in choose(manifest))
    return layers


def resolve(
    place: Place, layers: Sequence[stored.Layer], wanted: Callable[[Ids], Mask] | None = None
) -> Iterator[RowFile]:
    """Read the layers' files, in which each row, or each that is `wanted`, counts once. Raises if any is lacking."""
    listed: Counter[int] = Counter()
    kept: dict[int, list[Ids]] = {}
    awaited: dict[int, _Awaited] = {}
    for depth, layer in enumerate(layers):
        for file, raw in _read_ahead(place, layer):
            found = decode_tensors(raw, place.shown(layer.name, file.path))
            tables, counters, pure = [], {}, found.keys() == set(file.tables)
            for table_id in sorted(found.keys() & set(file.tables)):
                columns = found[table_id]
                if shifted := _shifted(columns, file.step_shifts.get(table_id, 0), file.time_shift):
                    columns, pure = columns | shifted, False
                if "counters" in columns:
                    own, pure = columns.pop("counters"), False
                    if not depth:
                        counters[table_id] = own[wanted(own[:, 0].copy())] if wanted else own
                if "kept" in columns:
                    ids, pure = columns.pop("kept"), False
                    if not depth:
                        listed[table_id] += len(ids)
                        kept.setdefault(table_id, []).append(ids[wanted(ids)] if wanted else ids.copy())
                if "id" not in columns:
                    continue
                ids = columns["id"]
                if depth:
                    counting = (
                        awaited[table_id].claim(ids) if table_id in awaited else np.zeros(len(ids), bool)
                    )
                else:
                    listed[table_id] += len(ids)
                    counting = wanted(ids) if wanted else np.ones(len(ids), bool)
                pure = pure and bool(counting.all())
                if counting.any():
                    tables.append(Rows(table_id, columns, counting))
            yield RowFile(layer.name, file, raw, tables, pure, counters)
        while kept:
            table_id, stretches = kept.popitem()
            awaited[table_id] = _Awaited(stretches)
    lacking = sum(abs(count - listed[table_id]) for table_id, count in layers[0].rows.items())
    if lacking := lacking + sum(int(ids.open.sum()) for ids in awaited.values()):
        raise StorageError(f"the files of {place.shown(layers[0].name)} lack {lacking} rows; {place.advice}")


def _shifted(columns: Columns, steps: int, time: int) -> Columns:
    """The columns that change when the rows move to a shard whose step and clock are further on by so much."""
    shifts: dict[str, Any] = {"step": steps, "time": time, "counters": np.array([0, 0, steps])}
    return {
        name: columns[name] + shift for name, shift in shifts.items() if name in columns and np.any(shift)
    }


class _Awaited:
    """Ids whose values are still to come from a base. It takes 9 bytes for each."""

    def __init__(self, stretches: list[Ids]) -> None:
        self._ids = np.concatenate(stretches)
        stretches.clear()
        self._ids.sort()
        self.open = np.ones(len(self._ids), bool)

    def claim(self, ids: Ids) -> Mask:
        """Which of these distinct ids are awaited. Afterwards none is."""
        claimed = np.zeros(len(ids), bool)
        if len(self._ids):
            order = ids.argsort()  # ascending searches miss the cache far less
            places = self._ids.searchsorted(ids[order]).clip(max=len(self._ids) - 1)
            due = (self._ids[places] == ids[order]) & self.open[places]
            self.open[places[due]], claimed[order[due]] = False, True
        return claimed


def _read_ahead(place: Place, layer: stored.Layer) -> Iterator[tuple[stored.File, bytes | memoryview]]:
    fetch, files = place.fetcher(), layer.files
    reading: deque[Future[bytes | memoryview]] = deque()
    with Threads(_AHEAD) as threads:
        for index, file in enumerate(files):
            for later in files[index + len(reading) : index + 1 + _AHEAD]:
                reading.append(threads.submit(place.read, layer.name, later, fetch))
            yield file, reading.popleft().result()
