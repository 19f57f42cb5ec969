"""Rows for a jitted JAX step, in shapes that seldom change, and the way back for their gradient."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from embedshard import transfer
from embedshard.arrays import Ids, Values, as_ids
from embedshard.client import Client
from embedshard.errors import InvalidArgument
from embedshard.features.pooling import group_and_locate
from embedshard.recycling import recycled
from embedshard.sparse.shapes import frozen
from embedshard.spec import TableSpec
from embedshard.wire.routing import Known

__all__ = ["Embeddings", "PaddedBatch"]

_SMALLEST = 64  # fewer rows than this save nothing that is worth a compilation
_MOST_IDS = 2**31 - 1  # positions are int32


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    """By table name, `rows[name][positions[name]]` is the row of each id that was looked up.

    `rows[name]` has a row for each of `unique_ids[name]`, and then zeros. `positions[name]` is int32, in the
    shape of the ids. Both are on JAX's default device; `unique_ids` is NumPy's, and ascends.
    """

    rows: dict[str, jax.Array]
    positions: dict[str, jax.Array]
    unique_ids: dict[str, Ids]
    _client: Client = field(repr=False)
    _tables: dict[str, Known] = field(repr=False)

    def push(self, gradients: Mapping[str, Any], *, lr: transfer.Rate = None) -> None:
        """One step for each table named, from the gradient of `rows`; that of the padding is dropped.

        It waits until JAX has computed the gradients, and is otherwise like `Client.push`.
        """
        if not isinstance(gradients, Mapping):
            raise InvalidArgument(f"expected gradients by table name, not {type(gradients).__name__}")
        _check_not_traced("push", gradients)
        unpadded = {}
        # Cut on the host: on the device, each new count of ids would be a compilation.
        for name, gradient in jax.device_get(dict(gradients)).items():
            if name not in self.rows:
                raise InvalidArgument(f"table {name!r} is not in this batch, which has {list(self.rows)}")
            shape, ids = self.rows[name].shape[:1], self.unique_ids[name]
            padded = transfer.rows_for(
                self._tables[name].spec, shape, gradient, "gradient of its padded rows"
            )
            unpadded[name] = ids, padded[: len(ids)]
        self._client._push([self._tables[name] for name in unpadded], unpadded, lr)


class Embeddings:
    """Looks rows up for JAX. Keep one for the whole run, since it remembers the sizes that it has padded to.

    `padding_ids` gives, by table name, an id that stands for nothing: its row is zeros and it gets no gradient.
    """

    def __init__(self, client: Client, *, padding_ids: Mapping[str, int] | None = None) -> None:
        if not isinstance(client, Client):
            raise InvalidArgument(f"Embeddings takes a client from es.connect, not a {type(client).__name__}")
        self._client = client
        self._padding_ids: dict[str, Ids] = {}
        self._sizes: dict[tuple[str, int], int] = {}
        if padding_ids is not None:
            for name in client._named(padding_ids, "padding_ids"):
                padding = as_ids(padding_ids[name], f"table {name!r}: padding ids")
                if padding.size != 1:
                    raise InvalidArgument(f"table {name!r} takes one padding id, not {padding.size}")
                self._padding_ids[name] = padding.flatten()

    def lookup(self, ids: Mapping[str, Any], *, missing: str = "init") -> PaddedBatch:
        """`Client.lookup` for ids of any shape, in NumPy arrays or lists. Call it outside `jax.jit`."""
        tables = self._client._named(ids, "ids")
        unique_ids, positions = {}, {}
        for name, table in tables.items():
            unique_ids[name], positions[name] = _deduplicate(
                _checked_ids(table.spec, ids[name]), self._padding_ids.get(name)
            )
        sizes = {
            name: self._size(name, len(own) + (name in self._padding_ids), positions[name].size)
            for name, own in unique_ids.items()
        }
        rows, as_read = self._client._read(lambda: self._padded_rows(unique_ids, sizes, missing))
        arrays = jax.device_put((rows, positions))
        _check_not_traced("lookup", arrays)
        return PaddedBatch(arrays[0], arrays[1], unique_ids, self._client, as_read)

    def _padded_rows(
        self, ids: dict[str, Ids], sizes: dict[str, int], missing: str
    ) -> tuple[dict[str, Values], dict[str, Known]]:
        rows, found = {}, {}
        for name, table in self._client._named(ids, "ids").items():
            rows[name] = recycled((sizes[name], table.spec.width), table.spec.real)
            rows[name][len(ids[name]) :] = 0
            found[name] = rows[name][: len(ids[name])]
        return rows, self._client._lookup(ids, found, missing)._as_read()

    def _size(self, name: str, needed: int, given: int) -> int:
        """How many rows to pad to, for `given` ids that need `needed` rows.

        A size never falls, or tables that each waver between two would compile for every combination. Much larger
        batches, as in evaluation, have a size of their own.
        """
        key = name, given.bit_length()
        if needed > self._sizes.get(key, -1):
            self._sizes[key] = max(1 << (needed + needed // 4).bit_length(), _SMALLEST)
        return min(self._sizes[key], given)


def _checked_ids(spec: TableSpec, ids: Any) -> Ids:
    table = f"table {spec.name!r}"
    if isinstance(ids, jax.Array):
        raise InvalidArgument(
            f"{table}: ids are a JAX array, and JAX cuts int64 to 32 bits by default; keep them in NumPy, "
            "and look them up outside jax.jit"
        )
    if jax.dtypes.canonicalize_dtype(spec.real) != spec.real:
        raise InvalidArgument(
            f"{table} is float64, which JAX would round to float32; "
            "call jax.config.update('jax_enable_x64', True), or use a float32 table"
        )
    array = as_ids(ids, f"{table}: ids")
    if array.size > _MOST_IDS:
        raise InvalidArgument(f"{table}: {array.size} ids are more than {_MOST_IDS}; use a smaller batch")
    return array


def _deduplicate(ids: Ids, padding: Ids | None) -> tuple[Ids, NDArray[np.int32]]:
    """The unique ids but for `padding`, and each id's position among them. That of `padding` is just past them."""
    unique, *_, inverse = group_and_locate(frozen(ids.ravel()[:]), np.array([0, ids.size]))
    if padding is not None:
        kept = unique != padding
        unique = unique[kept]
        inverse = np.where(kept, kept.cumsum() - 1, len(unique))[inverse]
    positions = inverse.astype(np.int32)
    unique.setflags(write=False)
    return unique, positions.reshape(ids.shape)


def _check_not_traced(call: str, arrays: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays)):
        raise InvalidArgument(
            f"{call} was called in a function that JAX traces, so it would not run at each step; call it outside: "
            "pass batch.rows and batch.positions in, and return the gradient of batch.rows"
        )
