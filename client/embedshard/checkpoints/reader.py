"""Read a checkpoint without a server."""

import os
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedshard.arrays import Ids, Values, as_ids, dtype_named
from embedshard.checkpoints.layers import RowFile, Rows, layers_of, resolve, saved_tables, step_of
from embedshard.checkpoints.place import MANIFEST, Place
from embedshard.checkpoints.row_index import RowIndex
from embedshard.errors import InvalidArgument, NotFound, StorageError
from embedshard.hashing import table_key
from embedshard.limits import check_name
from embedshard.outputs import Output
from embedshard.spec import TableSpec
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire import storage_pb2 as stored
from embedshard.wire.messages import missing_code, spec_of

_PAGE_BYTES = 2**20


def open_checkpoint(location: str | os.PathLike[str]) -> "Checkpoint":
    """Open a checkpoint's folder, such as `embedshard-checkpoints/epoch-3` or `s3://bucket/path/epoch-3`.

    An incremental checkpoint's bases must lie beside it. Only the manifest is read now, and no file is kept open.
    """
    if not isinstance(location, str | os.PathLike):
        raise InvalidArgument(f"expected the path or URL of a checkpoint's folder, not {location!r:.200}")
    own = Place(location)
    if not own.exists(MANIFEST):
        inside = own.checkpoint_names()[-20:]
        way_out = f"add one of these names: {', '.join(inside)}" if inside else "name a checkpoint's folder"
        raise NotFound(f"there is no checkpoint here: {own.shown(MANIFEST)} is missing; {way_out}")
    if own.local:
        parent, name = os.path.split(os.path.realpath(own.location))
    else:
        parent, _, name = own.location.rpartition("/")
    place = Place(parent + "/")
    return Checkpoint(place, place.manifest(name))


class Checkpoint:
    """From `open_checkpoint`."""

    def __init__(self, place: Place, manifest: stored.Manifest) -> None:
        self._place, self._manifest = place, manifest
        self._tables: dict[str, SavedTable] = {}

    def tables(self) -> list[str]:
        """The tables' names, sorted."""
        return sorted(table.spec.name for table in self._manifest.tables if not table.words)

    def table(self, name: str) -> "SavedTable":
        """Raises `StorageError` if one of its files or bases is missing or short."""
        if check_name(name) not in self._tables:
            table = next(table for table in saved_tables(self._manifest, [name]) if not table.words)
            self._tables[name] = SavedTable(self._place, self._manifest, table)
        return self._tables[name]

    @cached_property
    def extra(self) -> bytes | None:
        """The bytes that were saved with it."""
        pieces = [self._place.read(self._manifest.name, file) for file in self._manifest.extra]
        return b"".join(pieces) if pieces else None

    def __repr__(self) -> str:
        return f"<embedshard.Checkpoint {self._place.shown(self._manifest.name)!r}>"


class SavedTable:
    """Reads like a `Table`, from several threads if need be. A damaged file raises `StorageError` when it is read.

    The first `lookup` or `contains` reads the table's files once, for an index of 16 bytes a row.
    """

    def __init__(self, place: Place, manifest: stored.Manifest, table: pb.Table) -> None:
        self.spec = spec_of(table.spec)
        self.name = self.spec.name
        self.step = step_of(manifest, table.id)
        self._place = place
        self._layers = layers_of(place.whole_chain(manifest, {table.id}))
        self._count = self._layers[0].rows[table.id]
        self._lock = threading.Lock()
        self._built: RowIndex | None = None

    def lookup(self, ids: Any, *, out: Any = None, missing: str = "init") -> Any:
        """As `Table.lookup`: an id without a row gives the first value that a server gives, "zeros" or an "error"."""
        code = missing_code(missing)
        array = self._checked(ids)
        output, flat = Output(self.spec, array.shape, out), array.reshape(-1)
        rows, positions = output.rows.reshape(len(flat), self.spec.width), self._index.find(flat)
        if len(absent := (positions < 0).nonzero()[0]):
            if code == pb.MISSING_ERROR:
                raise NotFound(f"table {self.name!r} has no row for id {flat[absent[0]]}")
            rows[absent] = 0 if code == pb.MISSING_ZEROS else first_values(self.spec, flat[absent])
        self._index.read(positions, rows)
        return output.finish()

    def contains(self, ids: Any) -> NDArray[np.bool_]:
        """Whether each id has a saved row, in the shape of `ids`."""
        array = self._checked(ids)
        return (self._index.find(array.reshape(-1)) >= 0).reshape(array.shape)

    def scan(self) -> Iterator[tuple[Ids, Values]]:
        """Yield every saved row once, as (ids, rows) in pages of about 1 MiB, in no order."""
        size = max(_PAGE_BYTES // (self.spec.width * self.spec.real.itemsize), 1)
        for _, rows in self._files():
            ids, weights = rows.column("id"), rows.column("weights")
            for start in range(0, len(ids), size):
                yield ids[start : start + size].copy(), weights[start : start + size].astype(self.spec.real)

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<embedshard.SavedTable {self.name!r}, width {self.spec.width}, {self._count} rows>"

    @property
    def _index(self) -> RowIndex:
        with self._lock:
            if self._built is None:
                self._built = RowIndex(
                    self._place, self._files(), self.spec.width, dtype_named(self.spec.dtype)
                )
            return self._built

    def _checked(self, ids: Any) -> Ids:
        array = as_ids(ids, f"table {self.name!r}: ids")
        low, high = self.spec.id_range
        if len(strays := array[(array < low) | (array > high)]):
            raise self.spec.id_error(int(strays[0]))
        return array

    def _files(self) -> Iterator[tuple[RowFile, Rows]]:
        for read in resolve(self._place, self._layers):
            for rows in read.tables:
                weights, shape = rows.columns.get("weights"), (len(rows.counting), self.spec.width)
                if weights is None or (weights.dtype.name, weights.shape) != (self.spec.dtype, shape):
                    shown = self._place.shown(read.folder, read.file.path)
                    raise StorageError(
                        f"{shown} lacks the weights of table {self.name!r}; {self._place.advice}"
                    )
                yield read, rows


def first_values(spec: TableSpec, ids: Ids) -> Values:
    """The rows of ids that were never written, from the kernel that shards use, which is loaded only now."""
    from embedshard_server.kernels import for_cpu, initializers, loops
    from embedshard_server.kernels.optimizers import NO_OPTIMIZER
    from embedshard_server.kernels.variant import Variant

    variant = Variant(spec.dtype, spec.width, NO_OPTIMIZER)
    out, places = np.empty((len(ids), spec.width), spec.real), np.zeros((len(ids), 3), np.int32)
    places[:, loops.SLOT] = -1
    weights = np.empty((0, spec.width), variant.stored()[0].dtype)
    keys = np.array([table_key(spec.name, spec.seed)], np.uint64)
    initial = np.array([initializers.parameters(spec.initializer)], spec.real)
    for_cpu.build(loops.gather, variant)(out, weights, places, ids, keys, initial, len(ids))
    return out
