"""The result of a lookup in several tables."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from embedshard import transfer
from embedshard.errors import InvalidArgument
from embedshard.wire import embedshard_pb2 as pb
from embedshard.wire.routing import Known, Route

if TYPE_CHECKING:
    from embedshard.client import Client
    from embedshard.table import Table


class Batch(Mapping[str, Any]):
    """Each table's rows, by name. It remembers the ids, so that their gradients can be pushed."""

    def __init__(
        self, client: "Client", tables: Mapping[str, "Table"], routes: list[Route], rows: dict[str, Any]
    ) -> None:
        self._client = client
        self._tables = tables
        self._routes = routes
        self._rows = rows
        self._shapes = {name: array.shape for name, array in rows.items()}

    def __getitem__(self, name: str) -> Any:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _as_read(self) -> dict[str, Known]:
        """By name, the tables as they were when the rows were read."""
        return {table.spec.name: table for route in self._routes for table in route.bundle.tables}

    def push(self, gradients: Mapping[str, Any], *, lr: transfer.Rate = None) -> None:
        """One step for each table named, from gradients shaped like its rows. Otherwise like `Client.push`."""
        connection = self._client._connection
        connection.check()
        if not isinstance(gradients, Mapping):
            raise InvalidArgument(f"expected gradients by table name, not {type(gradients).__name__}")
        rows = {}
        for name, gradient in gradients.items():
            if name not in self._tables:
                raise InvalidArgument(f"table {name!r} is not in this batch, which has {list(self._rows)}")
            spec = self._tables[name]._known.spec
            if spec.optimizer is None:
                raise spec.frozen_error()
            rows[name] = transfer.rows_for(spec, self._shapes[name][:-1], gradient, "gradient")
        routes = self._routes
        if len(rows) < len(self._rows):
            routes = [own for route in routes if (own := route.only(rows))]
        if rows or self._client.group:
            transfer.write(connection, pb.Write.PUSH, routes, rows, lr)
